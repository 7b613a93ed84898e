"""The verbalizer: the words that stand for each label at a pattern's mask."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from snugfit.core.errors import UserError, did_you_mean, listed, quoted
from snugfit.core.examples import Examples, Indices, Ragged, positions_in
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.fewshot.patterns import Pattern, Text, resolved, text_fields

Words = tuple[tuple[str, ...], ...]  # for each label
OTHER = "*"  # as a label's word: anything but the other label's
_MOST_TOKENS = 24  # of a word that comes from a row


def parse_words(
    entries: Sequence[str], labels: Sequence[str], meanings: Mapping[str, str] | None = None
) -> Words:
    """Parse LABEL=WORD[,WORD] entries. Every label needs one, and may be named by its meaning."""
    known = {meaning.casefold(): label for label, meaning in (meanings or {}).items()}
    known |= {label.casefold(): label for label in labels} | {label: label for label in labels}
    words: dict[str, list[str]] = {label: [] for label in labels}
    for entry in entries:
        name, _, given = (part.strip() for part in entry.rpartition("="))
        own = list(filter(None, map(str.strip, re.split(r",(?![^{]*\})", given))))
        if not name or not own or ("=" in name and name not in known):
            raise UserError(
                f"--verbalizer has {quoted(entry)}. Write a label, =, and its words, as in "
                "--verbalizer positive=good,great. Repeat the flag for each label."
            )
        if (label := known.get(name, known.get(name.casefold()))) is None:
            raise UserError(
                f"The verbalizer has the label {quoted(name)}, but the labels are {listed(labels)}."
                f"{did_you_mean(name, labels)} Fix it, or add the label with --labels."
            )
        words[label] += own
    if bare := [label for label in labels if not words[label]]:
        raise UserError(
            f"The verbalizer has no word for {listed(bare)}. Give every label one, or give none "
            "and let snugfit choose."
        )
    return tuple(tuple(dict.fromkeys(words[label])) for label in labels)


def label_phrases(label: str) -> tuple[str, ...]:
    """Split a label's name into words or phrases; none if it is a code such as 3, B or LABEL_0."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|[_\W]*_[_\W]*|(?<=\w)[-.](?=\w)", " ", label)
    phrases = [" ".join(phrase.split()) for phrase in re.split(r"[/&|,;]", spaced)]
    code = re.compile(r"((label|class|category|type|group|cat|lbl)\W*)?[a-z]?[\W\d]*", re.I)
    return tuple(phrase for phrase in phrases if not code.fullmatch(phrase))


