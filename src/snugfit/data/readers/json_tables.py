"""JSON as tables: an object on each line, or one array of objects that is parsed as it is read."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ijson

from snugfit.core.errors import UserError, first_line, quoted
from snugfit.data.files.file_table import FileTable, KeyedTable, Malformed, Record, as_record
from snugfit.data.files.text_file import LONGEST_LINE

_ARRAY = re.compile(rb'\s*\[\s*(\{|\[\s*"|\]\s*$)')
_WRAPPED = re.compile(rb'\s*\{\s*"(data|rows|records|examples|items)"\s*:\s*\[\s*\{')
# Where tools keep their rows: Rasa's JSON, and the annotators that write pairs for spaCy.
_NESTED = {
    "rasa_nlu_data.common_examples.item": re.compile(rb'\s*\{\s*"rasa_nlu_data"'),
    "annotations.item": re.compile(
        rb'\s*\{\s*("classes"\s*:\s*\[[^\]]*\]\s*,\s*)?"annotations"\s*:\s*\[\s*\[\s*"'
    ),
}
_EXAMPLE = 'such as {"text": "...", "label": "..."}.'
_CHUNK_BYTES = 1 << 16


class JsonLines(KeyedTable):
    format = "JSON lines"

    def records(self) -> Iterator[tuple[int, Record]]:
        for number, line in enumerate(self.file.lines(), 1):
            if not line.strip():
                continue
            try:
                record = as_record(json.loads(line))
            except (ValueError, RecursionError):
                record = None
            if record is None:
                advice = f"Write one whole object on each line, {_EXAMPLE}"
                record = Malformed(f"{quoted(line.strip())} is not a JSON object.\n{advice}", line)
            yield number, record


def array_in(head: bytes, suffix: str) -> str | None:
    """Return the ijson prefix of the items, if a file that starts with `head` is one array."""
    if wrapped := suffix == ".json" and _WRAPPED.match(head):
        return f"{wrapped[1].decode()}.item"
    nested = (path for path, opening in _NESTED.items() if opening.match(head))
    return "item" if _ARRAY.match(head) else next(nested, None)


@dataclass(frozen=True)
class JsonArray(KeyedTable):
    path: str
    format = "a JSON array"
    unit = "item"

    def records(self) -> Iterator[tuple[int, Record]]:
        number = 0
        try:
            for number, item in enumerate(items_of(self, self.path), 1):
                message = f"this is not a JSON object.\nMake each item one, {_EXAMPLE}"
                if item is not None or self.path != "annotations.item":  # a text that was skipped
                    record = as_record(item)
                    yield number, Malformed(message, None) if record is None else record
        except (ijson.JSONError, UnicodeError) as error:
            raise UserError(
                f"{self.name} is not whole JSON after item {number}: {first_line(error)}.\n"
                "Download or save the file again."
            ) from error


def items_of(table: FileTable, path: str) -> Iterator[Any]:
    """Stream the JSON values at the ijson prefix `path`."""
    parsed, pending, opened = ijson.sendable_list(), 0, 0
    parser = ijson.items_coro(parsed, path, use_float=True)
    for chunk, _ in table.file.chunks(_CHUNK_BYTES):
        # The parser's memory grows with the square of the depth. Brackets in texts seldom add up.
        opened += sum(map(chunk.count, b"[{")) - sum(map(chunk.count, b"]}"))
        if pending > LONGEST_LINE or opened > 5000:
            raise UserError(
                f"{table.name} has an item of over {LONGEST_LINE >> 20} MB, or one nested "
                "thousands deep. Check that it is a list of rows, or save it as JSON lines."
            )
        parser.send(chunk)
        pending, opened = (0, 0) if parsed else (pending + len(chunk), opened)
        yield from parsed
        parsed.clear()
    parser.close()
    yield from parsed
