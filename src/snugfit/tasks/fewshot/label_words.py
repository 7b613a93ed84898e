"""PETAL (Schick, Schmid and Schütze 2020): finding a label's words from its few rows."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Indices
from snugfit.data.tokens.tokenizer import Tokenizer

_COMMON, _LIKELY = 10_000, 1000


def candidates(
    tokenizer: Tokenizer, spacings: Sequence[bool], uses: Indices | None
) -> tuple[list[str], dict[bool, Indices]]:
    """Return the one-token words of two or more letters, and their ids under each spacing.

    Args:
        uses: How often the pool has each token. Then only its commonest words are taken.
    """
    tokens = np.arange(len(tokenizer.hf_tokenizer))
    if uses is not None:
        tokens = np.argsort(-uses, kind="stable")[: np.count_nonzero(uses)]
    spelt = map(str.strip, tokenizer.hf_tokenizer.batch_decode(tokens[:, None].tolist()))
    words = {w: t for w, t in zip(spelt, tokens, strict=True) if re.fullmatch(r"[^\W\d_]{2,}", w)}
    ids = {spaced: tokenizer.encode_phrases(list(words), spaced) for spaced in {True, *spacings}}
    special = set(tokenizer.hf_tokenizer.all_special_ids)
    kept = [
        index
        for index in range(len(words))
        if all(len(each[index]) == 1 and each[index][0] not in special for each in ids.values())
    ]
    # An uncased tokenizer reads several spellings as one token.
    kept = list({ids[True][index][0]: index for index in reversed(kept)}.values())[::-1]
    kept, names = kept if uses is None else kept[:_COMMON], list(words)
    by_spacing = {key: np.array([each[n][0] for n in kept], np.int64) for key, each in ids.items()}
    return [names[index] for index in kept], by_spacing


def word_sums(logs: NDArray[Any], classes: Indices, labels: int) -> NDArray[Any]:
    """Sum log p, and the log-odds, over each label's rows: [2, labels, words]."""
    logs = np.minimum(logs.astype(np.float64), -1e-9)
    return np.eye(labels)[classes].T @ np.stack([logs, logs - np.log(-np.expm1(logs))])


def best_words(sums: NDArray[Any], rows: Indices, count: int) -> list[list[int]]:
    """Choose up to `count` words for each label. A contested word goes to the label it suits best.

    Args:
        sums: From `word_sums`, added over the patterns.
        rows: How many each label has.
    """
    logs, odds = sums
    own = rows[:, None]
    scores = odds / own - (odds.sum(0) - odds) / (rows.sum() - own)
    likely = np.argsort(-logs, 1, kind="stable")[:, : max(_LIKELY, len(rows))]
    labels, words = np.repeat(np.arange(len(rows)), likely.shape[1]), likely.ravel()
    chosen: list[list[int]] = [[] for _ in rows]
    taken: set[int] = set()
    for most in (1, count):  # so that no label is left without
        for place in np.argsort(-scores[labels, words], kind="stable").tolist():
            label, word = int(labels[place]), int(words[place])
            if len(chosen[label]) < most and word not in taken:
                chosen[label].append(word)
                taken.add(word)
    return chosen
