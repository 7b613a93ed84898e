"""A text file, wherever fsspec can reach it and however it is compressed."""

import bz2
import codecs
import gzip
import hashlib
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any, BinaryIO

from snugfit.core.errors import UserError, first_line

# What the "surrogateescape" handler leaves in place of bytes that are not UTF-8, and NUL.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_UTF16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


def _zstd(file: BinaryIO) -> Any:
    import pyarrow as pa  # whose reader, unlike the zstandard package's, notices a cut file

    return pa.CompressedInputStream(file, "zstd")


# Known by the first bytes, since names are often wrong.
_UNPACKERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstd,
}
_PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")


@dataclass(frozen=True)
class TextFile:
    name: str  # as messages show it
    filesystem: Any
    path: str

    @property
    def suffix(self) -> str:
        """The extension, under that of any compression."""
        path = PurePath(self.path.lower())
        return (path.with_suffix("") if path.suffix in _PACKED_SUFFIXES else path).suffix

    @property
    def address(self) -> str:
        """The same from any working folder."""
        return self.filesystem.unstrip_protocol(self.path).removeprefix("file://")

    @cached_property
    def details(self) -> dict[str, Any]:
        with self._explained():
            return self.filesystem.info(self.path)

    @property
    def size(self) -> int:
        """In bytes as stored; 0 if a server does not say."""
        return self.details.get("size") or 0

    def lines(self) -> Iterator[str]:
        """Each line with its own ending, be that LF, CRLF or CR."""
        with self._unpacked() as (file, _):
            wide = file.read(2) in _UTF16_MARKS
        with self._unpacked() as (file, _):
            encoding = "utf-16" if wide else "utf-8-sig"
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="")
            for number, line in enumerate(text, 1):
                if ("\0" in line or not line.isascii()) and _NOT_TEXT.search(line):
                    raise UserError(
                        f"{self.name}, line {number}: this is not UTF-8 text.\n"
                        'Save the file as CSV, TSV or JSON lines in UTF-8 (in Excel, "CSV UTF-8").'
                    )
                yield line

    def chunks(self, size: int) -> Iterator[tuple[bytes, int]]:
        """The text as unchecked UTF-8 with LF line ends, and the stored bytes read so far."""
        with self._unpacked() as (file, stored):
            chunk, held = file.read(size), b""
            wide = codecs.getincrementaldecoder("utf-16")() if chunk[:2] in _UTF16_MARKS else None
            chunk = chunk.removeprefix(codecs.BOM_UTF8)
            while chunk:
                text = held + (wide.decode(chunk).encode() if wide else chunk)
                chunk, held = file.read(size), b""
                if chunk and text.endswith(b"\r"):  # its LF may come next
                    text, held = text[:-1], b"\r"
                if b"\r" in text:
                    text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
                yield text, stored.tell()

    def digest(self) -> str:
        digest = hashlib.sha256()
        with self._unpacked() as (file, _):
            while block := file.read(1 << 16):
                digest.update(block)
        return digest.hexdigest()

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """The bytes as they are stored."""
        with self._explained(), self.filesystem.open(self.path, "rb") as file:
            yield file

    @contextmanager
    def _unpacked(self) -> Iterator[tuple[Any, BinaryIO]]:
        """The content, and the stored file that it is read from."""
        with self.opened() as stored:  # twice, since a download cannot always seek
            start = stored.read(10)
        if start.startswith(b"PK\3\4"):
            raise UserError(
                f"{self.name} is a zip archive or a workbook. Unpack it, or save as CSV."
            )
        unpack = next((_UNPACKERS[mark] for mark in _UNPACKERS if re.match(mark, start)), None)
        with self.opened() as stored:
            if unpack is None:
                yield stored, stored
            else:
                with unpack(stored) as file:
                    yield file, stored

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
            raise UserError(
                f"Cannot read {self.name}: {first_line(error)}.\n"
                "Check that the file is whole and that you may read it."
            ) from error
