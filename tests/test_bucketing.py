import numpy as np
import tiny
from hypothesis import example, given
from hypothesis import strategies as st

from snugfit.core.bucketing import bucket, round_width
from snugfit.core.examples import Ragged
from snugfit.core.packed import pack, pack_pair
from snugfit.models.ops.cuda.graphs import shape_of
from snugfit.tasks.supervised.sequence import pack_for_first_token

ROWS = st.lists(st.tuples(st.integers(1, 500), st.integers(1, 500)), min_size=1, max_size=40)


def assert_filled(plain, bucketed):
    """Real sequences come first and unchanged, and no filler is empty or overflows the width."""
    assert bucketed.lengths[: len(plain.lengths)] == plain.lengths
    for name in ("tokens", "positions", "reads"):
        real = getattr(plain, name)
        assert np.array_equal(getattr(bucketed, name)[: len(real)], real)
    assert bucketed.positions.max() == plain.positions.max()
    assert min(bucketed.lengths) > 0
    assert bucketed.layout.keys.shapes == (
        (len(bucketed.lengths), round_width(max(plain.lengths))),
    )
    assert len(bucketed.tokens) < len(plain.tokens) + max(128, len(plain.tokens) / 8) + 120


@given(ROWS, st.booleans())
@example([(1, 1)], True)
def test_bucketing_keeps_the_sequences(rows, is_pair):
    tokens, others = (tiny.examples(lengths)["tokens"] for lengths in zip(*rows, strict=True))
    if is_pair:
        batch = pack_pair(tokens, others, 0)
        bucketed = bucket(batch).bucketed
        assert_filled(batch.source, bucketed.source)
        assert_filled(batch.target, bucketed.target)
    else:
        batch = pack(tokens, reads=Ragged.from_rows([range(0, *row) for row in rows], np.int64))
        assert_filled(batch, bucket(batch).bucketed)


def test_hundreds_of_batches_have_few_shapes():
    rng, shapes = np.random.default_rng(0), set()
    for lengths in rng.lognormal(np.log(45), 0.4, (300, 32)).clip(4, 256).astype(int):
        batch = pack_for_first_token(tiny.examples(np.sort(lengths)[::-1]))
        shapes.add(shape_of(bucket(batch).bucketed))
    assert len(shapes) < 30


def test_one_long_row_among_very_many_short_ones_is_not_bucketed():
    batch = bucket(pack(tiny.examples([500] + [10] * 999)["tokens"]))
    assert batch.bucketed is None
    assert batch.layout.keys.shapes == ((9, 512), (991, 32))


def test_widths():
    widths = sorted({round_width(length) for length in range(513)})
    assert widths == [0, 32, 48, 64, 96, 128, 192, 256, 384, 512]
