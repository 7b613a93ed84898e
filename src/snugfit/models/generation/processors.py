"""The logits processors of `transformers`, applied to a few candidates and not to the vocabulary.

A processor bans, penalises or forces tokens that can be named beforehand. So those tokens, and the
likeliest of all the others, hold every candidate that a search could choose.

`sequences` is [rows, beams, length] and opens with the decoder's start token. `tokens` and `scores`
are [rows, beams, candidates].
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from snugfit.core.examples import Indices
from snugfit.models.generation.settings import Settings

Scores: TypeAlias = NDArray[np.float32]
Mask: TypeAlias = NDArray[np.bool_]


def affected(settings: Settings, sequences: Indices) -> Indices:
    """Return every token whose next score `process` may change, sorted, and perhaps repeated."""
    length = sequences.shape[2]
    fixed = _forced(settings, length) + _suppressed(settings, length)
    fixed += [word[-1] for word in settings.bad_words_ids]
    looks_back = settings.repetition_penalty != 1 or settings.no_repeat_ngram_size
    seen = sequences if looks_back else sequences[..., :1]
    everywhere = np.broadcast_to(np.array(fixed, np.int64), (*seen.shape[:2], len(fixed)))
    return np.sort(np.concatenate([seen, everywhere], 2))


def process(settings: Settings, sequences: Indices, tokens: Indices, scores: Scores) -> Scores:
    """Apply the processors to the candidates' scores, in the order that `generate` does."""
    length = sequences.shape[2]
    if (penalty := settings.repetition_penalty) != 1:
        penalised = np.where(scores < 0, scores * penalty, scores / penalty)
        scores = np.where(_among(tokens, sequences), penalised, scores)
    banned = np.isin(tokens, _suppressed(settings, length))
    if 0 < (size := settings.no_repeat_ngram_size) <= length:
        grams = sliding_window_view(sequences, size, 2)
        repeats = (grams[..., :-1] == sequences[:, :, None, length + 1 - size :]).all(3)
        banned |= _among(tokens, grams[..., -1], repeats)
    for *before, last in settings.bad_words_ids:
        if len(before) <= length and (before or last not in _listed(settings.eos_token_id)):
            follows = (sequences[..., length - len(before) :] == before).all(2, keepdims=True)
            banned |= follows & (tokens == last)
    if forced := _forced(settings, length):
        scores, banned = np.zeros_like(scores), ~np.isin(tokens, forced)
    return np.where(banned, -np.inf, scores)


def _forced(settings: Settings, length: int) -> list[int]:
    last = _listed(settings.forced_eos_token_id) if length == settings.max_new_tokens else []
    return last or (_listed(settings.forced_bos_token_id) if length == 1 else [])


def _suppressed(settings: Settings, length: int) -> list[int]:
    tokens = list(settings.suppress_tokens)
    if length == (1 if settings.forced_bos_token_id is None else 2):
        tokens += settings.begin_suppress_tokens
    least = settings.min_length if settings.min_new_tokens is None else settings.min_new_tokens + 1
    return tokens + (_listed(settings.eos_token_id) if length < least else [])


def _listed(ids: int | Sequence[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def _among(tokens: Indices, others: Indices, counted: Any = ...) -> Mask:
    """Return whether each token is one of its own beam's `others`, or of those `counted`."""
    beams = np.arange(tokens[..., 0].size).reshape(*tokens.shape[:2], 1) << 32
    return np.isin(beams + tokens, (beams + others)[counted])
