"""Measure the quantization error of a recipe's casts on the three operands of a site.

FP8 keeps about 31 dB of any value within its range, so an outlier does its harm by pushing the
*other* values that share its scale out of that range. Plain SQNR misses this, because the outlier
is nearly all of the signal. `worst_sqnr` does not: it weighs each error against the element's own
magnitude, or the tensor's median if that is larger, and takes the worst row or column.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.formats import Format
from ..core.recipes import FACTORS, GemmRole, Recipe
from ..kernels import reference

OPERANDS = ("input", "weight", "gradient")
RESULTS = {
    GemmRole.FORWARD: "output",
    GemmRole.GRAD_INPUT: "grad_input",
    GemmRole.GRAD_WEIGHT: "grad_weight",
}

_CHUNK = 2**15
_SAMPLED_ROWS = 256

# Each GEMM's operands and the dimension that it contracts, with the input as (tokens, in), the
# weight as (out, in) and the gradient as (tokens, out).
_FACTORS = {
    GemmRole.FORWARD: (("input", -1), ("weight", -1)),
    GemmRole.GRAD_INPUT: (("gradient", -1), ("weight", -2)),
    GemmRole.GRAD_WEIGHT: (("gradient", -2), ("input", -2)),
}


class CastError(NamedTuple):
    """A cast's error. SQNRs are in dB: inf for an exact cast, and NaN for a non-finite tensor."""

    sqnr: float
    worst_sqnr: float
    underflow: float  # the share of non-zero values that are flushed to zero
    saturation: float  # the share of values at the format's maximum
    spread: float  # amax over the median magnitude


class Errors(NamedTuple):
    casts: dict[str, CastError]  # by operand: the worse of its casts
    results: dict[str, float]  # the SQNR of each GEMM that runs in FP8


def lowest(sqnrs: Iterable[float]) -> float:
    """Return the lowest SQNR, counting NaN as the lowest of all."""
    return min(sqnrs, key=lambda x: -math.inf if math.isnan(x) else x)


def merge(errors: Iterable[Errors]) -> Errors:
    """Return the worst value of each metric."""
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
    operands: dict[str, Tensor],
    role: GemmRole,
    recipes: Iterable[Recipe],
    groups: Sequence[int] = (),
) -> dict[str, Errors]:
    """Return one GEMM's errors under each recipe that runs it in FP8.

    `groups` counts the tokens of each expert of a grouped GEMM, whose weights are stacked by rows.
    """
    factors = [(name, operands[name].float(), dim) for name, dim in _FACTORS[role]]
    medians = [_median_magnitude(x) for _, x, _ in factors]

    def by_expert(name: str, x: Tensor) -> Sequence[Tensor]:
        if not groups:
            return [x]
        return x.chunk(len(groups)) if name == "weight" else x.split(list(groups))

    def product(a: Tensor, b: Tensor) -> Tensor:
        pairs = zip(by_expert(factors[0][0], a), by_expert(factors[1][0], b), strict=True)
        products = [a.movedim(factors[0][2], -1) @ b.movedim(factors[1][2], -2) for a, b in pairs]
        return torch.cat(products) if groups else products[0]

    exact = product(factors[0][1], factors[1][1])
    signal = _sum_of_squares(exact)
    by_formats: dict[tuple[Format, ...], Errors] = {}
    errors = {}
    for recipe in recipes:
        if role not in recipe.roles:
            continue
        used = recipe.for_groups if groups else recipe
        formats = tuple(used.formats[role, operand] for operand in FACTORS[role])
        if formats not in by_formats:
            rounded, casts = [], {}
            for (name, x, dim), to, median in zip(factors, formats, medians, strict=True):
                # If experts are stacked along the contracted dim, each has its own scales.
                parts = by_expert(name, x) if dim == -2 else [x]
                values, casts[name] = _fake_quantize(x, _amaxes(parts, dim, to), to, median)
                rounded.append(values)
            sqnr = _sqnr(signal, _sum_of_squares(product(*rounded).sub_(exact)))
            by_formats[formats] = Errors(casts, {RESULTS[role]: sqnr})
        errors[recipe.name] = by_formats[formats]
    return errors


