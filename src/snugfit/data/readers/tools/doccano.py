"""doccano's exports, which have a file for each annotator unless the project shares its labels."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from snugfit.data.files.file_table import Record, Table
from snugfit.data.readers.tools.export import Item, Label, Layout, span_label
from snugfit.data.schema.cells import cell_text, structured
from snugfit.data.schema.spans import has_spans

_LABELS = ("label", "labels", "cats", "entities")
_JOINT = re.compile(r"(?<=\S)#(?=[^\s#])")  # between labels in CSV; not in "C#" or "no #1"


def recognise(table: Table, first: Sequence[Record], task: str) -> Layout | None:
    keys = first[0].keys()
    if "id" not in keys or not keys & {"text", "data"} or not keys & {*_LABELS, "annotations"}:
        return None
    comments = [structured(record.get("Comments")) for record in first]
    is_marked = (
        all(isinstance(cell, list) for cell in comments)
        or "annotation_approver" in keys
        or keys >= {"entities", "relations"}
        or (keys >= {"entities", "cats"} and isinstance(first[0]["cats"], list))
        or _is_by_user(first)
    )  # fmt: skip
    labels = {cell for record in first if isinstance(cell := record.get("label"), str)}
    is_joined = task != "classify" and bool(joined_labels(labels, all))
    if is_marked or is_joined or (task != "multilabel" and _has_lone_labels(table, first)):
        return Layout("doccano", _example, across_files=True, pads=True, is_utf16=True)
    return None


def joined_labels(labels: Collection[str], how_many: Callable[[Iterable[bool]], bool]) -> list[str]:
    """Return the labels that are joined by "#", with `all` or `any` of their parts met alone."""
    split = ((label, _JOINT.split(label)) for label in labels)
    return [label for label, parts in split if parts[1:] and how_many(x in labels for x in parts)]


def _is_by_user(first: Sequence[Record]) -> bool:
    """Whether this is the oldest form, which lists every user's annotations under their text."""
    cells = [cell for record in first if isinstance(cell := record.get("annotations"), list)]
    return any(isinstance(each, dict) and "user" in each for cell in cells for each in cell)


def _has_lone_labels(table: Table, first: Sequence[Record]) -> bool:
    """Whether no list in "label" has two labels. Some versions write no other sign of doccano."""
    if not all(isinstance(record.get("label"), list) for record in first):
        return False
    cells = (record.get("label") or [] for _, record in table.records())
    return all(isinstance(x, list) and len(x) < 2 and not has_spans(x) for x in cells)


def _example(record: Record) -> Iterator[Item]:
    names = [name for name in _LABELS if name in record]
    dropped = {*names, "annotations", "Comments", "annotation_approver"}
    cells = {name: cell for name, cell in record.items() if name not in dropped}
    if "text" not in cells:
        cells["text"] = cells.pop("data")
    annotations = [{name: _label(name, record[name]) for name in names}]
    if not names:
        by_user: dict[Any, list[Any]] = {}
        for each in record["annotations"]:
            value = each if "start_offset" in each else each.get("label", each.get("text"))
            by_user.setdefault(each.get("user"), []).append(value)
        annotations = [{"label": _label("label", cell)} for cell in by_user.values()] or [{}]
    yield Item(cells, annotations, (cell_text(record["id"]), cells["text"]))


def _label(name: str, cell: Any) -> Label:
    cell = structured(cell)
    if not isinstance(cell, list):  # in CSV
        cell = list(filter(None, _JOINT.split(cell_text(cell))))
    if name == "entities" or any(isinstance(each, list | dict) for each in cell):
        return span_label(cell)
    return Label("choices" if name == "cats" else "strings", list(map(cell_text, cell)))
