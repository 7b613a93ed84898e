"""Prodigy's `db-out`: a question on each line, with the answer "accept", "reject" or "ignore"."""

from collections.abc import Iterator, Sequence

from snugfit.data.files.file_table import Record, Table
from snugfit.data.readers.tools.export import Item, Label, Layout, span_label
from snugfit.data.schema.cells import cell_text, structured
from snugfit.data.schema.columns import TARGET_NAMES, plain_name

_ANSWERS = ("accept", "reject", "ignore")
_SIGNS = {"_input_hash", "_task_hash", "_view_id", "spans", "accept", "label"}
_NOT_DATA = {"answer", "accept", "label", "spans", "user_input", "tokens", "options", "config"}
_SPAN_VIEWS = ("ner_manual", "spans_manual", "relations")
_FORM_VIEWS = ("blocks", "text_input")


def recognise(table: Table, first: Sequence[Record]) -> Layout | None:
    has_answers = all(str(record.get("answer")) in _ANSWERS for record in first)
    is_marked = "_task_hash" in first[0] and any(str(r.get("answer")) in _ANSWERS for r in first)
    if is_marked or (has_answers and any(record.keys() & _SIGNS for record in first)):
        return Layout("Prodigy", _question, across_files=True)
    return None


def _question(record: Record) -> Iterator[Item]:
    cells = {k: v for k, v in record.items() if k not in _NOT_DATA and not k.startswith("_")}
    answer, view = record.get("answer"), record.get("view_id") or record.get("_view_id")
    about = [record.get("_input_hash"), record.get("text")]
    key = about if any(about) else None
    accept, spans = structured(record.get("accept")), structured(record.get("spans"))
    labels = {}
    if isinstance(accept, list) or record.get("options"):
        # An option's id is its label, unless that is only a number.
        options = structured(record.get("options")) or []
        names = {x["id"]: x.get("text", x["id"]) for x in options if isinstance(x["id"], int)}
        labels["accept"] = Label("choices", [cell_text(names.get(x, x)) for x in accept or []])
    elif record.get("label") and view not in ("ner", *_SPAN_VIEWS):
        labels["label"] = Label("votes", [(cell_text(record["label"]), answer == "accept")])
    if record.get("user_input"):
        labels["user_input"] = Label("texts", [cell_text(record["user_input"])])
    if view in _FORM_VIEWS and not record.keys() & {"spans", "tokens"}:
        # A text box is saved under whatever name the recipe gave it.
        for name in [name for name in cells if plain_name(name) in TARGET_NAMES and not labels]:
            labels[name] = Label("texts", list(filter(None, [cell_text(cells.pop(name))])))
    # Beside a question about the whole text, spans only show what a pattern has matched.
    elif view in (*_SPAN_VIEWS, "blocks") or not labels:
        kept = [span for span in spans or [] if span.get("answer", "accept") == "accept"]
        labels["spans"] = span_label(kept, "accepted" if view == "ner" else "spans")
    if answer == "accept" or (answer == "reject" and "label" in labels):
        yield Item(cells, [labels], key)
    else:
        reasons = {"reject": "rejected", "ignore": "ignored"}
        yield Item(cells, key=key, reason=reasons.get(str(answer), "unlabelled"))
