"""The table of how each task's rows are read, checked, split and written."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from snugfit.data.files.file_table import Record
from snugfit.data.schema import answers, cells, rows, search_rows
from snugfit.data.schema.columns import Columns
from snugfit.data.schema.rows import Row, write_texts


@dataclass(frozen=True)
class Schema:
    """All that the data layer knows of a task.

    Attributes:
        label: What a row's label is. One "class" stratifies the validation split. "text" stands
            for any label that is neither a name nor a number; an input may have several right ones.
        read_label: Returns a record's label, or None if it has none. Raises ValueError if bad.
        write: Returns the records that `convert` writes for a row, which read back the same.
        inputs: The names of a row's texts, if the task fixes their number.
        split_by: Rows stay on one side of a split if their texts in this range are equal.
        split_form: What those texts are put through before they are compared.
        notes: Returns what is unusual about a labelled row, to be counted.
    """

    label: Literal["class", "classes", "tags", "number", "text"]
    read_label: Callable[[Record, Columns], Any]
    write: Callable[[Row], list[dict[str, Any]]] = lambda r: [write_texts(r) | {"label": r.label}]
    read_row: Callable[[Record, Columns, Any, int, int], Row] = rows.read_texts
    inputs: tuple[str, ...] = ()
    split_by: tuple[int, int | None] = (0, None)
    split_form: Callable[[str], str] = str
    notes: Callable[[Row], list[str]] = lambda _: []

    @property
    def has_label_names(self) -> bool:
        return self.label in ("class", "classes", "tags")

    @property
    def is_per_word(self) -> bool:
        return self.label == "tags"


_SEARCH = Schema(
    "text",
    search_rows.read_grade_or_class,
    search_rows.write_query,
    search_rows.read_query,
    split_by=(0, 1),
    split_form=search_rows.normalized,
)
SEARCH_TASKS = "embed", "rank"
SCHEMAS = {
    "classify": Schema("class", cells.read_class),
    "multilabel": Schema(
        "classes", cells.read_classes, lambda r: [write_texts(r) | {"labels": list(r.label)}]
    ),
    "regress": Schema("number", cells.read_number),
    "tag": Schema(
        "tags",
        rows.read_tags_or_spans,
        rows.write_sentence,
        rows.read_sentence,
        inputs=("text",),
        notes=rows.sentence_notes,
    ),
    "qa": Schema(
        "text",
        answers.read_answers,
        rows.write_question,
        rows.read_question,
        inputs=("question", "context"),
        split_by=(1, None),
        notes=rows.question_notes,
    ),
    "seq2seq": Schema(
        "text",
        cells.read_references,
        lambda r: [write_texts(r) | {"reference": text} for text in r.label],
    ),
    "embed": replace(_SEARCH, inputs=("text",)),
    "rank": replace(_SEARCH, inputs=("query", "passage")),
}
