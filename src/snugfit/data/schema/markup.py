"""Entities marked within their text, as in "I live in [New York](LOC)", for editing in one cell."""

import re
from collections.abc import Sequence

from snugfit.core.errors import quoted
from snugfit.data.schema.spans import Span, without_overlaps
from snugfit.data.schema.tags import UNTYPED

_ESCAPE = r"\\([][\\()])"
_MARK = re.compile(rf"{_ESCAPE}|\[((?:\\.|[^][\\])+)\] ?\(((?:\\.|[^()\\])+)\)", re.DOTALL)


def marked_up(text: str, spans: Sequence[Span]) -> str:
    """Mark the spans in a text. Of those that overlap, only the longest is shown."""
    pieces, done = [], 0
    for start, end, kind, _ in without_overlaps(spans):
        kind = re.sub(r"[()\\]", r"\\\g<0>", kind or UNTYPED)
        pieces += [_escaped(text[done:start]), f"[{_escaped(text[start:end])}]({kind})"]
        done = end
    return "".join([*pieces, _escaped(text[done:])])


def marked_spans(cell: str, text: str) -> list[Span]:
    """Return the spans of `text` that `cell` marks. The two may differ in their white space."""
    places = [place for place, char in enumerate(text) if not char.isspace()]
    plain, found, done = "", [], 0
    for match in _MARK.finditer(cell):
        plain += _squeezed(cell[done : match.start()])
        piece, done = match[1] or _squeezed(re.sub(_ESCAPE, r"\1", match[2])), match.end()
        if match[2] and piece:
            found.append((len(plain), len(plain + piece), re.sub(_ESCAPE, r"\1", match[3])))
        plain += piece
    if plain + _squeezed(cell[done:]) != _squeezed(text):
        raise ValueError(
            f"the label {quoted(cell)} is not the row's text with its entities marked. Repeat the "
            "whole text, and write each entity in it like [New York](LOC)."
        )
    return [Span(places[a], places[b - 1] + 1, " ".join(kind.split())) for a, b, kind in found]


def _escaped(text: str) -> str:
    return re.sub(r"[][\\]", r"\\\g<0>", text)


def _squeezed(text: str) -> str:
    return "".join(text.split())
