"""Checks that a GPU works, since torch also lists those that its driver or build cannot run."""

import shutil
import subprocess
import warnings
from functools import cache

import torch

from snugfit.core.console import log
from snugfit.core.errors import UserError, first_line


def is_usable(index: int, required: bool) -> bool:
    """Try a small matmul on this GPU. If it fails, raise if it is `required`, or else warn."""
    fault = _fault(index)
    if fault and required:
        raise UserError(
            f"torch {torch.__version__} cannot use cuda:{index}: {fault}.\nInstall a build of "
            "torch that suits this GPU and its driver (see pytorch.org), or pass --device cpu."
        )
    if fault:
        _warn_once(f"Passing over cuda:{index}, which torch cannot use: {fault}.")
    return not fault


def has_usable(device: str, index: int = 0) -> bool:
    """Return whether workers can use this machine's GPUs under `--device`, by testing one."""
    if device not in ("auto", "cuda"):
        return False
    if device == "cuda" and missing_cuda():
        raise UserError(f"--device cuda cannot be used. {missing_cuda()}")
    note_missing_cuda()
    return index < torch.cuda.device_count() and is_usable(index, required=device == "cuda")


def note_missing_cuda() -> None:
    """Warn once if this machine has an NVIDIA card and torch has no CUDA."""
    if advice := missing_cuda():
        _warn_once(advice)


@cache
def missing_cuda() -> str:
    """Return advice if this machine has an NVIDIA card and a CPU-only torch; else ""."""
    if torch.backends.cuda.is_built() or not (tool := shutil.which("nvidia-smi")):
        return ""
    try:
        cards = subprocess.run([tool, "-L"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return (
        f"This machine has an NVIDIA GPU, but torch {torch.__version__} is built without CUDA. "
        "To use it, install a CUDA build (see pytorch.org)."
    ) * cards.startswith(b"GPU ")


@cache
def _fault(index: int) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # a paragraph on the same fault
            square = torch.ones(8, 8, device=f"cuda:{index}")
            (square @ square).sum().item()
    except Exception as error:  # AssertionError, RuntimeError and others, by the stage that fails
        return first_line(error)
    return ""


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
