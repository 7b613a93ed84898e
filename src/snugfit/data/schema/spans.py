"""Entities as character spans: parsing a cell of them, and checking them against their text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import regex

from snugfit.core.errors import quoted
from snugfit.data.schema.cells import answer_start, cell_text, is_missing, structured
from snugfit.data.schema.tags import OUTSIDE, UNSPACED

SPANS = "spans"  # as a separator: a cell has spans of the text
STARTS = ("start", "start_offset", "startOffset", "start_char", "start_idx", "start_pos", "begin")
ENDS = ("end", "end_offset", "endOffset", "end_char", "end_idx", "end_pos")
_TYPES = ("label", "labels", "entity_group", "entity_type", "type", "tag", "entity", "category")
_QUOTES = ("text", "word")
_OFFSET = re.compile(r"(-?\d{1,12})(\.0)?")
_INSIDE_WORD = regex.compile(rf"(?<=[\w--{UNSPACED}])[\w--{UNSPACED}]", regex.VERSION1)
_ASTRAL = re.compile("[\U00010000-\U0010ffff]")
_NEAR = 1000  # characters, within which a span's own text is looked for


class Span(NamedTuple):
    start: int
    end: int
    type: str
    quote: str | None = None  # what the file says stands there


class Checked(NamedTuple):
    spans: list[Span]  # in order; they may overlap
    notes: tuple[str, ...]  # keys of `DatasetStats.notes`, one for each span concerned


class Utf16(list[Any]):
    """A cell of spans from a tool that counts in UTF-16 units, as JavaScript does."""


def parse_spans(cell: Any) -> list[Span] | None:
    """Parse a list of [start, end, label] or of dicts. Return None for an empty or null cell."""
    cell = structured(cell.strip() if isinstance(cell, str) else cell)
    if is_missing(cell) or cell == "":
        return None
    if isinstance(cell, Mapping) and "entities" in cell:
        cell = structured(cell["entities"])
    elif isinstance(cell, Mapping) and all(isinstance(structured(x), list) for x in cell.values()):
        # The Hugging Face libraries keep a list for each key.
        cell = [dict(zip(cell, each, strict=True)) for each in zip(*cell.values(), strict=True)]
    if not isinstance(cell, list):
        raise ValueError(f'{quoted(cell)} is not a list of spans such as [[0, 3, "PER"]]. Fix it.')
    return [span for item in cell for span in _parse(structured(item))]


def has_spans(cell: Any) -> bool:
    try:
        return bool(parse_spans(cell))
    except ValueError:
        return False


def _parse(item: Any) -> Iterator[Span]:
    start = end = types = quote = None
    if isinstance(item, Mapping):
        start, end, types, quote = (
            next((item[key] for key in keys if item.get(key) is not None), None)
            for keys in (STARTS, ENDS, _TYPES, _QUOTES)
        )
    elif isinstance(item, list) and len(item) in (3, 4):
        start, end, types = item[:3] if _OFFSET.fullmatch(str(item[0])) else (*item[1:3], item[0])
        types = types if isinstance(types, str) else None  # three numbers may be anything
    first, last = _OFFSET.fullmatch(str(start)), _OFFSET.fullmatch(str(end))
    types = types if isinstance(types, str) else structured(types)
    names = [" ".join(cell_text(x).split()) for x in (types if type(types) is list else [types])]
    if not (first and last and names and all(names)):
        raise ValueError(
            f"the span {quoted(item)} needs a start, an end and a label, as in "
            '[0, 3, "PER"] or {"start": 0, "end": 3, "label": "PER"}. Fix it.'
        )
    for name in names:
        yield Span(int(first[1]), int(last[1]), name, quote if isinstance(quote, str) else None)


def checked(text: str, spans: Sequence[Span], is_utf16: bool = False) -> Checked:
    """Make each span a slice of the text, without spaces at its ends, and note what that took."""
    spans = [span for span in spans if span.type != OUTSIDE]
    best = recounted(text, spans, is_utf16)
    notes = ["recounted" for old, new in zip(spans, best, strict=True) if old != new]
    found = set()
    for span in best:
        if span.quote and not _fits(text, span):
            span = _moved(text, span)
            notes += ["shifted"] * (span.start >= 0)
        if trimmed := _trimmed(text, span):
            found.add(trimmed._replace(quote=None))
        else:
            notes.append("astray")
    notes += ["overlapping"] * (len(found) - len(without_overlaps(list(found))))
    return Checked(sorted(found), tuple(notes))


def recounted(text: str, spans: Sequence[Span], is_utf16: bool) -> list[Span]:
    """Convert offsets to code points, from the likeliest unit in which all the spans fit."""
    counts = [_in_code_points(text, spans, unit) for unit in _units(text, is_utf16)]
    return next((way for way in counts if all(_fits(text, span) for span in way)), counts[0])


def utf16_evidence(text: str, spans: Sequence[Span]) -> int:
    """Return 1 if the spans fit only as UTF-16 units, -1 if only as code points, and else 0."""
    if not _ASTRAL.search(text):
        return 0
    ways = _in_code_points(text, spans, "utf16"), spans
    as_utf16, as_given = (all(_fits(text, span) for span in way) for way in ways)
    return as_utf16 - as_given


def without_overlaps(spans: Sequence[Span]) -> list[Span]:
    """Keep the longest of spans that overlap, since a token has only one tag."""
    taken, kept = bytearray(max((span.end for span in spans), default=0)), []
    for span in sorted(spans, key=lambda span: (span.start - span.end, span)):
        # Whatever was taken is no shorter, so it cannot lie wholly inside.
        if not taken[span.start] and not taken[span.end - 1]:
            taken[span.start : span.end] = b"\1" * (span.end - span.start)
            kept.append(span)
    return sorted(kept)


def _units(text: str, is_utf16: bool) -> list[str]:
    """List what this text's offsets may count, the likeliest first."""
    utf16, crlf = ["utf16"] * bool(_ASTRAL.search(text)), ["crlf"] * ("\r\n" in text)
    return [*utf16, "", *crlf] if is_utf16 else ["", *utf16, *crlf]


