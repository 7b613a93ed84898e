"""Whatever the user calls data, opened as tables: named columns, and rows read on demand."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, Protocol, TypeAlias

import fsspec

from snugfit.core.errors import UserError, did_you_mean, first_line, listed
from snugfit.data import conll, plain_tables
from snugfit.data.columns import known_names, plain_name
from snugfit.data.delimited import find_separator, open_delimited, sample_lines
from snugfit.data.encodings import find_encoding
from snugfit.data.file_table import Record, keys_of, sound_records, with_class_names
from snugfit.data.hints import Hints
from snugfit.data.json_tables import JsonArray, JsonLines, array_in
from snugfit.data.parquet import Arrow, Parquet
from snugfit.data.squad import Squad, is_squad
from snugfit.data.text_file import TextFile
from snugfit.data.workbook import is_workbook, open_workbook

# A path, glob, folder or URL; a list of those; a list of dicts; a DataFrame; a datasets.Dataset.
Data: TypeAlias = str | os.PathLike[str] | Iterable[Any]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (
    ".csv",
    ".tsv",
    ".jsonl",
    ".ndjson",
    ".parquet",
    ".arrow",
    ".xlsx",
    *conll.SUFFIXES,
)
_HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|dev|val|valid|validation|eval)(?![a-z])")


class Table(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def format(self) -> str: ...

    @property
    def columns(self) -> tuple[str, ...]: ...

    def digest(self) -> str:
        """A hash of the content and of how it is read."""

    def records(self) -> Iterator[tuple[int, Record]]:
        """Each row, which may be `Malformed`, after a number for `place`. Can be called again."""

    def place(self, number: int) -> str: ...


@dataclass(frozen=True)
class InMemory:
    rows: Callable[[], Iterable[Any]]
    name = "the data"
    format = "in memory"

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return keys_of(self.records())

    def digest(self) -> str:
        digest = hashlib.sha256()
        for _, record in self.records():
            digest.update(json.dumps(record, default=_steady).encode())
        return digest.hexdigest()

    def place(self, number: int) -> str:
        return f"{self.name}, row {number}"

    def records(self) -> Iterator[tuple[int, Record]]:
        for number, row in enumerate(self.rows(), 1):
            if not isinstance(row, Mapping):
                raise UserError(
                    f"{self.place(number)}: expected a dict such as "
                    f'{{"text": "...", "label": "..."}}, found a {type(row).__name__}.'
                )
            yield number, {str(key): value for key, value in row.items()}


def _steady(value: Any) -> Any:
    """Stand in for what JSON cannot hold, without the address that a repr may show."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def open_tables(
    data: Data,
    hints: Hints | None = None,
    expected: Collection[str] = (),
    lines: bool = False,
    task: str = "auto",
) -> list[Table]:
    """Open data as one table for each file, in a fixed order.

    Args:
        expected: Column names that the caller is looking for, which help to spot a header.
        lines: Read a file that does not look like a table as one text a line.
        task: What the rows are for, which says how likely a word on each line is.
    """
    patterns = as_paths(data)
    if patterns is None:
        return [InMemory(lambda: python_rows(data))]
    hints, tables = hints or Hints(), list[Table]()
    for pattern in patterns:
        if texts := _in_class_folders(pattern):
            tables.append(plain_tables.open_class_folders(pattern, texts, hints.encoding))
        else:
            tables += [_open_file(f, hints, expected, lines, task) for f in find_files(pattern)]
    return tables


def _in_class_folders(pattern: str) -> list[TextFile]:
    """The texts in a folder's own folders, if there are several of those and no table beside."""
    files, folder = list_files(pattern)
    if folder is None or any(file.suffix in (*_TABLE_SUFFIXES, ".json") for file in files):
        return []
    places = {f: PurePath(f.path).relative_to(folder).parts for f in list_files(pattern, True)[0]}
    places = {f: p for f, p in places.items() if p[1:] and not any(x[0] == "." for x in p)}
    odd = [f for f, parts in places.items() if parts[2:] or f.suffix in _TABLE_SUFFIXES]
    if odd:
        raise UserError(
            f"{pattern} is not a folder for each class with a file for each text: it holds "
            f"{odd[0].name}. Name the folder or the files that you mean."
        )
    return list(places)


