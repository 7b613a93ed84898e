"""SQuAD's exact match and F1 (Rajpurkar et al. 2016, 2018)."""

import re
import string
from collections import Counter
from collections.abc import Sequence

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION)).split()


def score_answer(answer: str, references: Sequence[str], may_abstain: bool) -> tuple[float, float]:
    """Return the best exact match and the best F1 over the references.

    `may_abstain` takes version 2.0's rules, by which an empty answer is right where there is none.
    """
    words, golds = _words(answer), [_words(reference) for reference in references]
    if may_abstain or not golds:
        golds = [gold for gold in golds if gold] or [[]]
        if not words or not golds[0]:
            return float(words == golds[0]), float(words == golds[0])
    shared = [((Counter(words) & Counter(gold)).total(), len(gold)) for gold in golds]
    return float(words in golds), max(2 * n / max(len(words) + size, 1) for n, size in shared)