@dataclass(frozen=True)
class Verbalizer:
    """All the labels' words in one list.

    Attributes:
        owners: The label of each word.
        ids: The tokens of each word; none for one such as "{choice1}", which comes from the row.
        other: Which of them is `OTHER`. It is listed as the word that it excludes.
    """

    pattern: Pattern
    words: tuple[str, ...]
    owners: tuple[int, ...]
    ids: tuple[tuple[int, ...], ...]
    other: int | None

    @classmethod
    def of(
        cls, pattern: Pattern, words: Words, labels: Sequence[str], tokenizer: Tokenizer
    ) -> Self:
        """Tokenize the words, and refuse any that the model does not know or cannot tell apart."""
        flat = [word for own in words for word in own]
        owners = [label for label, own in enumerate(words) for _ in own]
        other = flat.index(OTHER) if OTHER in flat else None
        if other is not None and (len(flat) != 2 or flat[0] == flat[1]):
            raise UserError(
                f"The word {OTHER} means anything but the other label's word. Use it only with two "
                "labels, and one word for the other."
            )
        flat = flat if other is None else [flat[1 - other]] * 2
        encoded = tokenizer.encode_phrases(flat, pattern.has_space_before_mask)
        ids = [() if text_fields(w) else tuple(e) for w, e in zip(flat, encoded, strict=True)]
        special, seen = set(tokenizer.hf_tokenizer.all_special_ids), dict[object, tuple[str, int]]()
        for word, owner, tokens in zip(flat, owners, ids, strict=True):
            resolved(word, pattern.columns)
            if not text_fields(word) and (not tokens or special & set(tokens)):
                raise UserError(
                    f"The model has no tokens for {quoted(word)}, the word for the label "
                    f"{quoted(labels[owner])}. Choose another with --verbalizer."
                )
            rival, rivals_owner = seen.setdefault(tokens or word, (word, owner))
            if rivals_owner != owner and other is None:
                raise UserError(
                    f"To the model, {quoted(rival)} for the label {quoted(labels[rivals_owner])} "
                    f"and {quoted(word)} for {quoted(labels[owner])} are the same. Give each label "
                    "words of its own with --verbalizer."
                )
        return cls(pattern, tuple(flat), tuple(owners), tuple(ids), other)

    @property
    def is_one_token(self) -> bool:
        return self.other is None and all(len(tokens) == 1 for tokens in self.ids)

    @property
    def is_fixed(self) -> bool:
        return all(self.ids)

    @property
    def means(self) -> np.ndarray:
        """The matrix, [words, labels], that averages the words' scores for each label."""
        is_own = np.eye(max(self.owners) + 1, dtype=np.float32)[list(self.owners)]
        return is_own / is_own.sum(0)

    def encode(self, rows: Sequence[tuple[str, ...]], tokenizer: Tokenizer) -> Examples:
        """Encode the filled patterns. Add "words" and "word_sizes" unless the words are fixed."""
        if self.is_fixed:
            return self.pattern.encode(rows, tokenizer, np.full(len(rows), max(map(len, self.ids))))
        words = [resolved(word, self.pattern.columns) for word in self.words]
        phrases = [
            "".join(part.of(texts) if isinstance(part, Text) else str(part) for part in parts)
            for texts in rows
            for parts in words
        ]
        whole = tokenizer.encode_phrases(phrases, self.pattern.has_space_before_mask)
        unknown = [tokenizer.hf_tokenizer.unk_token_id or 0]
        ids = Ragged.from_rows([each[:_MOST_TOKENS] or unknown for each in whole], np.int32)
        sizes = ids.lengths.astype(np.int32)
        examples = self.pattern.encode(rows, tokenizer, sizes.reshape(len(rows), -1).max(1))
        is_long = np.array([len(each) > _MOST_TOKENS for each in whole]).reshape(len(rows), -1)
        own = {
            "words": Ragged(ids.values, np.ascontiguousarray(ids.offsets[:: len(words)])),
            "word_sizes": Ragged(sizes, np.arange(len(rows) + 1) * len(words)),
            "cut": Ragged.from_scalars(examples["cut"].values | is_long.any(1)),
        }
        return Examples(examples.columns | own)

    def table(self, examples: Examples) -> tuple[Indices, Indices]:
        """Return the words' zero-padded ids, [rows, words, longest], and sizes, [rows, words]."""
        if self.is_fixed:
            fixed = Ragged.from_rows(self.ids, np.int64)
            values, sizes = np.tile(fixed.values, len(examples)), fixed.lengths
            sizes = np.tile(sizes, len(examples))
        else:
            values, sizes = examples["words"].values, examples["word_sizes"].values.astype(np.int64)
        ids = np.zeros((len(sizes), sizes.max(initial=1)), np.int64)
        ids[np.arange(ids.shape[1]) < sizes[:, None]] = values
        shape = len(examples), len(self.words)
        return ids.reshape(*shape, ids.shape[1]), sizes.reshape(shape)


def fill_mask(examples: Examples, fills: Ragged) -> Examples:
    """Replace each row's mask by its tokens in `fills`, and add their "positions"."""
    tokens, slots, sizes = examples["tokens"], examples["slot"].values, fills.lengths
    repeats = np.ones(len(tokens.values), np.int64)
    repeats[tokens.offsets[:-1] + slots] = sizes
    offsets = tokens.offsets + fills.offsets - np.arange(len(examples) + 1)
    positions = np.repeat(slots, sizes) + positions_in(fills.offsets)
    columns = {
        name: Ragged(np.repeat(examples[name].values, repeats), offsets)
        for name in examples.columns.keys() & {"tokens", "segments"}
    }
    columns["tokens"].values[np.repeat(offsets[:-1], sizes) + positions] = fills.values
    return Examples(examples.columns | columns | {"positions": Ragged(positions, fills.offsets)})
