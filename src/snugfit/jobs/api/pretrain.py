"""`snugfit pretrain`."""

from functools import partial
from typing import Any

from snugfit.core.errors import UserError
from snugfit.data.files.finding import Data
from snugfit.jobs.keywords import takes
from snugfit.jobs.options import PretrainOptions
from snugfit.jobs.parsing import PathLike, parse_with_eval, with_config
from snugfit.jobs.preparation.tokenizers import check_tokenizer_options
from snugfit.jobs.pretrain import job
from snugfit.jobs.pretrain.phases import phase_options
from snugfit.jobs.results import TrainResult
from snugfit.jobs.training.launching import with_launcher
from snugfit.launch.launcher import OnLog


@takes(PretrainOptions)
def pretrain(
    data: Data,
    out: PathLike,
    *,
    eval: Data | None = None,
    config: PathLike | None = None,
    on_log: OnLog | None = None,
    **options: Any,
) -> TrainResult:
    """Pre-train a model, and save it in `out` as a stock Hugging Face model.

    The same call resumes an unfinished run, and returns the result of a finished one.

    Args:
        data: A token store; raw text in any form that `prepare` takes; or HDF5 or LDDL shards.
        eval: A store or raw text to validate on. Without it, part of `data` is held out.
        config: A TOML file of options, or the name of a recipe that comes with snugfit.
        on_log: Called in this process with each line of metrics.jsonl, as a dict.
        options: The flags of `snugfit pretrain`. Either `model` or `arch` is needed.

    Raises:
        UserError: For anything that the caller can put right.
    """
    given = with_config({"eval": eval, **options}, config)
    settings, eval = parse_with_eval(PretrainOptions, given, None)
    _check(settings)
    run = partial(job.run, data, eval, out, settings, given.keys(), on_log)
    return with_launcher(settings, job.work, run)


def _check(options: PretrainOptions) -> None:
    if (options.model is None) == (options.arch is None):
        raise UserError(
            "Pass either --model NAME, to continue a model, or --arch bert (or roberta, modernbert "
            "or t5) with --size, to start a new one."
        )
    if options.model and (options.size or options.vocab_size):
        raise UserError("A --model has its own size and tokenizer. Drop --size and --vocab-size.")
    if options.arch and not options.size:
        raise UserError("--arch needs a --size: tiny, mini, small, base or large.")
    check_tokenizer_options(options)
    phase_options(options)
