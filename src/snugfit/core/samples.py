"""Taking a sample of rows that stays small in memory however long the rows are."""

from collections.abc import Iterable
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

_MOST_CHARACTERS = 1 << 24


def first_rows(rows: Iterable[T], count: int) -> list[T]:
    """Return the first `count` rows, or fewer once they hold 16 million characters."""
    sample, size = [], 0
    for row in islice(rows, count):
        sample.append(row)
        if (size := size + len(str(row))) >= _MOST_CHARACTERS:
            break
    return sample