def as_paths(data: Data) -> list[str] | None:
    """The paths that `data` names, or None if it holds the rows themselves."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if isinstance(data, Iterator):
        raise UserError("The data is read more than once, so pass a list, not an iterator.")
    if isinstance(data, Mapping):
        raise UserError(f"The data is a dict of {listed(data)}. Pass one split, or a list of rows.")
    if isinstance(data, list | tuple) and data and isinstance(data[0], str | os.PathLike):
        return [os.fspath(path) for path in data]
    return None


def python_rows(data: Any) -> Iterator[Any]:
    if hasattr(data, "itertuples"):  # a DataFrame, whose missing values take several forms
        for start in range(0, len(data), 4096):
            part = data.iloc[start : start + 4096]
            yield from part.astype(object).where(part.notna(), None).to_dict("records")
        return
    features = getattr(data, "features", None) or {}  # of a datasets.Dataset
    items = {key: getattr(feature, "feature", feature) for key, feature in features.items()}
    names = {key: item.names for key, item in items.items() if hasattr(item, "names")}
    for row in data:
        yield with_class_names(row, names) if names else row


def find_files(pattern: str) -> list[TextFile]:
    """The tables that a path, glob, folder or URL names."""
    files, folder = list_files(pattern)
    return files if folder is None else _tables_in_folder(pattern, files)


def list_files(pattern: str, recursive: bool = False) -> tuple[list[TextFile], str | None]:
    """The files that a path, glob, folder or URL names, and the folder's path if it is one.

    `recursive` also looks in the folders that are in it, or that a glob matches.
    """
    try:
        filesystem, path = fsspec.core.url_to_fs(pattern)
        if filesystem.isfile(path):
            return [TextFile(pattern, filesystem, path)], None
        folder = path.rstrip("/") + "/" if filesystem.isdir(path) else None
        paths = filesystem.ls(path, detail=False) if folder else filesystem.glob(path)
        if recursive:
            paths = [p for top in paths for p in _under(filesystem, top)]
        paths = sorted(filter(filesystem.isfile, paths))
    except (ImportError, ValueError, OSError) as error:
        raise UserError(f"Cannot open {pattern}: {first_line(error)}.") from error
    if not paths and not folder:
        raise UserError(f"{pattern}: no such file.{_nearby(pattern)} Check the path.")
    here = Path.cwd().as_posix() + "/"
    return [TextFile(found.removeprefix(here), filesystem, found) for found in paths], folder


def _under(filesystem: Any, path: str) -> list[str]:
    return filesystem.find(path) if filesystem.isdir(path) else [path]


def _nearby(pattern: str) -> str:
    folder = Path(pattern).parent
    return did_you_mean(pattern, map(str, islice(folder.glob("*"), 1000)))


def _tables_in_folder(folder: str, files: list[TextFile]) -> list[TextFile]:
    tables = [file for file in files if file.suffix in _TABLE_SUFFIXES]
    # Beside tables, a .json file is more likely to be about the data.
    visible = [file for file in files if not PurePath(file.path).name.startswith(".")]
    tables = tables or [file for file in visible if file.suffix == ".json"]
    names = [PurePath(file.path).name for file in tables]
    if not tables:
        raise UserError(
            f"{folder} holds no CSV, TSV, JSON, Parquet, xlsx or CoNLL file. Name the file itself."
        )
    if len({bool(_HELD_OUT_NAME.search(name.lower())) for name in names}) > 1:
        raise UserError(
            f"{folder} holds both training and test files ({listed(names)}), which should not be "
            "mixed. Name the file that you mean, and give the other to --eval."
        )
    return tables


def _open_file(
    file: TextFile, hints: Hints, expected: Collection[str], lines: bool, task: str
) -> Table:
    if is_workbook(file):
        return open_workbook(file, hints, expected)
    start = next(file.blocks(8), b"")
    if start.startswith((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")):
        return Parquet(file) if start.startswith(b"PAR1") else Arrow(file)
    file = replace(file, encoding=hints.encoding or find_encoding(file))
    head = next(file.chunks(1 << 16), (b"", 0))[0]
    if is_squad(head):
        return Squad(file)
    if not hints.layout and (path := array_in(head, file.suffix)):
        return JsonArray(file, path)
    if not any(map(str.strip, file.lines())):
        raise UserError(f"{file.name} is empty. Add rows to it, or leave it out.")
    layout = hints.layout or ("table" if hints.separator or hints.skip_lines else None)
    if layout == "table":
        return open_delimited(file, hints, expected)
    if layout:
        return (plain_tables.TextLines if layout == "lines" else plain_tables.LabelledLines)(file)
    return _open_lines(file, hints, expected, lines, task)


def _open_lines(
    file: TextFile, hints: Hints, expected: Collection[str], lines: bool, task: str
) -> Table:
    """A file whose layout only its lines can show."""
    first = next(filter(None, map(str.strip, file.lines())))
    if file.suffix in _JSON_SUFFIXES or re.match(r'\{\s*"', first):
        return JsonLines(file)
    sample, is_table = sample_lines(file), file.suffix in _TABLE_SUFFIXES
    if file.suffix != ".csv" and (fasttext := plain_tables.open_fasttext(file, sample)):
        return fasttext
    may_be_words = task in ("auto", "tag") and file.suffix != ".csv" and hints.header is None
    if may_be_words and (tagged := conll.open_conll(file, expected=task == "tag" and not lines)):
        return tagged
    has_header = _names_columns(first, expected) if hints.header is None else hints.header
    if not is_table and not has_header:
        if lines:
            return plain_tables.TextLines(file)
        is_uneven = find_separator(sample, file.suffix, expected)[1] < 0.9
        if is_uneven and "\t" not in first and plain_tables.begin_with_labels(sample):
            return plain_tables.LabelledLines(file)
    return open_delimited(file, hints, expected)


def _names_columns(line: str, expected: Collection[str]) -> bool:
    cells = re.split(r"[,;|\t]", line)
    known = known_names(expected)
    return any(plain_name(c) in known for c in cells) and all(len(c.split()) <= 3 for c in cells)


def read_table(path: Data, header: bool | None = None) -> Iterator[dict[str, Any]]:
    """Yield each row of a file as a dict, its cells unchanged: for CoNLL, a sentence's lists.

    `header` says whether the first line holds column names; None decides from the data.
    Columns without a name are called "1", "2" and so on.
    """
    for table in open_tables(path, Hints(header)):
        for _, record in sound_records(table):
            yield dict(record)
