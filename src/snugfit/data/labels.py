"""Class labels: one pass that counts them, their order, and a split that keeps their shares."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from snugfit.core.console import log, progress
from snugfit.core.errors import UserError, counted, did_you_mean, listed, quoted
from snugfit.core.files import read_manifest, write_json
from snugfit.data.cache import cached
from snugfit.data.source import Row, Source, in_chunks

_FORMAT = 1
_MOST_LABELS = 50_000
_WHOLE_NUMBER = re.compile(r"(-?\d{1,18})(\.0*)?", re.ASCII)
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")


@dataclass(frozen=True)
class Survey:
    """What one pass over labelled data found. Places are (table, number), as in a Row."""

    counts: dict[str, int]  # by label, as it is spelt
    first_places: dict[str, tuple[int, int]]  # likewise; "" is the first row with no label
    unlabelled: int
    empty_texts: int

    @property
    def rows(self) -> int:
        return sum(self.counts.values())


def survey(source: Source) -> Survey:
    """Read every row, so that a bad one is found before any model is loaded."""

    def load(path: Path) -> Survey | None:
        stored = read_manifest(path / "survey.json", _FORMAT)
        return None if stored is None else Survey(**stored["survey"])

    def build(path: Path) -> None:
        write_json(path / "survey.json", {"format": _FORMAT, "survey": asdict(_count(source))})
        source.check_unchanged()

    found = cached(f"surveys/{_FORMAT}-{source.fingerprint}", load, build)
    if not found.counts:
        raise UserError(
            f"{source.name}: the column {quoted(source.columns.label)} is empty in every row. "
            "Fill it in, or choose another with --label."
        )
    if found.unlabelled:
        log.warning(
            f"Left out {counted(found.unlabelled, 'row')} with no label; the first is "
            f"{source.place(*found.first_places[''])}."
        )
    if found.empty_texts:
        log.warning(f"{source.name} has {counted(found.empty_texts, 'row')} with an empty text.")
    return found


def _count(source: Source) -> Survey:
    counts: Counter[str] = Counter()
    first_places: dict[str, tuple[int, int]] = {}
    empty_texts = 0
    with progress("Reading", None, "rows") as advance:
        for chunk in in_chunks(source.rows()):
            for texts, label, table, number in chunk:
                counts[label] += 1
                first_places.setdefault(label, (table, number))
                empty_texts += bool(label) and not all(map(str.strip, texts))
            if len(counts) > _MOST_LABELS:
                raise _not_classes(source, f"over {_MOST_LABELS:,} different values")
            advance(len(chunk))
    unlabelled = counts.pop("", 0)
    return Survey(dict(counts), first_places, unlabelled, empty_texts)


def _not_classes(source: Source, what: str) -> UserError:
    return UserError(
        f"{source.name}: the column {quoted(source.columns.label)} holds {what}, so it does not "
        "look like classes. Choose another with --label, or group its values into classes."
    )


def _key(label: str) -> str:
    """What is left of a label without case, stray spaces, or the ".0" that pandas adds."""
    whole = _WHOLE_NUMBER.fullmatch(label)
    return whole[1] if whole else " ".join(label.split()).casefold()


def find_labels(source: Source, found: Survey) -> tuple[str, ...]:
    """The classes of a training set, in order, each under its commonest spelling."""
    names: dict[str, str] = {}
    for label, _ in Counter(found.counts).most_common():
        names.setdefault(_key(label), _key(label) if _WHOLE_NUMBER.fullmatch(label) else label)
    if len(names) < 2:
        raise UserError(
            f"{source.name}: every row has the label {listed(names.values())}, and a classifier "
            "needs at least two. Add rows of another class, or choose the column with --label."
        )
    if len(names) > 20 and sum(map(bool, map(_FRACTION.fullmatch, names))) > len(names) / 2:
        raise _not_classes(source, f"{len(names):,} different real numbers")
    if len(names) > 20 and len(names) > 0.9 * found.rows:
        raise _not_classes(source, f"{len(names):,} different values in {found.rows:,} rows")
    numbers = all(map(_WHOLE_NUMBER.fullmatch, names))
    return tuple(names[key] for key in sorted(names, key=int if numbers else str))


def match_labels(
    source: Source, found: Survey, labels: Sequence[str], whose: str, advice: str
) -> dict[str, int]:
    """Give each spelling in the data its index in `labels`, or refuse, ending with `advice`."""
    exact = {label: index for index, label in enumerate(labels)}
    loose = {_key(label): index for label, index in exact.items()}
    if unknown := [label for label in found.counts if _key(label) not in loose]:
        more = f"\nAlso unknown: {listed(unknown[1:])}." if unknown[1:] else ""
        raise UserError(
            f"{source.place(*found.first_places[unknown[0]])}: the label {quoted(unknown[0])} is "
            f"not one of {whose}: {listed(labels)}.{did_you_mean(unknown[0], labels)}{more}\n"
            f"{advice}"
        )
    ids = {label: exact.get(label, loose[_key(label)]) for label in found.counts}
    if merged := [label for label in ids if label not in exact]:
        shown = ", ".join(
            f"{quoted(label)} as {quoted(labels[ids[label]])}" for label in merged[:8]
        )
        log.warning(f"Reading {counted(len(merged), 'label')} under another spelling: {shown}.")
    return ids


def held_out_counts(counts: Sequence[int], share: float) -> list[int]:
    """How many rows of each class to hold out. Each class keeps at least one for training."""
    wanted = max(1, round(sum(counts) * share)) if share else 0
    held = [int(count * share) for count in counts]
    by_remainder = sorted(range(len(counts)), key=lambda index: held[index] - counts[index] * share)
    able = [index for index in by_remainder if held[index] + 1 < counts[index]]
    for index in able[: wanted - sum(held)]:
        held[index] += 1
    return held


@dataclass(frozen=True)
class Labelled:
    """The labelled rows of a source, or one side of a split of them.

    Attributes:
        ids: The class of each spelling.
        totals: Rows of each class in the source.
        held: How many of those are held out. They are spread evenly through the class's rows.
        held_side: Whether these are the held-out rows or the others.
    """

    source: Source
    ids: dict[str, int]
    totals: Sequence[int]
    held: Sequence[int]
    held_side: bool = False

    @property
    def counts(self) -> list[int]:
        pairs = zip(self.totals, self.held, strict=True)
        return [held if self.held_side else total - held for total, held in pairs]

    def __len__(self) -> int:
        return sum(self.counts)

    def __iter__(self) -> Iterator[Row]:
        seen = [0] * len(self.totals)
        for row in self.source.rows():
            if not row.label:
                continue
            if (index := self.ids.get(row.label)) is None:
                self.source.check_unchanged()
            assert index is not None
            seen[index] += 1
            is_held = seen[index] * self.held[index] % self.totals[index] < self.held[index]
            if is_held == self.held_side:
                yield row

    def split(self, share: float) -> tuple["Labelled", "Labelled"]:
        """The rows to train on, and those held out."""
        parts = self.source, self.ids, self.totals, held_out_counts(self.totals, share)
        return Labelled(*parts), Labelled(*parts, held_side=True)


def labelled_rows(source: Source, found: Survey, ids: dict[str, int], classes: int) -> Labelled:
    totals = [0] * classes
    for label, count in found.counts.items():
        totals[ids[label]] += count
    return Labelled(source, ids, totals, [0] * classes)
