"""Patterns such as "{mask} News: {text}": parsing one, and filling it with a row."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from string import Formatter
from typing import Any, NamedTuple

import numpy as np

from snugfit.core.errors import UserError, did_you_mean, listed, quoted
from snugfit.core.examples import Examples, Indices, Ragged
from snugfit.data.schema.columns import plain_name
from snugfit.data.tokens.tokenizer import Tokenizer

MASK, SEPARATOR = "mask", "sep"
_ALIAS = re.compile(r"text_?([1-9ab])?")
_CHANGES: dict[str, Callable[[str], str]] = {
    "bare": lambda text: text.rstrip(" .,;:!?"),
    "lower": lambda text: text[:1].lower() + text[1:],
    "clean": lambda text: text.replace("\\", " "),
    "unwrap": lambda text: text.replace("\\n", " "),
}


class Field(NamedTuple):
    name: str
    spec: str = ""  # what follows the colon


class Text(NamedTuple):
    """A reference to one of a row's texts, with the transforms to apply to it."""

    place: int
    changes: tuple[str, ...]

    def of(self, texts: Sequence[str]) -> str:
        text = texts[self.place].rstrip()
        for change in self.changes:
            text = _CHANGES[change](text)
        return text


def parse_template(template: str) -> list[str | Field]:
    try:
        pieces = list(Formatter().parse(template))
    except ValueError:
        raise UserError(
            f"{quoted(template, 200)} has a brace without its partner. Write a field as {{text}}, "
            "and a brace itself twice."
        ) from None
    parts: list[str | Field] = []
    for fixed, name, spec, conversion in pieces:
        parts += [fixed] * bool(fixed)
        if name is not None:
            parts.append(Field(name + (f"!{conversion}" if conversion else ""), spec or ""))
    return parts


def text_fields(template: str) -> list[Field]:
    fields = (part for part in parse_template(template) if isinstance(part, Field))
    return [field for field in fields if field.name not in (MASK, SEPARATOR)]


def is_alias(name: str) -> bool:
    """Whether a field may stand for text columns of any name."""
    return bool(_ALIAS.fullmatch(name))


def check_pattern(pattern: str) -> None:
    """Validate a pattern, as far as that is possible without the data."""
    names = [part.name for part in parse_template(pattern) if isinstance(part, Field)]
    shown = f"The pattern {quoted(pattern, 200)}"
    if (masks := names.count(MASK)) != 1:
        raise UserError(
            f"{shown} has {masks or 'no'} {{mask}}. Put exactly one where a label's word should "
            'go, as in "{text} It was {mask}."'
        )
    if names.count(SEPARATOR) > 1:
        raise UserError(f"{shown} has more than one {{sep}}. A model reads two segments at most.")
    if not text_fields(pattern):
        raise UserError(f"{shown} does not hold the input. Add {{text}}, or a column's name.")


def resolved(template: str, columns: Sequence[str]) -> list[str | Field | Text]:
    """Parse a template, and resolve each field but the mask and the separator to a row's texts."""
    places = {plain_name(name): index for index, name in enumerate(columns)}
    places |= {name: index for index, name in enumerate(columns)}

    def place_of(name: str) -> int | None:
        return places.get(name, places.get(plain_name(name)))

    named = {place_of(field.name) for field in text_fields(template)}
    parts: list[str | Field | Text] = []
    for part in parse_template(template):
        if isinstance(part, str) or part.name in (MASK, SEPARATOR):
            parts.append(part)
            continue
        place, alias = place_of(part.name), _ALIAS.fullmatch(part.name)
        indices = [] if place is None else [place]
        if alias and not indices and alias[1]:
            indices = [int({"a": "1", "b": "2"}.get(alias[1], alias[1])) - 1]
        elif alias and not indices:
            indices = [index for index in range(len(columns)) if index not in named]
        if not indices or indices[0] >= len(columns):
            raise unknown_field(template, part.name, columns)
        texts = [Text(index, _changes(template, part)) for index in indices]
        parts += [each for text in texts for each in (" ", text)][1:]
    return parts


def unknown_field(template: str, name: str, columns: Sequence[str]) -> UserError:
    nearest = did_you_mean(name, [*columns, "text", MASK, SEPARATOR])
    return UserError(
        f"{quoted(template, 200)} has the field {{{name}}}, which the data does not fill.{nearest}"
        f"\nUse {{text}}, or one of the columns {listed(columns)}."
    )


