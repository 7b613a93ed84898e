"""`snugfit train`: checks all that can be checked quickly, then hands over to `fine_tune`."""

from pathlib import Path
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import UserError
from snugfit.data.tables import Data
from snugfit.jobs.inputs import check_inputs
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.parsing import PathLike, parse, with_config
from snugfit.jobs.results import TrainResult
from snugfit.jobs.run_folder import RunFolder


def train(
    data: Data,
    out: PathLike,
    *,
    eval: Data | None = None,
    config: PathLike | None = None,
    **options: Any,
) -> TrainResult:
    """Fine-tune a classifier, and save it in `out` as a stock Hugging Face model.

    The same call resumes an unfinished run, and returns the result of a finished one.

    Args:
        data: A path, glob, folder or URL; a list of those; a list of dicts; a DataFrame; or a
            `datasets.Dataset`.
        eval: Validation data, in any of those forms. Without it, part of `data` is held out.
        config: A TOML file of options.
        options: The flags of `snugfit train`, such as `batch_size=16` or `warm_start=False`.

    Raises:
        UserError: For anything that the caller can put right.
    """
    values = with_config({"eval": eval, **options}, config)
    eval = values.pop("eval", None)
    settings = parse(TrainOptions, values)
    if eval is not None and settings.eval_share:
        raise UserError("--eval and --eval-share both say what to validate on. Pass only one.")
    if "://" in str(out):
        raise UserError(f"--out must be a local folder, not {out}. Copy the result there after.")
    folder = RunFolder(Path(out).expanduser())
    earlier = folder.manifest if folder.holds_work() and not settings.overwrite else None
    inputs = check_inputs(data, eval, settings, folder.path, earlier)

    with folder.locked():
        resuming = folder.holds_work() and not settings.overwrite
        if resuming:
            folder.check_same(settings, inputs.fingerprints)
            if folder.result is not None:
                log.info(f"The run in {folder.path} has already finished.")
                return folder.result
        from snugfit.jobs.fine_tune import fine_tune  # importing torch takes seconds

        return fine_tune(inputs, settings, folder, resuming)
