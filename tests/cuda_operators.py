"""Plain CPU kernels for torch's CUDA-only operators.

Calls still go through the dispatcher, and so meet the real schemas and derivative formulas.
"""

from contextlib import contextmanager

import torch
from torch.library import _scoped_library


def attend(q, k, v, queries, keys, longest, rate, seed, scale, before=-1, after=-1):
    assert q.dtype == k.dtype == v.dtype
    for x, offsets, most in zip((q, k), (queries, keys), longest, strict=True):
        assert offsets.dtype == torch.int32
        assert offsets.diff().max() <= most <= len(x) == offsets[-1]
    rows, columns = (torch.arange(len(x))[:, None] for x in (q, k))
    visible = (rows >= queries).sum(1)[:, None] == (columns >= keys).sum(1)
    visible &= (before < 0) | (rows - columns.t() <= before)
    visible &= (after < 0) | (columns.t() - rows <= after)
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * scale
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    draws = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed)))
    kept = (draws >= rate) / (1 - rate)
    output = torch.einsum("hqk,khd->qhd", weights * kept, v.float()).to(q.dtype)
    return output, weights, kept


def gradients(grad, q, k, v, weights, kept, scale):
    dtype, (grad, q, k, v) = q.dtype, (x.float() for x in (grad, q, k, v))
    scores = torch.einsum("qhd,khd->hqk", grad, v) * kept * weights
    scores = (scores - weights * scores.sum(-1, keepdim=True)) * scale
    products = ("hqk,khd->qhd", scores, k), ("hqk,qhd->khd", scores, q)
    products += (("hqk,qhd->khd", weights * kept, grad),)
    return tuple(torch.einsum(*each).to(dtype) for each in products)


def _window(window_size_left=-1, window_size_right=-1):
    return window_size_left, window_size_right


def flash_forward(q, k, v, queries, keys, max_q, max_k, rate, causal, debug, *, scale, **window):
    assert (q.itemsize, causal, debug) == (2, False, False)
    seed, spans = torch.randint(1 << 62, ()), (queries, keys, (max_q, max_k))
    with torch.autocast("cpu", enabled=False):
        output, weights, kept = attend(q, k, v, *spans, rate, seed, scale, *_window(**window))
    return output, weights, kept, torch.empty(0), torch.empty(0)


def flash_backward(grad, q, k, v, _output, weights, *others, scale, **_window):
    return gradients(grad, q, k, v, weights, others[-2], scale)


def efficient_forward(q, k, v, bias, queries, keys, max_q, max_k, rate, mask, *saves, scale):
    assert (len(q), bias, rate) == (1, None, 0)
    spans = queries, keys, (max_q, max_k)
    with torch.autocast("cpu", enabled=False):
        output, weights, kept = attend(q[0], k[0], v[0], *spans, rate, 0, scale, -1, mask - 1)
    return output[None], weights if any(saves) else torch.empty(0), kept, torch.empty(0), 0, 0


def efficient_backward(grad, q, k, v, *others, scale):
    weights, kept = others[6], others[8]
    return *(x[None] for x in gradients(grad[0], q[0], k[0], v[0], weights, kept, scale)), None


KERNELS = {
    "_flash_attention_forward": flash_forward,
    "_flash_attention_backward": flash_backward,
    "_efficient_attention_forward": efficient_forward,
    "_efficient_attention_backward": efficient_backward,
    "mm.dtype": lambda a, b, dtype: a.to(dtype) @ b.to(dtype),
    "addmm.dtype_out": lambda x, a, b, dtype, *, out: torch.addmm(
        x, a.to(dtype), b.to(dtype), out=out
    ),
}


@contextmanager
def on_cpu(**changes):
    with _scoped_library("aten", "IMPL") as library:
        for name, kernel in (KERNELS | changes).items():
            library.impl(name, kernel, "CPU")
        yield