def sampled_error(x: Tensor, dim: int, to: Format) -> Tensor:
    """Return `worst_sqnr` and `underflow` of a matrix's cast along `dim`, on a sample of its rows.

    Scales are those of the whole matrix. The sample has the rows with the largest values, where an
    outlier would be, and others at even steps. Nothing here waits for the GPU.
    """
    by_row = torch.linalg.vector_norm(x, math.inf, -1, keepdim=True)
    amax = by_row if to.per_row and not to.is_blockwise and dim == -1 else _amaxes([x], dim, to)
    if len(x) > _SAMPLED_ROWS:
        largest = by_row[:, 0].topk(_SAMPLED_ROWS // 8).indices
        evenly = torch.arange(0, len(x), len(x) // _SAMPLED_ROWS, device=x.device)
        rows = torch.cat([evenly, largest])
        x, amax = x[rows], amax[rows] if len(amax) > 1 else amax
    x = x.float()
    sizes, (data, scale) = x.abs(), _quantize(x, amax.float(), to)
    few = sizes.take(_picks(x.numel(), x.device)) if x.numel() > _CHUNK else sizes.flatten()
    median = few.where(few > 0, math.nan).nanmedian(0).values.nan_to_num(1.0)
    relative = (data * scale - x).div_(sizes.clamp_min_(median)).square_()
    worst, non_zero = relative.mean(0).max().maximum(relative.mean(1).max()), x.count_nonzero()
    return torch.stack([-10 * worst.log10(), (non_zero - data.count_nonzero()) / non_zero.clamp(1)])


def _quantize(x: Tensor, amax: Tensor, to: Format) -> tuple[Tensor, Tensor]:
    limit, scale = torch.finfo(to.dtype).max, reference.scale(amax, to.dtype, to.power_of_two)
    return (x * scale.reciprocal()).clamp_(-limit, limit).to(to.dtype).float(), scale


@functools.lru_cache(maxsize=64)
def _picks(count: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(count, (_CHUNK,), generator=generator, device="cpu").to(device)


def _amaxes(parts: Sequence[Tensor], dim: int, to: Format) -> Tensor:
    """Return the amaxes of a matrix, given in parts of rows, for a GEMM that contracts `dim`."""
    if len(parts) > 1:
        return torch.cat([_amaxes([x], dim, to).expand_as(x) for x in parts if len(x)])
    (x,) = parts
    if to.is_blockwise:
        return reference.block_maxima(x, to.block if dim == -1 else to.block[::-1])
    dims = (dim,) if to.per_row else (-2, -1)
    return torch.linalg.vector_norm(x, math.inf, dims, keepdim=True)


def _fake_quantize(x: Tensor, amax: Tensor, to: Format, median: float) -> tuple[Tensor, CastError]:
    """Fake-quantize `x`: return its dequantized FP8 values, and their error."""
    if x.stride(-2) < x.stride(-1):
        rounded, error = _fake_quantize(x.mT, amax.mT, to, median)
        return rounded.mT, error
    limit, largest = torch.finfo(to.dtype).max, amax.max().item()
    rounded = torch.empty_like(x)
    counts = x.new_zeros(3, dtype=torch.long)
    signal, noise, worst_row, columns = (x.new_zeros((), dtype=torch.float64) for _ in range(4))
    # A few rows at a time: a dozen temporaries of a large weight's size would dominate the run.
    step = max(_chunk(x) * x.shape[-2] // x.numel(), 1)
    for start in range(0, x.shape[-2], step):
        rows = (..., slice(start, start + step), slice(None))
        part, amaxes = x[rows], amax[rows] if amax.shape[-2] > 1 else amax
        data, scale = _quantize(part, amaxes, to)
        difference = torch.mul(data, scale, out=rounded[rows]) - part
        counted = (part, data, data.abs() == limit)
        counts += torch.stack([values.count_nonzero() for values in counted])
        signal += _sum_of_squares(part)
        noise += _sum_of_squares(difference)
        relative = difference.div_(part.abs().clamp_min_(median)).square_()
        worst_row = torch.maximum(worst_row, relative.mean(-1).max())
        columns = columns + relative.sum(-2)
    worst = torch.maximum(worst_row, columns.max() / x.shape[-2])
    non_zero, kept, saturated = counts.tolist()
    return rounded, CastError(
        sqnr=_sqnr(signal, noise),
        worst_sqnr=(-10 * worst.log10()).item(),
        underflow=max(non_zero - kept, 0) / max(non_zero, 1),
        saturation=saturated / x.numel(),
        spread=largest / median,
    )


def _chunk(x: Tensor) -> int:
    """Return how many elements to take at a time: a CPU's cache holds few, and a GPU needs many."""
    return _CHUNK if x.is_cpu else 2**24


def _median_magnitude(x: Tensor) -> float:
    """Return the median of |x|, sampled if large. Zeros are cast exactly, so are left out."""
    if x.numel() > _CHUNK:
        sample = x.take(_picks(x.numel(), x.device))
        x = sample if sample.any() else x
    values = x[(x != 0) & x.isfinite()]
    return values.abs().median().item() if values.numel() else 1.0


def _sum_of_squares(x: Tensor) -> Tensor:
    parts = x.flatten().split(_chunk(x))
    return torch.stack([part.double().square_().sum() for part in parts]).sum()


def _sqnr(signal: Tensor, noise: Tensor) -> float:
    return math.inf if noise == 0 else (10 * (signal / noise).log10()).item()
