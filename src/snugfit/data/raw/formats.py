"""The formats of raw text: where a file may be split, and how a block becomes documents."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from snugfit.data.raw import wiki
from snugfit.data.raw.records import EMPTY, MALFORMED, NO_TEXT, Block, Record, Skip


@dataclass(frozen=True)
class Format:
    """One format of raw text.

    Attributes:
        boundary: Ends where a document may start. None if blocks are rows rather than bytes.
        divisible: Whether a document too long for one block can go on in the next.
    """

    description: str
    parse: Callable[[Block], Iterator[Record]]
    boundary: re.Pattern[bytes] | None = None
    divisible: bool = False


_BLANK_LINES = re.compile(r"(\n(?:[^\S\n]*\n)+)")
_BLANK_LINE = re.compile(rb"\n[ \t]*\n")
_LINE_END = re.compile(rb"\n")
_NOWHERE = re.compile(rb"(?!)")


def _lines(block: Block) -> Iterator[Record]:
    lines = block.text().split("\n")
    return enumerate(lines if lines[-1] else lines[:-1], block.first_line)


def _paragraphs(block: Block) -> Iterator[Record]:
    line = block.first_line
    for part in _BLANK_LINES.split(block.text()):
        if text := part.strip():
            yield line, text
        line += part.count("\n")


def _book(block: Block) -> Iterator[Record]:
    paragraphs = [" ".join(str(text).split()) for _, text in _paragraphs(block)]
    if paragraphs:
        # A bad byte is looked for by line, since the whole book would be too vague a place.
        yield block.first_bad_line(), "\n".join(paragraphs)


def _json_lines(block: Block) -> Iterator[Record]:
    for number, line in _lines(block):
        if not str(line).strip():
            continue
        try:
            record = json.loads(str(line), strict=False)
        except (ValueError, RecursionError):
            record = None
        cells = [record.get(key) for key in block.keys] if isinstance(record, dict) else None
        yield number, MALFORMED if cells is None else _joined(cells)


def _rows(block: Block) -> Iterator[Record]:
    assert isinstance(block.content, list)
    return ((number, _joined(cells)) for number, cells in block.content)


def _joined(cells: list[Any]) -> str | Skip:
    """Join a record's cells, and the strings in any cell that is a list, with line breaks."""
    parts = [part for cell in cells for part in (cell if isinstance(cell, list) else [cell])]
    texts = [part for part in parts if isinstance(part, str)]
    if not texts:
        return NO_TEXT if parts else EMPTY
    return "\n".join(filter(None, texts))


FORMATS = {
    "lines": Format("a document a line", _lines, _LINE_END, divisible=True),
    "paragraphs": Format("blank lines between documents", _paragraphs, _BLANK_LINE, divisible=True),
    "sentences": Format(
        "a sentence a line, blank lines between documents", _paragraphs, _BLANK_LINE, divisible=True
    ),
    "book": Format("one hard-wrapped document", _book, _NOWHERE, divisible=True),
    "jsonl": Format("JSON lines", _json_lines, _LINE_END),
    "csv": Format("CSV", _rows),
    "parquet": Format("Parquet", _rows),
    "wikiextractor": Format("WikiExtractor articles", wiki.extracted, re.compile(rb"\n</doc>\n")),
    "mediawiki": Format("MediaWiki dump", wiki.dump, re.compile(rb"</page>")),
    "wikitext": Format(
        "WikiText, without its @ and = marks", wiki.wikitext, wiki.WIKITEXT_BOUNDARY, divisible=True
    ),
}
