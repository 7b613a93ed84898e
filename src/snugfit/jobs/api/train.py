"""`snugfit train`."""

from functools import partial
from typing import Any

from snugfit.data.files.finding import Data
from snugfit.jobs.distil import job as distil
from snugfit.jobs.finetune import job as finetune
from snugfit.jobs.keywords import takes
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.parsing import PathLike, parse_training
from snugfit.jobs.results import FinetuneResult
from snugfit.jobs.training.launching import with_launcher
from snugfit.launch.launcher import OnLog


@takes(TrainOptions)
def train(
    data: Data,
    out: PathLike,
    *,
    eval: Data | None = None,
    unlabeled: Data | None = None,
    config: PathLike | None = None,
    on_log: OnLog | None = None,
    **options: Any,
) -> FinetuneResult:
    """Fine-tune for the task that the data poses, and save a stock Hugging Face model in `out`.

    The same call resumes an unfinished run, and returns the result of a finished one.

    Args:
        data: A path, glob, folder, URL or name such as "glue:cola"; a list of those; a list of
            dicts; a DataFrame; or a `datasets.Dataset`.
        eval: Validation data, in any of those forms. Without it, a folder's dev file is used, or
            else part of `data` is held out.
        unlabeled: More texts for a `teacher` to label: in any of those forms, as a list, as a text
            on each line, or as a token store.
        config: A TOML file of options.
        on_log: Called in this process with each line of metrics.jsonl, as a dict.
        options: The flags of `snugfit train`, such as `batch_size=16` or `warm_start=False`.

    Raises:
        UserError: For anything that the caller can put right.
    """
    given = {"eval": eval, "unlabeled": unlabeled, **options}
    settings, unlabeled, eval = parse_training(given, config)
    if settings.teacher is None:
        run = partial(finetune.run, data, eval, out, settings, on_log)
        return with_launcher(settings, finetune.work, run)
    run = partial(distil.run, data, unlabeled, eval, out, settings, on_log)
    return with_launcher(settings, distil.work, run)
