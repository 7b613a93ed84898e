"""Tags that mark entities. One lenient rule, conlleval's, reads IOB1, IOB2, BIOES and BILOU."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

import regex

OUTSIDE = "O"
UNTYPED = "entity"  # what people are shown for the type of plain B and I tags
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"  # scripts without spaces
_UNSPACED = regex.compile(UNSPACED)
_TAG = re.compile(r"([BIESLUM])(?:[-_](.+))?")
_SAME_ROLE = {"L": "E", "U": "S", "M": "I"}


class Entity(NamedTuple):
    type: str
    start: int  # in words
    end: int


@lru_cache(1 << 16)
def parts(tag: str) -> tuple[str, str]:
    """Split a tag into its role (B, I, E, S or O) and its type. Other tags have the role ""."""
    if match := _TAG.fullmatch(tag):
        return _SAME_ROLE.get(match[1], match[1]), match[2] or ""
    return (OUTSIDE, "") if tag == OUTSIDE else ("", tag)


def type_of(tag: str) -> str:
    return OUTSIDE if tag == OUTSIDE else parts(tag)[1] or UNTYPED


def are_entity_tags(tags: Collection[str]) -> bool:
    """Whether the tags mark entity spans, rather than single words as parts of speech do."""
    return all(parts(tag)[0] for tag in tags) and any(t == OUTSIDE or t[2:] for t in tags)


def entities(tags: Sequence[str]) -> list[Entity]:
    found: list[Entity] = []
    is_open = False
    for place, tag in enumerate(tags):
        role, kind = parts(tag)
        if role in ("I", "E") and is_open and found[-1].type == kind:
            found[-1] = found[-1]._replace(end=place + 1)
        elif role != OUTSIDE:
            found.append(Entity(kind, place, place + 1))
        is_open = role in ("B", "I")
    return found


def tag_of(role: str, kind: str) -> str:
    return f"{role}-{kind}" if kind else role


def tags_of(found: Sequence[Entity], count: int, last: str = "E", only: str = "S") -> list[str]:
    """Tag `count` units, in BIOES unless other roles are given for an entity's last or only one."""
    tags = [OUTSIDE] * count
    for kind, start, end in found:
        roles = only if end - start == 1 else "B" + "I" * (end - start - 2) + last
        tags[start:end] = [tag_of(role, kind) for role in roles]
    return tags


def is_segmented(words: Sequence[str]) -> bool:
    """Whether these are words of several characters, in a script that does not show them."""
    unspaced = [word for word in words if not word.isascii() and _UNSPACED.match(word)]
    return len(unspaced) > len(words) / 2 and any(word[1:] for word in unspaced)


def nearest(tag: str, labels: Sequence[str]) -> int:
    """Return a tag's index in `labels`, or that of its equivalent in their tagging scheme."""
    if tag in labels:
        return labels.index(tag)
    role, kind = parts(tag)
    known = [parts(label) for label in labels]
    roles = role + {"S": "BIE", "E": "ISB", "B": "ISE", "I": "EBS"}[role]
    return next(known.index((each, kind)) for each in roles if (each, kind) in known)
