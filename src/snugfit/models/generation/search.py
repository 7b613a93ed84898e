"""Greedy and beam search, which choose the tokens that `generate` of `transformers` chooses.

A row leaves the batch as soon as its text is settled. Beams are never reordered in the cache: each
step adds a slot for each beam, and a mask lets a beam see the slots of its own ancestors.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from snugfit.core.examples import Indices
from snugfit.models.generation.cache import Cache
from snugfit.models.generation.processors import Mask, Scores, affected, process
from snugfit.models.generation.settings import Settings

_LOWEST = -1e9  # stands for NaN, so that a model that overflows writes on to the limit


class Step(NamedTuple):
    """A decoder's scores for the next token, each of [rows, beams, ...]."""

    top_tokens: Indices
    top_scores: Scores
    named_scores: Scores


class Decoder(Protocol):
    """A decoder that has been given a batch of sources."""

    cache: Cache

    def step(self, tokens: Indices, mask: Mask, named: Indices, k: int, normalise: bool) -> Step:
        """Read one token for each beam, and score the `named` tokens and the top `k` of the others.

        Args:
            tokens: [rows, beams].
            mask: [rows, beams, steps * beams]. The slots that each beam sees, this step's included.
            named: [rows, beams, any].
            normalise: Whether the scores are log probabilities, rather than logits.
        """


def search(decoder: Decoder, settings: Settings) -> Indices:
    """Generate the tokens of each row, as [rows, max_new_tokens], with -1 from the end token on."""
    beams, most, penalty = settings.num_beams, settings.max_new_tokens, settings.length_penalty
    rows = np.arange(decoder.cache.rows)  # those that are still in the batch
    written = np.full((len(rows), most), -1)
    sequences = np.full((len(rows), beams, 1), settings.decoder_start_token_id)
    own = np.tile(np.eye(beams, dtype=bool), (len(rows), 1, 1))
    # The scores of the running beams, and of the best finished texts. Both are in falling order.
    running, finished = np.full((2, len(rows), beams), -np.inf, np.float32)
    running[:, 0], mask = 0, own
    for length in range(1, most + 1):
        parents, tokens, scores = _continuations(decoder, settings, sequences, mask, running)
        each = np.arange(len(rows))[:, None]
        sequences = np.concatenate([sequences[each, parents], tokens[..., None]], 2)
        ends = np.isin(tokens, settings.eos_token_id) | (length == most)

        final = np.where(ends, scores / length**penalty, -np.inf)[:, :beams]
        better = final.max(1) > finished[:, 0]
        written[rows[better], :length] = sequences[better, final.argmax(1)[better], 1:]
        finished = -np.sort(-np.concatenate([finished, final], 1))[:, :beams]

        going = np.argsort(ends, kind="stable")[:, :beams]
        running = np.where(ends, -np.inf, scores)[each, going]
        mask = np.concatenate([mask[each, parents[each, going]], own[: len(rows)]], 2)
        kept = decoder.cache.keep(_may_improve(settings, length, running[:, 0], finished[:, -1]))
        if not len(kept):
            break
        rows, sequences, mask = rows[kept], sequences[each, going][kept], mask[kept]
        running, finished = running[kept], finished[kept]
    return without_ends(written, settings.eos_token_id, settings.forced_eos_token_id)


def without_ends(written: Indices, end: Any, forced_end: Any) -> Indices:
    """Put -1 from each row's `end` token on. One that the limit forced stays, as its sign."""
    ends = np.isin(written, end)
    ends[:, -1] &= forced_end is None
    return np.where(ends.cumsum(1) > 0, -1, written)


def _continuations(
    decoder: Decoder, settings: Settings, sequences: Indices, mask: Mask, running: Scores
) -> tuple[Indices, Indices, Scores]:
    """Return the beam, token and total score of each row's best continuations, best first.

    With beams there are so many that, however many of them end, every beam can go on.
    """
    rows, beams = running.shape
    k = 1 if beams == 1 else (1 + np.size(settings.eos_token_id)) * beams
    named = affected(settings, sequences)
    step = decoder.step(sequences[..., -1], mask, named, k, normalise=beams > 1)
    tokens = np.concatenate([step.top_tokens, named], 2)
    given = np.concatenate([step.top_scores, step.named_scores], 2)
    given[np.isnan(given)] = _LOWEST
    given[..., -named.shape[2] :][np.diff(named, prepend=-1) == 0] = -np.inf  # named twice
    scores = np.where(given == -np.inf, given, process(settings, sequences, tokens, given))
    if beams > 1:
        scores += running[..., None]
    best = np.argsort(-scores.reshape(rows, -1), kind="stable")[:, :k]
    parents, places = np.divmod(best, tokens.shape[2])
    chosen = np.arange(rows)[:, None], parents, places
    return parents, tokens[chosen], scores[chosen]


def _may_improve(settings: Settings, length: int, best: Scores, worst: Scores) -> Mask:
    """Judge whether each row's `best` running beam may yet displace its `worst` finished text."""
    if settings.early_stopping is True or settings.num_beams == 1:
        return (best > -np.inf) & (worst == -np.inf)
    if settings.early_stopping == "never" and settings.length_penalty > 0:
        length = settings.max_new_tokens
    return best / length**settings.length_penalty > worst
