"""Resolving whatever the user gives as raw text into a list of files."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from snugfit.core.cache import cached
from snugfit.core.console import log
from snugfit.core.errors import UserError, listed
from snugfit.core.files import fingerprint
from snugfit.core.places import StoragePath, address, is_remote, version
from snugfit.data.files.finding import Data, as_paths, list_files
from snugfit.data.files.text_file import TextFile
from snugfit.data.readers.in_memory import python_rows

_ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")


def find_sources(data: Data, skipping: StoragePath | None = None) -> list[TextFile]:
    """List every file once, sorted by address. Folders are searched recursively.

    `skipping` is the folder being written, which may lie inside one that is read.
    """
    patterns = as_paths(data)
    if patterns is None:
        return [_spooled(data)]
    files: dict[str, TextFile] = {}
    for pattern in patterns:
        found, folder = list_files(pattern, recursive=True)
        found = [f for f in found if skipping is None or not _is_in(f, skipping)]
        if folder is not None:
            aside = {file.path for file in found if _is_metadata(file.path.removeprefix(folder))}
            if shown := [PurePosixPath(p).name for p in sorted(aside) if not p.endswith("/.lock")]:
                log.info(f"In {pattern}, not reading {listed(shown, 4)}")
            found = [file for file in found if file.path not in aside]
        if not found:
            raise UserError(f"{pattern} holds no file to read. Check the path.")
        files |= {file.address: file for file in found}
    return [files[address] for address in sorted(files)]


def _is_in(file: TextFile, folder: StoragePath) -> bool:
    if is_remote(folder):
        return file.address.startswith(f"{address(folder)}/")
    return Path(file.path).resolve().is_relative_to(folder.resolve())


def _is_metadata(relative: str) -> bool:
    """Whether a file is hidden, a marker such as Spark's _SUCCESS, or a note about the data."""
    parts = PurePosixPath(relative).parts
    hidden = any(part.startswith((".", "_")) for part in parts)
    return hidden or parts[-1].lower().split(".")[0] in _ABOUT_THE_DATA


def stamp(file: TextFile) -> str:
    """Hash a file's metadata, to notice changes: a corpus is too large to hash each time."""
    return fingerprint(version(file.details))


def opening(file: TextFile) -> str:
    """Hash a file's name, size and first bytes, to recognise it after a move."""
    with file.opened() as stream:
        start = hashlib.sha256(stream.read(1 << 16)).hexdigest()
    return fingerprint(PurePosixPath(file.path).name, file.size, start)


def _spooled(data: Any) -> TextFile:
    """Write in-memory rows to the cache as JSON lines, under the hash of their content."""

    def lines() -> Iterator[bytes]:
        for row in python_rows(data):
            record = row if isinstance(row, Mapping) else {"text": row}
            plain = {str(key): value for key, value in record.items()}
            yield json.dumps(plain, default=lambda _: None).encode() + b"\n"

    def build(path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(lines())

    digest = hashlib.sha256()
    for line in lines():
        digest.update(line)
    name = f"texts/{digest.hexdigest()[:32]}.jsonl"
    path = cached(name, lambda path: path if path.is_file() else None, build)
    return replace(list_files(os.fspath(path))[0][0], name="the data")
