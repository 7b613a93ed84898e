"""Tags that mark entities. One lenient rule, conlleval's, reads IOB1, IOB2, BIOES and BILOU."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

OUTSIDE = "O"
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


def nearest(tag: str, labels: Sequence[str]) -> int:
    """Return a tag's index in `labels`, or that of its equivalent in their tagging scheme."""
    if tag in labels:
        return labels.index(tag)
    role, kind = parts(tag)
    known = [parts(label) for label in labels]
    roles = role + {"S": "BIE", "E": "ISB", "B": "ISE", "I": "EBS"}[role]
    return next(known.index((each, kind)) for each in roles if (each, kind) in known)
