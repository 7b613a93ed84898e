"""Expanding a path, glob, folder or URL into the files that it names."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, TypeAlias

from snugfit.core.errors import UserError, did_you_mean, first_line, listed
from snugfit.core.retries import storage_options
from snugfit.data.files.text_file import TextFile

# A path, glob, folder or URL; a list of those; a list of dicts; a DataFrame; a datasets.Dataset.
Data: TypeAlias = str | os.PathLike[str] | Iterable[Any]

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bioes")
_ROW_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".arrow", ".xlsx")
YAML_SUFFIXES = (".yml", ".yaml")
TABLE_SUFFIXES = _ROW_SUFFIXES + CONLL_SUFFIXES

_HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|dev|val|valid|validation|eval)(?![a-z])")


def in_class_folders(pattern: str) -> list[TextFile]:
    """List the text files of a folder that has a subfolder for each class.

    The list is empty if `pattern` is not a folder, or if it holds a table or a Rasa project.
    """
    files, folder = list_files(pattern)
    if folder is None or any(file.suffix in (*TABLE_SUFFIXES, ".json") for file in files):
        return []
    places = {f: PurePath(f.path).relative_to(folder).parts for f in list_files(pattern, True)[0]}
    places = {f: p for f, p in places.items() if p[1:] and not any(x[0] == "." for x in p)}
    if all(file.suffix in YAML_SUFFIXES for file in places) or any(map(has_nlu, places)):
        return []
    odd = [f for f, parts in places.items() if parts[2:] or f.suffix in TABLE_SUFFIXES]
    if odd:
        raise UserError(
            f"{pattern} is not a folder for each class with a file for each text: it holds "
            f"{odd[0].name}. Name the folder or the files that you mean."
        )
    return list(places)


def has_nlu(file: TextFile) -> bool:
    """Whether this is YAML with Rasa's examples, rather than its stories, rules or settings."""
    lines = file.lines() if file.suffix in YAML_SUFFIXES else ()
    return any(re.match(r"""["']?nlu["']?\s*:""", line) for line in lines)


def as_paths(data: Data) -> list[str] | None:
    """Return the paths that `data` names, or None if it holds the rows themselves."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if isinstance(data, Iterator):
        raise UserError("The data is read more than once, so pass a list, not an iterator.")
    if isinstance(data, Mapping):
        raise UserError(f"The data is a dict of {listed(data)}. Pass one split, or a list of rows.")
    if isinstance(data, list | tuple) and data and isinstance(data[0], str | os.PathLike):
        return [os.fspath(path) for path in data]
    return None


def find_files(pattern: str) -> list[TextFile]:
    """List the table files that a path, glob, folder or URL names."""
    files, folder = list_files(pattern)
    return files if folder is None else _tables_in_folder(pattern, files)


def list_files(pattern: str, recursive: bool = False) -> tuple[list[TextFile], str | None]:
    """Return the files that a path, glob, folder or URL names, and its path if it is a folder.

    `recursive` also looks in the folders that are in it, or that a glob matches.
    """
    from fsspec.core import url_to_fs

    try:
        filesystem, path = url_to_fs(pattern, **storage_options(pattern))
        if filesystem.isfile(path):
            return [TextFile(pattern, filesystem, path)], None
        folder = path.rstrip("/") + "/" if filesystem.isdir(path) else None
        paths = filesystem.ls(path, detail=False) if folder else filesystem.glob(path)
        if recursive:
            paths = [p for top in paths for p in _under(filesystem, top)]
        paths = sorted(filter(filesystem.isfile, paths))
    except Exception as error:  # each storage's client has errors of its own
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
    tables = [file for file in files if file.suffix in TABLE_SUFFIXES]
    # Beside tables, a .json file is more likely to be about the data.
    visible = [file for file in files if not PurePath(file.path).name.startswith(".")]
    tables = tables or [file for file in visible if file.suffix == ".json"]
    tables = tables or list(filter(has_nlu, list_files(folder, True)[0]))
    names = [PurePath(file.path).name for file in tables]
    if not tables:
        raise UserError(
            f"{folder} holds no CSV, TSV, JSON, Parquet, xlsx, CoNLL, brat or Rasa NLU file. Name "
            "the file itself."
        )
    if len({bool(_HELD_OUT_NAME.search(name.lower())) for name in names}) > 1:
        raise UserError(
            f"{folder} holds both training and test files ({listed(names)}), which should not be "
            "mixed. Name the file that you mean, and give the other to --eval."
        )
    return tables
