"""Label Studio's exports: JSON with a task in each item; JSON-MIN and CSV with an annotation."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from snugfit.data.files.file_table import Record, Table
from snugfit.data.readers.json_tables import JsonArray
from snugfit.data.readers.tools.export import Item, Label, Layout, span_label
from snugfit.data.schema.cells import cell_text, is_missing, structured

_BOOKKEEPING = {"annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"}
_CONTROLS = {"labels", "choices", "taxonomy", "rating", "number"}
_ADDRESS = re.compile(r"(\w+://|/data/)\S+")  # as of an image, whose caption may be the text


def recognise(table: Table, first: Sequence[Record]) -> Layout | None:
    keys = first[0].keys()
    is_task = bool(keys & {"annotations", "completions", "predictions"}) or keys <= {"data", "id"}
    done = first[0].get("annotations") or []
    is_task = is_task and isinstance(done, list) and all(isinstance(x, Mapping) for x in done)
    if is_task and isinstance(first[0].get("data"), Mapping):
        return Layout("Label Studio JSON", _task)
    if "id" in keys and any(map(_is_flat, chain(first, _later_records(table)))):
        items = partial(_flat, _label_columns(table))
        return Layout("Label Studio JSON-MIN or CSV", items, marks_labels=False)
    return None


def _is_flat(record: Record) -> bool:
    return "annotator" in record and bool(record.keys() & {"annotation_id", "lead_time"})


def _later_records(table: Table) -> Iterator[Record]:
    """Yield the records of what may be JSON-MIN, in which only annotated tasks bear its keys."""
    # Searching the bytes spares other files from being parsed once more.
    chunks = table.file.chunks(1 << 20) if isinstance(table, JsonArray) else ()
    if any(b'"annotation_id"' in chunk or b'"lead_time"' in chunk for chunk, _ in chunks):
        yield from (record for _, record in table.records())


def _task(task: Record) -> Iterator[Item]:
    every = task.get("annotations") or task.get("completions") or []
    done = [each for each in every if not (each.get("was_cancelled") or each.get("skipped"))]
    done = [each for each in done if each.get("ground_truth")] or done
    cells, annotations = {"id": task.get("id"), **task["data"]}, []
    for annotation in done:
        labels: dict[str, Label] = {}
        for result in annotation["result"]:
            if label := _label(result.get("value", {})):
                about = result.get("to_name")
                is_text = not _ADDRESS.fullmatch(str(cells.get(about)))
                empty = Label(label.kind, [], about if is_text else None)
                labels.setdefault(result["from_name"], empty).values.extend(label.values)
            else:  # as a column, so that it is named among those not used
                cells.setdefault(result.get("from_name", "relations"), None)
        annotations.append(labels)
    if every or task.get("cancelled_annotations"):
        yield Item(cells, annotations, reason="cancelled")
    else:
        yield Item(cells, reason="predicted" if task.get("predictions") else "unlabelled")


def _label(value: Record) -> Label | None:
    """Read a control's value. Return None for one that is not about a text or a span of it."""
    if "start" in value:
        # In HTML and dialogues, "start" names an element and "startOffset" a place in it.
        is_span = value.get("labels") and "startOffset" not in value
        return span_label([value]) if is_span else None
    if "choices" in value:
        return Label("choices", list(map(cell_text, value["choices"])))
    if "taxonomy" in value:
        return Label("choices", [" > ".join(path) for path in value["taxonomy"]])
    if isinstance(value.get("text"), list):
        return Label("texts", list(map(cell_text, value["text"])))
    numbers = [cell_text(value[key]) for key in ("rating", "number") if key in value]
    return Label("numbers", numbers) if numbers else None


def _label_columns(table: Table) -> set[str]:
    """Find the columns that annotators filled in, as far as they can be told from the data's."""
    found = set()
    for _, record in table.records():
        found |= {name for name, cell in record.items() if any(map(_is_value, _listed(cell)))}
        names = list(record)
        # JSON-MIN has a task's data, its id, the labels, and then the annotator.
        if not hasattr(table, "heading") and "id" in names[1:] and "annotator" in names:
            found.update(names[names.index("id") + 1 : names.index("annotator")])
    return found - _BOOKKEEPING


def _listed(cell: Any) -> list[Any]:
    cell = structured(cell)
    return cell if isinstance(cell, list) else [] if is_missing(cell) or cell == "" else [cell]


def _is_value(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    return bool(value.keys() & _CONTROLS) or isinstance(value.get("text"), list)


def _flat(label_columns: set[str], record: Record) -> Iterator[Item]:
    labels = {}
    for name in filter(label_columns.__contains__, record):
        # A single choice or text is written bare.
        found = [
            _label(value) if isinstance(value, Mapping) else Label("strings", [cell_text(value)])
            for value in _listed(record[name])
        ]
        if known := list(filter(None, found)):
            labels[name] = Label(known[0].kind, [x for label in known for x in label.values])
    cells = {k: v for k, v in record.items() if k not in label_columns and k not in _BOOKKEEPING}
    key = cell_text(record.get("id")) or None
    if cell_text(cells.pop("was_cancelled", None)).lower() == "true":
        yield Item(cells, key=key, reason="cancelled")
    else:
        is_done = labels or cell_text(record.get("annotation_id", record.get("annotator")))
        yield Item(cells, [labels] if is_done else [], key)
