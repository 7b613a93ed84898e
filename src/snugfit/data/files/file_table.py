"""The base class of tables that are read from a file, and helpers for their records."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, TypeAlias

from snugfit.core.errors import UserError
from snugfit.data.files.text_file import TextFile

Record: TypeAlias = Mapping[str, Any]


class Malformed(dict[str, Any]):
    """A placeholder, without cells, for a record that could not be read."""

    def __init__(self, message: str, content: Any) -> None:
        self.message, self.content = message, content

    def error(self, place: str, may_skip: bool = False) -> UserError:
        other_way = "\nOr pass --skip-bad-rows, to set such rows aside." * may_skip
        return UserError(f"{place}: {self.message}{other_way}")


def valid_records(table: Any) -> Iterator[tuple[int, Record]]:
    """Yield a table's records, and raise a UserError at the first malformed one."""
    for number, record in table.records():
        if isinstance(record, Malformed):
            raise record.error(table.place(number))
        yield number, record


@dataclass(frozen=True)
class FileTable:
    file: TextFile
    unit = "line"  # what a record's number counts, for messages

    @property
    def name(self) -> str:
        return self.file.name

    def digest(self) -> str:
        return f"{self.file.digest()}/{type(self).__name__}"

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def records(self) -> Iterator[tuple[int, Record]]:
        raise NotImplementedError


class KeyedTable(FileTable):
    """A table without a header, whose columns are the keys of its first records."""

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return keys_of(self.records())


def keys_of(records: Iterable[tuple[int, Record]]) -> tuple[str, ...]:
    """Return the keys of the first 1,000 records, in order of first appearance."""
    return tuple({key: None for _, record in islice(records, 1000) for key in record})


def with_class_names(record: dict[str, Any], names: Mapping[str, list[str]]) -> dict[str, Any]:
    """Replace a Hugging Face data set's class ids by their names, and -1 (no label) by None."""

    def named(value: Any, classes: list[str]) -> Any:
        if isinstance(value, list):
            return [named(each, classes) for each in value]
        return None if value is None or value < 0 else classes[value]

    return record | {key: named(record[key], names[key]) for key in names if key in record}
