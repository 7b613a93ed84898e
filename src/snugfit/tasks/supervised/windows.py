"""Overlapping windows over a text that is longer than a model takes."""

from itertools import pairwise

from snugfit.core.errors import UserError

_USUAL_OVERLAP = 128


def windows(tokens: int, room: int, overlap: int | None) -> list[range]:
    """Return one or more windows of at most `room` tokens. Neighbours share `overlap` tokens."""
    if overlap is None:
        overlap = min(_USUAL_OVERLAP, room // 2)
    elif overlap >= room and tokens > room:
        raise UserError(
            f"--overlap {overlap} leaves nothing new in a window of {room} tokens. Lower it, or "
            "raise --max-length."
        )
    starts = range(0, tokens - overlap, room - overlap) if tokens > room else range(1)
    return [range(start, min(start + room, tokens)) for start in starts]


def borders(cuts: list[range]) -> list[int]:
    """Return where each window's own tokens start, and the last end. Overlaps split midway."""
    middles = [(one.stop + other.start) // 2 for one, other in pairwise(cuts)]
    return [0, *middles, cuts[-1].stop]
