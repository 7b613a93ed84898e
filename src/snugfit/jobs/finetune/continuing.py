"""Starting from a fine-tuned model: whether its head is kept, and which classes it gains."""

from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import UserError, did_you_mean, listed
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.labels import find_labels, label_key
from snugfit.data.dataset.source import Source
from snugfit.data.dataset.survey import survey
from snugfit.jobs.finetune.rows import checked_rows, names_for
from snugfit.jobs.inference.model_info import ModelInfo
from snugfit.jobs.options import TrainOptions
from snugfit.models.hub import ModelFolder
from snugfit.models.starts import start_named
from snugfit.tasks.registry import TASKS

_FEWEST_ROWS = 3  # or else a label that is spelt nearly like one of the model's is taken for a slip


def rows_for(
    model: ModelFolder, source: Source, options: TrainOptions, earlier: dict[str, Any] | None
) -> tuple[ModelInfo | None, Labelled]:
    """Check the rows for a model that the user named, and return its details if its head stays."""
    continued = _kept_head(model, source.task, options)
    if not continued:
        return None, checked_rows(source, None, options)
    names = names_for(source, survey(source), options, continued)
    has_others = set(map(label_key, names.values())) - set(map(label_key, continued.labels))
    # One of our starts is named for what it knows. Older runs read numbers as its labels' ids.
    if has_others and start_named(model.name) and (earlier is None or "auto" in earlier):
        log.info(f"The head of {model.name} has other labels, so it gets a new one.")
        return None, checked_rows(source, None, options)
    labels = continued.labels + _added_classes(source, names, continued)
    advice = "Fix the label, or pass --new-head to learn the labels of this data instead."
    whose = f"those of {model.name}"
    return continued, checked_rows(source, labels, options, whose, advice, continued)


def _kept_head(model: ModelFolder, task: str, options: TrainOptions) -> ModelInfo | None:
    _check_decoder(model, task)
    trained = ModelInfo.read(model)
    if options.new_head or trained.task is None or trained.is_cloze:
        return None
    if trained.task != task:
        log.info(f"The head of {model.name} is for {trained.task}, so it gets a new one.")
    return trained if trained.task == task else None


def kept_by_auto(model: ModelFolder, rows: Labelled, options: TrainOptions) -> ModelInfo | None:
    """Return a start's details if its head fits the rows as it is, as one for answers does."""
    _check_decoder(model, rows.source.task)
    trained, task = ModelInfo.read(model), rows.source.task
    if task == "embed":  # which has no head to replace
        return trained.for_search(task)
    if (trained.task, task) == ("regress", "rank"):
        trained = trained.for_search(task)
    fits = trained.task == task and rows.labels in ((), trained.labels) and not trained.is_cloze
    return trained if fits and not options.new_head else None


def _added_classes(source: Source, names: dict[str, str], model: ModelInfo) -> tuple[str, ...]:
    """Return the classes that the data adds to the model's; none if that cannot be what is meant.

    Args:
        names: The data's labels, each with its name after any renaming.
    """
    known = {label_key(label) for label in model.labels}
    counts = survey(source).counts
    unknown = {spelling: name for spelling, name in names.items() if label_key(name) not in known}
    if source.schema.label != "class" or not unknown:
        return ()
    if len(unknown) == len(names):  # another job, unless the file is laid out like the model's own
        are_numbers = {all(map(str.isdigit, side)) for side in (known, map(label_key, unknown))}
        if source.columns != model.columns or len(are_numbers) > 1:
            return ()
    if any(counts[s] < _FEWEST_ROWS and did_you_mean(n, model.labels) for s, n in unknown.items()):
        return ()
    labels = find_labels(source, survey(source), names, also=model.labels)
    added = tuple(label for label in labels if label_key(label) not in known)
    log.warning(
        f"Adding {listed(added)} to the {len(known):,} classes of {model.folder.name}. To learn "
        "only the labels of this data, pass --new-head."
    )
    return added


def _check_decoder(model: ModelFolder, task: str) -> None:
    if TASKS[task].generates and not model.config().get("is_encoder_decoder"):
        raise UserError(
            f"{model.name} has no decoder, so it cannot write texts. Use a model such as "
            "google-t5/t5-small, or another --task."
        )
