"""Splitting a window into two segments, for next-sentence and sentence-order prediction."""

import numpy as np

from snugfit.core.examples import Examples, Indices, Ragged, side_by_side
from snugfit.core.seeds import Keys, draw
from snugfit.data.corpus.store import Corpus
from snugfit.data.corpus.windows import Windows
from snugfit.tasks.pretraining.vocabulary import Vocabulary

PAIR_FRAME_TOKENS = 3
_TRIES = 10  # to find another document: half in the same shard, which is in the page cache


def frame_pairs(vocabulary: Vocabulary, first: Ragged, second: Ragged, labels: Indices) -> Examples:
    """Build [CLS] first [SEP] second [SEP], with "segments" and the "pair" label."""
    end = (vocabulary.separator,)
    tokens = side_by_side(vocabulary.opening, first, end, second, end)
    runs = np.stack([tokens.lengths - second.lengths - 1, second.lengths + 1], 1).ravel()
    segments = np.repeat(np.arange(len(runs)) % 2, runs).astype(np.uint8)
    columns = {
        "tokens": tokens,
        "segments": Ragged(segments, tokens.offsets),
        "pair": Ragged.from_scalars(labels.astype(np.uint8)),
    }
    return Examples(columns)


def split_windows(
    windows: Windows, ids: Indices, keys: Keys, swap: bool
) -> tuple[Ragged, Ragged, Indices]:
    """Split each window in two, and make a random half of them negatives, with the label 1.

    With `swap` a negative's segments are exchanged; without, its second comes from elsewhere.
    """
    corpus, found = windows.corpus, windows.find(ids)
    draws = draw(keys, "pair", np.full(len(ids), 2 + _TRIES)).reshape(len(ids), -1)
    labels = draws[:, 0] % 2
    bounds = zip(found.shards.tolist(), found.starts.tolist(), found.ends.tolist(), strict=True)
    firsts, seconds = [], []
    for (shard, start, end), (label, where, *tries) in zip(bounds, draws.tolist(), strict=True):
        end = _before_separator(corpus, shard, start, end)
        cuts = _cuts(corpus, shard, start, end)
        cut = int(cuts[where % len(cuts)])
        first, second = corpus.read(shard, start, cut), corpus.read(shard, cut, end)
        if label % 2 and swap:
            first, second = second, first
        elif label % 2:
            room = windows.size - len(first)
            second = _random_segment(windows, shard, cut, len(second), room, tries)
        firsts.append(first)
        seconds.append(second)
    return Ragged.from_arrays(firsts, np.int32), Ragged.from_arrays(seconds, np.int32), labels


def _before_separator(corpus: Corpus, shard: int, start: int, end: int) -> int:
    """Return a window's end without a trailing separator, since the pair adds its own."""
    before, after = corpus.document_at(shard, [end - 1, end])
    return end - 1 if before != after and end - 1 > start else end


def _cuts(corpus: Corpus, shard: int, start: int, end: int) -> Indices:
    """Return where a window may be split: between sentences of one document, or else tokens."""
    for places in (corpus.sentence_starts(shard, start + 1, end), np.arange(start + 1, end)):
        inside = corpus.document_at(shard, places - 1) == corpus.document_at(shard, places + 1)
        if inside.any():
            return places[inside]
    return np.array([end])


def _random_segment(
    windows: Windows, shard: int, place: int, wanted: int, most: int, tries: list[int]
) -> Indices:
    """Draw the end of a window in another document, which starts and ends like a true segment."""
    corpus = windows.corpus
    own = shard, corpus.document_at(shard, place)
    for turn, number in enumerate(tries):
        first, stop = windows.in_shard(shard) if 2 * turn < len(tries) else (0, len(windows))
        found = windows.find(np.array([first + number % (stop - first)]))
        other, start = int(found.shards[0]), int(found.starts[0])
        end = _before_separator(corpus, other, start, int(found.ends[0]))
        cuts = _cuts(corpus, other, max(start, end - most - 1), end)
        cut = int(cuts[np.argmin(np.abs(end - cuts - wanted))])
        if (other, corpus.document_at(other, cut)) != own:
            break
    return corpus.read(other, cut, end)
