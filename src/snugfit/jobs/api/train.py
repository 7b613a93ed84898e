"""`snugfit train`: checks all that can be checked quickly, then hands over to its workers."""

from typing import Any

from snugfit.core.files import out_folder
from snugfit.data.files.finding import Data
from snugfit.jobs.finetune.inputs import check_inputs
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.parsing import PathLike, parse_with_eval
from snugfit.jobs.results import TrainResult
from snugfit.jobs.run_folder import RunFolder
from snugfit.jobs.training.launching import Handover, require_in_view, with_crew
from snugfit.launch.launcher import Crew, OnLog


def train(
    data: Data,
    out: PathLike,
    *,
    eval: Data | None = None,
    config: PathLike | None = None,
    on_log: OnLog | None = None,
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
        on_log: Called in this process with each line of metrics.jsonl, as a dict.
        options: The flags of `snugfit train`, such as `batch_size=16` or `warm_start=False`.

    Raises:
        UserError: For anything that the caller can put right.
    """
    settings, eval = parse_with_eval(TrainOptions, {"eval": eval, **options}, config)
    return with_crew(settings, lambda crew, each: train_with(crew, data, out, eval, each, on_log))


def train_with(
    crew: Crew,
    data: Data,
    out: PathLike,
    eval: Data | None,
    options: TrainOptions,
    on_log: OnLog | None,
) -> TrainResult:
    folder = RunFolder(out_folder(out))
    require_in_view(crew, folder.path)
    inputs = check_inputs(data, eval, options, folder)
    with folder.locked():
        if folder.resumes(options, inputs.fingerprints) and folder.result is not None:
            return folder.result
        handover = Handover(crew, folder.path)
        with inputs.audited():
            from snugfit.jobs.finetune.spec import write_order  # importing torch takes seconds

            order = write_order(inputs, options, folder, handover)
        return handover.run(order, on_log)
