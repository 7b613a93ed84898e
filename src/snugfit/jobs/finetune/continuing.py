"""Starting from a fine-tuned model: whether its head is kept, and which classes it gains."""

from snugfit.core.console import log
from snugfit.core.errors import UserError, did_you_mean, listed
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.labels import find_labels, label_key
from snugfit.data.dataset.source import Source
from snugfit.data.dataset.survey import survey
from snugfit.jobs.inference.model_info import ModelInfo
from snugfit.jobs.options import TrainOptions
from snugfit.models.hub import ModelFolder
from snugfit.tasks.registry import TASKS

_FEWEST_ROWS = 3  # or else a label that is spelt nearly like one of the model's is taken for a slip


def kept_head(model: ModelFolder, task: str, options: TrainOptions) -> ModelInfo | None:
    """Check a model that the user named, and return its details if its head is kept."""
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
    trained = ModelInfo.read(model)
    fits = trained.task == rows.source.task and rows.labels in ((), trained.labels)
    return trained if fits and not options.new_head else None


def added_classes(source: Source, names: dict[str, str], model: ModelInfo) -> tuple[str, ...]:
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
