"""BERT's masking. A row's masks depend only on its key, whatever batch it is in."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Examples, Indices, Ragged, offsets_of, positions_in
from snugfit.core.seeds import Keys, draw, shuffled_within_rows
from snugfit.tasks.pretraining.vocabulary import Vocabulary


@dataclass(frozen=True)
class Masking:
    vocabulary: Vocabulary
    rate: float = 0.15
    whole_word: bool = False
    most: int | None = None  # the limit on masked tokens in a row

    def apply(self, examples: Examples, keys: Keys) -> Examples:
        """Mask some "tokens", and add their "positions" and the original ids as "targets".

        Of those chosen, 80% become the mask, 10% a random token, and 10% stay.
        """
        tokens = examples["tokens"]
        places = np.flatnonzero(self._choose(tokens, keys))
        offsets = np.searchsorted(places, tokens.offsets)
        counts, targets = np.diff(offsets), tokens.values[places]
        action = draw(keys, "fate", counts) % 10
        others = draw(keys, "other", counts) % len(self.vocabulary)
        masked = tokens.values.copy()
        masked[places] = np.where(action == 8, others, targets)
        masked[places[action < 8]] = self.vocabulary.mask
        positions = (places - np.repeat(tokens.offsets[:-1], counts)).astype(np.int32)
        changed = {
            "tokens": Ragged(masked, tokens.offsets),
            "positions": Ragged(positions, offsets),
            "targets": Ragged(targets, offsets),
        }
        return Examples(examples.columns | changed)

    def _choose(self, tokens: Ragged, keys: Keys) -> NDArray[np.bool_]:
        wanted = np.clip(np.round(self.rate * tokens.lengths), 1, self.most).astype(np.int64)
        text = ~self.vocabulary.is_special[tokens.values]
        if not self.whole_word:
            return _pick(tokens.offsets, text, text, wanted, keys)
        opens = self.vocabulary.starts_word[tokens.values] | (positions_in(tokens.offsets) == 0)
        opens[1:] |= ~text[:-1]
        chosen = _pick(tokens.offsets, text, text & opens, wanted, keys)
        # A row whose words are all too long, as in a script without spaces, gives single tokens.
        bare = np.diff(offsets_of(chosen)[tokens.offsets]) == 0
        if bare.any():
            chosen |= _pick(tokens.offsets, text, text, wanted * bare, keys)
        return chosen


def _pick(
    rows: Indices, text: NDArray[np.bool_], opens: NDArray[np.bool_], wanted: Indices, keys: Keys
) -> NDArray[np.bool_]:
    """Choose each row's groups of tokens in random order, skipping any that would exceed `wanted`.

    `rows` are offsets into `text`, the tokens that may be chosen, and `opens` those of them that
    start a group.
    """
    group_of = np.cumsum(opens)[text] - 1
    sizes = np.bincount(group_of)
    counts = np.diff(offsets_of(opens)[rows])
    waiting = shuffled_within_rows(keys, "choice", counts)
    row_of = np.repeat(np.arange(len(counts)), counts)
    taken, left = np.zeros(len(sizes), bool), wanted.copy()
    # Each turn takes groups up to the first that is too large, as it then always will be.
    while len(waiting := waiting[sizes[waiting] <= left[row_of[waiting]]]):
        row, ends = row_of[waiting], offsets_of(sizes[waiting])
        fits = ends[1:] - ends[np.searchsorted(row, row)] <= left[row]
        taken[waiting[fits]] = True
        np.subtract.at(left, row[fits], sizes[waiting[fits]])
        waiting = waiting[~fits]
    chosen = np.zeros(len(text), bool)
    chosen[text] = taken[group_of]
    return chosen
