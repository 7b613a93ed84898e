"""`snugfit pretrain`: checks all that can be checked quickly, then hands over to its workers."""

from typing import Any

from snugfit.core.errors import UserError
from snugfit.core.files import out_folder
from snugfit.data.corpus.store import MANIFEST, Corpus
from snugfit.data.files.finding import Data
from snugfit.jobs.options import PretrainOptions
from snugfit.jobs.parsing import PathLike, parse_with_eval
from snugfit.jobs.preparation.pretrain_data import find_text
from snugfit.jobs.preparation.tokenizers import check_tokenizer_options
from snugfit.jobs.pretrain.phases import phase_options
from snugfit.jobs.results import TrainResult
from snugfit.jobs.run_folder import RunFolder
from snugfit.jobs.training.launching import Handover, require_in_view, with_crew
from snugfit.launch.launcher import Crew, OnLog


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
    settings, eval = parse_with_eval(PretrainOptions, {"eval": eval, **options}, config)
    _check(settings)
    return with_crew(settings, lambda crew, each: _pretrain(crew, data, out, eval, each, on_log))


def _pretrain(
    crew: Crew,
    data: Data,
    out: PathLike,
    eval: Data | None,
    options: PretrainOptions,
    on_log: OnLog | None,
) -> TrainResult:
    folder = RunFolder(out_folder(out))
    source = find_text(data, skipping=folder.path)
    held = None if eval is None else find_text(eval, skipping=folder.path)
    stores = [each.folder for each in (source, held) if isinstance(each, Corpus)]
    require_in_view(crew, folder.path, *(store / MANIFEST for store in stores))
    model = folder.starting_model(options.model, options) if options.model else None

    # Importing torch takes seconds.
    from snugfit.jobs.pretrain.inputs import check_inputs
    from snugfit.jobs.pretrain.spec import write_order
    from snugfit.jobs.training.setup import check_device

    check_device(options)
    inputs = check_inputs(source, held, model, options)
    with folder.locked():
        if folder.resumes(options, inputs.fingerprints) and folder.result is not None:
            return folder.result
        handover = Handover(crew, folder.path)
        return handover.run(write_order(inputs, options, folder, handover, stores), on_log)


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
