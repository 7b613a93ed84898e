"""Pre-training objectives, which turn a corpus into numbered examples for any epoch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from snugfit.core.examples import Examples, Indices
from snugfit.core.seeds import Keys, row_keys
from snugfit.data.corpus.store import Corpus
from snugfit.data.corpus.windows import Spans, Windows
from snugfit.data.tokens.store import Store
from snugfit.tasks.pretraining.denoising import Denoising
from snugfit.tasks.pretraining.masking import Masking
from snugfit.tasks.pretraining.pairs import PAIR_FRAME_TOKENS, frame_pairs, split_windows
from snugfit.tasks.pretraining.spans import Corruption
from snugfit.tasks.pretraining.vocabulary import Vocabulary

_ROWS_AT_ONCE = 512  # so that a batch of 65,536 costs little more memory than its tokens


@dataclass(frozen=True)
class ExampleSource:
    """A map-style data set, whose examples are made on demand."""

    rows: int
    make: Callable[[Indices, Keys], Examples]  # from some rows' numbers, and a key for each
    lengths: Callable[[Indices], Indices] = np.ones_like  # in proportion; windows are all alike

    def take(self, rows: Indices, seed: int) -> Examples:
        """Make these rows. All that is random in a row follows from `seed` and its number."""
        parts = np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
        return Examples.join([self.make(part, row_keys(seed, part)) for part in parts])

    def chunks(self, part: int = 0, parts: int = 1) -> Iterator[Examples]:
        """Yield all rows, or one of `parts` equal parts, with the same masks in every run."""
        first, stop = (self.rows * n // parts for n in (part, part + 1))
        for start in range(first, stop, _ROWS_AT_ONCE):
            yield self.take(np.arange(start, min(start + _ROWS_AT_ONCE, stop)), seed=0)


@dataclass(frozen=True)
class Objective:
    name: str  # mlm, mlm+nsp, mlm+sop or span
    vocabulary: Vocabulary
    mask_rate: float = 0.15
    whole_word: bool = False
    span_length: float = 3.0

    @property
    def has_pairs(self) -> bool:
        return "+" in self.name

    def task(self, config: Any) -> Denoising:
        start = config.decoder_start_token_id if self.name == "span" else None
        return Denoising(self.vocabulary, start)

    def over(self, corpus: Corpus, spans: Spans, length: int) -> ExampleSource:
        """Make examples of up to `length` tokens, which cross documents at a separator."""
        vocabulary = self.vocabulary
        if self.name == "span":
            corruption = Corruption(vocabulary, self.mask_rate, self.span_length)
            windows = Windows(corpus, spans, corruption.text_tokens(length))
            return ExampleSource(
                len(windows), lambda rows, keys: corruption.apply(windows.take(rows), keys)
            )

        # Only a pair needs to start and end with sentences. Other rows are better off full.
        size = length - (PAIR_FRAME_TOKENS if self.has_pairs else vocabulary.frame_tokens)
        windows = Windows(corpus, spans, size, slack=min(size // 6, 32) * self.has_pairs)

        def make(rows: Indices, keys: Keys) -> Examples:
            if not self.has_pairs:
                return self._mask(Examples({"tokens": vocabulary.frame(windows.take(rows))}), keys)
            halves = split_windows(windows, rows, keys, swap=self.name == "mlm+sop")
            return self._mask(frame_pairs(vocabulary, *halves), keys)

        return ExampleSource(len(windows), make)

    def stored(self, store: Store, part: range) -> ExampleSource:
        """Serve the rows that another tool has paired, with its masks if it stored any."""
        unused = () if self.has_pairs else ("pair", "segments")

        def make(rows: Indices, keys: Keys) -> Examples:
            columns = store.take(part.start + rows).columns
            examples = Examples({name: columns[name] for name in columns if name not in unused})
            return examples if "targets" in columns else self._mask(examples, keys)

        return ExampleSource(
            len(part), make, lambda rows: store.take(part.start + rows)["tokens"].lengths
        )

    def _mask(self, examples: Examples, keys: Keys) -> Examples:
        return Masking(self.vocabulary, self.mask_rate, self.whole_word).apply(examples, keys)
