"""The Newton-Schulz iteration, by which Muon orthogonalizes its updates."""

import torch
from torch import Tensor

# Each step maps a singular value s to a s + b s^3 + c s^5. Together they take every value from
# 0.03 to 1 into [0.9, 1.25]. The usual five steps reach further down, but cost two thirds more.
# These are the first, third and last of a published five, as in microsoft/dion.
_STEPS = (4.0848, -6.8946, 2.9270), (3.7418, -5.5913, 2.3037), (2.8366, -3.0525, 1.2012)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of each of [matrices, rows, columns] near 1, keeping its vectors.

    Only a GPU with bf16 works in that: on a CPU without it, it would be many times slower.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x = matrices / _norms(matrices)
    if x.is_cuda and torch.cuda.get_device_capability(x.device)[0] >= 8:
        x = x.bfloat16()
    for index, (a, b, c) in enumerate(_STEPS):
        gram = x @ x.mT
        squared = gram @ gram
        if index == 0:  # a far closer bound on the largest singular value than the norm of x
            bound = _norms(squared) ** 0.25
            x, gram, squared = x / bound, gram / bound**2, squared / bound**4
        x = torch.baddbmm(x, squared.mul_(c).add_(gram, alpha=b), x, beta=a)
    return x.to(matrices.dtype)


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min(1e-12)
