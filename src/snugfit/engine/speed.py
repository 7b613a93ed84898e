"""How fast a device is, for sizing a plan to a time."""

import platform
import time
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass

import torch
from torch.nn import functional

from snugfit.core.cache import cache_folder
from snugfit.core.files import fingerprint, read_manifest, write_json
from snugfit.engine.device import Device

_FORMAT = 1
_WIDTH = 512
_SAME = 1.5  # times; a smaller change is taken for noise


@dataclass(frozen=True)
class Speed:
    products: float  # of a weight with a token's value, in a second of a forward pass
    updates: float  # of a weight by the optimizer, in a second


def speed_of(device: Device) -> Speed:
    """As it was last time, unless it has clearly changed, so that one command gives one plan."""
    key = fingerprint(platform.node(), str(device), torch.get_num_threads())
    path, now = cache_folder() / "speeds" / f"{key}.json", _measure(device)
    if stored := read_manifest(path, _FORMAT):
        before = Speed(**stored["speed"])
        ratios = (a / b for a, b in zip(astuple(now), astuple(before), strict=True))
        if all(1 / _SAME < ratio < _SAME for ratio in ratios):
            return before
    write_json(path, {"format": _FORMAT, "speed": asdict(now)})
    return now


@torch.no_grad()
def _measure(device: Device) -> Speed:
    tokens = torch.ones(device.micro_batch_tokens // 2 + 1, _WIDTH, device=device.where)
    up = torch.full((4 * _WIDTH, _WIDTH), 1e-3, device=device.where)
    moments = torch.ones(3, 4 * tokens.numel(), device=device.where)

    def block() -> float:
        with device.autocast():
            inner = functional.gelu(functional.linear(tokens, up))
            return float(functional.layer_norm(tokens + inner @ up, (_WIDTH,))[0, 0])

    def update() -> float:
        return float(moments[0].addcdiv_(moments[1], moments[2])[0])

    # AdamW, clipping and zeroing pass over the weights about four times as much as `update` does.
    return Speed(2 * up.numel() * len(tokens) / _time(block), moments.shape[1] / _time(update) / 4)


def _time(work: Callable[[], float]) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)
