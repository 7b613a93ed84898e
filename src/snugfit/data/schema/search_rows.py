"""The rows of the search tasks, which take one of two forms.

A query and its passages have a grade for each passage as their label, in which more than 0 is
relevant. Texts with classes have a class for each text, and those of one class belong together.
"""

from typing import Any

from snugfit.core.errors import quoted
from snugfit.data.files.file_table import Record
from snugfit.data.schema.cells import FLAGS, cell_text, one_or_many, read_class, read_number
from snugfit.data.schema.columns import Columns, plain_name
from snugfit.data.schema.rows import MISSING, Row, read_texts

NEGATIVE_NAMES = {"negative", "negatives", "neg", "hardnegative", "hardnegatives"}
_GRADES = FLAGS | {"yes": True, "no": False, "relevant": True, "irrelevant": False}


def is_negative(column: str) -> bool:
    return plain_name(column).rstrip("0123456789") in NEGATIVE_NAMES


def has_classes(row: Row) -> bool:
    return isinstance(row.label[0], str)


def read_grade_or_class(record: Record, columns: Columns) -> float | str | None:
    cell = read_class(record, columns)
    if cell is None or len(columns.text) == 1:
        return cell
    if cell.lower() in _GRADES:
        return float(_GRADES[cell.lower()])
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
    passages = [text for text in one_or_many(record[first]) if text.strip()]
    if not (query.strip() and passages):
        return Row((query, "".join(passages[:1])), None, table, number, notes=("empty side",))
    negatives = [text for name in others for text in one_or_many(record.get(name)) if text.strip()]
    grades = (1.0 if label is None else label,) * len(passages) + (0.0,) * len(negatives)
    return Row((query, *passages, *negatives), grades, table, number)


def write_query(row: Row) -> list[dict[str, Any]]:
    if has_classes(row):
        return [{"text": row.texts[0], "label": row.label[0]}]
    pairs = zip(row.texts[1:], row.label, strict=True)
    return [{"query": row.texts[0], "passage": text, "label": grade} for text, grade in pairs]
