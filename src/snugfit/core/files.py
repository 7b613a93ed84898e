"""Atomic writes, folder locks, versioned manifests and fingerprints."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snugfit.core.errors import UserError, first_line
from snugfit.core.places import StoragePath, is_remote, remove_remote, scratch, upload

PARTIAL = ".partial"
LOCK = ".lock"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a `UserError`."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers are written in Rust, and give only the text of an OS error.
        if not isinstance(error, OSError) and "(os error " not in str(error):
            raise
        code = getattr(error, "errno", None)
        if code in (errno.ENOSPC, errno.EDQUOT) or "space" in str(error).lower():
            raise UserError(
                f"Cannot write {path}: the disk is full. What was saved before is whole.\n"
                "Free some space and run the same command again."
            ) from error
        raise UserError(
            f"Cannot write {path}: {first_line(error)}.\n"
            "Check the path, its permissions and the free space, then run the same command again."
        ) from error


@contextmanager
def atomic_write(path: StoragePath) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, then sync it and rename it to `path`.

    The caller must be the only writer of `path`: the temporary name is fixed, so that the next
    process clears what a killed one left. A remote folder has no rename, and is complete once its
    manifest is there.
    """
    if is_remote(path):
        with scratch(path.name) as temporary:
            with writing(temporary):
                yield temporary
            upload(temporary, path)
        return
    temporary = path.with_name(path.name + PARTIAL)
    with writing(path):
        remove(temporary)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            for entry in temporary.iterdir() if temporary.is_dir() else ():
                _sync(entry)
            _sync(temporary)
            if temporary.is_dir():
                remove(path)
            temporary.replace(path)
            _sync(path.parent)
        finally:
            remove(temporary)


@contextmanager
def locked(folder: StoragePath, wait: bool = False) -> Iterator[None]:
    """Hold a folder's write lock, which the operating system releases if the process dies.

    Object storage has no locks, so there it is up to the user.
    """
    if is_remote(folder):
        yield
        return
    from filelock import FileLock, Timeout

    lock = FileLock(folder / LOCK, blocking=wait)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another run is writing to {folder}. Wait for it, or choose another --out."
            ) from None
    try:
        yield
    finally:
        lock.release()


def _sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: StoragePath) -> None:
    if is_remote(path):
        remove_remote(path)
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_json(path: StoragePath, content: dict[str, Any]) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_manifest(path: StoragePath, newest_format: int) -> dict[str, Any] | None:
    """Read a versioned JSON file. None if it is missing or torn; a newer format is refused."""
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    except Exception as error:  # each storage's client has errors of its own
        raise UserError(
            f"Cannot read {path}: {first_line(error)}.\nCheck that you may read it and, for a URL, "
            "the network and the credentials."
        ) from error
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        return None
    if manifest["format"] > newest_format:
        raise UserError(
            f"{path} is in format {manifest['format']}, and this snugfit reads up to format "
            f"{newest_format}. Upgrade snugfit to open it."
        )
    return manifest


def fingerprint(*parts: Any) -> str:
    """Return a short hash of JSON-serialisable values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
