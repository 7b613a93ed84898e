"""`snugfit fewshot`."""

from functools import partial
from typing import Any

from snugfit.data.files.finding import Data
from snugfit.jobs.fewshot import job
from snugfit.jobs.keywords import takes
from snugfit.jobs.options import FewshotOptions
from snugfit.jobs.parsing import PathLike, parse_with_eval, with_config
from snugfit.jobs.results import TrainResult
from snugfit.jobs.training.launching import with_launcher
from snugfit.launch.launcher import OnLog


@takes(FewshotOptions)
def fewshot(
    data: Data | None,
    out: PathLike,
    *,
    unlabeled: Data | None = None,
    eval: Data | None = None,
    config: PathLike | None = None,
    on_log: OnLog | None = None,
    **options: Any,
) -> TrainResult:
    """Make a classifier from a few labelled rows, and save a stock Hugging Face model in `out`.

    The same call resumes an unfinished run, and returns the result of a finished one.

    Args:
        data: The labelled rows, in any form that `train` takes; or None, given `labels`.
        unlabeled: The pool, in any of those forms, as a text on each line, or as a token store.
        eval: Rows to score the final model on. They decide nothing.
        config: A TOML file of options.
        on_log: Called in this process with each line of metrics.jsonl, as a dict.
        options: The flags of `snugfit fewshot`, such as `budget=2` or `labels=["sport", "art"]`.

    Raises:
        UserError: For anything that the caller can put right.
    """
    values = with_config({"unlabeled": unlabeled, "eval": eval, **options}, config)
    pool = values.pop("unlabeled", None)
    settings, eval = parse_with_eval(FewshotOptions, values, None)
    run = partial(job.run, data, pool, eval, out, settings, on_log)
    return with_launcher(settings, job.work, run)
