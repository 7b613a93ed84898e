"""A short benchmark of a device, for fitting a training plan to a time budget."""

import math
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.core.cache import cache_folder
from snugfit.core.files import fingerprint, read_manifest, write_json
from snugfit.engine.device import Device
from snugfit.engine.memory import needing_memory

_FORMAT = 1
_WIDTH = 512
_SMALL_OPERATORS = 500
_MEASURING_BYTES = 700_000_000
_SAME = 1.5  # times; a smaller change is taken for noise


@dataclass(frozen=True)
class Speed:
    products: float  # multiply-adds per second in a forward pass
    updates: float  # weights that the optimizer updates per second
    launches: float = math.inf  # operators that the host launches per second; no limit on a CPU
    replays: float = math.inf  # the same within a CUDA graph, or `launches` where there are none


def speed_of(device: Device, graphs: bool = False) -> Speed:
    """Measure a device's speed.

    The stored result is returned unless the speed has clearly changed, so that one command gives
    one plan.

    Args:
        graphs: Whether training may use CUDA graphs.
    """
    key = fingerprint(platform.node(), str(device), torch.get_num_threads(), graphs)
    with needing_memory(device.where, "timing it", _MEASURING_BYTES):
        path, now = cache_folder() / "speeds" / f"{key}.json", _measure(device, graphs)
    if stored := read_manifest(path, _FORMAT):
        before = Speed(**stored["speed"])
        pairs = zip(astuple(now), astuple(before), strict=True)
        if all(b / _SAME <= a <= b * _SAME for a, b in pairs):
            return before
    write_json(path, {"format": _FORMAT, "speed": asdict(now)})
    return now


@torch.no_grad()
def _measure(device: Device, graphs: bool) -> Speed:
    tokens = torch.ones(device.micro_batch_tokens // 2 + 1, _WIDTH, device=device.where)
    up = torch.full((4 * _WIDTH, _WIDTH), 1e-3, device=device.where)
    moments = torch.ones(3, 4 * tokens.numel(), device=device.where)

    # An accelerator is waited for only once, since that takes longer than the work.
    repeats = 1 if tokens.is_cpu else 20

    def block() -> Tensor:
        with device.autocast():
            inner = functional.gelu(functional.linear(tokens, up))
            return functional.layer_norm(tokens + inner @ up, (_WIDTH,))

    products = 2 * up.numel() * len(tokens) / _time(block, repeats)
    # AdamW, clipping and zeroing pass over the weights about four times as much as this does.
    updates = moments.shape[1] / _time(lambda: moments[0].addcdiv_(*moments[1:]), repeats) / 4
    if tokens.is_cpu:
        return Speed(products, updates)
    launches = 1 / _time(up[0].neg, _SMALL_OPERATORS)
    with suppress(RuntimeError):  # training would then go on without graphs, and say so
        if graphs and tokens.is_cuda:
            return Speed(products, updates, launches, _replays(up[0]))
    return Speed(products, updates, launches, launches)


def _replays(small: Tensor) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(_SMALL_OPERATORS):
            small.neg_()

    def replay() -> Tensor:
        graph.replay()
        return small

    return _SMALL_OPERATORS / _time(replay, 1)


def _time(work: Callable[[], Tensor], repeats: int) -> float:
    """Return the seconds that one call takes, as the best of five trials."""
    times = []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(repeats):
            result = work()
        float(result.flatten()[0])
        times.append(time.perf_counter() - started)
    return min(times) / repeats
