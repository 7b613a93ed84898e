"""Tables without cells: a text on each line, with or without its label, or one in each file."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import PurePath

from snugfit.core.files import fingerprint
from snugfit.data.files.encodings import find_encoding
from snugfit.data.files.file_table import FileTable, Malformed, Record
from snugfit.data.files.text_file import TextFile

_FASTTEXT = re.compile(r"(?<!\S)__label__(\S+)[ \t]*")


@dataclass(frozen=True)
class TextLines(FileTable):
    """A file with a text on each line. Empty lines count, so that results line up with it."""

    header: bool = False
    columns = ("text",)

    @property
    def format(self) -> str:
        return "one text a line" + ", under a header" * self.header

    def digest(self) -> str:
        return super().digest() + "/header" * self.header

    def records(self) -> Iterator[tuple[int, Record]]:
        for number, line in islice(enumerate(self.file.lines(), 1), self.header, None):
            yield number, {"text": line.rstrip("\r\n")}


class LabelledLines(FileTable):
    format = "a label and a text on each line"
    columns = ("label", "text")

    def records(self) -> Iterator[tuple[int, Record]]:
        for number, line in enumerate(self.file.lines(), 1):
            if len(parts := line.strip().split(maxsplit=1)) == 2:
                yield number, dict(zip(self.columns, parts, strict=True))
            elif parts:
                yield number, Malformed("there is only one word. Write a label, then a text.", line)


def begin_with_labels(lines: Sequence[str]) -> bool:
    """Whether the lines start with labels: few first words that recur, unlike in prose."""
    rows = [parts for line in lines if len(parts := line.split(maxsplit=1)) == 2]
    firsts = Counter(first for first, _ in rows)
    lone = sum(count == 1 for count in firsts.values())
    is_whole = len(rows) >= 0.98 * sum(map(bool, map(str.strip, lines)))
    return is_whole and len(firsts) > 1 and lone <= len(rows) / 50


@dataclass(frozen=True)
class FastText(FileTable):
    has_sets: bool  # whether some line has several labels
    format = "fastText lines"
    columns = ("label", "text")

    def records(self) -> Iterator[tuple[int, Record]]:
        for number, line in enumerate(self.file.lines(), 1):
            if line.strip():
                labels, text = _FASTTEXT.findall(line), _FASTTEXT.sub("", line).strip()
                label = labels if self.has_sets else next(iter(labels), None)
                yield number, {"label": label or None, "text": text}


def open_fasttext(file: TextFile, lines: Sequence[str]) -> FastText | None:
    filled = [line for line in lines if line.strip()]
    if sum(bool(_FASTTEXT.search(x)) for x in filled) <= len(filled) / 2:
        return None
    return FastText(file, any(len(_FASTTEXT.findall(line)) > 1 for line in file.lines()))


@dataclass(frozen=True)
class ClassFolders:
    """A folder for each class, with a file for each text."""

    name: str
    files: Sequence[TextFile]
    format = "a folder for each class"
    columns = ("label", "text")

    def digest(self) -> str:
        return fingerprint([(_class_of(file), file.digest()) for file in self.files])

    def place(self, number: int) -> str:
        return self.files[number - 1].name

    def records(self) -> Iterator[tuple[int, Record]]:
        for number, file in enumerate(self.files, 1):
            yield number, {"label": _class_of(file), "text": "".join(file.lines()).strip()}


def open_class_folders(name: str, files: Sequence[TextFile], encoding: str | None) -> ClassFolders:
    return ClassFolders(name, [replace(f, encoding=encoding or find_encoding(f)) for f in files])


def _class_of(file: TextFile) -> str:
    return PurePath(file.path).parent.name
