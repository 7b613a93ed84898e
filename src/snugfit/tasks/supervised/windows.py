"""Overlapping windows over a text that is longer than a model takes."""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from snugfit.core.errors import UserError
from snugfit.core.examples import Examples, Ragged, offsets_of
from snugfit.data.schema.rows import as_pair
from snugfit.data.tokens.tokenizer import Tokenizer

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


def pair_windows(sizes: Sequence[int], room: int, overlap: int) -> list[tuple[range, ...]]:
    """Return, for each window of a pair, the part of each text that it holds.

    The shorter text is whole in every window if that leaves a quarter of the room, and more than
    the overlap. If not, each text gets half of the room, and the two advance in step.
    """
    left = room - min(sizes)
    if left < max(room // 4, overlap + 1):
        left = room - room // 2
    rooms = (left, room - left) if sizes[0] > sizes[1] else (room - left, left)
    cuts = [windows(size, own, overlap) for size, own in zip(sizes, rooms, strict=True)]
    count = max(map(len, cuts))
    return [tuple(own[n * len(own) // count] for own in cuts) for n in range(count)]


def encode_windows(
    rows: Sequence[tuple[str, ...]], tokenizer: Tokenizer, overlap: int, most: int | None = None
) -> Examples:
    """Encode texts or pairs whole, as one example each. One that fits is encoded as usual.

    A row's windows lie end to end, each with its special tokens, and "windows" has their lengths.
    A row with more than `most` keeps so many, evenly spaced, and only such a row is "cut".
    """
    fitted = tokenizer.encode(rows)
    lengths = Ragged.from_scalars(fitted["tokens"].lengths.astype(np.int32))
    examples = Examples(fitted.columns | {"windows": lengths})
    if not len(long := np.flatnonzero(fitted["cut"].values)):
        return examples
    order = np.arange(len(rows))
    order[long] = len(rows) + np.arange(len(long))
    whole = [_in_windows(as_pair(rows[n]), tokenizer, overlap, most) for n in long.tolist()]
    return Examples.join([examples, *whole]).take(order)


def _in_windows(
    texts: tuple[str, ...], tokenizer: Tokenizer, overlap: int, most: int | None
) -> Examples:
    ids = tokenizer.encode_phrases(texts, after_space=False)
    template = tokenizer.pair_template if texts[1:] else tokenizer.template
    room, sizes = tokenizer.max_length - template.size, list(map(len, ids))
    if texts[1:]:
        cuts = pair_windows(sizes, room, overlap)
    else:
        cuts = [(cut,) for cut in windows(sizes[0], room, overlap)]
    kept = np.linspace(0, len(cuts) - 1, min(most or len(cuts), len(cuts))).round().astype(int)
    parts = ([x[cut.start : cut.stop] for x, cut in zip(ids, cuts[n], strict=True)] for n in kept)
    tokens, segments = zip(*map(template.fill, parts), strict=True)
    columns = {
        "tokens": Ragged.from_rows([list(chain(*tokens))], np.int32),
        "segments": Ragged.from_rows([list(chain(*segments))], np.uint8),
        "windows": Ragged.from_rows([list(map(len, tokens))], np.int32),
        "cut": Ragged.from_rows([[len(kept) < len(cuts)]], np.uint8),
    }
    return Examples(columns)


def one_per_window(examples: Examples) -> Examples:
    """Make each window of `encode_windows` an example, with the model's inputs alone."""
    offsets = offsets_of(examples["windows"].values)
    names = [name for name in ("tokens", "segments") if name in examples.columns]
    return Examples({name: Ragged(examples[name].values, offsets) for name in names})
