"""Measures what a recipe's casts do to the three operands of a site.

FP8 keeps about 31 dB of any value within its range, so an outlier does its harm by pushing the
*other* values that share its scale out of that range. Plain SQNR misses this, because the outlier
is nearly all of the signal. `worst_sqnr` does not: it weighs each error against the element's own
magnitude, or the tensor's median if that is larger, and takes the worst row or column.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import twin
from ..recipes import E4M3, Recipe, Role

OPERANDS = ("input", "weight", "gradient")
RESULTS = {Role.FORWARD: "output", Role.GRAD_INPUT: "grad_input", Role.GRAD_WEIGHT: "grad_weight"}

# Each GEMM's factors and the dimension that it contracts, with the input as (tokens, in), the
# weight as (out, in) and the gradient as (tokens, out).
_FACTORS = {
    Role.FORWARD: (("input", -1), ("weight", -1)),
    Role.GRAD_INPUT: (("gradient", -1), ("weight", -2)),
    Role.GRAD_WEIGHT: (("gradient", -2), ("input", -2)),
}


class CastError(NamedTuple):
    """SQNRs are in dB: infinite for an exact cast, and NaN for a tensor that is not finite."""

    sqnr: float
    worst_sqnr: float
    underflow: float
    """The share of non-zero values that become zero."""
    saturation: float
    """The share of values that land on the format's largest."""
    spread: float
    """The largest magnitude over the median one."""


class Errors(NamedTuple):
    casts: dict[str, CastError]
    """By operand: the worse of its casts."""
    results: dict[str, float]
    """The SQNR of each GEMM that runs in FP8."""


def severity(sqnr: float) -> float:
    """A key that sorts the worst first, which is NaN."""
    return -math.inf if math.isnan(sqnr) else sqnr


def lowest(sqnrs: Iterable[float]) -> float:
    return min(sqnrs, key=severity)


def merge(errors: Iterable[Errors]) -> Errors:
    """The worst of each figure."""
    merged = Errors({}, {})
    for casts, results in errors:
        for name, new in casts.items():
            old = merged.casts.get(name, new)
            pairs = list(zip(old, new, strict=True))
            merged.casts[name] = CastError(*map(lowest, pairs[:2]), *map(max, pairs[2:]))
        for name, value in results.items():
            merged.results[name] = lowest((value, merged.results.get(name, value)))
    return merged


def measure(
    operands: dict[str, Tensor], role: Role, recipes: Iterable[Recipe]
) -> dict[str, Errors]:
    """One GEMM's errors under each of the recipes that runs it in FP8."""
    factors = [(name, operands[name].float(), dim) for name, dim in _FACTORS[role]]
    medians = [_median_magnitude(x) for _, x, _ in factors]

    def product(a: Tensor, b: Tensor) -> Tensor:
        return a.movedim(factors[0][2], -1) @ b.movedim(factors[1][2], -2)

    exact = product(factors[0][1], factors[1][1])
    known: dict[Recipe, Errors] = {}
    errors = {}
    for recipe in recipes:
        if role not in recipe.roles:
            continue
        alike = dataclasses.replace(recipe, name="", roles=())
        if alike not in known:
            rounded, casts = [], {}
            for (name, x, dim), median in zip(factors, medians, strict=True):
                dtype = recipe.gradient_dtype if name == "gradient" else E4M3
                data, scale = cast(x, dim, dtype, recipe)
                rounded.append(data * scale)
                saturated = (data.abs() == torch.finfo(dtype).max) | x.isinf()
                casts[name] = _cast_error(x, rounded[-1], saturated, median)
            known[alike] = Errors(casts, {RESULTS[role]: _sqnr(exact, product(*rounded))})
        errors[recipe.name] = known[alike]
    return errors


def cast(x: Tensor, dim: int, dtype: torch.dtype, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """The FP8 values, as fp32, and their scales, for a GEMM that contracts `dim`."""
    amax = x.abs().amax(dim if recipe.per_slice else (-2, -1), keepdim=True)
    scale = twin.scale(amax, dtype, recipe.power_of_two)
    limit = torch.finfo(dtype).max
    return (x * scale.reciprocal()).clamp_(-limit, limit).to(dtype).float(), scale


def _median_magnitude(x: Tensor) -> float:
    """Among the non-zero values: zeros are cast exactly."""
    magnitudes = x.abs()
    median = magnitudes.masked_fill_(magnitudes == 0, math.nan).nanmedian().item()
    return 1.0 if math.isnan(median) else median


def _cast_error(x: Tensor, rounded: Tensor, saturated: Tensor, median: float) -> CastError:
    magnitudes = x.abs()
    relative = ((rounded - x) / magnitudes.clamp_min(median)).square_()
    worst = torch.maximum(relative.mean(-1).max(), relative.mean(-2).max())
    return CastError(
        sqnr=_sqnr(x, rounded),
        worst_sqnr=(-10 * worst.log10()).item(),
        underflow=int(((rounded == 0) & (x != 0)).sum()) / max(int(x.count_nonzero()), 1),
        saturation=int(saturated.sum()) / x.numel(),
        spread=magnitudes.max().item() / median,
    )


def _sqnr(exact: Tensor, rounded: Tensor) -> float:
    signal, noise = (
        torch.linalg.vector_norm(x, dtype=torch.float64) for x in (exact, rounded - exact)
    )
    return math.inf if noise == 0 else (20 * (signal / noise).log10()).item()
