"""Predicts whether FP8 makes a site faster: a roofline for each GEMM, plus the casts and launches.

Nothing is timed, so the same graph gets the same plan everywhere. Sites that share an input are
priced together, because they share its casts and run as one GEMM.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..compat import symbolic
from ..core.devices import TARGETS, Gpu
from ..core.recipes import GemmRole, Recipe
from ..kernels.program import Program
from . import routes
from .sites import Site

MIN_SPEEDUP = 1.03
_TOKEN_STEPS = [4**power for power in range(1, 12)]

# Bytes moved per element of an operand.
_CAST = 3  # a read in 16 bits and a write in 8
_AMAX = 2
_ROUND_TRIP = 4  # the write and read that a producer saves when it is fused into the cast
_ROUTING = 7  # what bf16 spends on copies and scatters, either side of the experts, and FP8 spares

_BLOCK_RATES = {GemmRole.FORWARD: 0.87, GemmRole.GRAD_INPUT: 0.87, GemmRole.GRAD_WEIGHT: 0.71}
"""cuBLAS's blockwise GEMMs, as a fraction of `Gpu.fp8_flops`. Grad-weight has only 1x128 blocks."""

_GROUPED_RATES = {GemmRole.FORWARD: 1.1, GemmRole.GRAD_INPUT: 0.98, GemmRole.GRAD_WEIGHT: 1.03}
"""Our grouped GEMMs on a long contraction, as a fraction of `Gpu.fp8_flops`."""
_GROUPED_EXTRA_K = {1: 400, 2: 160}
"""A tile's start and end cost a grouped GEMM as much as this much more contraction, by itemsize."""
_GROUPED_LAUNCHES = 8
"""The extra cost of their group boundaries, mask and Python launchers, counted in launches."""
_GATHERING_LOSS = 0.1
"""How much longer a grouped GEMM takes if it reads its rows by their numbers."""
_COPY = 1.7
"""Bytes moved per element to copy a token in FP8. Some of the reads hit the L2 cache."""

# What an epilogue adds to a GEMM, as measured on Llama's gate and up projections.
_TRITON_GEMM_LOSS = 0.045
_EPILOGUE_SECONDS = {"any": 0.15e-12, "cast": 0.3e-12, "amax of rows or columns": 0.6e-12}
"""For each element that the epilogue computes."""
_EPILOGUE_MIN_K = 4096
"""With a shorter contraction, the Triton GEMM falls further behind."""
_EPILOGUE_GEMM_SECONDS = 500e-6
"""A faster GEMM would finish before Python had launched the next kernel."""


class HostShare(NamedTuple):
    """The fractions of the CPU's time that are charged to a group of sites that share an input."""

    call: float
    """Of the overhead of calling their graph."""
    launches: float
    """Of their own launches. The rest hides behind the GEMMs of larger sites."""


class Work(NamedTuple):
    """What is priced."""

    roles: Sequence[GemmRole]
    ready: Sequence[GemmRole] = ()
    """The GEMMs whose weight is already in FP8, in the layout that they take."""
    is_widened: bool = False
    """Whether the weight is stored in FP8, so that a GEMM in bf16 has to convert it first."""
    loop_itemsize: int = 0
    """If set, the comparison is not with bf16, but with a loop over the experts in such a dtype."""


