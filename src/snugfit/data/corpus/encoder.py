"""Encoding documents as tokens and sentence starts, tokenizing each distinct word only once."""

from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np

from snugfit.core.examples import Examples, Indices, Ragged, offsets_of
from snugfit.data.tokens.batching import in_batches
from snugfit.data.tokens.sentences import UNSPACED_STOPS, starts_sentence
from snugfit.data.tokens.tokenizer import raw_tokenizer
from snugfit.data.tokens.word_cache import WordCache
from snugfit.data.tokens.words import is_word_by_word, word_starts

_BATCH_BYTES = 1 << 17  # the library's result takes a hundred times the memory of its input


@dataclass(frozen=True)
class Rules:
    """All that another process needs to tokenize as a `transformers` tokenizer does."""

    backend: str  # the JSON of the `tokenizers` library
    split_special_tokens: bool
    separator: int  # the token that ends each document

    def build(self) -> Any:
        return raw_tokenizer(self.backend, self.split_special_tokens)


class Encoder:
    """A document encoder with the tokenizer's exact ids, faster if words can be cached."""

    def __init__(self, rules: Rules) -> None:
        self._tokenizer, self._separator = rules.build(), rules.separator
        self._by_word = is_word_by_word(self._tokenizer)
        size = max(self._tokenizer.get_vocab().values()) + 1
        self._dtype = np.uint16 if size <= 1 << 16 else np.uint32
        self._is_stop = np.zeros(size, bool)
        for stop in UNSPACED_STOPS:
            last = self._tokenizer.encode(stop, add_special_tokens=False).ids[-1:]
            self._is_stop[last] = self._tokenizer.decode(last).strip() == stop
        self._cache = WordCache(self._tokenizer if self._by_word else None)

    def encode(self, documents: list[bytes], by_line: bool = False) -> Examples:
        """Encode each document, which must be non-empty UTF-8, as one row.

        Its "tokens" end with the separator, and "sentences" are the places in them where one
        starts. `by_line` says that each line is one sentence.
        """
        text = np.frombuffer(b"".join(documents), np.uint8)
        edges = offsets_of(np.fromiter(map(len, documents), np.int64, len(documents)))
        starts = np.append(word_starts(text, edges[:-1]), len(text))
        first_words = np.searchsorted(starts, edges)
        slots = self._cache.look_up(text, starts)
        opens = starts_sentence(self._cache.marks[slots], first_words, by_line)

        if self._by_word:
            words = self._cache.tokens.take(slots)
            tokens = Ragged(words.values, words.offsets[first_words])
            sentences = words.offsets[:-1][opens]
        else:
            characters = offsets_of(text & 0xC0 != 0x80)  # how many come before each byte
            tokens, ends = self._encode_whole(documents, characters[edges])
            sentences = np.searchsorted(ends, characters[starts[:-1][opens]] + 1, side="right")
        return self._rows(tokens, sentences, by_line)

    def _rows(self, tokens: Ragged, sentences: Indices, by_line: bool) -> Examples:
        opens = np.zeros(len(tokens.values) + 1, bool)
        if not by_line:
            opens[1:] = self._is_stop[tokens.values]
        opens[sentences] = opens[tokens.offsets] = True
        sentences = np.flatnonzero(opens[:-1])
        firsts = np.searchsorted(sentences, tokens.offsets)
        within = sentences - np.repeat(tokens.offsets[:-1], np.diff(firsts))
        ids = np.insert(tokens.values.astype(self._dtype), tokens.offsets[1:], self._separator)
        separated = Ragged(ids, tokens.offsets + np.arange(len(tokens.offsets)))
        starts = Ragged(within.astype(np.uint32), firsts)
        return Examples({"tokens": separated, "sentences": starts})

    def _encode_whole(self, documents: list[bytes], edges: Indices) -> tuple[Ragged, Indices]:
        """Tokenize without the cache. Also return each token's end offset in the joined text."""
        ids, ends, lengths = array("I"), array("q"), []
        for batch in in_batches(documents, _BATCH_BYTES, len):
            texts = [document.decode() for document in batch]
            for encoding in self._tokenizer.encode_batch(texts, add_special_tokens=False):
                ids.extend(encoding.ids)
                ends.extend([end for _, end in encoding.offsets])
                lengths.append(len(encoding))
        offsets = offsets_of(np.array(lengths, np.int64))
        shifted = np.array(ends, np.int64) + np.repeat(edges[:-1], lengths)
        return Ragged(np.array(ids, np.uint32), offsets), np.maximum.accumulate(shifted)