def _in_code_points(text: str, spans: Sequence[Span], unit: str) -> list[Span]:
    """Convert offsets to code points, from UTF-16 units or from a count that takes CRLF as one."""
    if not unit:
        return list(spans)
    if unit == "utf16":
        places = [at for at, char in enumerate(text) for _ in range(1 + (char > "\uffff"))]
    else:
        places = [at for at in range(len(text)) if not at or text[at - 1 : at + 1] != "\r\n"]
    places.append(len(text))
    return [
        span._replace(start=places[span.start], end=places[span.end])
        if 0 <= span.start < span.end < len(places)
        else span
        for span in spans
    ]


def _trimmed(text: str, span: Span) -> Span | None:
    if not 0 <= span.start < span.end <= len(text):
        return None
    piece = text[span.start : span.end]
    start = span.end - len(piece.lstrip())
    return span._replace(start=start, end=start + len(piece.strip())) if piece.strip() else None


def _fits(text: str, span: Span) -> bool:
    """Whether a span holds the text that it quotes or, if it quotes none, whole words."""
    if (trimmed := _trimmed(text, span)) is None:
        return False
    if not span.quote:
        return not any(_INSIDE_WORD.match(text, edge) for edge in trimmed[:2])
    # Label Studio quotes a line break as \n, and a pipeline's "word" may be in lower case.
    both = text[span.start : span.end], span.quote
    return len({re.sub(r"\s|\\[nr]", "", each).casefold() for each in both}) == 1


def _moved(text: str, span: Span) -> Span:
    """Move a span to the nearest place that holds its quote, or to -1 if none is near."""
    quote, left = (span.quote or "").strip(), max(span.start - _NEAR, 0)
    near = text[left : span.start + _NEAR + len(quote)]
    start = left + answer_start(near, quote, span.start - left) if quote in near else -1
    return span._replace(start=start, end=start + len(quote))
