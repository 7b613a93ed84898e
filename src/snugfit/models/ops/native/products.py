"""A matmul kernel that transposes either factor at no cost, and can accumulate into its output."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.models.ops.native.compiler import kernel, routine
from snugfit.models.ops.native.language import (
    FLOAT,
    LANES,
    Value,
    Variable,
    least,
    loop,
    shuffle,
    stack,
    when,
    where,
)

# A tile of the result stays in registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
_ROWS, _VECTORS = 6, LANES // 4
_DEPTH = 768  # of a panel of the right factor, which stays in the cache for all the rows
_CACHE_LINE = 16
_NO_START = -1


def product(a: Tensor, b: Tensor, start: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Compute `start + a @ b`. `start` is a row or a matrix, and may be `out`."""
    (rows, depth), columns = a.shape, b.shape[1]
    out = a.new_empty(rows, columns) if out is None else out
    b = b if min(b.stride()) == 1 else b.contiguous()
    base = out if start is None else start.expand(rows, columns)
    assert len(b) == depth > 0 and out.shape == base.shape == (rows, columns)  # noqa: PT018
    assert all(x.dtype == torch.float32 for x in (a, b, base, out))
    assert columns == 1 or base.stride(1) == out.stride(1) == 1
    # Each task copies a panel, so rows are shared out only as far as the threads need tasks.
    panels = -(-columns // (_VECTORS * LANES))
    parts = max(min(-(-8 * torch.get_num_threads() // panels), rows // 192), 1)
    height = -(-rows // (parts * _ROWS)) * _ROWS
    sums = out, out.stride(0), base, _NO_START if start is None else base.stride(0)
    factors = a, *a.stride(), b, *b.stride()
    _product(panels * parts, *sums, *factors, rows, columns, depth, height, panels)
    return out


@kernel
def _product(task: Value, _thread: Value, *arguments: Value) -> None:
    out, out_row, start, start_row, a, a_row, a_step, b, b_step, b_column, *sizes = arguments
    rows, columns, depth, height, panels = sizes
    row, column = task // panels * height, task % panels * _VECTORS * LANES
    _multiply(
        *(out + (row * out_row + column), out_row, start + (row * start_row + column), start_row),
        *(a + row * a_row, a_row, a_step, b + column * b_column, b_step, b_column),
        *(least(rows - row, height), least(columns - column, _VECTORS * LANES), depth),
        vectors=_VECTORS,
    )


class Matrix(NamedTuple):
    """A matrix inside a kernel: its pointer, its shape, and its row and column strides."""

    start: Value
    rows: Value
    columns: Value
    row: Any
    column: Any = 1

    @property
    def t(self) -> "Matrix":
        return Matrix(self.start, self.columns, self.rows, self.column, self.row)


def multiply(a: Matrix, b: Matrix, out: Matrix, add: Value | None = None) -> None:
    """Emit `out = a @ b` for narrow matrices, or `out += a @ b` where `add` holds."""
    start_row = _NO_START if add is None else where(add, out.row, _NO_START)
    factors = a.start, a.row, a.column, b.start, b.row, b.column
    sizes = a.rows, b.columns, a.columns
    _multiply(out.start, out.row, out.start, start_row, *factors, *sizes, vectors=2)


@routine
def _multiply(
    out: Value,
    out_row: Value,
    start: Value,
    start_row: Value,
    a: Value,
    a_row: Value,
    a_step: Value,
    b: Value,
    b_step: Value,
    b_column: Value,
    rows: Value,
    columns: Value,
    depth: Value,
    *,
    vectors: int,
) -> None:
    width = vectors * LANES
    panel, tile = stack(_DEPTH * width), stack(_ROWS * width)
    for column in loop(0, columns, width):
        wide = least(columns - column, width)
        for done in loop(0, where(depth < 1, 1, depth), _DEPTH):
            deep = least(depth - done, _DEPTH)
            right = Matrix(b + (done * b_step + column * b_column), deep, wide, b_step, b_column)
            _copy(right, panel, width)
            base, base_row = where(done > 0, out, start), where(done > 0, out_row, start_row)
            for row in loop(0, rows, _ROWS):
                high = least(rows - row, _ROWS)
                for down in loop(0, high):  # these arrive while the tile is worked out
                    for line in range(0, width, _CACHE_LINE):
                        (out + ((row + down) * out_row + column + line)).prefetch()
                left = Matrix(a + (row * a_row + done * a_step), high, deep, a_row, a_step)
                _tile(left, panel, tile, vectors)
                for down in loop(0, high):
                    for across in loop(0, wide, LANES):
                        lanes = wide - across
                        before = base + ((row + down) * base_row + column + across)
                        total = (tile + (down * width + across)).load()
                        total += before.load_first(where(base_row < 0, 0 * lanes, lanes))
                        (out + ((row + down) * out_row + column + across)).store_first(lanes, total)


def _tile(a: Matrix, panel: Value, tile: Value, vectors: int) -> None:
    """Multiply `a` by the panel into `tile`. If `a` has too few rows, its last one is repeated."""
    rows = [a.start + least(a.rows - 1, n) * a.row for n in range(_ROWS)]
    sums = [[Variable(0) for _ in range(vectors)] for _ in rows]
    for step in loop(0, a.columns):
        right = [(panel + (step * vectors + n) * LANES).load() for n in range(vectors)]
        for row, totals in zip(rows, sums, strict=True):
            left = (row + step * a.column).load(FLOAT)
            for total, vector in zip(totals, right, strict=True):
                total.value += left * vector
    for place, total in enumerate(total for totals in sums for total in totals):
        (tile + place * LANES).store(total.value)


def _copy(b: Matrix, panel: Value, width: int) -> None:
    """Pack `b` into the panel, in rows of `width`. Columns past its own hold arbitrary values."""
    with when(b.column < 2):
        for step in loop(0, b.rows):
            for lane in range(0, width, LANES):
                vector = (b.start + (step * b.row + lane)).load_first(b.columns - lane)
                (panel + (step * width + lane)).store(vector)
    with when(b.column > 1):
        for across in loop(0, width, LANES):
            columns = [b.start + least(b.columns - 1, across + n) * b.column for n in range(LANES)]
            for step in loop(0, b.rows, LANES):
                square = [(column + step).load_first(b.rows - step) for column in columns]
                for n, vector in enumerate(_transposed(square)):
                    (panel + ((step + n) * width + across)).store(vector)


def _transposed(square: list[Value]) -> list[Value]:
    """Transpose a square of vectors by interleaving its two halves log2(LANES) times."""
    half = LANES // 2
    dealt = [[start + n // 2 + n % 2 * LANES for n in range(LANES)] for start in (0, half)]
    for _ in range(half.bit_length()):
        pairs = zip(square[:half], square[half:], strict=True)
        square = [shuffle(a, places, b) for a, b in pairs for places in dealt]
    return square
