"""The rows of the search tasks, which take one of two forms.

A query and its passages have a grade for each passage as their label, in which more than 0 is
relevant. Texts with classes have a class for each text, and those of one class belong together.
"""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from snugfit.core.errors import listed, quoted
from snugfit.data.files.file_table import Record
from snugfit.data.schema.cells import FLAGS, cell_text, read_class, read_number, structured
from snugfit.data.schema.columns import Columns, plain_name
from snugfit.data.schema.rows import MISSING, Row, read_texts

_NEGATIVE = re.compile(r"(hard)?neg(ative)?(passage|doc|document|context|ctx|text)?s?\d*")
_RELEVANT = "relevant", "duplicate", "equivalent", "entailment"
_IRRELEVANT = "no", "irrelevant", "neutral", "contradiction", *(f"not_{x}" for x in _RELEVANT)
_GRADES = FLAGS | dict.fromkeys(("yes", *_RELEVANT), True) | dict.fromkeys(_IRRELEVANT, False)


def is_negative(column: str) -> bool:
    return bool(_NEGATIVE.fullmatch(plain_name(column)))


def normalized(text: str) -> str:
    """Return the form in which texts are matched: without stray spaces, and accents composed."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def has_classes(row: Row) -> bool:
    return isinstance(row.label[0], str)


def read_grade_or_class(record: Record, columns: Columns) -> Any:
    """Read a text's class, a pair's grade, or a list of grades with one for each passage."""
    if len(columns.text) == 1:
        return read_class(record, columns)
    name = columns.labels[0]
    if isinstance(cells := structured(record.get(name)), list):
        return [_grade({name: cell}, columns) for cell in cells]
    return _grade(record, columns)


def _grade(record: Record, columns: Columns) -> float | None:
    if (cell := read_class(record, columns)) is None:
        return None
    if (word := cell.lower().replace(" ", "_")) in _GRADES:
        return float(_GRADES[word])
    if cell[0].isalpha():
        raise ValueError(
            f"{quoted(cell)} does not say how relevant the passage is. Write 1 or 0, or a score; "
            "or choose another column with --label."
        )
    return read_number(record, columns)


def read_query(record: Record, columns: Columns, label: Any, table: int, number: int) -> Row:
    """Read a row. The second text column holds its passages, and any others its negatives."""
    if label == MISSING or (columns.label and label is None):
        return Row(("",) * len(columns.text), label, table, number)
    if len(columns.text) == 1:
        row = read_texts(record, columns, label and (label,), table, number)
        return row if row.texts[0].strip() else row._replace(label=None, notes=("empty side",))
    query, (first, *others) = cell_text(record[columns.text[0]]), columns.text[1:]
    texts = _passages(record[first])
    grades = label if isinstance(label, list) else [1.0 if label is None else label] * len(texts)
    if len(grades) != len(texts) or None in grades:
        count = len(grades) - grades.count(None)
        raise ValueError(f"there are {len(texts)} passages and {count} grades. Give each one.")
    graded = [pair for pair in zip(texts, grades, strict=True) if pair[0].strip()]
    if not (query.strip() and graded):
        return Row((query, "".join(texts[:1])), None, table, number, notes=("empty side",))
    graded += [(x, 0.0) for name in others for x in _passages(record.get(name)) if x.strip()]
    passages, label = zip(*graded, strict=True)
    return Row((query, *passages), label, table, number)


def _passages(cell: Any) -> list[str]:
    """Read one passage or a list of them, which a CSV file or a sheet holds as its printed form."""
    items = structured(cell)
    is_list = isinstance(items, list)
    if is_list and isinstance(cell, str):
        is_list = all(isinstance(item, str | dict) for item in items)
    return list(map(_passage, items if is_list else [cell]))


def _passage(item: Any) -> str:
    """Read a text, or an object with a "text" and perhaps a "title", as DPR and Tevatron have."""
    if not isinstance(item, dict):
        return cell_text(item)
    if "text" not in item:
        raise ValueError(f'a passage has only {listed(item)}. Give it a "text", or make it one.')
    return joined((item.get("title"), item["text"]))


def joined(cells: Iterable[Any]) -> str:
    """Join a passage's parts, such as its title and its text, as BEIR does."""
    return " ".join(filter(None, map(cell_text, cells)))


def write_query(row: Row) -> list[dict[str, Any]]:
    if has_classes(row):
        return [{"text": row.texts[0], "label": row.label[0]}]
    pairs = zip(row.texts[1:], row.label, strict=True)
    return [{"query": row.texts[0], "passage": text, "label": grade} for text, grade in pairs]
