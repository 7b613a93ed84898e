"""A block of a raw file, and the records that come out of it."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias


class Skip(NamedTuple):
    """The reason why a record gave no document."""

    reason: str


EMPTY = Skip("empty")
MALFORMED = Skip("malformed")
NO_TEXT = Skip("without text")
NOT_UTF8 = Skip("not UTF-8")
DUPLICATE = Skip("duplicate")
REDIRECT = Skip("redirect")
NOT_ARTICLE = Skip("not an article")
FAULTS = MALFORMED, NO_TEXT, NOT_UTF8  # the others are to be expected

Record: TypeAlias = tuple[int, str | Skip]  # after the line, or row, where it starts

_BAD_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Block:
    """A few megabytes of whole records, which any process can turn into documents.

    Attributes:
        content: UTF-8 with LF line ends; or for a table, each row's number and text cells.
        keys: The keys of a JSON record's text; or a wiki's own names for files and categories.
        divided: Whether it ends inside a document that was too long for one block.
    """

    format: str
    content: bytes | list[tuple[int, list[Any]]]
    first_line: int = 1
    keys: tuple[str, ...] = ()
    divided: bool = False

    def text(self) -> str:
        """Decode the content. Bad bytes become lone surrogates, and spoil only their document."""
        assert isinstance(self.content, bytes)
        return self.content.decode(errors="surrogateescape")

    def first_bad_line(self) -> int:
        """Return the number of the first line that is not UTF-8, or else of the first line."""
        text = self.text()
        odd = _BAD_BYTE.search(text)
        return self.first_line + (text.count("\n", 0, odd.start()) if odd else 0)
