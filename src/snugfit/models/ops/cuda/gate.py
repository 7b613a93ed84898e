"""The checks that enable CUDA kernels: each is first compared with a reference on the device."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from snugfit.core.console import log
from snugfit.core.errors import first_line

DEVICE_TYPE = "cuda"
_TOLERANCE = 0.03  # of a result's norm; bf16 alone gives a tenth of that


def is_cuda(x: Tensor) -> bool:
    return x.device.type == DEVICE_TYPE


def half_dtype(x: Tensor) -> torch.dtype | None:
    """Return the autocast dtype if `x` is on CUDA under autocast, or else None."""
    is_half = is_cuda(x) and torch.is_autocast_enabled(DEVICE_TYPE)
    return torch.get_autocast_dtype(DEVICE_TYPE) if is_half else None


@cache
def has_triton() -> bool:
    """Return whether Triton is installed and allowed. It comes with torch's Linux CUDA builds."""
    return os.environ.get("SNUGFIT_NATIVE") != "0" and find_spec("triton") is not None


@cache
def passes(name: str, check: Callable[..., None], device: torch.device, *settings: object) -> bool:
    """Run `check(device, *settings)` once, and warn if it raises.

    The first use may come in any state: under autocast, in inference mode, or inside a
    checkpointed layer. The check sees none of that, and leaves the random state as it was.
    """
    try:
        with (
            keeping_random_state(device),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        ):
            check(device, *settings)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # another GPU, driver or torch may fail in any way
        log.warning(f"{name} fails its check on {device} ({first_line(error)}). Going on without.")
        return False
    return True


def keeping_random_state(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def wavy_like(x: Tensor) -> Tensor:
    """Return fixed values from -1 to 1: under a constant gradient, a layer norm hides any fault."""
    return torch.arange(x.numel(), device=x.device).cos().view_as(x).to(x.dtype)


def draw(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    """Draw reproducible normal values, as a leaf tensor that requires a gradient."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(device, dtype).requires_grad_()


def assert_same(fast: Tensor, plain: Tensor, inputs: Sequence[Tensor]) -> None:
    """Compare two outputs, and their gradients with respect to `inputs`."""
    grad = wavy_like(fast)
    both = [(x, *torch.autograd.grad(x, inputs, grad.to(x.dtype))) for x in (fast, plain)]
    for ours, exact in zip(*both, strict=True):
        assert_close(ours, exact)


def assert_close(ours: Tensor, exact: Tensor) -> None:
    ours, exact = ours.detach().float(), exact.detach().float()
    if not (error := float((ours - exact).norm() / exact.norm())) <= _TOLERANCE:
        raise ArithmeticError(f"it is off by {error:.0%}")
