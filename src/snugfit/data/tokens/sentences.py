"""Sentence splitting: a sentence starts after a line break, or after a word that ends one.

Each word is judged alone, so that the judgement can be cached with its tokens.
"""

import re

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Indices

_ON_NEW_LINE, _ENDS, _GOES_ON, _HAS_CAPITAL = 1, 2, 4, 8

# In scripts without spaces a sentence ends inside a word, and is found by its last token.
UNSPACED_STOPS = "。！？"  # noqa: RUF001
_CLOSERS = "\"')]»”’"  # noqa: RUF001
_OPENERS = "\"'([«“‘¿¡"  # noqa: RUF001
_STOPS = (".", "!", "?", "…", "؟", "।", *UNSPACED_STOPS)
_ABBREVIATION = re.compile(
    r"(?:[^\W\d]\.)+|(?:mrs?|ms|dr|prof|st|mt|jr|sr|vs|cf|ca|al|no|vol|pp|fig|eq|gen|col|lt|sgt|rev"
    r"|capt|gov|sen|inc|ltd|co|corp|approx|jan|feb|aug|sept?|oct|nov|dec|ph\.d)\.",
    re.IGNORECASE,
)


def flags_of(word: str) -> int:
    """Return the bit flags for sentence splitting, given a word with its leading whitespace."""
    bare = word.strip()
    marks = _ON_NEW_LINE * ("\n" in word) + _HAS_CAPITAL * (bare != bare.lower())
    if bare.isalnum():  # as most are
        return marks + _GOES_ON * bare[0].islower()
    core = bare.lstrip(_OPENERS)
    if core[:1].islower() or core[:1] in ",;:)]":
        marks += _GOES_ON
    core = core.rstrip(_CLOSERS)
    return marks + _ENDS * (core.endswith(_STOPS) and not _ABBREVIATION.fullmatch(core))


def starts_sentence(
    marks: NDArray[np.uint8], documents: Indices, by_line: bool
) -> NDArray[np.bool_]:
    """Return, for each word, whether a sentence starts with it.

    Args:
        documents: [documents + 1]. The first word of each.
        by_line: Whether the text is known to have one sentence on each line.
    """
    starts = marks & _ON_NEW_LINE > 0
    if not by_line:
        # A small letter means that the sentence goes on, unless the text has no capitals at all.
        cased = np.bitwise_or.reduceat(marks, documents[:-1]) & _HAS_CAPITAL > 0
        goes_on = (marks & _GOES_ON > 0) & np.repeat(cased, np.diff(documents))
        starts[1:] |= (marks[:-1] & _ENDS > 0) & ~goes_on[1:]
    starts[documents[:-1]] = True
    return starts