def _changes(template: str, field: Field) -> tuple[str, ...]:
    changes = tuple(filter(None, map(str.strip, field.spec.split(","))))
    if unknown := [change for change in changes if change not in _CHANGES]:
        raise UserError(
            f"{quoted(template, 200)} asks for {quoted(unknown[0])} after a colon. Choose from "
            f"{', '.join(_CHANGES)}."
        )
    return changes


class _Span(NamedTuple):
    segment: int
    start: int
    end: int


_Spans = list[_Span]


@dataclass(frozen=True)
class Pattern:
    """A cloze template, with the names of a row's texts as `columns`."""

    template: str
    columns: tuple[str, ...]

    @cached_property
    def _parts(self) -> list[str | Field | Text]:
        return resolved(self.template, self.columns)

    @cached_property
    def _mask_place(self) -> int:
        return next(n for n, p in enumerate(self._parts) if isinstance(p, Field) and p.name == MASK)

    @property
    def own_words(self) -> list[str]:
        """The verbalizer entries that {mask:a=yes|b=no} gives for this pattern alone."""
        mask: Any = self._parts[self._mask_place]
        return list(filter(None, mask.spec.split("|")))

    @property
    def has_space_before_mask(self) -> bool:
        """Whether the mask follows a space or opens a segment.

        The two count alike, since a model knows most words in their form after a space.
        """
        before = self._parts[self._mask_place - 1] if self._mask_place else " "
        return isinstance(before, Field) or (isinstance(before, str) and before[-1].isspace())

    def encode(
        self, rows: Sequence[tuple[str, ...]], tokenizer: Tokenizer, masks: Iterable[int]
    ) -> Examples:
        """Fill and tokenize the pattern for each row, with each mask's position as its "slot".

        The ids are those of the stock tokenizer.

        Only the rows' own texts are cut, the longest first, until each has room for so many masks.
        """
        filled = [self._fill(texts, tokenizer.hf_tokenizer.mask_token) for texts in rows]
        encodings = tokenizer.encode_whole([segments for segments, _, _ in filled])
        tokens, segments, slots, cut = [], [], [], []
        for (_, asked, fields), encoding, count in zip(filled, encodings, masks, strict=True):
            ids, keep = np.array(encoding.ids), np.ones(len(encoding.ids), bool)
            excess = len(ids) + int(count) - 1 - tokenizer.max_length
            if excess > 0:
                keep[self._last_tokens(encoding, fields, excess, tokenizer.max_length)] = False
            # By its place, since the row's own text may spell a mask too.
            places = [encoding.char_to_token(mask.end - 1, mask.segment) for mask in asked]
            tokens.append(ids[keep])
            segments.append(np.array(encoding.type_ids)[keep])
            slots.append([keep[:place].sum() for place in places])
            cut.append(excess > 0)
        columns = {
            "tokens": Ragged.from_arrays(tokens, np.int32),
            "slot": Ragged.from_rows(slots, np.int32),
            "cut": Ragged.from_scalars(np.array(cut, np.uint8)),
        }
        if tokenizer.has_segments:
            columns["segments"] = Ragged.from_arrays(segments, np.uint8)
        return Examples(columns)

    def _fill(self, texts: Sequence[str], token: str) -> tuple[tuple[str, ...], _Spans, _Spans]:
        """Return the one or two filled segments, the masks' spans, and the row's texts' spans."""
        segments, masks, fields = [""], [], []
        for part in self._parts:
            if isinstance(part, Field) and part.name == SEPARATOR:
                segments = [segments[0].rstrip(), ""]
                continue
            text = token if isinstance(part, Field) else part
            text = text.of(texts) if isinstance(text, Text) else text
            start = len(segments[-1])
            segments[-1] += text if start else text.lstrip()
            span = _Span(len(segments) - 1, start, len(segments[-1]))
            masks += [span] * isinstance(part, Field)
            fields += [span] * isinstance(part, Text)
        return tuple(segments), masks, fields

    def _last_tokens(self, encoding: Any, fields: list[_Span], count: int, limit: int) -> Indices:
        """Choose `count` tokens to drop, each the last of whichever field is then the longest."""
        segments = np.array([-1 if each is None else each for each in encoding.sequence_ids])
        ends = np.array(encoding.offsets)[:, 1]
        owned = [
            np.flatnonzero((segments == span.segment) & (span.start < ends) & (ends <= span.end))
            for span in fields
        ]
        places = np.concatenate(owned)
        if count > len(places) - len(fields):
            raise UserError(
                f"The pattern {quoted(self.template, 200)} and its label words leave no room for "
                f"the text in {limit} tokens. Raise --max-length, or shorten them."
            )
        depths = np.concatenate([np.arange(len(each)) for each in owned])
        return places[np.argsort(depths, kind="stable")[-count:]]
