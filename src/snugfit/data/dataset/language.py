"""Telling English from other languages, which need a multilingual model."""

import re
from collections import Counter
from collections.abc import Iterable

from snugfit.data.schema.rows import Row

# Common words that belong to English alone, and to other languages in plain Latin letters alone.
_ENGLISH = set("the and of to is my that for with this it you are have not be what how".split())  # noqa: SIM905
_OTHERS = set(
    "de que el los las una por para con del der das und ist nicht ich ein eine mit zu auf les des "  # noqa: SIM905
    "est une pas je du pour che il di della sono het een ik niet voor och att og ikke det til jeg "
    "uma em os nie jest się ve bir bu ile yang dengan ini itu saya tidak untuk ja ei oli az egy "
    "nem cu pe nu ang ng mga sa kwa wa za ni eta".split()
)


def words_of(row: Row) -> list[str]:
    """Return the first words of a row. In a script without spaces, a word is a whole phrase."""
    return re.findall(r"[^\W\d_]+", " ".join(text[:500] for text in row.texts).casefold())


def is_foreign(words: Counter[str]) -> bool:
    """Return whether a good part of the words, about a fifth or more, are not English."""
    english, others = (sum(words[word] for word in some) for some in (_ENGLISH, _OTHERS))
    accented = sum(count for word, count in words.items() if not word.isascii())
    return others + accented > max(english / 3, words.total() / 25, 2)


def is_english(rows: Iterable[Row]) -> bool:
    return not is_foreign(Counter(word for row in rows for word in words_of(row)))
