import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from snugfit.core.examples import Ragged
from snugfit.core.packed import attention_layout, pack
from snugfit.engine.device import choose_device
from snugfit.models.ops.attention import Attention

CPU = choose_device("cpu", "fp32", None, training=False)
HEADS, WIDTH = 2, 4


def plain(query, key, value, bias, window, causal):
    """One sequence, as the papers write it."""
    scores = torch.einsum("qhd,khd->hqk", query, key) * 0.7
    distance = torch.arange(len(key))[None] - torch.arange(len(query))[:, None]
    if bias:
        scores = scores + bias(distance).permute(2, 0, 1)
    if window is not None:
        scores = scores.masked_fill(distance.abs() > window, -torch.inf)
    if causal:
        scores = scores.masked_fill(distance > 0, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


def positions(lengths):
    return Ragged.from_rows([range(length) for length in lengths], np.int64)


@given(
    lengths=st.lists(st.tuples(st.integers(1, 90), st.integers(1, 90)), min_size=1, max_size=6),
    cross=st.booleans(),
    biased=st.booleans(),
    window=st.none() | st.integers(0, 5),
    causal=st.booleans(),
    spare=st.integers(0, 2),
    rate=st.sampled_from([0, 1e-9]),  # the second takes the path with dropout, and drops nothing
)
def test_every_kind_equals_plain_attention(lengths, cross, biased, window, causal, spare, rate):
    queries = [pair[0] for pair in lengths]
    keys = [pair[1] for pair in lengths] if cross else queries
    window = None if cross else window
    torch.manual_seed(0)
    table = torch.randn(7, HEADS, dtype=torch.float64, requires_grad=True)
    bias = (lambda distance: table[distance.clamp(-3, 3) + 3]) if biased else None
    q, k, v = (
        torch.randn(sum(sizes), HEADS, WIDTH, dtype=torch.float64, requires_grad=True)
        for sizes in (queries, keys, keys)
    )

    layout = CPU.put(attention_layout(positions(queries), positions(keys)))
    inputs = [torch.cat([x, x[:1].expand(spare, -1, -1)]) for x in (q, k, v)]
    ours, rest = Attention(layout, k, bias, window, causal)(*inputs, 0.7, rate).split(
        [len(q), spare]
    )
    assert not rest.any()
    rows = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    reference = torch.cat([plain(*row, bias, window, causal) for row in rows])

    torch.testing.assert_close(ours, reference, rtol=1e-9, atol=1e-10)
    gradients = [
        torch.autograd.grad(output.sin().sum(), [q, k, v, table], materialize_grads=True)
        for output in (ours, reference)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(("queries", "key_heads"), [(5, HEADS), (1, 1)])
@torch.no_grad()
def test_a_lone_sequence_to_predict_equals_plain_attention_without_groups(queries, key_heads):
    q, (k, v) = torch.randn(queries, HEADS, WIDTH), torch.randn(2, 5, key_heads, WIDTH)
    attention = Attention(CPU.put(attention_layout(positions([queries]), positions([5]))), k)
    reference = plain(q, *(x.expand(-1, HEADS, -1) for x in (k, v)), None, None, False)
    torch.testing.assert_close(attention(q, k, v, 0.7), reference)
    assert "_general" not in vars(attention)


@pytest.mark.parametrize("key_heads", [HEADS, 1])
def test_the_gradient_through_dropout_is_that_of_the_output(key_heads):
    layout = CPU.put(attention_layout(positions([3, 2]), positions([4, 2])))
    shapes = (5, HEADS, WIDTH), (6, key_heads, WIDTH), (6, key_heads, WIDTH), (7, HEADS)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def attend(q, k, v, table):
        torch.manual_seed(0)
        return Attention(layout, k, lambda distance: table[distance + 3])(q, k, v, 0.7, 0.4)

    assert torch.autograd.gradcheck(attend, inputs)


def test_one_long_row_does_not_pad_the_short_ones():
    layout = pack(positions([500] + [10] * 31)).layout
    assert layout.keys.shapes == ((1, 500), (31, 10))
