"""The user's options for parsing a file."""

import codecs
from dataclasses import dataclass

from snugfit.core.errors import UserError, quoted

SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "pipe"}
QUOTES = {"double": '"', "single": "'", "none": ""}


@dataclass(frozen=True)
class Hints:
    """How a file is written, as far as the user has said. Whatever is None is detected.

    Attributes:
        skip_lines: How many lines, or rows of a sheet, stand above the table.
        layout: The file's layout, in case its first lines suggest another. A "table" is never
            taken for an annotation tool's export.
    """

    header: bool | None = None
    encoding: str | None = None
    separator: str | None = None
    quote: str | None = None
    skip_lines: int | None = None
    sheet: str | None = None
    layout: str | None = None
    decimal: str | None = None
    skip_bad_rows: bool = False

    def __post_init__(self) -> None:
        try:
            b"".decode(codecs.lookup(self.encoding or "utf-8").name)
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"There is no --encoding {quoted(self.encoding)}. Use a name such as utf-8, "
                "cp1251 or shift_jis."
            ) from None
        if self.mark is not None and (len(self.mark) != 1 or self.mark in "\r\n\"'"):
            raise UserError(
                f"--separator must be one character or one of {', '.join(SEPARATORS.values())}, "
                f"not {quoted(self.separator)}."
            )

    @property
    def mark(self) -> str | None:
        """The separator as a character, even if it was given by name."""
        named = {name: mark for mark, name in SEPARATORS.items()} | {"\\t": "\t"}
        return named.get(self.separator or "", self.separator)