def predict(
    siblings: Sequence[Site],
    share: HostShare,
    recipe: Recipe,
    gpu: Gpu,
    cuda_graphs: bool,
    work: Work | None = None,
) -> float:
    """The speedup over bf16. With `cuda_graphs`, launches cost the CPU nothing.

    By default, the work is that of the GEMMs that the sites run, with all their casts.
    """
    priced = work or Work(siblings[0].roles)
    share = HostShare(0, 0) if cuda_graphs else share
    gpu = replace(
        gpu,
        launch_seconds=share.launches * gpu.launch_seconds,
        step_seconds=share.call * gpu.step_seconds if len(priced.roles) > 1 else 0,
    )

    def speedup_at(tokens: int) -> float:
        return _speedup(siblings, tokens, recipe, gpu, priced)

    site = siblings[0]
    if not symbolic.can_guard(site.symbolic_tokens):
        return speedup_at(site.tokens)
    # One graph would otherwise keep, at every size, the answer for the size that it first saw. The
    # comparison below leaves a guard. Coarse steps let most sites of a model share theirs.
    threshold = next((tokens for tokens in _TOKEN_STEPS if speedup_at(tokens) >= MIN_SPEEDUP), None)
    if threshold is None:
        return speedup_at(site.tokens)
    if site.symbolic_tokens >= threshold:
        return max(speedup_at(site.tokens), speedup_at(threshold))
    return min(speedup_at(site.tokens), speedup_at(threshold // 4))


def should_fuse_epilogue(k: int, n: int, program: Program, result_is_kept: bool, gpu: Gpu) -> bool:
    """Whether fusing `program` into a GEMM with `n` columns saves more time than it adds.

    `result_is_kept` says that the GEMM's own result must still be written to memory.
    """
    m, elements = int(program.shape[0]), int(math.prod(program.shape))
    gemm = 2 * m * k * n / gpu.fp8_flops
    has = {
        "any": True,
        "cast": any(value.op == "scale" for value in program.values),
        "amax of rows or columns": any(v.op == "amax" and len(v.attr) == 1 for v in program.values),
    }
    added = _TRITON_GEMM_LOSS * gemm + elements * sum(_EPILOGUE_SECONDS[x] for x in has if has[x])
    written = sum(int(math.prod(x.shape)) * x.dtype.itemsize for x in program.outputs)
    # A GEMM overlaps its write with compute, so skipping the write saves only half of its time.
    saved_bytes = (2 if result_is_kept else 3) * m * n + written
    is_large = k >= _EPILOGUE_MIN_K and gemm >= _EPILOGUE_GEMM_SECONDS
    return is_large and saved_bytes / gpu.bandwidth > added


def should_fuse_gather(n: int, gpu: Gpu | None) -> bool:
    """Whether GEMMs with `n` columns in all lose less by gathering rows than copies cost."""
    gpu = gpu or TARGETS["h100"]
    return _GATHERING_LOSS * 2 * n / gpu.fp8_flops < _COPY / gpu.bandwidth


def should_fuse_accumulation(gradient_bytes: int, gpu: Gpu | None) -> bool:
    """Whether adding a gradient to ``.grad`` takes longer than launching its GEMM from Python."""
    return gpu is not None and 3 * gradient_bytes / gpu.bandwidth > gpu.launch_seconds


def _roofline(
    site: Site, role: GemmRole, m: int, n: int, itemsize: int, flops: float, gpu: Gpu
) -> float:
    k = site.in_features
    if site.is_grouped:
        contraction = {GemmRole.FORWARD: k, GemmRole.GRAD_INPUT: n, GemmRole.GRAD_WEIGHT: m}[role]
        flops /= 1 + _GROUPED_EXTRA_K[itemsize] / contraction
    traffic = itemsize * (m * k + k * n) + 2 * m * n
    return max(2 * m * k * n / flops, traffic / gpu.bandwidth)


def _speedup(siblings: Sequence[Site], m: int, recipe: Recipe, gpu: Gpu, work: Work) -> float:
    """`m` is the number of tokens. For a stack of weights, it is the number for each matrix."""
    site = siblings[0]
    k, n = site.in_features, sum(sibling.out_features for sibling in siblings)
    roles = set(work.roles)
    converted = roles & set(recipe.roles)

    in_blocks = recipe.weight_format.in_blocks
    first_cast = _CAST + _AMAX if recipe.weight_format.per_tensor else _CAST
    # Casts of tokens, or of their gradients, take the place of bf16's copies of them.
    routed = site.input if site.is_grouped and GemmRole.GRAD_WEIGHT in converted else None
    copies = routes.share_of_copies(routed) if routed else 0
    is_summed = bool(routed and GemmRole.GRAD_INPUT in converted and routes.follows_copies(routed))
    if copies:
        traffic = 0
    elif GemmRole.FORWARD in converted:
        traffic = m * k * (first_cast - site.fused_input * _ROUND_TRIP)
    else:  # backward has to find the amaxes itself
        traffic = m * k * _AMAX
    casts = 1
    if GemmRole.FORWARD not in work.ready:
        traffic += k * n * (first_cast if GemmRole.FORWARD in converted else _AMAX)
        casts += len(siblings)
    if GemmRole.GRAD_INPUT in converted and GemmRole.GRAD_INPUT not in work.ready:
        traffic += k * n * _CAST
        casts += len(siblings)
    if GemmRole.GRAD_WEIGHT in converted:
        traffic += 0 if copies else m * k * _CAST
        casts += 1
    if backward := converted - {GemmRole.FORWARD}:
        passes = 1 if in_blocks else 2
        if not is_summed:
            traffic += m * n * (_AMAX + len(backward))
        casts += passes * len(siblings)

    rates = _GROUPED_RATES if site.is_grouped else _BLOCK_RATES if in_blocks else {}
    if recipe.weight_format.is_mx:  # tensor cores apply these scales, at the data sheet's full rate
        rates = {}
    in_bf16 = {role: _roofline(site, role, m, n, 2, gpu.bf16_flops, gpu) for role in work.roles}
    if work.loop_itemsize:
        traffic = traffic * (work.loop_itemsize + 1) // _CAST
    fp8 = traffic / gpu.bandwidth + sum(in_bf16[x] for x in work.roles if x not in converted)
    for role in filter(converted.__contains__, GemmRole):
        fp8 += _roofline(site, role, m, n, 1, rates.get(role, 1) * gpu.fp8_flops, gpu)

    def step(seconds: float, launches: int) -> float:
        on_gpu = site.stack * seconds + launches * gpu.kernel_seconds
        return max(on_gpu, gpu.step_seconds + launches * gpu.launch_seconds)

    launches = len(roles) + casts
    launches = launches + _GROUPED_LAUNCHES if site.is_grouped else launches * site.stack
    bf16 = sum(in_bf16.values()) + len(roles) * work.is_widened * k * n * _CAST / gpu.bandwidth
    bf16 += m * (copies * k + is_summed * n) * _ROUTING / gpu.bandwidth
    if work.loop_itemsize and m > 1:  # with fewer tokens it may skip most experts
        # At best, fp32 runs as TF32, at half of bf16's rate.
        return step(bf16 * work.loop_itemsize / 2, site.stack * len(roles)) / step(fp8, launches)
    return step(bf16, len(siblings) * len(roles)) / step(fp8, launches)
