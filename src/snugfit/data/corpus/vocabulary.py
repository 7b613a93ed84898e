"""Training a tokenizer on a bounded sample of the text."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from snugfit.core.errors import UserError, first_line
from snugfit.data.corpus.worker import documents_of
from snugfit.data.files.text_file import TextFile
from snugfit.data.raw.blocks import Reading, open_raw

SAMPLE_BYTES = 1 << 26
_ROLES = "pad_token", "unk_token", "cls_token", "sep_token", "mask_token"
_BRACKETED = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"
_ANGLED = "<pad>", "<unk>", "<s>", "</s>", "<mask>"


def sample_text(files: Sequence[TextFile], reading: Reading) -> list[str]:
    """Sample the start of each file, or of evenly spaced files if there are many."""
    # A block is the least that can be read, so large files cannot all have a turn.
    cost = sum(min(file.size, SAMPLE_BYTES // 32) for file in files)
    chosen = files[:: max(1, math.floor(cost / SAMPLE_BYTES))]
    sample: list[str] = []
    left = SAMPLE_BYTES
    for index, file in enumerate(sorted(chosen, key=lambda file: file.size)):
        share, taken = left // (len(chosen) - index), 0
        with suppress(UserError):  # named, with the rest of the failures, when it is read in full
            for text in _documents(file, reading):
                sample.append(text.decode())
                taken += len(text)
                if taken >= share:
                    break
        if (left := left - taken) <= 0:
            break
    if not sample:
        for _ in _documents(files[0], reading):  # to raise its error
            pass
        raise UserError(f"{files[0].name} holds no text to learn a vocabulary from. Check it.")
    return sample


def _documents(file: TextFile, reading: Reading) -> Iterator[bytes]:
    for block, _ in open_raw(file, reading).blocks:
        yield from documents_of(block)[0]


def train_tokenizer(
    sample: list[str], kind: str, size: int, lowercase: bool
) -> tuple[Any, dict[str, str]]:
    """Train a tokenizer of at most about `size` tokens. Also return its special tokens by role."""
    train = {"wordpiece": _wordpiece, "bpe": _bpe, "unigram": _unigram}[kind]
    tokenizer = train(sample, size, lowercase)
    special = _BRACKETED if kind == "wordpiece" else _ANGLED
    tokenizer.add_special_tokens(list(special))
    _, _, start, end, _ = special
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{start} $A {end}",
        pair=f"{start} $A {end} $B:1 {end}:1",
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in (start, end)],
    )
    return tokenizer, dict(zip(_ROLES, special, strict=True))


def _wordpiece(sample: list[str], size: int, lowercase: bool) -> Any:
    def assemble(vocabulary: dict[str, int] | None) -> Any:
        tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        return tokenizer

    def learn(size: int, first: list[str], alphabet: list[str], letters: int) -> dict[str, int]:
        trainer = trainers.WordPieceTrainer(
            vocab_size=size,
            special_tokens=first,
            initial_alphabet=alphabet,
            limit_alphabet=letters,
            show_progress=False,
        )
        tokenizer = assemble(None)
        tokenizer.train_from_iterator(sample, trainer)
        return tokenizer.get_vocab()

    # The trainer picks and numbers single letters in an order that changes from run to run, and
    # breaks ties by those numbers. Given them in order, it always learns the same vocabulary.
    normalizer = assemble(None).normalizer
    counts = Counter[str]()
    for letter, count in Counter(chain.from_iterable(sample)).items():
        for plain in "".join(normalizer.normalize_str(letter).split()):
            counts[plain] += count
    alphabet = sorted(sorted(counts, key=lambda letter: (-counts[letter], letter))[: size // 4])
    singles = sorted(learn(0, [], alphabet, len(alphabet)))
    return assemble(learn(size, [*_BRACKETED, *singles], alphabet, len(alphabet)))


def _bpe(sample: list[str], size: int, lowercase: bool) -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = _normalizer(normalizers.NFC(), lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(_ANGLED),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sample, trainer)
    return tokenizer


def _unigram(sample: list[str], size: int, lowercase: bool) -> Any:
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.normalizer = _normalizer(normalizers.NFKC(), lowercase)
    stages = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(stages)
    tokenizer.decoder = decoders.Metaspace()
    trainer = trainers.UnigramTrainer(
        vocab_size=size, special_tokens=list(_ANGLED), unk_token="<unk>", show_progress=False
    )
    try:
        tokenizer.train_from_iterator(sample, trainer)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(
            f"Cannot learn {size:,} Unigram tokens from this text: {first_line(error)}.\n"
            "Every character needs one, so raise --vocab-size."
        ) from error
    return tokenizer


def _normalizer(form: Any, lowercase: bool) -> Any:
    return normalizers.Sequence([form, normalizers.Lowercase()]) if lowercase else form
