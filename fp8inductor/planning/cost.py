"""Predicts whether FP8 makes a site faster: a roofline for each GEMM, plus the casts and launches.

Nothing is timed, so the same graph gets the same plan everywhere. Sites that share an input are
priced together, because they share its casts and run as one GEMM.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .. import compat
from ..devices import Gpu
from ..kernels.program import Program
from ..recipes import Recipe, Role
from .sites import Site

_WORTHWHILE = 1.03
_TOKEN_STEPS = [4**power for power in range(1, 12)]

# Bytes moved per element of an operand.
_CAST = 3  # a read in 16 bits and a write in 8
_AMAX = 2
_ROUND_TRIP = 4  # the write and read that a producer saves when it is fused into the cast

_BLOCK_RATES = {Role.FORWARD: 0.9, Role.GRAD_INPUT: 0.9, Role.GRAD_WEIGHT: 0.73}
"""cuBLAS with scales by block, against `Gpu.fp8_flops`. Grad-weight has strips on both sides."""

_GROUPED_RATES = {Role.FORWARD: 1.07, Role.GRAD_INPUT: 0.84, Role.GRAD_WEIGHT: 0.64}
"""torch's grouped GEMMs on Mixtral's experts, against `Gpu.fp8_flops`."""
_GROUPED_BF16_RATES = {Role.FORWARD: 1.05, Role.GRAD_INPUT: 1.05, Role.GRAD_WEIGHT: 0.86}
"""The same in bf16, against `Gpu.bf16_flops`."""
_WIDE_EXPERT = 4096
_NARROW_RATE = 0.25
"""Without fast accumulation, they take two to three times as long as bf16 on narrow experts."""
_GROUPED_LAUNCHES = {Role.FORWARD: 4, Role.GRAD_INPUT: 5, Role.GRAD_WEIGHT: 25}


class Prediction(NamedTuple):
    speedup: float

    @property
    def worthwhile(self) -> bool:
        return self.speedup >= _WORTHWHILE


def predict(siblings: Sequence[Site], recipe: Recipe, gpu: Gpu, graphed: bool) -> Prediction:
    """`graphed` says that CUDA graphs take launches off the CPU."""

    def at(tokens: int) -> Prediction:
        return Prediction(_speedup(siblings, tokens, recipe, gpu, graphed))

    site = siblings[0]
    if not compat.can_guard(site.symbolic_tokens):
        return at(site.tokens)
    # One graph would otherwise keep, at every size, the answer for the size that it first saw. The
    # comparison below leaves a guard. Coarse steps let most sites of a model share theirs.
    threshold = next((tokens for tokens in _TOKEN_STEPS if at(tokens).worthwhile), None)
    if threshold is None:
        return at(site.tokens)
    if site.symbolic_tokens >= threshold:
        return max(at(site.tokens), at(threshold))
    return min(at(site.tokens), at(threshold // 4))


def epilogue_pays(m: int, k: int, n: int, program: Program, kept: bool, gpu: Gpu) -> bool:
    """`kept` says that the GEMM's result must be written even so."""
    return 2 * m * k * n / gpu.fp8_flops > 100e-6


def _roofline(m: int, k: int, n: int, itemsize: int, flops: float, gpu: Gpu) -> float:
    traffic = itemsize * (m * k + k * n) + 2 * m * n
    return max(2 * m * k * n / flops, traffic / gpu.bandwidth)


def _speedup(siblings: Sequence[Site], m: int, recipe: Recipe, gpu: Gpu, graphed: bool) -> float:
    site = siblings[0]
    if site.is_grouped:
        return _grouped_speedup(site, m, recipe, gpu, graphed)
    k, n = site.in_features, sum(sibling.out_features for sibling in siblings)
    roles = set(site.roles)
    converted = roles & set(recipe.roles)

    def gemm(flops: float, itemsize: int) -> float:
        return _roofline(m, k, n, itemsize, flops, gpu) + gpu.kernel_seconds

    first_cast = _CAST if recipe.per_slice else _CAST + _AMAX
    traffic = m * k * (first_cast - site.fused_input * _ROUND_TRIP) + k * n * first_cast
    casts = 1 + len(siblings)
    if Role.GRAD_INPUT in converted:
        traffic += k * n * _CAST
        casts += len(siblings)
    if Role.GRAD_WEIGHT in converted:
        traffic += m * k * _CAST
        casts += 1
    if len(converted) > 1:
        passes = 1 if recipe.blocks else 2
        traffic += m * n * (_AMAX + len(converted) - 1)
        casts += passes * len(siblings)

    bf16_gemm = gemm(gpu.bf16_flops, 2)
    rates = [_BLOCK_RATES[role] if recipe.blocks else 1 for role in Role if role in converted]
    fp8 = sum(gemm(rate * gpu.fp8_flops, 1) for rate in rates) + len(roles - converted) * bf16_gemm
    fp8 += traffic / gpu.bandwidth + casts * gpu.kernel_seconds
    launch = 0 if graphed else gpu.launch_seconds
    bf16 = max(site.stack * len(roles) * bf16_gemm, len(siblings) * len(roles) * launch)
    return bf16 / (site.stack * max(fp8, (len(roles) + casts) * launch))


def _grouped_speedup(site: Site, m: int, recipe: Recipe, gpu: Gpu, graphed: bool) -> float:
    """`m` is the tokens of one expert. Siblings share only a small cast, so each counts alone."""
    k, n, experts = site.in_features, site.out_features, site.stack
    casts = {
        Role.FORWARD: (m * k + k * n) * _CAST,
        Role.GRAD_INPUT: m * n * _CAST + k * n * (_AMAX + _CAST),
        Role.GRAD_WEIGHT: m * (k + n) * (_ROUND_TRIP + _AMAX + _CAST),
    }

    def gemm(flops: float, itemsize: int) -> float:
        return experts * _roofline(m, k, n, itemsize, flops, gpu)

    bf16 = fp8 = launches = 0.0
    for role in site.roles:
        plain = gemm(_GROUPED_BF16_RATES[role] * gpu.bf16_flops, 2) + gpu.kernel_seconds
        bf16 += plain
        if role not in recipe.roles:
            fp8 += plain
            continue
        is_slow = role is not Role.FORWARD and min(k, n) < _WIDE_EXPERT
        fp8 += gemm((_NARROW_RATE if is_slow else _GROUPED_RATES[role]) * gpu.fp8_flops, 1)
        fp8 += experts * casts[role] / gpu.bandwidth
        launches += _GROUPED_LAUNCHES[role]
    launch = 0 if graphed else gpu.launch_seconds
    return bf16 / max(fp8 + launches * gpu.kernel_seconds, launches * launch)
