"""T5's span corruption (Raffel et al. 2020). A row's spans follow from its key alone."""

from dataclasses import dataclass

import numpy as np

from snugfit.core.examples import Examples, Indices, Ragged, offsets_of, positions_in, side_by_side
from snugfit.core.seeds import Keys, shuffled_within_rows
from snugfit.tasks.pretraining.vocabulary import Vocabulary


@dataclass(frozen=True)
class Corruption:
    vocabulary: Vocabulary
    rate: float = 0.15
    span_length: float = 3.0

    def text_tokens(self, length: int) -> int:
        """Return the most tokens of text whose corrupted input is at most `length` long."""
        sizes = np.arange(1, int(length / (1 - self.rate)) + 4)
        masked, spans = self._amounts(sizes)
        too_long = sizes - masked + spans + self.vocabulary.frame_tokens > length
        return int(np.argmax(too_long)) if too_long.any() else len(sizes)

    def apply(self, texts: Ragged, keys: Keys) -> Examples:
        """Replace each span by a sentinel in "tokens", and list it after that in "targets"."""
        masked, spans = self._amounts(texts.lengths)
        kept_runs = _cut(texts.lengths - masked, spans, keys, "kept")
        masked_runs = _cut(masked, spans, keys, "hidden")
        # Kept and masked runs take turns, so every row ends with a masked one.
        runs = np.stack([kept_runs, masked_runs], 1).ravel()
        is_masked = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
        sentinels = np.array(self.vocabulary.sentinels)[positions_in(offsets_of(spans))]

        inputs = np.insert(texts.values[~is_masked], np.cumsum(kept_runs), sentinels)
        targets = np.insert(texts.values[is_masked], offsets_of(masked_runs)[:-1], sentinels)
        sources = self.vocabulary.frame(Ragged(inputs, offsets_of(texts.lengths - masked + spans)))
        answers, end = Ragged(targets, offsets_of(masked + spans)), (self.vocabulary.separator,)
        return Examples({"tokens": sources, "targets": side_by_side(answers, end)})

    def _amounts(self, lengths: Indices) -> tuple[Indices, Indices]:
        """Return how many tokens of each row are masked, and in how many spans."""
        masked = np.clip(np.round(self.rate * lengths), 1, np.maximum(lengths - 1, 1))
        most = np.clip(lengths - masked, 1, len(self.vocabulary.sentinels))
        spans = np.clip(np.round(masked / self.span_length), 1, most)
        return masked.astype(np.int64), spans.astype(np.int64)


def _cut(totals: Indices, parts: Indices, keys: Keys, purpose: str) -> Indices:
    """Split each total into `parts` random runs, and return their lengths row after row.

    Every split is equally likely. No run is empty, unless its total is 0.
    """
    gaps = np.maximum(totals - 1, 0)
    order = shuffled_within_rows(keys, purpose, gaps)
    chosen = np.sort(order[positions_in(offsets_of(gaps)) < np.repeat(parts - 1, gaps)])
    ends = offsets_of(totals)
    cuts = chosen + 1 + np.repeat(ends[:-1] - offsets_of(gaps)[:-1], parts - 1)
    return np.diff(np.sort(np.concatenate([ends, cuts])))
