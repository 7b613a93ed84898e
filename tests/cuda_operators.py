"""Plain CPU kernels for torch's CUDA-only operators, and a CUDA graph for CPU tensors.

Calls still go through the dispatcher, and so meet the real schemas and derivative formulas.
"""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch.library import _scoped_library
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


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


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it replays the captured operators on the same memory, and no Python.

    Capturing must leave no trace, so what it wrote and drew is undone afterwards.
    """

    def capture_begin(self, *_, **__):
        self.calls, self.overwritten, self.random_state = [], [], torch.get_rng_state()
        self.allocated = set()
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        torch.set_rng_state(self.random_state)
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in op.tags:
            raise RuntimeError("called a synchronizing CUDA operation")
        if op._schema.is_mutable:
            written = tree_leaves((kwargs or {}).get("out", args[0]))
            older = (x for x in written if x.untyped_storage() not in self.allocated)
            self.overwritten += [(x.data, x.clone()) for x in older]
        results = op(*args, **kwargs or {})
        if not (op.is_view or op._schema.is_mutable):
            tree_map_only(torch.Tensor, lambda x: self.allocated.add(x.untyped_storage()), results)
        if not op.is_view and "empty" not in op.name():
            # Only the memory is kept, and not the autograd graph.
            self.calls.append(
                tree_map_only(torch.Tensor, torch.detach, (op, args, kwargs, results))
            )
        return results

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, results in self.calls:
                again = op(*args, **kwargs or {})
                for kept, new in zip(tree_leaves(results), tree_leaves(again), strict=True):
                    if isinstance(kept, torch.Tensor):
                        kept.data.copy_(new)


class Stream:
    def wait_stream(self, other):
        pass


GRAPHS = {
    "CUDAGraph": Graph,
    "Stream": Stream,
    "current_stream": Stream,
    "stream": nullcontext,
    "graph_pool_handle": tuple,
    "mem_get_info": lambda: (1, 1),
    "memory_allocated": int,
    "get_sync_debug_mode": int,
    "set_sync_debug_mode": lambda _: None,
}


@contextmanager
def on_cpu(**changes):
    with _scoped_library("aten", "IMPL") as library, patch.multiple(torch.cuda, **GRAPHS):
        for name, kernel in (KERNELS | changes).items():
            library.impl(name, kernel, "CPU")
        yield
