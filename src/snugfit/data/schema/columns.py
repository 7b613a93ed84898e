"""Choosing the text and label columns: from the options, then by name, then by content."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from snugfit.core.errors import UserError, did_you_mean, listed, quoted

PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("sentencea", "sentenceb"),
    ("text", "textpair"),
    ("1string", "2string"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("instruction", "input"),
    ("instruction", "context"),
)
# Within a tier two matches are ambiguous; a match in an earlier tier settles it.
_TEXT_NAMES = (
    {"text"},
    {"sentence", "review", "content", "comment", "message", "tweet", "utterance", "document"},
    {"source", "src", "input", "inputtext", "sourcetext", "prompt", "article", "dialogue", "mr"},
)
_ASKED_NAMES = {"question", "query"}
LABEL_NAMES = (
    {"label", "labels", "goldlabel"},
    {"category", "class", "target", "intent", "sentiment", "isduplicate"},
    {"score", "rating", "similarity", "categories"},
)
# Names of a column of target texts, the likeliest first.
TARGET_NAMES = (
    "target",
    "targettext",
    "tgt",
    "output",
    "summary",
    "highlights",
    "reference",
    "references",
    "ref",
    "refs",
    "translation",
    "completion",
    "response",
    "answer",
)
_ID_NAME = re.compile(r"(^|[\W_])(id|idx|index|uuid)\d*$|^unnamed|^qid\d$", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_DATE = re.compile(r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){1,2})([ T]\d.*)?")
_SPLIT_NAMES = {"split", "fold", "subset", "partition"}


@dataclass(frozen=True)
class Columns:
    """The names of the text and label columns. In a request, either may be left empty.

    Attributes:
        more: Further label columns: other references, or a 0 or 1 for each of several labels.
        separator: What stands between the labels in one cell, or before a number's fraction.
            `VECTOR` and `SPANS` stand for cells of those kinds.
        is_cut: Whether the text comes as a list of words, though it has no tags.
        about: The column of a word that a pair is about, as in WiC. It goes before the first text.
    """

    text: tuple[str, ...] = ()
    label: str | None = None
    more: tuple[str, ...] = ()
    separator: str = ""
    is_cut: bool = False
    about: str | None = None

    @cached_property
    def labels(self) -> tuple[str, ...]:
        return () if self.label is None else (self.label, *self.more)

    @property
    def names(self) -> tuple[str, ...]:
        return (*filter(None, [self.about]), *self.text, *self.labels)

    def __str__(self) -> str:
        about = "" if self.about is None else f"{quoted(self.about)}: "
        label = f", label {listed(self.labels)}" if self.labels else ""
        return f"text {about}{' and '.join(map(quoted, self.text))}{label}"


def plain_name(name: str) -> str:
    """Normalize a column name: casefold it, and keep only letters and digits."""
    return re.sub(r"[\W_]", "", name).casefold()


def known_names(expected: Iterable[str]) -> set[str]:
    """Return the normalized names that mark a line as a header: the usual, and `expected`."""
    others = "context", "tokens", "tags", "anchor", "qtext"
    groups = *PAIR_NAMES, *_TEXT_NAMES, *LABEL_NAMES, TARGET_NAMES, others
    usual = {name for names in groups for name in names}
    return usual | {plain_name(name) for name in expected if not name.isdecimal()}


@dataclass(frozen=True)
class Sample:
    """The first rows of one table.

    Attributes:
        annotated: The columns that an annotation tool filled in, each with the task it poses.
        about: The column of texts that each of those annotates, where the export shows it.
    """

    name: str
    columns: tuple[str, ...]
    records: Sequence[Mapping[str, Any]]
    annotated: Mapping[str, str] = field(default_factory=dict)
    about: Mapping[str | None, str] = field(default_factory=dict)

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for column in self.columns:
            found.setdefault(plain_name(column), []).append(column)
        return found

    @cached_property
    def _values(self) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        for record in self.records:
            for column, cell in record.items():
                if cell if isinstance(cell, str) else cell is not None:
                    found.setdefault(column, []).append(cell)
        return found

    def find(self, wanted: str) -> str | None:
        """Return the column with this name, exactly or once normalized, or else None."""
        alike = self._spellings.get(plain_name(wanted), [])
        return wanted if wanted in alike else alike[0] if len(alike) == 1 else None

    def require(self, wanted: str) -> str:
        """Return the column with this name or 1-based number, or raise a UserError."""
        if (column := self.find(wanted)) is not None:
            return column
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self.columns):
            return self.columns[int(wanted) - 1]
        raise UserError(
            f"{self.name} has no column {quoted(wanted)}.{did_you_mean(wanted, self.columns)}\n"
            f"Its columns are {listed(self.columns)}. Choose with --text and --label."
        )

    def error(self, problem: str, flag: str) -> UserError:
        """Build the error that asks the user to choose columns with `flag`."""
        return UserError(
            f"{self.name}: {problem}.\nIts columns are {listed(self.columns)}. Choose with {flag}."
        )

    def values(self, column: str) -> list[Any]:
        """Return a column's cells that are not empty."""
        return self._values.get(column, [])


