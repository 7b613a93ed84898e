"""The table of fine-tuning tasks. How their rows are read is in `data/schema/task_schemas.py`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snugfit.core.errors import UserError, flag
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.distil import Distil, DistilLabels, DistilRank, DistilValues, Student
from snugfit.tasks.supervised.distil_tags import DistilTags
from snugfit.tasks.supervised.distil_vectors import DistilVectors
from snugfit.tasks.supervised.embed import Embed
from snugfit.tasks.supervised.multilabel import Multilabel
from snugfit.tasks.supervised.qa import QuestionAnswering
from snugfit.tasks.supervised.rank import Rank
from snugfit.tasks.supervised.regress import Regress
from snugfit.tasks.supervised.seq2seq import Seq2Seq
from snugfit.tasks.supervised.tag import Tag
from snugfit.tasks.task import Supervised


@dataclass(frozen=True)
class TaskInfo:
    """A task's class, and the defaults that the commands take from it.

    Attributes:
        head: A key of `models.loading.HEADS`.
        summary: Opens the log line that says what was understood.
        options: Those that it takes besides its `saved` fields, and that some other task refuses.
        window: The default length, for a task that cuts long texts into windows of a fixed size.
        small_batches: Whether a row has so many targets that 16 rows make a steady batch.
        generates: Whether it writes text. It is then scored against all of an input's
            references at once.
    """

    kind: type[Supervised]
    head: str
    summary: str
    options: tuple[str, ...] = ()
    window: int | None = None
    small_batches: bool = False
    generates: bool = False


_NAMING = "label_map", "classes"
_ANSWERING = "top_k", "min_score", "min_accuracy", "off_topic"
TASKS = {
    "classify": TaskInfo(
        Classify,
        "classify",
        "Classifying into {labels}",
        ("class_weights", "warm_start", *_NAMING, *_ANSWERING),
    ),
    "multilabel": TaskInfo(Multilabel, "multilabel", "Choosing any of {labels}", _NAMING),
    "regress": TaskInfo(Regress, "regress", "Predicting a number"),
    "tag": TaskInfo(Tag, "tag", "Tagging words with {labels}", _NAMING, small_batches=True),
    # Published SQuAD models have windows of 384 tokens.
    "qa": TaskInfo(
        QuestionAnswering, "qa", "Finding answers in contexts", window=384, small_batches=True
    ),
    "seq2seq": TaskInfo(
        Seq2Seq,
        "seq2seq",
        "Writing a text for each input",
        small_batches=True,
        generates=True,
    ),
    "embed": TaskInfo(
        Embed,
        "embed",
        "Embedding texts for search",
        ("hard_negatives", "corpus", "corpus_text", "top_k", "rerank"),
    ),
    "rank": TaskInfo(Rank, "regress", "Scoring passages for queries", ("hard_negatives",)),
}
STUDENTS: dict[str, type[Student]] = {
    kind.name: kind
    for kind in (Distil, DistilLabels, DistilValues, DistilTags, DistilVectors, DistilRank)
}


def new_task(name: str, labels: tuple[str, ...], config: Any) -> Supervised:
    """Return a task with its default settings, for a model with this `transformers` config."""
    return TASKS[name].kind.create(labels, config)


def refuse_foreign_options(name: str, options: Mapping[str, Any]) -> None:
    """Refuse an option that the task would ignore: a sign that another task was meant."""
    owners: dict[str, list[str]] = {}
    for other, info in TASKS.items():
        for option in (*info.options, *info.kind.saved):
            owners.setdefault(option, []).append(other)
    for option, tasks in owners.items():
        value = options.get(option)
        if name not in tasks and value is not False and value not in (None, (), "none"):
            raise UserError(
                f"{flag(option)} is for {' and '.join(tasks)}, but the task here is {name}. "
                "Leave it out, or choose another --task."
            )
