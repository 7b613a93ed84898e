"""brat's standoff format: each text in a .txt file, and its annotations in an .ann beside it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import PurePath
from typing import Any

from snugfit.core.errors import UserError, quoted
from snugfit.core.files import fingerprint
from snugfit.data.files.encodings import find_encoding
from snugfit.data.files.file_table import Annotated, Malformed, Record, Table
from snugfit.data.files.finding import TABLE_SUFFIXES, list_files
from snugfit.data.files.text_file import TextFile
from snugfit.data.readers.tools.export import Item, Layout, span_label

_TEXT_BOUND = re.compile(r"T\S*\s+(\S+) (\d{1,12} \d{1,12}(?:;\d{1,12} \d{1,12})*)(?:\s(.*))?")


@dataclass(frozen=True)
class Brat:
    """A row for each document. Relations, events, attributes and notes are not read."""

    name: str
    documents: Sequence[tuple[TextFile, TextFile | None]]  # the text and its annotations
    format = "brat"
    columns = ("file", "text", "entities")

    def digest(self) -> str:
        return fingerprint([[file and file.digest() for file in pair] for pair in self.documents])

    def place(self, number: int) -> str:
        text, annotations = self.documents[number - 1]
        return (annotations or text).name

    def records(self) -> Iterator[tuple[int, Record]]:
        for number, (file, annotations) in enumerate(self.documents, 1):
            cells = {"file": file.name, "text": "".join(file.lines()), "entities": None}
            yield number, _document(cells, annotations) if annotations else cells


def _document(cells: dict[str, Any], annotations: TextFile) -> Record:
    spans, notes = [], []
    for number, line in enumerate(annotations.lines(), 1):
        if not line.startswith("T"):
            continue
        if not (match := _TEXT_BOUND.fullmatch(line.strip())):
            problem = f"line {number}, {quoted(line.strip())}, needs a type, a start and an end."
            return Malformed(f"{problem} Fix it.", line)
        pieces = sorted(tuple(map(int, piece.split())) for piece in match[2].split(";"))
        quote = None if pieces[1:] else match[3]
        spans.append(
            {"start": pieces[0][0], "end": pieces[-1][1], "label": match[1], "text": quote}
        )
        # brat also cuts a span at each line break.
        gaps = (cells["text"][one[1] : other[0]] for one, other in pairwise(pieces))
        notes += ["discontinuous"] * any(map(str.strip, gaps))
    return Annotated(cells | {"entities": spans}, {}, tuple(notes))


def recognise(table: Table, first: Sequence[Record]) -> Layout | None:
    # brat needs an .ann file, even an empty one, for each text that it is to show.
    return Layout("brat", _item, across_files=True, pads=True) if isinstance(table, Brat) else None


def _item(document: Record) -> Iterator[Item]:
    cells = {name: document[name] for name in ("file", "text")}
    if isinstance(document, Annotated):
        labels = {"entities": span_label(document["entities"])}
        yield Item(cells, [labels], document["text"], notes=document.notes)
    else:
        yield Item(cells, key=document["text"])


def open_brat(pattern: str, encoding: str | None) -> Brat | None:
    """Open a folder, at any depth, or the files that a pattern names, if some are .ann files."""
    files, folder = list_files(pattern)
    if folder and not any(file.suffix in (*TABLE_SUFFIXES, ".json") for file in files):
        files = list_files(pattern, recursive=True)[0]
    files = [file for file in files if not PurePath(file.path).name.startswith(".")]
    annotations = {file.path[:-4]: file for file in files if file.path.lower().endswith(".ann")}
    if not annotations:
        return None
    texts = {file.path[:-4]: file for file in files if file.path.lower().endswith(".txt")}
    for stem, file in annotations.items():
        text = replace(file, name=f"{file.name[:-4]}.txt", path=f"{stem}.txt")
        if stem not in texts and not file.filesystem.isfile(text.path):
            raise UserError(
                f"{file.name} has no {text.name} beside it. Add it, or remove the file."
            )
        texts.setdefault(stem, text)

    def decoded(file: TextFile) -> TextFile:
        return replace(file, encoding=encoding or find_encoding(file))

    annotations = {stem: decoded(file) for stem, file in annotations.items()}
    return Brat(pattern, [(decoded(texts[stem]), annotations.get(stem)) for stem in sorted(texts)])
