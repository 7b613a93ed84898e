"""Parsers for a table's cells, as texts and as each kind of label. A bad cell raises ValueError."""

import ast
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from snugfit.core.errors import quoted
from snugfit.data.files.file_table import Record
from snugfit.data.schema.columns import Columns, as_number

_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[-+\w.]+"""
_NUMPY_LIST = re.compile(rf"\[\s*({_ITEM})(\s+({_ITEM}))*\s*\]")
_NUMPY_ARRAY = re.compile(r"array\((\[.*?\])(?:,\s+dtype=[^)]+)?\)", re.DOTALL)
FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_LARGEST = 1e100  # whose squares can still be summed
_SWAPPED = str.maketrans(",.", ".,")
VECTOR = "vector"  # as a separator: a cell has a 0 or a 1 for each label


def cell_text(value: Any) -> str:
    """Convert a cell to text. JSON and Python data may also hold numbers, booleans and nulls."""
    if isinstance(value, str):
        try:
            value.isascii() or value.encode()
        except UnicodeEncodeError:
            raise ValueError("the text holds half of a surrogate pair. Remove it.") from None
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    if is_missing(value):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    raise ValueError(
        f"expected one text or label, found the {type(value).__name__} {quoted(value)}. "
        "Choose other columns with --text and --label, or another --task."
    )


def is_missing(value: Any) -> bool:
    """Whether a cell is None, NaN or pandas' NA."""
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ == "NAType"


def structured(value: Any) -> Any:
    """Return a list or dict cell as such, parsing it if it is a string. Leave others as is."""
    if isinstance(value, str) and value[:1] + value[-1:] in ("[]", "{}"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
        try:
            return ast.literal_eval(_with_commas(_NUMPY_ARRAY.sub(r"\1", value)))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return value
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, tuple) else value


def _with_commas(text: str) -> str:
    """Add the commas that numpy omits, as when pandas or `datasets` write an array to CSV."""
    return f"[{', '.join(re.findall(_ITEM, text))}]" if _NUMPY_LIST.fullmatch(text) else text


def words_of(value: Any) -> tuple[str, ...] | None:
    """Return a list cell's items as texts, or None if the cell is not a list."""
    value = structured(value)
    return tuple(map(cell_text, value)) if isinstance(value, list) else None


def read_class(record: Record, columns: Columns) -> str | None:
    return cell_text(record.get(columns.labels[0])).strip() or None


def read_number(record: Record, columns: Columns) -> float | None:
    if (text := read_class(record, columns)) is None:
        return None
    has_commas = columns.separator == ","
    if (number := as_number(text.translate(_SWAPPED) if has_commas else text)) is None:
        usual, other = ("3,5", "point") if has_commas else ("3.5", "comma")
        raise ValueError(
            f"{quoted(text)} is not a number like {usual}. Fix it or leave it empty or, if they "
            f"are all so, pass --decimal {other}."
        )
    if abs(number) > _LARGEST:
        raise ValueError(f"{quoted(text)} is over {_LARGEST:g}. Fix it, or use a larger unit.")
    return number


def read_classes(record: Record, columns: Columns) -> tuple[str, ...] | None:
    """Read a multi-label row's labels: () for an empty cell, None (unlabelled) for a null."""
    if columns.more:
        cells = {name: cell_text(record.get(name)).strip() for name in columns.labels}
        return _flagged(cells) if any(cells.values()) else None
    value = record.get(columns.labels[0])
    if is_missing(value):
        return None
    names = words_of(value)
    if columns.separator == VECTOR:
        return _flagged({str(index): cell for index, cell in enumerate(names or [value])})
    if names is None:
        names = tuple(re.split(f"[{columns.separator or ',;|'}]", cell_text(value)))
    return tuple(dict.fromkeys(filter(None, map(str.strip, names))))


def _flagged(cells: Mapping[str, Any]) -> tuple[str, ...]:
    for name, cell in cells.items():
        if str(cell).lower() not in FLAGS:
            raise ValueError(f"the label {quoted(name)} is {quoted(cell)}. Make it 0 or 1.")
    return tuple(name for name, cell in cells.items() if FLAGS[str(cell).lower()])


def read_tags(record: Record, columns: Columns) -> tuple[str, ...] | None:
    value, text = record.get(columns.labels[0]), record[columns.text[0]]
    tags, words = words_of(value), words_of(text)
    tags = tuple(cell_text(value).split()) if tags is None else tuple(map(str.strip, tags))
    count = len(cell_text(text).split() if words is None else words)
    if tags and (len(tags) != count or not all(tags)):
        found = sum(map(bool, tags))
        raise ValueError(f"there are {count} words and {found} tags. Give each word one tag.")
    return tags or None


def read_references(record: Record, columns: Columns) -> tuple[str, ...] | None:
    texts = (text for name in columns.labels for text in one_or_many(record.get(name)))
    return tuple(text for text in texts if text.strip()) or None


def one_or_many(value: Any) -> tuple[str, ...]:
    """Return a cell as a tuple of texts. A string stays one text, even if it looks like a list."""
    many = None if isinstance(value, str) else words_of(value)
    return (cell_text(value),) if many is None else many


def answer_start(context: str, text: str, stated: int) -> int:
    """Return the offset of the answer's occurrence that is nearest to the stated offset."""
    if stated >= 0 and context.startswith(text, stated):
        return stated
    places = (match.start() for match in re.finditer(f"(?={re.escape(text)})", context))

    def rank(place: int) -> tuple[bool, int]:
        edges = context[place - 1 : place], context[place + len(text) : place + len(text) + 1]
        return stated < 0 and any(map(str.isalnum, edges)), abs(place - stated)

    return min(places, key=rank)
