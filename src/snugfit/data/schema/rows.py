"""A row of a data set, and its conversion from and to the records of a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from snugfit.data.files.file_table import Record
from snugfit.data.schema.cells import answer_start, cell_text, is_missing, words_of
from snugfit.data.schema.columns import Columns

MISSING = "missing"


class Row(NamedTuple):
    """One example as a user would count it: a text, a pair, a tagged sentence or a question.

    Attributes:
        label: As the task's `Schema.read_label` gives it; None if the row has none.
        table, number: The index of its table in the data set, and its line or row number there.
        id: The question's id, in question answering.
        words: The words of a sentence that came pre-split. Its text joins them with spaces.
    """

    texts: tuple[str, ...]
    label: Any
    table: int
    number: int
    id: str = ""
    words: tuple[str, ...] | None = None


def as_pair(texts: Sequence[str]) -> tuple[str, ...]:
    """Join any texts after the second to it, since a model reads two at most."""
    return tuple(texts) if len(texts) <= 2 else (texts[0], " ".join(texts[1:]))


def missing_mark(record: Record, columns: Columns) -> str | None:
    """Return the label of a row to predict: MISSING if a text is null, and otherwise None."""
    return MISSING if any(is_missing(record[name]) for name in columns.text) else None


def read_texts(record: Record, columns: Columns, label: Any, table: int, number: int) -> Row:
    texts = [cell_text(record[column]) for column in columns.text]
    if columns.about is not None:
        texts[0] = f"{cell_text(record[columns.about])}: {texts[0]}"
    return Row(tuple(texts), label, table, number)


def read_sentence(record: Record, columns: Columns, tags: Any, table: int, number: int) -> Row:
    cell, is_tagged = record[columns.text[0]], tags and tags != MISSING
    words = words_of(cell) if is_tagged or columns.is_cut else None
    words = tuple(cell_text(cell).split()) if words is None and is_tagged else words
    text = cell_text(cell) if words is None else " ".join(words)
    return Row((text,), tags, table, number, words=words)


def read_question(record: Record, columns: Columns, label: Any, table: int, number: int) -> Row:
    row = read_texts(record, columns, label, table, number)
    return row._replace(id=cell_text(record.get("id")))


def question_notes(row: Row) -> list[str]:
    """Return what is unusual about a labelled question, as keys of `DatasetStats.notes`."""
    if not row.label:
        return ["unanswerable"]
    text, start = row.label[0]
    return ["moved"] * (start >= 0 and not row.texts[1].startswith(text, start))


def write_texts(row: Row) -> dict[str, Any]:
    return dict(zip(("text", "text_pair"), as_pair(row.texts), strict=False))


def write_question(row: Row) -> list[dict[str, Any]]:
    question, context = row.texts
    starts = [answer_start(context, *each) if each[0] in context else -1 for each in row.label]
    answers = {"text": [text for text, _ in row.label], "answer_start": starts}
    return [{"id": row.id, "question": question, "context": context, "answers": answers}]