def choose_columns(
    sample: Sample, given: Columns, earlier: Columns, labelled: bool, numeric: bool = False
) -> Columns:
    """Choose a table's text and label columns.

    Args:
        given: What the user asked for, which must be there.
        earlier: What the model was trained on, which is used if it is there.
        labelled: Whether a label is needed.
        numeric: Whether that is a number.
    """
    text = tuple(map(sample.require, given.text)) or reused(sample, earlier.text)
    label = None
    if labelled and given.label is not None:
        label = sample.require(given.label)
    elif labelled:
        label = next(iter(reused(sample, [earlier.label] if earlier.label else [])), None)
        others = [name for name in sample.columns if name not in text]
        numbers = [name for name in others if numeric and numbers_in(sample.values(name))]
        label = label or _infer_label(sample, numbers or others)
    if label in text:
        raise UserError(f"{quoted(label)} cannot be both text and label. Check --text and --label.")
    more = tuple(map(sample.require, given.more)) if labelled else ()
    taken = {label, *more}
    text = text or _infer_text(sample, [c for c in sample.columns if c not in taken], label)
    if earlier.text and len(text) != len(earlier.text) and not given.text:
        kinds = {1: "single texts", 2: "pairs of texts"}
        kind = kinds.get(len(earlier.text), f"{len(earlier.text)} texts in each row")
        raise sample.error(f"the model is trained on {kind}, but found {Columns(text)}", "--text")
    is_wic = len(text) == 2 and {"word", "start1", "start2"} <= set(sample.columns)
    return Columns(text, label, more, about="word" if is_wic else None)


def reused(sample: Sample, names: Sequence[str]) -> tuple[str, ...]:
    """Return the table's spelling of these columns, or () unless it has them all."""
    # A number is only a column's place, which says nothing about another file.
    found = tuple(filter(None, (sample.find(name) for name in names if not name.isdecimal())))
    return found if len(found) == len(names) else ()


def _infer_label(sample: Sample, columns: list[str]) -> str:
    found = named(columns, LABEL_NAMES)
    if not found and len(sample.columns) > 1:
        never = _SPLIT_NAMES | _TEXT_NAMES[0]
        columns = [c for c in columns if not _is_id(sample, c) and plain_name(c) not in never]
        values = {name: sample.values(name) for name in columns if sample.values(name)}
        values = {c: x for c, x in values.items() if not _are_dates(x)} or values
        found = [
            c for c in values if repeats(values[c]) or any(n % 1 for n in numbers_in(values[c]))
        ]
        found = found or [name for name in values if not is_prose(values[name])]
    if len(found) != 1:
        problem = f"the label could be any of {listed(found)}" if found else "found no label column"
        raise sample.error(problem, "--label, and --task if it is not a class")
    return found[0]


