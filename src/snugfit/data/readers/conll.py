"""Readers of CoNLL files: a word on each line, and an empty line after each sentence.

A record is a sentence, with a list in each column.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from snugfit.core.errors import UserError, counted, listed
from snugfit.data.files.file_table import FileTable, Record
from snugfit.data.files.finding import CONLL_SUFFIXES
from snugfit.data.files.text_file import TextFile
from snugfit.data.schema.tags import are_entity_tags, parts

_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_GAP = re.compile(r"[ \t]+")
_COMMENT = re.compile(r"#[ \t]")
_SETTING = re.compile(r"# ?[\w.-]+( \w+)? = ")  # "# sent_id = 7"
_HEADING = re.compile(r"(tag|label|ner)s?", re.IGNORECASE)


def _sentences(
    table: "Conll | ConllU", cells_of: Callable[[str, bool], list[str] | None]
) -> Iterator[tuple[int, Record]]:
    """Yield each sentence as a record of lists, after the number of its first line.

    `cells_of` takes a line and whether it opens a sentence, and returns None if it is not a word.
    """
    words: list[list[str]] = []
    first = 0

    def sentence() -> tuple[int, Record]:
        return first, dict(zip(table.columns, map(list, zip(*words, strict=True)), strict=True))

    for number, line in enumerate(table.file.lines(), 1):
        if not line.strip(" \t\r\n") or line.startswith("-DOCSTART-"):
            if words:
                yield sentence()
            words = []
        elif (cells := cells_of(line.rstrip("\r\n"), not words)) is not None:
            if len(cells) != len(table.columns):
                raise UserError(
                    f"{table.place(number)}: found {counted(len(cells), 'column')} where other "
                    f"words have {len(table.columns)}: {listed(cells, 5)}.\nGive each word the "
                    "same columns, and leave an empty line between sentences."
                )
            first = first if words else number
            words.append(cells)
    if words:
        yield sentence()


class ConllU(FileTable):
    format = "CoNLL-U"
    columns = _CONLLU

    def records(self) -> Iterator[tuple[int, Record]]:
        def cells_of(line: str, _opens: bool) -> list[str] | None:
            # Ranges such as 3-4 and empty nodes such as 8.1 are not words.
            return None if re.match(r"#|\d+[-.]\d+\t", line) else line.split("\t")

        return _sentences(self, cells_of)


@dataclass(frozen=True)
class Conll(FileTable):
    columns: tuple[str, ...]
    tagged: tuple[int, ...]  # the columns that mark entities
    format = "CoNLL"

    def records(self) -> Iterator[tuple[int, Record]]:
        return _sentences(self, self._cells)

    def _cells(self, line: str, opens: bool) -> list[str] | None:
        cells = _split(line)
        if len(cells) != len(self.columns) == line.count("\t") + 1 > 1:  # a word with a space
            cells = line.split("\t")
        if not opens:
            return cells
        fits = len(cells) == len(self.columns)
        odd = [cells[index] for index in self.tagged if fits and not parts(cells[index])[0]]
        # "#" starts a comment only where the line cannot be a word: tweets are full of hashtags.
        if _SETTING.match(line) or (_COMMENT.match(line) and (odd or not fits)):
            return None
        return None if odd and all(map(_HEADING.fullmatch, odd)) else cells


def _split(line: str) -> list[str]:
    return _GAP.split(line.strip(" \t\r\n"))


def open_conll(file: TextFile, expected: bool) -> Conll | ConllU | None:
    """Open a file as CoNLL if it looks like it. Less evidence is needed if tags are `expected`."""
    lines = list(islice(file.lines(), 2000))
    words = [x for x in lines if x.strip() and not x.startswith(("#", "-DOCSTART-"))]
    if not words:
        return None
    if all(line.count("\t") == 9 for line in words[:5]) and re.match(r"1(-\d+)?\t", words[0]):
        second = words[1] if len(words) > 1 else ""
        if file.suffix == ".conllu" or ("\t_" in words[0] and re.match(r"[12]\t", second)):
            return ConllU(file)
    width, count = Counter(len(_split(line)) for line in words).most_common(1)[0]
    rows = [cells for cells in map(_split, words) if len(cells) == width]
    tagged = tuple(i for i, column in enumerate(zip(*rows, strict=True)) if _is_tags(column))
    breaks = sum(not line.strip() for line in lines)
    regular = width > 1 and count >= 0.7 * len(words)
    # Without entities to go by: short lines in groups, with no punctuation that parts cells.
    plain = not any(re.search(r"\w[,;|]\w", line) for line in words[:3]) and count == len(words)
    grouped = plain and 1 < breaks < len(words) / 2
    if file.suffix in CONLL_SUFFIXES or (regular and (tagged or expected or grouped)):
        return Conll(file, tuple(str(n) for n in range(1, width + 1)), tagged)
    return None


def _is_tags(column: tuple[str, ...]) -> bool:
    tags = [cell for cell in column if parts(cell)[0]]
    return len(tags) >= 0.8 * len(column) and are_entity_tags(set(tags))
