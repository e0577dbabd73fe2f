"""Confidence intervals over seeds."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

import mpmath


class Estimate(NamedTuple):
    mean: float
    margin: float | None
    """Half the width of the 95% t interval. One seed has none."""


def estimate(values: Sequence[float]) -> Estimate:
    if not (freedom := len(values) - 1):
        return Estimate(values[0], None)

    def excess(t: Any) -> Any:
        """Return the mass of both tails of Student's distribution, over 5%."""
        x = freedom / (freedom + t * t)
        return mpmath.betainc(freedom / 2, 0.5, 0, x, regularized=True) - 0.05

    quantile = float(mpmath.findroot(excess, (1, 13), solver="bisect", tol=1e-9, verify=False))
    return Estimate(fmean(values), quantile * stdev(values) / math.sqrt(len(values)))
