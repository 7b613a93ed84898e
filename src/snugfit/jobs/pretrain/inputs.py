"""The inputs of a pre-training run, and checks that model, tokenizer, objective and data agree."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import UserError, flag
from snugfit.core.files import fingerprint
from snugfit.data.corpus.store import Corpus
from snugfit.data.files.text_file import TextFile
from snugfit.data.instances.importing import by_length, instance_files
from snugfit.jobs.options import PretrainOptions, TextOptions
from snugfit.jobs.preparation import pretrain_data
from snugfit.jobs.preparation.pretrain_data import Instances, PretrainData, Source, Text, as_corpus
from snugfit.jobs.preparation.tokenizers import open_tokenizer, saved_tokenizer, tokenizer_of
from snugfit.jobs.pretrain.phases import phase_options
from snugfit.models.architectures import TOKENIZERS, describe
from snugfit.models.backbones import t5
from snugfit.models.backbones.families import PAIR_HEADS
from snugfit.models.config import position_limit
from snugfit.models.hub import ModelFolder, locate
from snugfit.models.loading import has_masked_lm, load_config, new_config
from snugfit.tasks.pretraining.objectives import Objective
from snugfit.tasks.pretraining.vocabulary import SENTINELS, Vocabulary

_SHORTEST = 8
_FOR_RAW_TEXT = "text", "header", "deduplicate", "vocab_size"


@dataclass(frozen=True)
class PretrainInputs:
    model: ModelFolder | None  # None to start anew
    config: Any
    tokenizer: Any
    tokenizer_folder: ModelFolder
    objective: Objective
    data: PretrainData
    fingerprints: dict[str, str | None]


def check_inputs(
    source: Source, held_out: Source | None, model: ModelFolder | None, options: PretrainOptions
) -> PretrainInputs:
    """Check and open the inputs. Raw text is tokenized only after all checks that can go first."""
    config = model and load_config(model)
    shards = [] if isinstance(source, Corpus) else instance_files(source)
    name = _objective(options, config.model_type if config else options.arch, bool(shards))
    lengths = [phase.max_length for phase in phase_options(options)]
    _check_lengths(lengths, config)
    if isinstance(source, Corpus) or shards:
        _refuse_text_options(options)
    if shards and held_out:
        raise UserError("Shards are validated on their own _test_ files. Leave --eval out.")

    folder = _tokenizer_folder(source, shards, model, options)
    if folder is None:  # --vocab-size
        assert not isinstance(source, Corpus)
        source = pretrain_data.prepared(source, options, None)
        folder = tokenizer_of(source.folder)
    tokenizer, objective = open_objective(name, folder, config, options)
    _check_special_tokens(objective, tokenizer, folder.name, framed=bool(shards))

    data: PretrainData
    eval_corpus = None
    if shards:
        data = Instances.imported(by_length(shards), tokenizer, lengths)
    else:
        # Any tokenizer has been trained by now, and the held-out text must share it.
        reading = TextOptions(format=options.format, text=options.text, header=options.header)
        eval_corpus = as_corpus(held_out, reading, tokenizer, folder) if held_out else None
        data = Text(as_corpus(source, options, tokenizer, folder), eval_corpus)
        if objective.has_pairs:
            _warn_of_poor_pairs(data.corpus)

    if config is None:
        longest = max(length or data.usual_length for length in lengths)
        config = config_from_scratch(options, tokenizer, objective, longest)
    fingerprints = {
        "data": data.fingerprint,
        "eval": eval_corpus.fingerprint if eval_corpus else None,
        "model": model.fingerprint() if model else None,
        "tokenizer": fingerprint(tokenizer.get_vocab()),
    }
    return PretrainInputs(model, config, tokenizer, folder, objective, data, fingerprints)


def open_objective(
    name: str, folder: ModelFolder, config: Any, options: PretrainOptions
) -> tuple[Any, Objective]:
    """Load the tokenizer in `folder`, and build the objective over its vocabulary."""
    tokenizer = open_tokenizer(folder, config)
    if options.arch:
        _fit_to_architecture(tokenizer, options.arch)
    amounts = options.mask_rate, options.whole_word, options.span_length
    return tokenizer, Objective(name, Vocabulary.of(tokenizer), *amounts)


def config_from_scratch(
    options: PretrainOptions, tokenizer: Any, objective: Objective, longest: int
) -> Any:
    assert options.arch
    assert options.size
    end = objective.vocabulary.separator
    return new_config(describe(options.arch, options.size, tokenizer, end, longest))


def _objective(options: PretrainOptions, kind: Any, paired: bool) -> str:
    if kind in t5.MODEL_TYPES:
        possible = ["span"]
    elif has_masked_lm(kind):
        possible = ["mlm", *["mlm+nsp", "mlm+sop"] * (kind in PAIR_HEADS)]
    else:
        raise UserError(
            f"{options.model} is a {kind} model. pretrain takes masked language models, such as "
            "BERT, RoBERTa and ModernBERT, and T5."
        )
    if paired:
        possible = [name for name in ("mlm+nsp", "mlm") if name in possible]
    if not possible:
        raise UserError("BERT's shards cannot train T5. Give it a token store, or the raw text.")
    if options.objective not in (None, *possible):
        raise UserError(
            f"--objective {options.objective} does not suit a {kind} model"
            f"{' on these shards' if paired else ''}. Choose {' or '.join(possible)}.\n"
            "The pair objectives need BERT's or ALBERT's pair head, and span is for T5."
        )
    if options.whole_word and possible == ["span"]:
        raise UserError("--whole-word is for masked LM, and T5 hides spans. Leave it out.")
    return options.objective or possible[0]


def _check_lengths(lengths: list[int | None], config: Any) -> None:
    limit = config and position_limit(config)
    for length in filter(None, lengths):
        if length < _SHORTEST or length > (limit or length):
            most = f" and at most {limit:,}" if limit else ""
            raise UserError(
                f"A length of {length} does not suit this model: it takes at least {_SHORTEST}"
                f"{most} tokens. Change --max-length or --phase."
            )


def _refuse_text_options(options: PretrainOptions) -> None:
    given = [flag(name) for name in _FOR_RAW_TEXT if getattr(options, name)]
    if given := given + ["--format"] * (options.format != "auto"):
        raise UserError(
            f"The data is already tokenized, so {' and '.join(given)} cannot apply. Leave that "
            "out, or give the raw text."
        )


def _tokenizer_folder(
    source: Source, shards: list[TextFile], model: ModelFolder | None, options: PretrainOptions
) -> ModelFolder | None:
    """Pick --tokenizer, else the model's, the data's or the architecture's; None to train one."""
    if options.tokenizer:
        return locate(options.tokenizer, weights=False)
    if model or options.vocab_size:
        return model
    if isinstance(source, Corpus):
        return tokenizer_of(source.folder)
    beside = saved_tokenizer(Path(shards[0].path).parent.parent) if shards else None
    usual = TOKENIZERS["bert" if shards else options.arch or "bert"]
    if beside is None:
        log.info(f"Using the tokenizer of {usual}; --tokenizer names another.")
    return beside or locate(usual, weights=False)


