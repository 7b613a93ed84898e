"""What a tagger gives a tag to: a text's words or its tokens, and how spans map onto those."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import regex

from snugfit.core.console import log
from snugfit.core.errors import counted, quoted
from snugfit.data.dataset.source import Source
from snugfit.data.dataset.survey import SHOWN_PLACES
from snugfit.data.schema.rows import Row, spans_of
from snugfit.data.schema.spans import Span, without_overlaps
from snugfit.data.schema.tags import UNSPACED, Entity
from snugfit.data.tokens.tokenizer import Tokenizer

Offsets = list[tuple[int, int]]
# Raw text is cut much as tagged corpora are: links, handles and numbers whole, 's and punctuation
# apart, and a character at a time in scripts that have no spaces.
_WORD = regex.compile(
    r"https?://\S*[\w/]|[@#]\w+|\d+(?:[.,:]\d+)+|(?<=\w)['\u2019]s\b"
    rf"|[\w--{UNSPACED}]+|(?=\S)\X",
    regex.VERSION1,
)
_MARKS = regex.compile(r"\p{M}*")


class Units(NamedTuple):
    """A tokenized text, and the pieces of it that get a tag each."""

    tokens: list[int]
    firsts: Sequence[int]  # the index of the token at which each piece is read
    offsets: Offsets  # in characters; in order, and never overlapping


def word_spans(row: Row) -> Offsets:
    """Return each word's character offsets in the row's text."""
    if row.words is None:
        return [match.span() for match in _WORD.finditer(row.texts[0])]
    starts = accumulate((len(word) + 1 for word in row.words), initial=0)
    return [(start, start + len(word)) for start, word in zip(starts, row.words, strict=False)]


def units_of(rows: Sequence[Row], tokenizer: Tokenizer, by_token: bool) -> list[Units]:
    """Cut each row into words or, if `by_token` and it does not come as words, into tokens."""
    is_whole = [by_token and row.words is None for row in rows]
    whole = [row.texts for row, flag in zip(rows, is_whole, strict=True) if flag]
    others = [row for row, flag in zip(rows, is_whole, strict=True) if not flag]
    encodings = tokenizer.encode_whole(whole) if whole else []
    tokens = (_tokens(text, each) for (text,), each in zip(whole, encodings, strict=True))
    words = iter(_words(others, tokenizer))
    return [next(tokens if flag else words) for flag in is_whole]


def _words(rows: Sequence[Row], tokenizer: Tokenizer) -> list[Units]:
    spans = [word_spans(row) for row in rows]
    words = [[row.texts[0][a:b] for a, b in at] for row, at in zip(rows, spans, strict=True)]
    different = list(set(chain.from_iterable(words)))
    known = dict(zip(different, tokenizer.encode_words(different), strict=True))
    pieces = ([known[word] for word in row] for row in words)
    return [
        Units(list(chain.from_iterable(ids)), list(accumulate(map(len, ids), initial=0))[:-1], at)
        for ids, at in zip(pieces, spans, strict=True)
    ]


def _tokens(text: str, encoding: Any) -> Units:
    """Make a unit of each token that is not just space. Tokens that share a character are one."""
    every = zip(encoding.ids, encoding.offsets, encoding.sequence_ids, strict=True)
    own = [(id, offsets) for id, offsets, sequence in every if sequence is not None]
    firsts, edges = [], list[list[int]]()
    for index, (_, (start, end)) in enumerate(own):
        piece = text[start:end]
        start, end = end - len(piece.lstrip()), start + len(piece.rstrip())
        if start < end and edges and start < edges[-1][1]:
            edges[-1][1] = max(end, edges[-1][1])
        elif start < end:
            firsts.append(index)
            edges.append([start, end])
    # An accent that the tokenizer has stripped still belongs to its letter.
    offsets = [
        (start, _MARKS.match(text, end, following).end())
        for (start, end), (following, _) in pairwise([*edges, [len(text)] * 2])
    ]
    return Units([id for id, _ in own], firsts, offsets)


def covering(spans: Sequence[Span], offsets: Offsets) -> list[Entity]:
    """Return the units that each span touches. Of spans that share a unit, the longest stays."""
    starts, ends = [start for start, _ in offsets], [end for _, end in offsets]
    touched = [Span(bisect_right(ends, s.start), bisect_left(starts, s.end), s.type) for s in spans]
    kept = without_overlaps([span for span in touched if span.start < span.end])
    return [Entity(span.type, span.start, span.end) for span in kept]


def words_around(row: Row, spans: Sequence[Span]) -> Offsets:
    """Return the offsets of a text's words, cut again wherever a span starts or ends in one."""
    cuts = sorted({edge for span in spans for edge in span[:2]})
    return [
        piece
        for start, end in word_spans(row)
        for piece in pairwise(
            [start, *cuts[bisect_right(cuts, start) : bisect_left(cuts, end)], end]
        )
    ]


@dataclass(frozen=True)
class Misfits:
    """The spans that start or end inside a unit: their count, and the first few. They add up."""

    count: int = 0
    first: Sequence[tuple[int, int, str]] = ()  # a row's table and number, and the span's text

    @classmethod
    def of(cls, row: Row, offsets: Offsets) -> "Misfits":
        starts, ends = {start for start, _ in offsets}, {end for _, end in offsets}
        odd = [span for span in spans_of(row) if span.start not in starts or span.end not in ends]
        shown = [(row.table, row.number, row.texts[0][span.start : span.end]) for span in odd[:1]]
        return cls(len(odd), shown)

    def __add__(self, other: "Misfits") -> "Misfits":
        return Misfits(self.count + other.count, [*self.first, *other.first][:SHOWN_PLACES])

    def report(self, source: Source) -> None:
        if self.count:
            shown = "; ".join(f"{quoted(text)} in {source.place(*at)}" for *at, text in self.first)
            log.warning(
                f"The model's tokens do not fit {counted(self.count, 'span')}: {shown}. Such a "
                "span is widened to whole tokens in training, and counts as missed in scores."
            )
