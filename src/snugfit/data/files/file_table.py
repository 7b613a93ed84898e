"""What every table that is read from a file has."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, TypeAlias

from snugfit.core.errors import UserError
from snugfit.data.files.text_file import TextFile

Record: TypeAlias = Mapping[str, Any]


class Malformed(dict[str, Any]):
    """Stands among a table's records for one that could not be read. It has no cells."""

    def __init__(self, message: str, content: Any) -> None:
        self.message, self.content = message, content

    def error(self, place: str, may_skip: bool = False) -> UserError:
        other_way = "\nOr pass --skip-bad-rows, to set such rows aside." * may_skip
        return UserError(f"{place}: {self.message}{other_way}")


def sound_records(table: Any) -> Iterator[tuple[int, Record]]:
    """A table's records, up to the first that is malformed, which is refused."""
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
    """The columns of a table whose rows each name their own."""
    return tuple({key: None for _, record in islice(records, 1000) for key in record})


def with_class_names(record: dict[str, Any], names: Mapping[str, list[str]]) -> dict[str, Any]:
    """Hugging Face data sets hold class numbers, and their names apart; -1 means no label."""

    def named(value: Any, classes: list[str]) -> Any:
        if isinstance(value, list):
            return [named(each, classes) for each in value]
        return None if value is None or value < 0 else classes[value]

    return record | {key: named(record[key], names[key]) for key in names if key in record}