def _infer_text(sample: Sample, columns: list[str], label: str | None) -> tuple[str, ...]:
    by_name = {plain_name(column): column for column in columns}
    annotated = [name for name in columns if name == sample.about.get(label)]
    for first, second in PAIR_NAMES:
        pair = tuple(by_name[name] for name in (first, second) if name in by_name)
        if len(pair) == 2 and set(annotated) <= set(pair):
            return pair
    filled = [name for name in columns if len(sample.values(name)) > len(sample.records) / 2]
    prose = [name for name in filled or columns if is_prose(sample.values(name))]
    # A "source" is as often where a text came from, so the last names count only for prose.
    found = named(columns, _TEXT_NAMES[:-1]) or named(prose, _TEXT_NAMES[-1:]) or prose
    found = annotated or found
    asked = [name for name in prose if plain_name(name) in _ASKED_NAMES]
    if asked and found and not named(found, _TEXT_NAMES[:1]):
        # Beside a question, a "source" or "document" may as well be what the answer came from.
        found = list(dict.fromkeys([*prose, *found]))
    found = found or [name for name in columns if not _is_id(sample, name)]
    found = [name for name in found if not numbers_in(sample.values(name))] or found
    found = list(filter(set(filled).__contains__, found)) or found
    if len(found) != 1:
        problem = f"the text could be any of {listed(found)}" if found else "found no text column"
        raise sample.error(problem, "--text (twice for a pair)")
    return (found[0],)


def likely_texts(sample: Sample) -> list[str]:
    """Return every column that may be an input, as opposed to a class, an id or a rare comment."""
    usual = {name for pair in PAIR_NAMES for name in pair}
    cells = {c: [x for x in sample.values(c) if isinstance(x, str)] for c in sample.columns}
    full = {c: x for c, x in cells.items() if len(x) > len(sample.records) / 2}
    varied = {c: len(set(x)) for c, x in full.items() if not _is_id(sample, c)}
    prose = [c for c in varied if is_prose(full[c]) and (varied[c] > 20 or not repeats(full[c]))]
    found = [name for name in cells if plain_name(name) in usual or name in prose]
    return found or sorted(varied, key=varied.__getitem__)[-1:]


def _is_id(sample: Sample, name: str) -> bool:
    """Whether a column holds ids: by its name, or as an unnamed pandas index of unique integers."""
    numbers = numbers_in(sample.values(name)) if name == "1" and len(sample.columns) > 2 else []
    is_unique = len(numbers) > 2 and len(set(numbers)) == len(numbers)
    return (is_unique and not any(n % 1 for n in numbers)) or bool(_ID_NAME.search(name))


def _are_dates(values: list[Any]) -> bool:
    return all(_DATE.fullmatch(str(value).strip()) for value in values)


def numbers_in(values: list[Any]) -> list[float]:
    """Parse the values that are numbers. Return [] unless most of them are."""
    texts = (str(value).replace(",", ".") for value in values)
    numbers = [number for text in texts if (number := as_number(text)) is not None]
    return numbers if len(numbers) > len(values) / 2 else []


def as_number(text: str) -> float | None:
    return float(text) if _NUMBER.fullmatch(text) and math.isfinite(float(text)) else None


def named(columns: list[str], tiers: Sequence[set[str]]) -> list[str]:
    """Return the columns whose normalized names are in the first tier that has a match."""
    matches = ([column for column in columns if plain_name(column) in tier] for tier in tiers)
    return next(filter(None, matches), [])


def repeats(values: list[Any]) -> bool:
    """Whether values recur as class labels do: at most half are distinct, and not long prose."""
    return len(set(map(str, values))) <= len(values) / 2 and not (
        is_prose(values) and sum(len(str(value)) for value in values) > 40 * len(values)
    )


def is_prose(values: list[Any]) -> bool:
    """Whether most values have several words, or are in a script without spaces."""
    wordy = sum(
        isinstance(value, str)
        and (len(value.split()) > 2 or (len(value) > 7 and value[0] > "\u0e00"))
        for value in values
    )
    return wordy > len(values) / 2
