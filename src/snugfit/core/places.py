"""Local and remote storage paths. A remote one is a `UPath`, which is read just as a `Path` is."""

import fnmatch
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

from snugfit.core.errors import UserError, first_line
from snugfit.core.retries import storage_options

# It may be remote, so code that takes one must not rename, append to, lock or map what is in it.
StoragePath: TypeAlias = Path

_VERSIONS = "mtime", "LastModified", "last_modified", "updated", "ETag", "etag", "blob_id"


def place_of(name: str | os.PathLike[str]) -> StoragePath:
    """Parse a local path or a URL, and check that a URL's storage can be reached."""
    text = str(name).removeprefix("file://")
    if "://" not in text:
        return Path(text).expanduser()
    from upath import UPath

    with storage_errors(text):
        # Other processes write there too, so a listing is never reused.
        place: Any = UPath(text.rstrip("/"), use_listings_cache=False, **storage_options(text))
        place.exists()
    return place


def is_remote(place: StoragePath) -> bool:
    return not isinstance(place, Path)


def address(place: StoragePath) -> str:
    """Return a path or URL that is valid in a process with another working directory."""
    return str(place if is_remote(place) else place.absolute())


@contextmanager
def storage_errors(place: object) -> Iterator[None]:
    """Turn any error of a remote storage client into a `UserError`."""
    try:
        yield
    except Exception as error:  # each storage's client has errors of its own
        raise UserError(
            f"Cannot reach {place}: {first_line(error)}.\nCheck the address, the network and the "
            "credentials, then run the same command again."
        ) from error


def listing(folder: Any, nested: str = "") -> dict[str, dict[str, Any]]:
    """Fetch the metadata of each file in a remote folder, and in subfolders that match `nested`."""
    with storage_errors(folder):
        entries = folder.fs.ls(folder.path, detail=True) if folder.exists() else []
    named = {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in entries}
    files = {name: entry for name, entry in named.items() if entry["type"] == "file"}
    for name in fnmatch.filter(named.keys() - files.keys(), nested):
        files |= {f"{name}/{inner}": entry for inner, entry in listing(folder / name).items()}
    return files


def file_sizes(folder: StoragePath) -> dict[str, int]:
    if is_remote(folder):
        return {name: details["size"] for name, details in listing(folder).items()}
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        return {entry.name: entry.stat().st_size for entry in entries if entry.is_file()}
    return {}


def version(details: dict[str, Any]) -> list[str]:
    """Return the fields of a remote file's metadata that change when its content does."""
    return [str(details[key]) for key in ("size", *_VERSIONS) if key in details]


def upload(source: Path, place: Any) -> None:
    """Copy a file or a folder. A folder's JSON goes last, so that its manifest commits it."""
    if source.is_dir():
        for entry in sorted(source.iterdir(), key=lambda path: (path.suffix == ".json", path.name)):
            upload(entry, place / entry.name)
        return
    with storage_errors(place):
        try:
            place.fs.put_file(str(source), place.path)
        except FileNotFoundError:
            if not place.parents[-1].exists():  # a mistyped bucket is not to be made
                raise
            place.fs.makedirs(place.parent.path, exist_ok=True)
            place.fs.put_file(str(source), place.path)


def download(place: Any, target: Path) -> None:
    with storage_errors(place):
        place.fs.get_file(place.path, str(target))


def download_files(folder: StoragePath, names: Iterable[str], target: Path) -> None:
    target.mkdir()
    for name in names:
        (target / name).parent.mkdir(exist_ok=True)
        download(folder / name, target / name)


def move(source: Any, target: Any) -> None:
    """Move a file or a folder. A remote folder goes file by file, and repeating that is safe."""
    if not is_remote(source):
        source.replace(target)
        return
    with storage_errors(source):
        for path in source.fs.find(source.path):
            source.fs.mv(path, target.path + path.removeprefix(source.path))


def remove_remote(place: Any) -> None:
    with storage_errors(place), suppress(FileNotFoundError):
        place.fs.rm(place.path, recursive=True)


@contextmanager
def scratch(name: str) -> Iterator[Path]:
    """Yield a temporary local path, not yet created, and remove it afterwards."""
    with TemporaryDirectory(prefix="snugfit-", ignore_cleanup_errors=True) as folder:
        yield Path(folder, name)


@contextmanager
def local_file(place: StoragePath) -> Iterator[Path]:
    """Yield a local file as it is, or a temporary copy of a remote one."""
    if not is_remote(place):
        yield place
        return
    with scratch(place.name) as copy:
        download(place, copy)
        yield copy
