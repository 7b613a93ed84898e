"""Atomic downloads, and extracting the wanted files from an archive."""

import hashlib
import http.client
import shutil
import time
import urllib.error
import urllib.parse
import urllib.request
import uuid
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from snugfit.core import retries
from snugfit.core.cache import cached
from snugfit.core.console import progress
from snugfit.core.errors import UserError, first_line
from snugfit.core.files import file_digest, fingerprint, read_manifest, write_json, writing
from snugfit.core.places import version
from snugfit.data.files.text_file import TextFile

_FORMAT = 1
_MANIFEST = ".download.json"
_MOST_EXPANSION = 200  # text packs to about a fifth


@dataclass(frozen=True)
class Remote:
    url: str
    size: int | None = None  # these two where the host publishes them
    sha256: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Follows redirects, and takes a token along only to the host that it is for."""

    def redirect_request(self, req: urllib.request.Request, *args: Any, **kwargs: Any) -> Any:
        new = super().redirect_request(req, *args, **kwargs)
        if new and (new.type, new.host) != urllib.parse.urlsplit(req.full_url)[:2]:
            new.remove_header("Authorization")
        return new


class _Broken(Exception):
    """A transfer that is worth another try."""


def downloaded(name: str, build: Callable[[Path], None]) -> Path:
    """Return a folder in the cache, calling `build` unless it is there with every file intact."""

    def load(folder: Path) -> Path | None:
        if folder.exists() and not (folder / _MANIFEST).exists():
            raise UserError(
                f"{folder} is in the way of a download, and snugfit did not write it. Move it, or "
                "set SNUGFIT_CACHE to another folder."
            )
        manifest = read_manifest(folder / _MANIFEST, _FORMAT)
        whole = manifest is not None and all(
            (folder / file).is_file() and file_digest(folder / file) == digest
            for file, digest in manifest["files"].items()
        )
        return folder if whole else None

    def build_and_list(folder: Path) -> None:
        folder.mkdir()
        build(folder)
        files = {path.name: file_digest(path) for path in sorted(folder.iterdir())}
        write_json(folder / _MANIFEST, {"format": _FORMAT, "files": files})

    return cached(f"data/{name}", load, build_and_list)


def local_copy(file: TextFile) -> TextFile:
    """Return the file itself or, if it is remote, a copy in the cache under the same name."""
    if file.is_local:
        return file
    name, stated = "data" + "".join(PurePath(file.path).suffixes[-2:]), version(file.details)
    # A size alone does not show a change, so such a file is fetched again.
    wanted = {"format": 1, "version": stated if stated[1:] else uuid.uuid4().hex}

    def load(folder: Path) -> Path | None:
        is_current = read_manifest(folder / "version.json", 1) == wanted
        return folder / name if is_current and (folder / name).exists() else None

    def build(folder: Path) -> None:
        write_json(folder / "version.json", wanted)
        with file.opened() as stored, writing(folder), (folder / name).open("wb") as copy:
            shutil.copyfileobj(stored, copy, 1 << 24)

    from fsspec.implementations.local import LocalFileSystem

    path = cached(f"tables/{fingerprint(file.address)}", load, build)
    return replace(file, filesystem=LocalFileSystem(), path=path.as_posix())


def download(remote: Remote, path: Path) -> None:
    for pause in (*retries.PAUSES, None):
        try:
            _transfer(remote, path)
            return
        except (_Broken, OSError, http.client.HTTPException) as error:
            refusal = error if isinstance(error, urllib.error.HTTPError) else None
            if pause is None or (refusal and not retries.is_transient(refusal.code)):
                raise UserError(
                    f"Cannot download {remote.url}: {first_line(error)}.\nNothing of it was kept. "
                    "Check the network and run the command again, or fetch the files yourself "
                    "and pass their folder."
                ) from error
            time.sleep(retries.pause_for(refusal.headers, pause) if refusal else pause)


def _transfer(remote: Remote, path: Path) -> None:
    request = urllib.request.Request(remote.url, headers=dict(remote.headers))
    opener = urllib.request.build_opener(_Redirects)
    digest, size = hashlib.sha256(), 0
    with opener.open(request, timeout=60) as response, path.open("wb") as file:
        stated = response.headers.get("Content-Length", "")
        expected = remote.size or (int(stated) if stated.isdecimal() else None)
        with progress(f"Downloading {path.name}", expected, "bytes") as advance:
            while block := response.read(1 << 20):
                with writing(path):
                    file.write(block)
                digest.update(block)
                size += len(block)
                advance(len(block))
    if expected is not None and size != expected:
        raise _Broken(f"{size:,} of its {expected:,} bytes came")
    if remote.sha256 not in (None, digest.hexdigest()):
        raise _Broken("its SHA-256 is not the one that the host lists")


def unpack(archive: Path, wanted: Callable[[PurePosixPath], bool]) -> None:
    """Replace a zip file by its `wanted` members, each checked against its CRC.

    Only a member's last name is used, and it becomes a plain file, so none lands anywhere else.
    """
    try:
        with zipfile.ZipFile(archive) as opened:
            members = {m: PurePosixPath(m.filename.replace("\\", "/")) for m in opened.infolist()}
            members = {m: path for m, path in members.items() if wanted(path) and not m.is_dir()}
            if sum(m.file_size for m in members) > _MOST_EXPANSION * archive.stat().st_size:
                raise zipfile.BadZipFile(f"it would grow over {_MOST_EXPANSION} times")
            for member, path in members.items():
                with opened.open(member) as packed, archive.with_name(path.name).open("wb") as file:
                    shutil.copyfileobj(packed, file)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(
            f"The download {archive.name} is damaged: {first_line(error)}.\nNothing of it was "
            "kept. Run the command again; a proxy or a login page may be in the way."
        ) from error
    archive.unlink()
