"""A text file, wherever fsspec can reach it, read line by line."""

import codecs
import hashlib
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, BinaryIO

from fsspec.utils import infer_compression

from snugfit.core.errors import UserError, first_line

# What the "surrogateescape" handler leaves in place of bytes that are not UTF-8, and NUL.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


@dataclass(frozen=True)
class TextFile:
    name: str  # as messages show it
    filesystem: Any
    path: str

    @property
    def suffix(self) -> str:
        """The extension, under that of any compression."""
        path = PurePath(self.path.lower())
        return (path.with_suffix("") if infer_compression(path.name) else path).suffix

    def lines(self) -> Iterator[str]:
        """Each line with its own ending, be that LF, CRLF or CR."""
        with self._open() as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with self._open() as file:
            encoding = "utf-16" if wide else "utf-8-sig"
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="")
            for number, line in enumerate(text, 1):
                if ("\0" in line or not line.isascii()) and _NOT_TEXT.search(line):
                    raise UserError(
                        f"{self.name}, line {number}: this is not UTF-8 text.\n"
                        'Save the file as CSV, TSV or JSON lines in UTF-8 (in Excel, "CSV UTF-8").'
                    )
                yield line

    def digest(self) -> str:
        digest = hashlib.sha256()
        with self._open() as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        try:
            with self.filesystem.open(self.path, "rb", compression="infer") as file:
                yield file
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
            raise UserError(
                f"Cannot read {self.name}: {first_line(error)}.\n"
                "Check that the file is whole and that you may read it."
            ) from error
