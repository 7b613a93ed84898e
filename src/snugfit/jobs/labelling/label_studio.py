"""Label Studio tasks that bear a model's predictions, and the labelling config that shows them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from snugfit.core.files import atomic_write
from snugfit.data.readers.sheet import TEXTS, joined_labels
from snugfit.data.schema.markup import marked_spans


def config_path(tasks: Path) -> Path:
    return tasks.with_suffix(".xml")


def write_tasks(
    path: Path, rows: Sequence[Mapping[str, Any]], task: str, labels: Sequence[str]
) -> None:
    """Write the rows of `suggest` as tasks, and their labelling config beside them."""
    with atomic_write(path) as tasks, atomic_write(config_path(path)) as config:
        lines = ",\n".join(json.dumps(_task(row, task), ensure_ascii=False) for row in rows)
        tasks.write_text(f"[\n{lines}\n]\n", encoding="utf-8")
        texts = [name for name in TEXTS if name in rows[0]]
        config.write_text(_config(texts, task, labels), encoding="utf-8")


def _task(row: Mapping[str, Any], task: str) -> dict[str, Any]:
    """Build a task. Its data has the columns by which an export is known as a sheet."""
    text, suggested = row["text"], row["suggested"]
    data = {name: cell for name, cell in row.items() if name != "label"}
    values: list[dict[str, Any]]
    if task == "tag":
        spans = marked_spans(suggested, text)
        values = [{"start": a, "end": b, "text": text[a:b], "labels": [x]} for a, b, x, _ in spans]
    elif task == "multilabel":
        values = [{"choices": suggested}] if suggested else []
        data["suggested"] = joined_labels(suggested)
    else:
        values = [{"choices": [suggested]}]
    kind = "labels" if task == "tag" else "choices"
    result = [{"from_name": "label", "to_name": "text", "type": kind, "value": x} for x in values]
    prediction = {"model_version": "snugfit", "score": row["score"], "result": result}
    return {"data": data, "predictions": [prediction]}


def _config(texts: Sequence[str], task: str, labels: Sequence[str]) -> str:
    view = ElementTree.Element("View")
    for name in texts:
        ElementTree.SubElement(view, "Text", name=name, value=f"${name}")
    kind = "Label" if task == "tag" else "Choice"
    control = ElementTree.SubElement(view, f"{kind}s", name="label", toName="text")
    if task != "tag":
        control.set("choice", "multiple" if task == "multilabel" else "single")
    for label in labels:
        ElementTree.SubElement(control, kind, value=label)
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding="unicode") + "\n"
