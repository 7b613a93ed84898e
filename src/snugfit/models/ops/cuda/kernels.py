# mypy: ignore-errors
"""The Triton kernels of `norm.py` and `cross_entropy.py`, on contiguous rows of `width`."""

import triton
import triton.language as tl


@triton.jit
def _dropout_mask(
    seed: tl.tensor, row: tl.tensor, dropped: int, scale: float, block: tl.constexpr
) -> tl.tensor:
    """Return a row's scaled dropout mask. Each Philox draw gives 16 bits to eight elements."""
    a, b, c, d = tl.randint4x(seed, row * (block // 8) + tl.arange(0, block // 8))
    words = tl.join(tl.join(a, b), tl.join(c, d)).to(tl.uint32, bitcast=True)
    draws = tl.reshape(tl.join(words & 0xFFFF, words >> 16), (block,)).to(tl.int32)
    return tl.where(draws >= dropped, scale, 0.0)


@triton.jit(do_not_specialize=["dropped"])
def norm_forward(
    x: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    output: tl.tensor,
    normed: tl.tensor,
    rstd: tl.tensor,
    eps: float,
    dropped: int,
    scale: float,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Drop out, add and normalise a row per thread block. Save `normed` and `rstd` for backward."""
    row, columns = tl.program_id(0), tl.arange(0, block)
    places, real = row.to(tl.int64) * width + columns, columns < width
    mask = _dropout_mask(tl.load(seed), row, dropped, scale, block)
    summed = tl.load(x + places, real, 0.0).to(tl.float32)
    summed += tl.load(update + places, real, 0.0).to(tl.float32) * mask
    centred = tl.where(real, summed - tl.sum(summed) / width, 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred) / width + eps)
    unit = centred * inverse
    scaled = unit * tl.load(weight + columns, real) + tl.load(bias + columns, real)
    tl.store(output + places, scaled, real)
    tl.store(normed + places, unit, real)
    tl.store(rstd + row, inverse)


@triton.jit(do_not_specialize=["rows", "dropped"])
def norm_backward(
    grad: tl.tensor,
    normed: tl.tensor,
    rstd: tl.tensor,
    weight: tl.tensor,
    seed: tl.tensor,
    x_grad: tl.tensor,
    update_grad: tl.tensor,
    sums: tl.tensor,
    rows: int,
    dropped: int,
    scale: float,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Compute the input gradients, and each block's part of the weight's and the bias's.

    Those parts go to `sums`, [blocks, 2, width].
    """
    columns = tl.arange(0, block)
    real = columns < width
    gain, key = tl.load(weight + columns, real, 0.0), tl.load(seed)
    weight_grad, bias_grad = tl.zeros((block,), tl.float32), tl.zeros((block,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        places = tl.cast(row, tl.int64) * width + columns
        incoming = tl.load(grad + places, real, 0.0).to(tl.float32)
        unit = tl.load(normed + places, real, 0.0).to(tl.float32)
        inverse = tl.load(rstd + row)
        weight_grad += incoming * unit
        bias_grad += incoming
        incoming *= gain
        along = tl.sum(incoming) + unit * tl.sum(incoming * unit)
        outgoing = (incoming - along / width) * inverse
        mask = _dropout_mask(key, row, dropped, scale, block)
        tl.store(x_grad + places, outgoing, real)
        tl.store(update_grad + places, outgoing * mask, real)
    own = sums + tl.program_id(0) * 2 * width + columns
    tl.store(own, weight_grad, real)
    tl.store(own + width, bias_grad, real)


@triton.jit
def cross_entropy(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    gain: float,
    classes: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Replace each row of logits by `gain` times its gradient. Columns past `classes` get zeros."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * width
    target = tl.load(targets + row)
    chosen = tl.load(logits + target).to(tl.float32)
    highest, total = chosen, 0.0
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        x = tl.load(logits + columns, columns < width, 0.0).to(tl.float32)
        x = tl.where(columns < classes, x, -float("inf"))
        higher = tl.maximum(highest, tl.max(x))
        total = total * tl.exp(highest - higher) + tl.sum(tl.exp(x - higher))
        highest = higher
    log_total = highest + tl.log(total)
    tl.store(losses + row, log_total - chosen)
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        x = tl.load(logits + columns, columns < width, 0.0).to(tl.float32)
        error = tl.where(columns < classes, tl.exp(x - log_total), 0.0) - (columns == target)
        tl.store(logits + columns, error * gain, columns < width)
