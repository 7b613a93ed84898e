"""spaCy's JSON: (text, annotations) pairs, `Doc.to_json`, and the training format of version 2."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from snugfit.core.errors import quoted
from snugfit.data.files.file_table import Record, Table
from snugfit.data.readers.tools.export import Item, Label, Layout, span_label
from snugfit.data.schema.cells import structured
from snugfit.data.schema.spans import Span
from snugfit.data.schema.tags import entities, parts

_NOT_DATA = {"cats", "ents", "entities", "spans", "tokens", "sents"}


def recognise(table: Table, first: Sequence[Record]) -> Layout | None:
    paragraphs = first[0].get("paragraphs")
    if isinstance(paragraphs, list) and any(
        isinstance(each, Mapping) and "sentences" in each for each in paragraphs
    ):
        return Layout("spaCy's training JSON", _document, marks_labels=False)
    has_groups = any(isinstance(structured(r.get("cats")), Mapping) for r in first) or any(
        isinstance(spans := r.get("spans"), Mapping) and "start" not in spans for r in first
    )
    if "text" in table.columns and (has_groups or first[0].keys() >= {"ents", "tokens"}):
        return Layout("spaCy JSON", _doc)
    return None


def _doc(record: Record) -> Iterator[Item]:
    labels = {name: span_label(record[name]) for name in ("ents", "entities") if name in record}
    if isinstance(groups := structured(record.get("spans")), Mapping):
        labels |= {f"spans.{name}": span_label(spans) for name, spans in groups.items()}
    elif groups is not None:
        labels["spans"] = span_label(groups)
    cells = {name: cell for name, cell in record.items() if name not in _NOT_DATA}
    labels |= _cats(structured(record.get("cats")) or {})
    yield Item(cells, [labels] if labels else [])


def _cats(scores: Mapping[str, Any]) -> dict[str, Label]:
    try:
        votes = [(name, float(x) >= 0.5) for name, x in scores.items() if x is not None]
    except ValueError:
        raise ValueError(f'"cats" is {quoted(scores)}. Give each a number from 0 to 1.') from None
    return {"cats": Label("votes", votes)} if votes else {}


def _document(document: Record) -> Iterator[Item]:
    for paragraph in document["paragraphs"]:
        tokens = [token for sentence in paragraph["sentences"] for token in sentence["tokens"]]
        words, tags = [token["orth"] for token in tokens], [token.get("ner") for token in tokens]
        text = paragraph.get("raw") or " ".join(words)
        labels = _cats({cat["label"]: cat["value"] for cat in paragraph.get("cats", [])})
        if paragraph.get("raw") and paragraph.get("entities"):
            labels["entities"] = span_label(paragraph["entities"])
        elif tags and all(tag and parts(tag)[0] for tag in tags):  # "-" stands for "not known"
            at = list(_offsets(text, words))
            spans = [Span(at[a][0], at[b - 1][1], kind) for kind, a, b in entities(tags)]
            labels["entities"] = Label("spans", spans)
        cells: dict[str, Any] = {"text": text}
        if any("tag" in token for token in tokens):
            cells |= {"tokens": words, "tags": [token.get("tag") for token in tokens]}
        yield Item(cells, [labels] if labels else [])


def _offsets(text: str, words: Sequence[str]) -> Iterator[tuple[int, int]]:
    end = 0
    for word in words:
        if (start := text.find(word, end)) < 0:
            raise ValueError(f'the token {quoted(word)} is not in "raw". Fix it, or remove "raw".')
        end = start + len(word)
        yield start, end
