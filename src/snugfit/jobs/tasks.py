"""Making a task from its name, and carrying its settings from one run to the next."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from snugfit.core.errors import UserError
from snugfit.data.schema.tags import mark_entities
from snugfit.jobs.options import TaskOptions
from snugfit.jobs.parsing import flag
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.multilabel import Multilabel
from snugfit.tasks.supervised.qa import QuestionAnswering
from snugfit.tasks.supervised.regress import Regress
from snugfit.tasks.supervised.seq2seq import Seq2Seq
from snugfit.tasks.supervised.tag import Tag
from snugfit.tasks.task import Supervised

T = TypeVar("T", bound=Supervised)
KINDS: dict[str, Any] = {
    kind.name: kind for kind in (Classify, Multilabel, Regress, Tag, QuestionAnswering, Seq2Seq)
}


def new_task(name: str, labels: tuple[str, ...], config: Any) -> Supervised:
    if name == "seq2seq":
        starts = (getattr(config, f"{x}_token_id", None) for x in ("decoder_start", "pad"))
        return Seq2Seq(next((start for start in starts if start is not None), 0))
    if name == "tag" and not mark_entities(labels):
        return Tag(labels, metric="accuracy")
    return QuestionAnswering() if name == "qa" else KINDS[name](labels)


def changed(task: T, **fields: Any) -> T:
    return replace(task, **fields)  # type: ignore[type-var]


def saved_settings(task: Supervised) -> dict[str, Any]:
    return {name: getattr(task, name) for name in task.saved}


def with_settings(task: T, settings: Mapping[str, Any]) -> T:
    """Take those that are the task's, and are set: from a run's manifest, or `vars(options)`."""
    return changed(task, **{n: settings[n] for n in task.saved if settings.get(n) is not None})


def refuse_foreign_options(name: str, options: TaskOptions) -> None:
    """An option that the task would ignore is a sign that it is not the task that was meant."""
    owners: dict[str, list[str]] = {"class_weights": ["classify"], "warm_start": ["classify"]}
    owners["label_map"] = owners["classes"] = ["classify", "multilabel", "tag"]
    for other, kind in KINDS.items():
        for option in kind.saved:
            owners.setdefault(option, []).append(other)
    for option, tasks in owners.items():
        value = getattr(options, option, None)
        if name not in tasks and value is not False and value not in (None, (), "none"):
            raise UserError(
                f"{flag(option)} is for {' and '.join(tasks)}, but the task here is {name}. "
                "Leave it out, or choose another --task."
            )