def _fit_to_architecture(tokenizer: Any, arch: str) -> None:
    """Adapt a tokenizer to `arch`. Tokens are only appended, so a store's ids stay valid."""
    if arch != "bert":
        names = [name for name in tokenizer.model_input_names if name != "token_type_ids"]
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
    if tokenizer.pad_token is None:
        tokenizer.add_special_tokens({"pad_token": "<pad>"})
    if arch == "t5" and SENTINELS[0] not in tokenizer.get_vocab():
        tokenizer.add_tokens(list(reversed(SENTINELS)), special_tokens=True)
        tokenizer.eos_token = tokenizer.sep_token or tokenizer.eos_token


def _check_special_tokens(objective: Objective, tokenizer: Any, name: str, framed: bool) -> None:
    vocabulary, lacking = objective.vocabulary, None
    if objective.name == "span":
        lacking = None if vocabulary.sentinels else f"sentinels, such as {SENTINELS[0]}"
    elif vocabulary.mask is None:
        lacking = "mask token"
    elif (framed or objective.has_pairs) and vocabulary.opening != (tokenizer.cls_token_id,):
        lacking = "token that opens a text"
    if lacking:
        raise UserError(
            f"The tokenizer of {name} has no {lacking}, which {objective.name} needs. Use one that "
            "was made for such a model, or train one with --vocab-size."
        )


def _warn_of_poor_pairs(corpus: Corpus) -> None:
    if corpus.sentences < 1.5 * corpus.documents or corpus.documents == 1:
        log.warning(
            f"The text has {corpus.sentences:,} sentences in {corpus.documents:,} documents, and "
            "a pair objective needs many documents of several. Check how prepare read it."
        )
