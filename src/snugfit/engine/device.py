"""The one decision on where, and in what precision, a model runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch

from snugfit.core.console import log
from snugfit.core.errors import UserError, quoted

T = TypeVar("T")

# A CPU gains nothing from more, and its caches suffer.
_MICRO_BATCH_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 32768}
_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Device:
    where: torch.device
    precision: str  # of matrix products: "fp32", "bf16" or "fp16". Weights are always float32.
    micro_batch_tokens: int  # halved when memory runs out

    def __str__(self) -> str:
        return f"{self.where} in {self.precision}"

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return nullcontext()
        return torch.autocast(self.where.type, _HALF[self.precision])

    def put(self, batch: T) -> T:
        """Move a nest of dataclasses here in one copy, its numpy arrays becoming tensors."""
        if self.where.type == "cpu":
            return _map_arrays(batch, torch.from_numpy)
        return in_one_piece(batch, self._copy)

    def _copy(self, buffer: torch.Tensor) -> torch.Tensor:
        if self.where.type == "cuda":
            return buffer.pin_memory().to(self.where, non_blocking=True)
        return buffer.to(self.where)


def in_one_piece(batch: T, copy: Callable[[torch.Tensor], torch.Tensor]) -> T:
    """Lay a batch's arrays in one buffer of bytes, `copy` that, and view the result as before."""
    arrays: dict[int, np.ndarray] = {}
    _map_arrays(batch, lambda array: arrays.setdefault(id(array), array))
    # Widest first, so that each array starts at a multiple of its item size.
    ordered = sorted(arrays.values(), key=lambda array: -array.itemsize)
    buffer = copy(torch.from_numpy(np.concatenate([a.ravel().view(np.uint8) for a in ordered])))
    moved = {
        id(array): part.view(getattr(torch, array.dtype.name)).view(array.shape)
        for array, part in zip(ordered, buffer.split([a.nbytes for a in ordered]), strict=True)
    }
    return _map_arrays(batch, lambda array: moved[id(array)])


def _map_arrays(nest: Any, change: Callable[[np.ndarray], Any]) -> Any:
    if isinstance(nest, np.ndarray):
        return change(nest)
    if is_dataclass(nest) and not isinstance(nest, type):
        changed = {f.name: _map_arrays(getattr(nest, f.name), change) for f in fields(nest)}
        return replace(nest, **changed)
    return nest


def choose_device(
    name: str,
    precision: str,
    micro_batch_tokens: int | None,
    *,
    training: bool,
    fits_fp16: bool = True,
) -> Device:
    """Settle "auto".

    Training takes bf16, or else fp16, where the hardware has instructions for it. Scoring stays in
    fp32 unless asked, so that it equals what stock `transformers` gives and does not move with the
    batching.
    """
    where = _find(name)
    if precision == "auto":
        precision = _fastest_precision(where) if training else "fp32"
        if precision == "fp16" and not fits_fp16:
            log.info("Training in fp32: this GPU has no bf16, and this model overflows in fp16.")
            precision = "fp32"
    elif precision == "fp16" and not fits_fp16:
        log.warning("This model is known to overflow in fp16. Prefer --precision bf16 or fp32.")
    return Device(where, precision, micro_batch_tokens or _MICRO_BATCH_TOKENS[where.type])


def _find(name: str) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    wanted = {"auto": present[0], "cuda": "cuda:0"}.get(name, name)
    if wanted not in present:
        raise UserError(
            f"There is no device {quoted(name)} here: torch {torch.__version__} sees "
            f"{', '.join(present)}. Pass one of those as --device, or leave it out."
        )
    return torch.device(wanted)


def _fastest_precision(where: torch.device) -> str:
    if where.type == "cuda":
        generation = torch.cuda.get_device_capability(where)[0]
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"
    if where.type == "cpu" and torch.backends.mkldnn.is_available():
        cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
        return "bf16" if cpu.get("avx512_bf16") else "fp32"
    return "fp32"
