"""A cache, of bounded size, of the tokens and sentence flags of frequent words."""

from itertools import compress, count, repeat
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from snugfit.core.examples import Indices, Ragged, offsets_of
from snugfit.data.tokens.arrow import to_numpy
from snugfit.data.tokens.batching import in_batches
from snugfit.data.tokens.sentences import flags_of

_CACHE_BYTES = 1 << 26
_ENTRY_BYTES = 130  # what Python spends on a cached word, besides its letters and tokens
_SEQUENCE_BYTES = 1 << 11  # new words go to the library this many at a time, which halves its cost


class WordCache:
    """A slot for each word, with its tokens and sentence flags; without a tokenizer, flags only.

    Attributes:
        tokens, marks: The token ids and the sentence flags of the word in each slot.
    """

    def __init__(self, tokenizer: Any, with_marks: bool = True) -> None:
        self._tokenizer, self._with_marks = tokenizer, with_marks
        self._slots: dict[bytes, int] = {}
        self.tokens = Ragged.from_rows([], np.uint32)
        self.marks = np.zeros(0, np.uint8)
        self._costs, self._uses = np.zeros((2, 0), np.int32)

    def look_up(self, text: NDArray[np.uint8], starts: Indices) -> Indices:
        """Return each word's slot, valid until the next call. Only distinct words reach Python."""
        if self._costs.sum() > _CACHE_BYTES:
            self._shrink()
        buffers = [None, pa.py_buffer(starts), pa.py_buffer(text)]
        every_word = pa.Array.from_buffers(pa.large_binary(), len(starts) - 1, buffers)
        coded = every_word.dictionary_encode()
        words = coded.dictionary.to_pylist()
        slots = np.fromiter(map(self._slots.get, words, repeat(-1)), np.int64, len(words))
        if len(new := np.flatnonzero(slots < 0)):
            slots[new] = len(self._slots) + np.arange(len(new))
            self._learn([words[index] for index in new.tolist()])
        self._uses[slots] += 1
        return slots[to_numpy(coded.indices)]

    def _learn(self, words: list[bytes]) -> None:
        self._slots.update(zip(words, count(len(self._slots))))
        marks: list[int] = []
        parts = [self.tokens]
        for encoded in in_batches(words, _SEQUENCE_BYTES, len):
            batch = [word.decode() for word in encoded]
            marks += map(flags_of, batch) if self._with_marks else [0] * len(batch)
            parts.append(self._encode(batch))
        self.tokens = Ragged.join(parts)
        self.marks = np.append(self.marks, np.array(marks, np.uint8))
        sizes = np.fromiter(map(len, words), np.int32, len(words))
        self._costs = np.append(self._costs, _ENTRY_BYTES + 3 * sizes)
        self._uses = np.append(self._uses, np.zeros_like(sizes))

    def _encode(self, words: list[str]) -> Ragged:
        if self._tokenizer is None:
            return Ragged(np.zeros(0, np.uint32), np.zeros(len(words) + 1, np.int64))
        encoding = self._tokenizer.encode(words, is_pretokenized=True, add_special_tokens=False)
        lengths = np.bincount(np.array(encoding.word_ids, np.int64), minlength=len(words))
        return Ragged(np.array(encoding.ids, np.uint32), offsets_of(lengths))

    def _shrink(self) -> None:
        """Keep the most used words, up to half the size limit, and halve their use counts."""
        order = np.argsort(-self._uses, kind="stable")
        keep = np.zeros(len(order), bool)
        keep[order[np.cumsum(self._costs[order]) <= _CACHE_BYTES // 2]] = True
        self._slots = dict(zip(compress(self._slots, keep.tolist()), count()))
        self.tokens = self.tokens.take(np.flatnonzero(keep))
        self.marks, self._costs = self.marks[keep], self._costs[keep]
        self._uses = self._uses[keep] // 2
