"""Fast tokenization of many rows, by encoding each distinct word once."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from snugfit.core.examples import Examples, Ragged, offsets_of, side_by_side
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.data.tokens.word_cache import WordCache
from snugfit.data.tokens.words import is_word_by_word, word_starts

_FEWEST_ROWS = 1024
_LONGEST_WORDS = 16  # bytes on average; beyond that, as in Chinese, they seldom come twice


class WordTokenizer(Tokenizer):
    """A `Tokenizer` with a word cache. It gives the same ids, but is not thread-safe."""

    def encode(self, rows: Sequence[tuple[str, ...]]) -> Examples:
        if len(rows) < _FEWEST_ROWS or max(map(len, rows)) > 1 or self._words is None:
            return super().encode(rows)
        if (bare := _by_words([text.encode() for (text,) in rows], self._words)) is None:
            return super().encode(rows)
        before, after = map(tuple, self.frame)
        tokens = side_by_side(before, bare, after)
        columns = {"tokens": tokens, "cut": Ragged.from_scalars(np.zeros(len(rows), np.uint8))}
        if self.has_segments:
            columns["segments"] = Ragged(np.zeros(len(tokens.values), np.uint8), tokens.offsets)
        if not len(long := np.flatnonzero(tokens.lengths > self.max_length)):
            return Examples(columns)
        order = np.arange(len(rows))
        order[long] = len(rows) + np.arange(len(long))
        cut = super().encode([rows[index] for index in long.tolist()])
        return Examples.join([Examples(columns), cut]).take(order)

    @cached_property
    def _words(self) -> WordCache | None:
        if self._uncut is None or not is_word_by_word(self._uncut):
            return None
        segments = super().encode([("a",)]).columns.get("segments")
        if segments is not None and segments.values.any():
            return None
        return WordCache(self._uncut, with_marks=False)


def _by_words(texts: list[bytes], cache: WordCache) -> Ragged | None:
    """Encode texts without special tokens. Return None where the cache would not pay."""
    text = np.frombuffer(b"".join(texts), np.uint8)
    edges = offsets_of(np.fromiter(map(len, texts), np.int64, len(texts)))
    starts = np.append(word_starts(text, edges[edges < len(text)]), len(text))
    if not 0 < len(text) <= _LONGEST_WORDS * len(starts):
        return None
    slots = cache.look_up(text, starts)
    words = cache.tokens.take(slots)
    return Ragged(words.values, words.offsets[np.searchsorted(starts, edges)])
