"""Starting from a fine-tuned model: whether its head is kept."""

from snugfit.core.console import log
from snugfit.core.errors import UserError
from snugfit.data.dataset.labelled import Labelled
from snugfit.jobs.inference.model_info import ModelInfo
from snugfit.jobs.options import TrainOptions
from snugfit.models.hub import ModelFolder
from snugfit.tasks.registry import TASKS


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


def _check_decoder(model: ModelFolder, task: str) -> None:
    if TASKS[task].generates and not model.config().get("is_encoder_decoder"):
        raise UserError(
            f"{model.name} has no decoder, so it cannot write texts. Use a model such as "
            "google-t5/t5-small, or another --task."
        )
