"""A row of a data set, and its conversion from and to the records of a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from snugfit.data.files.file_table import Record
from snugfit.data.schema.cells import answer_start, cell_text, is_missing, read_tags, words_of
from snugfit.data.schema.columns import Columns
from snugfit.data.schema.spans import SPANS, Checked, Span, Utf16, checked, parse_spans
from snugfit.data.schema.tags import OUTSIDE, is_segmented, parts, tag_of

MISSING = "missing"
BY_TOKEN = "by token"  # a note on tagged words: each of their tokens is to be trained on


class Row(NamedTuple):
    """One example as a user would count it: a text, a pair, a tagged sentence or a question.

    Attributes:
        label: As the task's `Schema.read_label` gives it; None if the row has none.
        table, number: The index of its table in the data set, and its line or row number there.
        id: The question's id, in question answering.
        words: The words of a sentence that came pre-split. Its text joins them with spaces.
        offsets: The start and end of each entity, if those are spans of the text. The label then
            has a B- tag for each, so that types are renamed and matched as any tags are.
        notes: What was unusual in reading it, as keys of `DatasetStats.notes`.
    """

    texts: tuple[str, ...]
    label: Any
    table: int
    number: int
    id: str = ""
    words: tuple[str, ...] | None = None
    offsets: tuple[tuple[int, int], ...] | None = None
    notes: tuple[str, ...] = ()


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


def read_tags_or_spans(record: Record, columns: Columns) -> tuple[str, ...] | Checked | None:
    if columns.separator != SPANS:
        return read_tags(record, columns)
    cell, text = record.get(columns.labels[0]), cell_text(record[columns.text[0]])
    spans = parse_spans(cell)
    return None if spans is None else checked(text, spans, isinstance(cell, Utf16))


def spans_of(row: Row) -> list[Span]:
    """Return a row's labelled spans, but for those whose type was renamed to O."""
    pairs = zip(row.offsets, row.label, strict=True) if row.offsets else ()
    return [Span(start, end, parts(tag)[1]) for (start, end), tag in pairs if tag != OUTSIDE]


def read_sentence(record: Record, columns: Columns, tags: Any, table: int, number: int) -> Row:
    if isinstance(tags, Checked):
        label = tuple(tag_of("B", span.type) for span in tags.spans)
        offsets = tuple((span.start, span.end) for span in tags.spans)
        row = read_texts(record, columns, label, table, number)
        return row._replace(offsets=offsets, notes=tags.notes)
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


def sentence_notes(row: Row) -> list[str]:
    if row.offsets is not None:
        return ["spans"] + ["no entity"] * (not row.offsets)
    return ["segmented"] * is_segmented(row.words or ())


def write_sentence(row: Row) -> list[dict[str, Any]]:
    if row.offsets is None:
        return [{"tokens": list(row.words or ()), "tags": list(row.label)}]
    (text,) = row.texts
    found = [{"text": text[a:b], "label": x, "start": a, "end": b} for a, b, x, _ in spans_of(row)]
    return [{"text": text, "entities": found}]


def write_texts(row: Row) -> dict[str, Any]:
    return dict(zip(("text", "text_pair"), as_pair(row.texts), strict=False))


def write_question(row: Row) -> list[dict[str, Any]]:
    question, context = row.texts
    starts = [answer_start(context, *each) if each[0] in context else -1 for each in row.label]
    answers = {"text": [text for text, _ in row.label], "answer_start": starts}
    return [{"id": row.id, "question": question, "context": context, "answers": answers}]
