"""A token store's tokenizer: choosing or training it, saving it, and comparing it with others."""

from collections.abc import Sequence
from typing import Any

from snugfit.core.cache import local_copy
from snugfit.core.console import log
from snugfit.core.errors import UserError, quoted
from snugfit.core.files import atomic_write
from snugfit.core.places import StoragePath
from snugfit.data.corpus.encoder import Rules
from snugfit.data.corpus.store import Corpus
from snugfit.data.corpus.vocabulary import sample_text, train_tokenizer
from snugfit.data.files.text_file import TextFile
from snugfit.data.raw.blocks import Reading
from snugfit.jobs.options import TextOptions
from snugfit.models.architectures import TOKENIZERS
from snugfit.models.hub import TOKENIZER_FOLDER, ModelFolder, locate
from snugfit.tasks.pretraining.vocabulary import separator_of

_PROBE = "The Café's  3,141 naïve WORDS,\nand Ünïcode: Привет 你好 ﬁ."


def check_tokenizer_options(options: TextOptions) -> None:
    if options.vocab_size and options.tokenizer:
        raise UserError(
            "--vocab-size trains a tokenizer, and --tokenizer names one. Pass only one."
        )
    if not options.vocab_size and (options.tokenizer_type or options.lowercase is not None):
        raise UserError("--tokenizer-type and --lowercase are for training one. Add --vocab-size.")


def open_tokenizer(folder: ModelFolder, config: Any = None) -> Any:
    """Load a tokenizer, and refuse one that cannot serve for pre-training."""
    from snugfit.models.loading import load_tokenizer  # importing torch takes seconds

    tokenizer = load_tokenizer(folder, config)
    if not tokenizer.is_fast or separator_of(tokenizer) is None:
        raise UserError(
            f"The tokenizer of {folder.name} is written in Python, or has no token that ends a "
            "text, so it cannot serve for pre-training. Use another, or --vocab-size."
        )
    return tokenizer


def saved_tokenizer(folder: StoragePath) -> ModelFolder | None:
    saved = folder / TOKENIZER_FOLDER
    is_whole = (saved / "tokenizer_config.json").is_file()
    return ModelFolder(str(folder), local_copy(saved)) if is_whole else None


def tokenizer_of(store: StoragePath) -> ModelFolder:
    if (saved := saved_tokenizer(store)) is None:
        raise UserError(f"The store {store} has lost its tokenizer folder. Copy it again.")
    return saved


def save_tokenizer(folder: StoragePath, tokenizer: Any) -> None:
    with atomic_write(folder / TOKENIZER_FOLDER) as aside:
        tokenizer.save_pretrained(aside)


def new_tokenizer(options: TextOptions, files: Sequence[TextFile], reading: Reading) -> Any:
    """Train or load the tokenizer of a new store."""
    if options.vocab_size:
        return _train(files, reading, options, options.vocab_size)
    if not options.tokenizer:
        log.info(f"Using the tokenizer of {TOKENIZERS['bert']}; --tokenizer names another.")
    return open_tokenizer(locate(options.tokenizer or TOKENIZERS["bert"], weights=False))


def own_tokenizer(store: StoragePath, named: str | None) -> Any:
    """Load an existing store's tokenizer. One that the user has `named` must agree with it."""
    tokenizer = open_tokenizer(tokenizer_of(store))
    if named:
        advice = "Leave --tokenizer out to add to it, or choose another --out."
        other = open_tokenizer(locate(named, weights=False))
        _check_same_tokens(tokenizer, other, store, named, advice)
    return tokenizer


def _train(files: Sequence[TextFile], reading: Reading, options: TextOptions, size: int) -> Any:
    from transformers import PreTrainedTokenizerFast

    kind = options.tokenizer_type or "wordpiece"
    lowercase = kind == "wordpiece" if options.lowercase is None else options.lowercase
    sample = sample_text(files, reading)
    log.info(
        f"Training a {'lower-case' if lowercase else 'cased'} {kind} tokenizer of {size:,} tokens "
        f"on {sum(map(len, sample)):,} characters"
    )
    backend, special = train_tokenizer(sample, kind, size, lowercase)
    if (made := backend.get_vocab_size()) != size:
        why = "this text gives no more" if made < size else "its alphabet alone needs that many"
        log.warning(f"The tokenizer has {made:,} tokens, since {why}.")
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **special)


def rules_of(tokenizer: Any) -> Rules:
    separator = separator_of(tokenizer)
    assert separator is not None
    return Rules(tokenizer.backend_tokenizer.to_str(), tokenizer.split_special_tokens, separator)


def check_store(corpus: Corpus, tokenizer: Any, folder: ModelFolder) -> None:
    """Refuse a store that is damaged, or that `tokenizer`, from `folder`, cannot read."""
    corpus.check_whole()
    if folder != (saved := tokenizer_of(corpus.folder)):
        advice = f"Prepare the text again with --tokenizer {folder.name}, into another --out."
        _check_same_tokens(open_tokenizer(saved), tokenizer, corpus.folder, folder.name, advice)


def _check_same_tokens(saved: Any, other: Any, store: StoragePath, name: str, advice: str) -> None:
    """Refuse `other` unless a store's ids mean the same to it. It may have more tokens."""
    ours, theirs = saved.get_vocab(), other.get_vocab()
    differing = sorted((id, token) for token, id in ours.items() if theirs.get(token) != id)
    # With words that it knows, since a small vocabulary may make nothing of the fixed ones.
    known = saved.decode(list(range(len(saved) // 2, len(saved)))[:100])
    probe = f"{_PROBE} {known} {known.upper()}"
    if differing:
        id, token = differing[0]
        there = f"number {theirs[token]:,}" if token in theirs else "unknown"
        sign = f"its token {id:,}, {quoted(token)}, is {there} there"
    elif saved.tokenize(probe) != other.tokenize(probe):
        sign = "they have the same tokens, but treat case, accents or spaces differently"
    else:
        return
    raise UserError(
        f"The store {store} was made with another tokenizer than that of {name}: {sign}.\n{advice}"
    )
