"""A text file, wherever fsspec can reach it and however it is compressed."""

import bz2
import codecs
import gzip
import hashlib
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import PurePath
from typing import Any, BinaryIO

from snugfit.core.errors import UserError, first_line

# What the "surrogateescape" handler leaves in place of bytes that are not UTF-8, and NUL.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_UTF16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
LONGEST_LINE = 1 << 25  # characters
# Text packs to a tenth or so. A file may pass one of these limits, but not both.
_MOST_EXPANSION, _MOST_UNPACKED = 500, 1 << 28


@contextmanager
def _unzip(file: BinaryIO) -> Iterator[Any]:
    with zipfile.ZipFile(file) as archive:
        members = [each for each in archive.infolist() if not each.is_dir()]
        members = [each for each in members if not PurePath(each.filename).name.startswith(".")]
        if len(members) != 1 or members[0].flag_bits & 1:
            raise zipfile.BadZipFile("it is a zip archive, but not of one file without a password")
        with archive.open(members[0]) as member:
            yield member


def _zstd(file: BinaryIO) -> Any:
    import pyarrow as pa  # whose reader, unlike the zstandard package's, notices a cut file

    return pa.CompressedInputStream(file, "zstd")


# Known by the first bytes, since names are often wrong.
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstd,
    rb"PK\x03\x04": _unzip,
}
_READ_ERRORS = (
    *(OSError, EOFError, UnicodeError, NotImplementedError),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile),
)
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip")


@dataclass(frozen=True)
class TextFile:
    name: str  # as messages show it
    filesystem: Any
    path: str
    encoding: str | None = None  # if it is not UTF-8, or UTF-16 with a mark

    @property
    def suffix(self) -> str:
        """The file extension, ignoring a compression suffix such as .gz."""
        path = PurePath(self.path.lower())
        return (path.with_suffix("") if path.suffix in _COMPRESSED_SUFFIXES else path).suffix

    @property
    def address(self) -> str:
        """The absolute path or URL, which is the same from any working folder."""
        return self.filesystem.unstrip_protocol(self.path).removeprefix("file://")

    @property
    def is_local(self) -> bool:
        return "file" in self.filesystem.protocol

    @cached_property
    def details(self) -> dict[str, Any]:
        with self._read_errors():
            return self.filesystem.info(self.path)

    @property
    def size(self) -> int:
        """The stored size in bytes; 0 if a server does not say."""
        return self.details.get("size") or 0

    def lines(self) -> Iterator[str]:
        """Yield each line with its own ending, be that LF, CRLF or CR."""
        encoding = self._codec(next(self.blocks(2), b""))
        with self._unpacked() as (file, _):
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="")
            for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE), ""), 1):
                if ("\0" in line or not line.isascii()) and _NOT_TEXT.search(line):
                    raise UserError(
                        f"{self.name}, line {number}: this is not {self.encoding or 'UTF-8'} text."
                        '\nSave the file in UTF-8 (in Excel, "CSV UTF-8"), or pass --encoding.'
                    )
                if len(line) == LONGEST_LINE:
                    raise UserError(
                        f"{self.name}, line {number}: it has over {LONGEST_LINE - 1:,} "
                        "characters. Give each row a line of its own."
                    )
                yield line

    def chunks(self, size: int) -> Iterator[tuple[bytes, int]]:
        """Yield unvalidated UTF-8 chunks with LF line ends, each with the stored bytes read."""
        with self._unpacked() as (file, stored):
            chunk, pending = file.read(size), b""
            codec = self._codec(chunk)
            other = None if codec == "utf-8-sig" else codecs.getincrementaldecoder(codec)()
            chunk = chunk.removeprefix(codecs.BOM_UTF8)
            while chunk:
                text = pending + (other.decode(chunk).encode() if other else chunk)
                chunk, pending = file.read(size), b""
                if chunk and text.endswith(b"\r"):  # its LF may come next
                    text, pending = text[:-1], b"\r"
                if b"\r" in text:
                    text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
                yield text, stored.tell()

    def _codec(self, head: bytes) -> str:
        name = self.encoding or ("utf-16" if head[:2] in _UTF16_MARKS else "utf-8")
        return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name

    def blocks(self, size: int = 1 << 16) -> Iterator[bytes]:
        """Yield the decompressed bytes, `size` at a time."""
        with self._unpacked() as (file, stored):
            for count, block in enumerate(iter(partial(file.read, size), b"")):
                if file is not stored:
                    self.check_expansion(count * size)
                yield block

    def check_expansion(self, unpacked: int) -> None:
        """Refuse a decompression bomb, given how many bytes it has unpacked to."""
        if unpacked > _MOST_UNPACKED and unpacked > _MOST_EXPANSION * self.size > 0:
            raise UserError(
                f"{self.name} unpacks to over {_MOST_EXPANSION} times its size, as no ordinary "
                "text does. If it is what you meant, unpack it first."
            )

    def digest(self, as_stored: bool = False) -> str:
        digest = hashlib.sha256((self.encoding or "").encode())
        with self.opened() as stored:
            for block in iter(partial(stored.read, 1 << 16), b"") if as_stored else self.blocks():
                digest.update(block)
        return digest.hexdigest()

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """Open the file's bytes as they are stored, without decompressing them."""
        with self._read_errors(), self.filesystem.open(self.path, "rb") as file:
            yield file

    @contextmanager
    def _unpacked(self) -> Iterator[tuple[Any, BinaryIO]]:
        """Open the decompressed stream, and the stored file that it reads from."""
        with self.opened() as stored:  # twice, since a download cannot always seek
            start = stored.read(10)
        if start.startswith(b"\xd0\xcf\x11\xe0"):
            raise UserError(f"{self.name} is an old or locked workbook. Save it as xlsx or CSV.")
        unpack = next((how for mark, how in _DECOMPRESSORS.items() if re.match(mark, start)), None)
        with self.opened() as stored:
            if unpack is None:
                yield stored, stored
            else:
                with unpack(stored) as file:
                    yield file, stored

    @contextmanager
    def _read_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each storage's client has errors of its own
            if isinstance(error, UserError) or (
                self.is_local and not isinstance(error, _READ_ERRORS)
            ):
                raise
            raise UserError(
                f"Cannot read {self.name}: {first_line(error)}.\n"
                "Check that the file is whole and that you may read it."
            ) from error
