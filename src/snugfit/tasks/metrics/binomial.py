"""Exact bounds for a share of rows, from the binomial distribution."""

import math

import numpy as np

_SPREADS = 12  # counts that lie further below the mean than this add nothing to a sum in float64


def at_most(count: int, rows: int, share: float) -> float:
    """Return the chance of `count` successes or fewer, if each row has the chance `share`."""
    if count < 0 or count >= rows or share in (0, 1):
        return float(count >= rows or (count >= 0 and share == 0))
    if count > rows * share:
        return 1 - at_most(rows - count - 1, rows, 1 - share)
    log = math.lgamma(rows + 1) - math.lgamma(count + 1) - math.lgamma(rows - count + 1)
    log += count * math.log(share) + (rows - count) * math.log1p(-share)
    lower = np.arange(count, max(count - _SPREADS * (math.isqrt(rows) + 2), 0), -1)
    steps = lower / (rows - lower + 1) * ((1 - share) / share)  # from each term to the next below
    return math.exp(log) * float(1 + steps.cumprod().sum())


def least_share(count: int, rows: int, doubt: float) -> float:
    """Return Clopper and Pearson's lower bound: the true share is below it `doubt` of the time."""
    low, high = 0.0, count / max(rows, 1)
    for _ in range(40):
        middle = (low + high) / 2
        is_too_low = at_most(rows - count, rows, 1 - middle) < doubt
        low, high = (middle, high) if is_too_low else (low, middle)
    return low


def sign_test(better: int, worse: int) -> float:
    """Return the two-sided p-value of so uneven a split. On accuracy, McNemar's exact test."""
    return min(2 * at_most(min(better, worse), better + worse, 0.5), 1.0)
