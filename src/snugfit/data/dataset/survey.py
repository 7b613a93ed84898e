"""One pass over labelled data, so that a bad row is found before any model is loaded."""

import json
import zlib
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

from snugfit.core.cache import cached
from snugfit.core.console import log, progress
from snugfit.core.errors import UserError, counted, listed, quoted
from snugfit.core.files import fingerprint, read_manifest, write_json
from snugfit.data.dataset.source import Source, in_chunks
from snugfit.data.files.file_table import Malformed
from snugfit.data.readers.tools.doccano import joined_labels
from snugfit.data.readers.tools.export import NOT_AN_EXPORT
from snugfit.data.schema.rows import Row
from snugfit.data.schema.tags import OUTSIDE, are_entity_tags, parts, tag_of
from snugfit.data.schema.task_schemas import Schema

_FORMAT = 4
_MOST_LABELS = 50_000
BUCKETS = 4096
SHOWN_PLACES = 5
_WARNINGS = {
    "unlabelled": "Left out {rows} with no label; the first is {place}.",
    "empty": "{name} has {rows} with an empty text; the first is {place}.",
    "empty side": "Left out {rows} with an empty text on one side: {places}.",
    "moved": "In {rows} the answer is not at its answer_start, so the nearest place that holds it "
    "is used; the first is {place}.",
    "cancelled": "Left out {rows} that the annotator cancelled or skipped: {places}.",
    "ignored": "Left out {rows} marked to be ignored: {places}.",
    "rejected": "Left out {rows} with only a rejected label: {places}. " + NOT_AN_EXPORT,
    "predicted": "Left out {rows} with a model's prediction and no annotation: {places}.",
    "disputed": "Left out {rows} on which the annotators disagree: {places}.",
    "merged": "Merged {rows} with an earlier annotation of the same text: {places}.",
    "partial": "In {rows} spans were accepted one by one, so an entity that nobody was asked about "
    "is learnt as none: {places}.",
    "astray": "Left out {spans} whose offsets miss the text: {places}.",
    "shifted": "Moved {spans} whose offsets miss the quoted text to the nearest place that holds "
    "it: {places}.",
    "recounted": "Converted the offsets of {spans}, which count an emoji as two (UTF-16) or a "
    "CRLF as one: {places}.",
    "overlapping": "Found {spans} overlapping another: {places}. Only the longest is trained on, "
    "and the others count as missed in scores.",
    "discontinuous": "Read {spans} with gaps (discontinuous) from first piece to last: {places}.",
}


@dataclass
class DatasetStats:
    """Statistics of a labelled data set. Places are (table, number), as in a Row.

    Attributes:
        rows: The number of labelled rows.
        counts: The count of each class or tag, as it is spelt. Of spans, that of B- tags alone
            is exact.
        notes: How many rows or spans are "unlabelled", "unanswerable", "overlapping" and so on.
        note_places: The first few rows with each note.
        buckets: How many rows are in each; see `bucket`.
        mean, squares: The mean of numeric labels, and the sum of their squared deviations.
        bare_tail: How many rows without a span follow the last one that has any.
    """

    rows: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    first_places: dict[str, tuple[int, int]] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    note_places: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    buckets: list[int] = field(default_factory=lambda: [0] * BUCKETS)
    mean: float = 0.0
    squares: float = 0.0
    bare_tail: int = 0

    @property
    def is_tagged_by_token(self) -> bool:
        """Whether entities may end where raw text shows no end of a word."""
        return "spans" in self.notes or self.notes.get("segmented", 0) > self.rows / 2


def bucket(row: Row, schema: Schema) -> int:
    """Hash a row, so that rows which must stay on one side of a split get the same number."""
    texts = map(schema.split_form, row.texts[slice(*schema.split_by)])
    return zlib.crc32("\t".join(texts).encode()) % BUCKETS


def survey(source: Source) -> DatasetStats:
    """Read every row once and return the statistics, which are cached."""
    entry = f"surveys/{_FORMAT}-{source.fingerprint}"
    stored = source.cached_json(
        entry, "survey.json", _FORMAT, lambda: {"survey": asdict(_count(source))}
    )
    found = DatasetStats(**stored["survey"])
    if not found.rows:
        report(source, found)
        if "empty side" in found.notes:
            raise UserError(f"{source.name}: every row lacks a text. Check --text and --label.")
        raise UserError(
            f"{source.name}: the column {quoted(source.columns.label)} is empty in every row. "
            "Fill it in, or choose another with --label."
        )
    return found


