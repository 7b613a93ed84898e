"""What a table is, the base class of those read from a file, and helpers for their records."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Protocol, TypeAlias

from snugfit.core.errors import UserError
from snugfit.data.files.text_file import TextFile

Record: TypeAlias = Mapping[str, Any]
MOST_COLUMNS = 20_000
_SAMPLE_ROWS, _SAMPLE_CELLS = 1000, 1_000_000


class Table(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def format(self) -> str: ...

    @property
    def columns(self) -> tuple[str, ...]: ...

    def digest(self) -> str:
        """Return a hash of the content and of how it is read."""

    def records(self) -> Iterator[tuple[int, Record]]:
        """Yield (number for `place`, row) pairs. A row may be `Malformed`. Can be called again."""

    def place(self, number: int) -> str: ...


class Annotated(dict[str, Any]):
    """A record from an annotation tool, with what its reader noticed.

    Attributes:
        reasons: Why a column holds no label to train on, as a key of `DatasetStats.notes`.
        notes: Further such keys, for a row that is kept.
    """

    def __init__(self, cells: Record, reasons: Mapping[str, str], notes: tuple[str, ...]) -> None:
        super().__init__(cells)
        self.reasons, self.notes = reasons, notes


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
        return keys_of(self.name, self.records())


def keys_of(name: str, records: Iterable[tuple[int, Record]]) -> tuple[str, ...]:
    """Return the keys of the first 1,000 records, in order of first appearance."""
    keys: dict[str, None] = {}
    for _, record in islice(records, _SAMPLE_ROWS):
        keys.update(dict.fromkeys(record))
        check_width(name, len(keys))
    return tuple(keys)


def check_width(name: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise UserError(
            f"{name} has over {MOST_COLUMNS:,} columns, which is the limit. Keep only the texts "
            "and labels, and check that each row has a line of its own."
        )


def sample_size(columns: int) -> int:
    """Return how many rows to draw guesses from: fewer, if the table is very wide."""
    return min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(columns, 1))


def as_record(item: Any) -> Record | None:
    """Return a dict as it is, and spaCy's (text, annotations) as one dict. Otherwise None."""
    if isinstance(item, dict | Mapping):
        return item
    is_pair = isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str)
    return {"text": item[0], **item[1]} if is_pair and isinstance(item[1], Mapping) else None


def with_class_names(record: dict[str, Any], names: Mapping[str, list[str]]) -> dict[str, Any]:
    """Replace a Hugging Face data set's class ids by their names, and -1 (no label) by None."""

    def named(value: Any, classes: list[str]) -> Any:
        if isinstance(value, list):
            return [named(each, classes) for each in value]
        return None if value is None or value < 0 else classes[value]

    return record | {key: named(record[key], names[key]) for key in names if key in record}
