"""The checks that enable the native kernels. Elsewhere torch's operators give the same results."""

import os
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor

from snugfit.core.console import log
from snugfit.core.errors import first_line

_FEWEST = 12_288  # elements: a text or two would never repay the second that compiling takes


def suits(x: Tensor) -> bool:
    """Return whether a kernel that casts its inputs to float32 should run on this tensor."""
    eager = x.is_cpu and not torch.compiler.is_compiling()
    return eager and x.element_size() <= 4 and x.numel() >= _FEWEST and works()


def suits_product(a: Tensor, b: Tensor) -> bool:
    return _beats_mkl() and a.dtype == b.dtype == torch.float32 and suits(a)


@cache
def _beats_mkl() -> bool:
    """Detect an AMD processor with AVX-512, which torch's matmul library leaves unused there."""
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return "AMD" in cpu.get("cpu_name", "") and torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def works() -> bool:
    """Check that code can be compiled and run here, and that a first kernel agrees with torch."""
    vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if sys.platform != "linux" or not vectors or os.environ.get("SNUGFIT_NATIVE") == "0":
        return False
    try:
        from snugfit.models.ops.native.products import product

        x = torch.linspace(-6, 6, 119, dtype=torch.float32, device="cpu").view(17, 7)
        # Not `assert_close`, which takes a second to import torch's sharded tensors.
        if not torch.allclose(product(x, x.t()), (x[:, None] * x).sum(2), rtol=0, atol=1e-3):
            raise ArithmeticError("a product differs from torch's")
    except Exception as error:  # another LLVM, torch without OpenMP, or a ban on generated code
        log.warning(f"The CPU kernels fail their check ({first_line(error)}). Using torch's.")
        return False
    return True