def report(source: Source, found: DatasetStats) -> None:
    """Warn of the bad, unlabelled and unusual rows."""
    report_bad_rows(source)
    for note, message in _WARNINGS.items():
        if note in found.notes:
            count, places = found.notes[note], [source.place(*at) for at in found.note_places[note]]
            counts = {"rows": counted(count, "row"), "spans": counted(count, "span")}
            shown = "; ".join(places) + "; ..." * (count > len(places) == SHOWN_PLACES)
            log.warning(message.format(**counts, place=places[0], places=shown, name=source.name))
    _warn_of_bare_rows(source, found)
    if joined := joined_labels(found.counts, any):
        log.warning(
            f'{source.name} has labels such as {listed(joined, 3)}, each read as one. If "#" '
            'joins several, as in doccano\'s CSV, write "|" in its place.'
        )


def _warn_of_bare_rows(source: Source, found: DatasetStats) -> None:
    """Warn of what looks like unfinished annotation. Two rows in three may well have no entity."""
    bare, tail = found.notes.get("no entity", 0), found.bare_tail
    if bare > 0.9 * found.rows or tail >= max(20, found.rows / 10):
        count = f"{bare:,}" if bare > 0.9 * found.rows else f"The last {tail:,}"
        log.warning(
            f"{count} of {counted(found.rows, 'row')} in {source.name} have no entity. If nobody "
            "has annotated them yet, remove them, or they are taken to have none."
        )


def report_bad_rows(source: Source) -> None:
    """Warn of how many malformed rows are skipped, and say where a copy of them is."""
    if not source.skips:
        return

    def load(folder: Path) -> tuple[Path, int] | None:
        stored, path = read_manifest(folder / "bad.json", _FORMAT), folder / "bad-rows.jsonl"
        return (path, stored["rows"]) if stored and path.is_file() else None

    def build(folder: Path) -> None:
        folder.mkdir()
        count = 0
        with (folder / "bad-rows.jsonl").open("w", encoding="utf-8") as file:
            for table, number, row in source.entries():
                if isinstance(row, Malformed):
                    content = row.content if isinstance(row.content, str) else repr(row.content)
                    entry = {"place": source.place(table, number), "problem": row.message}
                    file.write(json.dumps(entry | {"row": content}) + "\n")
                    count += 1
        write_json(folder / "bad.json", {"format": _FORMAT, "rows": count})

    path, count = cached(f"bad-rows/{fingerprint(source.fingerprint, source.name)}", load, build)
    if count:
        log.warning(f"Skipped {counted(count, 'bad row')} of {source.name}. They are in {path}")


def _count(source: Source) -> DatasetStats:
    found, schema = DatasetStats(), source.schema
    counts: Counter[str] = Counter()
    with progress("Reading", None, "rows") as advance:
        for chunk in in_chunks(source.rows()):
            for row in chunk:
                for note in _notes(row, schema):
                    found.notes[note] = found.notes.get(note, 0) + 1
                    places, place = found.note_places.setdefault(note, []), (row.table, row.number)
                    if len(places) < SHOWN_PLACES and place not in places:
                        places.append(place)
                if row.label is None:
                    continue
                found.rows += 1
                found.bare_tail = found.bare_tail + 1 if row.offsets == () else 0
                if schema.label != "class":
                    found.buckets[bucket(row, schema)] += 1
                if schema.label == "number":  # Welford's update
                    change = row.label - found.mean
                    found.mean += change / found.rows
                    found.squares += change * (row.label - found.mean)
                elif schema.has_label_names:
                    for label in (row.label,) if schema.label == "class" else row.label:
                        counts[label] += 1
                        found.first_places.setdefault(label, (row.table, row.number))
                    if row.offsets is not None:  # about the number of tokens
                        counts[OUTSIDE] += len(row.texts[0].encode()) // 4
                        found.first_places.setdefault(OUTSIDE, (row.table, row.number))
            if len(counts) > _MOST_LABELS:
                raise not_classes(source, f"over {_MOST_LABELS:,} different values")
            advance(len(chunk))
    found.counts = dict(counts)
    if found.is_tagged_by_token and are_entity_tags(counts):
        _add_inner_tags(found)
    return found


def _add_inner_tags(found: DatasetStats) -> None:
    """Give each type a B- and an I- tag, since even one word may be several tokens."""
    known = set(map(parts, found.counts))
    for tag, count in list(found.counts.items()):
        for role, kind in ((role, parts(tag)[1]) for role in "BI" if tag != OUTSIDE):
            if (role, kind) not in known:
                known.add((role, kind))
                found.counts[tag_of(role, kind)] = count * ("spans" in found.notes)
                found.first_places[tag_of(role, kind)] = found.first_places[tag]


def _notes(row: Row, schema: Schema) -> list[str]:
    if row.label is None:
        return list(row.notes) or ["unlabelled"]
    return [*row.notes, *schema.notes(row)] + ["empty"] * (not all(map(str.strip, row.texts)))


def not_classes(source: Source, what: str) -> UserError:
    return UserError(
        f"{source.name}: the column {quoted(source.columns.label)} holds {what}, so it does not "
        "look like classes.\nChoose another with --label, or pass --task regress for numbers or "
        "--task seq2seq for texts."
    )
