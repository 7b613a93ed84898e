"""The choice of device and precision, and the transfer of batches to the device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from snugfit.core import bucketing
from snugfit.core.console import log
from snugfit.core.errors import UserError, quoted
from snugfit.core.nests import leaves, map_leaves
from snugfit.core.packed import Packed, PackedPair
from snugfit.engine import gpus
from snugfit.engine.memory import empty_cache, needing_memory

T = TypeVar("T")

# A CPU gains nothing from more, and its caches suffer.
_MICRO_BATCH_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 32768}
_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MPS_BATCHES_CACHED = 500


@dataclass
class Device:
    where: torch.device
    precision: str  # of matrix products: "fp32", "bf16" or "fp16". Weights are always float32.
    micro_batch_tokens: int  # halved when memory runs out
    # Frees memory that is held only for speed, and says whether there was any.
    release: Callable[[], bool] = bool
    batches: int = 0  # moved to MPS so far

    def __str__(self) -> str:
        return f"{self.where} in {self.precision}"

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return nullcontext()
        return torch.autocast(self.where.type, _HALF[self.precision])

    def seed(self, seed: int) -> None:
        """Seed the CPU and this device. `torch.manual_seed` visits every back end, slowly."""
        torch.default_generator.manual_seed(seed)
        if self.where.type in ("cuda", "mps"):
            torch.get_device_module(self.where).manual_seed(seed)

    def place(self, model: torch.nn.Module) -> None:
        """Move a model to this device."""
        size = sum(parameter.nbytes for parameter in model.parameters())
        with needing_memory(self.where, "the model", size):
            model.to(self.where)

    def put(self, batch: T, bucket: bool = False) -> T:
        """Move nested dataclasses to this device in one copy, turning numpy arrays into tensors.

        `bucket` asks for shape bucketing. MPS always gets it, since it compiles each shape.
        """
        if self.where.type == "cpu":
            return map_leaves(batch, np.ndarray, torch.from_numpy)
        if self.where.type == "mps":
            self.batches += 1
            if self.batches % _MPS_BATCHES_CACHED == 0:
                empty_cache(self.where)
            batch, bucket = repack(batch, bucket=False), True  # stock modules take only the first
        return copy_coalesced(repack(batch, bucket), self._copy)

    def _copy(self, buffer: torch.Tensor) -> torch.Tensor:
        if self.where.type == "cuda":
            return buffer.pin_memory().to(self.where, non_blocking=True)
        return buffer.to(self.where)


def repack(batch: T, bucket: bool) -> T:
    """Give the packed sequences in a batch the shapes that suit an accelerator."""
    return map_leaves(batch, Packed | PackedPair, bucketing.bucket if bucket else bucketing.regroup)


def copy_coalesced(batch: T, copy: Callable[[torch.Tensor], torch.Tensor]) -> T:
    """Lay a batch's arrays in one buffer of bytes, `copy` that, and view the result as before."""
    arrays = {id(array): array for array in leaves(batch, np.ndarray)}.values()
    # Widest first, so that each array starts at a multiple of its item size.
    dtypes = sorted({array.dtype for array in arrays}, key=lambda dtype: -dtype.itemsize)
    groups = [[array for array in arrays if array.dtype == dtype] for dtype in dtypes]
    flat = [np.concatenate(group, axis=None).view(np.uint8) for group in groups]
    buffer, moved = copy(torch.from_numpy(np.concatenate(flat))), {}
    for dtype, group, part in zip(dtypes, groups, buffer.split([*map(len, flat)]), strict=True):
        pieces = part.view(getattr(torch, dtype.name)).split([array.size for array in group])
        for array, piece in zip(group, pieces, strict=True):
            moved[id(array)] = piece if array.ndim == 1 else piece.view(array.shape)
    return map_leaves(batch, np.ndarray, lambda array: moved[id(array)])


def choose_device(
    name: str,
    precision: str,
    micro_batch_tokens: int | None,
    *,
    training: bool,
    fits_fp16: bool = True,
) -> Device:
    """Choose the device and the precision, resolving "auto".

    Training takes bf16, or else fp16, where the hardware has instructions for it. Scoring stays in
    fp32 unless asked, so that it equals what stock `transformers` gives and does not move with the
    batching.
    """
    where = _find(name)
    if where.type == "cuda":  # autocast, SDPA and Triton all look at the current device
        torch.cuda.set_device(where)
    elif where.type == "mps":  # or else it would swap long before an allocation fails
        torch.mps.set_per_process_memory_fraction(1.0)
    if precision == "auto":
        precision = _fastest_precision(where) if training else "fp32"
        if precision == "fp16" and not fits_fp16:
            log.info("Training in fp32: this GPU has no bf16, and this model overflows in fp16.")
            precision = "fp32"
    elif precision == "fp16" and not fits_fp16:
        log.warning("This model is known to overflow in fp16. Prefer --precision bf16 or fp32.")
    return Device(where, precision, micro_batch_tokens or _MICRO_BATCH_TOKENS[where.type])


def _find(name: str) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    count, others = torch.cuda.device_count(), ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name == "auto":
        gpus.note_missing_cuda()
        usable = (f"cuda:{n}" for n in range(count) if gpus.is_usable(n, required=False))
        return torch.device(next(usable, others[0]))
    present = [f"cuda:{n}" for n in range(count)] + others
    wanted = "cuda:0" if name == "cuda" else name
    if wanted not in present:
        no_cuda = name.startswith("cuda") and gpus.missing_cuda()
        advice = no_cuda or "Pass one of those as --device, or leave it out."
        raise UserError(
            f"There is no device {quoted(name)} here: torch {torch.__version__} sees "
            f"{', '.join(present)}. {advice}"
        )
    where = torch.device(wanted)
    if where.type == "cuda":
        gpus.is_usable(where.index, required=True)
    return where


def _fastest_precision(where: torch.device) -> str:
    if where.type == "cuda":
        generation = torch.cuda.get_device_capability(where)[0]
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"
    if where.type == "cpu" and torch.backends.mkldnn.is_available():
        cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
        return "bf16" if cpu.get("avx512_bf16") else "fp32"
    return "fp32"
