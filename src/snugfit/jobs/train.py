"""`snugfit train`: checks all that can be checked quickly, then hands over to `fine_tune`."""

from typing import Any

from snugfit.core.files import local_folder
from snugfit.data.tables import Data
from snugfit.jobs.inputs import check_inputs
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.parsing import PathLike, parse_with_eval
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
    """Fine-tune for the task that the data poses, and save a stock Hugging Face model in `out`.

    The same call resumes an unfinished run, and returns the result of a finished one.

    Args:
        data: A path, glob, folder, URL or name such as "glue:cola"; a list of those; a list of
            dicts; a DataFrame; or a `datasets.Dataset`.
        eval: Validation data, in any of those forms. Without it, a folder's dev file is used, or
            else part of `data` is held out.
        config: A TOML file of options.
        options: The flags of `snugfit train`, such as `batch_size=16` or `warm_start=False`.

    Raises:
        UserError: For anything that the caller can put right.
    """
    settings, eval = parse_with_eval(TrainOptions, {"eval": eval, **options}, config)
    folder = RunFolder(local_folder(out))
    inputs = check_inputs(data, eval, settings, folder)

    with folder.locked():
        resuming = folder.resumes(settings, inputs.fingerprints)
        if resuming and folder.result is not None:
            return folder.result
        from snugfit.jobs.fine_tune import fine_tune  # importing torch takes seconds

        return fine_tune(inputs, settings, folder, resuming)
