"""The exponential for the native kernels, and dropout masks that are never stored."""

import math
from typing import Any, NamedTuple, Self

from snugfit.models.ops import dropout_masks
from snugfit.models.ops.native.language import BITS, FLOATS, Value, numbered, where

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_LN2 = 0.693359375  # to few enough bits that its multiples are exact
_UNDERFLOW = -60.0  # smaller powers count as 0, since their products would be slow subnormals
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def exp(x: Value) -> Value:
    """Compute exp(x) for x <= 0, to about one unit in the last place."""
    rounded = x * math.log2(math.e) + _ROUNDER
    twos = rounded - _ROUNDER
    rest = x - twos * _LN2 - twos * (math.log(2) - _LN2)
    power = ((rounded.view(BITS) + 127) << 23).view(FLOATS)
    series = polynomial(rest, [1 / math.factorial(n) for n in range(8)])
    return where(x < _UNDERFLOW, 0, series * power)


def polynomial(x: Value, coefficients: list[float]) -> Value:
    """Evaluate a polynomial by Horner's rule. The constant coefficient comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


class Dropout(NamedTuple):
    """Dropout whose mask is a hash of seed, row and column, so the backward pass recomputes it.

    The fields are numbers outside a kernel, and `Value`s inside.
    """

    seed: Any
    dropped: Any
    scale: Any

    @classmethod
    def draw(cls, rate: float) -> Self:
        return cls(dropout_masks.seed() if rate else 0, *dropout_masks.odds(rate))

    def mask(self, row: Value, column: Value) -> Value:
        """Return one vector of a row's scaled mask, from this column on."""
        # Multiples of the golden ratio keep the rows' stretches of numbers far apart.
        bits = numbered() + ((((row + self.seed) * _GOLDEN) >> 32) + column)
        bits = (bits ^ (bits >> 16)) * 0x7FEB352D
        bits = (bits ^ (bits >> 15)) * 0x846CA68B
        return where(bits >> 16 < self.dropped, 0, self.scale)
