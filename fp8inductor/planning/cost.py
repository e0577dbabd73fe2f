"""Predicts whether FP8 makes a site faster: a roofline for each GEMM, plus the casts and launches.

Nothing is timed, so the same graph gets the same plan everywhere. Sites that share an input are
priced together, because they share its casts and run as one GEMM.
"""

import bisect
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..core.devices import TARGETS, Gpu
from ..core.recipes import GemmRole, Recipe
from . import routes
from .sites import Site

MIN_SPEEDUP = 1.03
_TOKEN_STEPS = [2**power for power in range(2, 23)]

# Bytes moved per element of an operand.
_CAST = 3  # a read in 16 bits and a write in 8
_AMAX = 2
_ROUND_TRIP = 4  # the write and read that a producer saves when it is fused into the cast
_BF16_PERMUTE = 7  # bf16's token permute and combine around the experts, which FP8 fuses away

_BLOCK_RATES = {GemmRole.FORWARD: 0.87, GemmRole.GRAD_INPUT: 0.87, GemmRole.GRAD_WEIGHT: 0.71}
"""cuBLAS's blockwise GEMMs, as a fraction of `Gpu.fp8_flops`. The wgrad has only 1x128 blocks."""

_HOPPER_GROUPED_RATE, _PORTABLE_GROUPED_RATE = 1.03, 0.8
"""Our grouped GEMMs at large K, as a fraction of `Gpu.fp8_flops`. Both are from an H200."""
_GROUPED_EXTRA_K = {1: 220, 2: 160}
"""The cost of a grouped GEMM tile's prologue and epilogue, as extra K, by operand itemsize."""
_GROUPED_EXTRA_TOKENS = 64
"""Each expert's last tile is half empty on average."""
_GROUPED_LAUNCHES = 8
"""The overhead of a grouped site's offsets, mask and Python launchers, counted in launches."""
_GATHER_SLOWDOWN = 0.14
"""The slowdown of a grouped GEMM that gathers its rows by index."""
_FP8_PERMUTE = 1.7
"""Bytes moved per element to permute tokens in FP8. Some of the reads hit the L2 cache."""


class HostShare(NamedTuple):
    """The fractions of host overhead that are charged to a group of sibling sites."""

    call: float
    """The fraction of the overhead of calling their graph."""
    launches: float
    """The fraction of their own launch overhead. The rest overlaps the GEMMs of larger sites."""


class Work(NamedTuple):
    """The GEMMs and casts that the cost model prices."""

    roles: Sequence[GemmRole]
    precast: Sequence[GemmRole] = ()
    """The GEMMs whose weight is already in FP8, in the layout that they take."""
    needs_upcast: bool = False
    """True if the weight is stored in FP8, so that a bf16 GEMM has to upcast it first."""
    loop_itemsize: int = 0
    """If set, the baseline is a loop over the experts in a dtype of this size, instead of bf16."""


def predict(
    siblings: Sequence[Site],
    share: HostShare,
    recipe: Recipe,
    gpu: Gpu,
    cuda_graphs: bool,
    work: Work | None = None,
    may_guard: bool = False,
) -> float:
    """Return the predicted speedup over bf16. With `cuda_graphs`, there is no host overhead.

    `work` defaults to the GEMMs that the sites run, with all their casts. With `may_guard`,
    the graph is compiled again when its tokens cross break-even.
    """
    priced = work or Work(siblings[0].roles)
    gpu = _with_host(gpu, share, cuda_graphs, priced)

    def speedup_at(tokens: int) -> float:
        return _speedup(siblings, tokens, recipe, gpu, priced)

    site = siblings[0]
    if not may_guard:
        return speedup_at(site.tokens)
    # A dynamic graph would otherwise keep, at every size, the decision for the first size it saw.
    # The comparison below adds a guard. Coarse steps let most sites of a model share one threshold.
    threshold = next((tokens for tokens in _TOKEN_STEPS if speedup_at(tokens) >= MIN_SPEEDUP), None)
    if threshold is None:
        return speedup_at(site.tokens)
    if site.symbolic_tokens >= threshold:
        return max(speedup_at(site.tokens), speedup_at(threshold))
    return min(speedup_at(site.tokens), speedup_at(threshold // 2))


def break_even(
    siblings: Sequence[Site],
    share: HostShare,
    recipe: Recipe,
    gpu: Gpu,
    cuda_graphs: bool,
    work: Work,
) -> int | None:
    """Return the fewest tokens, over the sites' own, at which `predict` gives a gain."""
    gpu = _with_host(gpu, share, cuda_graphs, work)
    counts = range(siblings[0].tokens, _TOKEN_STEPS[-1])
    at = bisect.bisect(
        counts, False, key=lambda x: _speedup(siblings, x, recipe, gpu, work) >= MIN_SPEEDUP
    )
    return counts[at] if at < len(counts) else None


def _with_host(gpu: Gpu, share: HostShare, cuda_graphs: bool, work: Work) -> Gpu:
    share = HostShare(0, 0) if cuda_graphs else share
    return replace(
        gpu,
        launch_seconds=share.launches * gpu.launch_seconds,
        step_seconds=share.call * gpu.step_seconds if len(work.roles) > 1 else 0,
    )


def should_fuse_gather(n: int, gpu: Gpu | None) -> bool:
    """Return whether a fused gather beats a separate permute, for GEMMs with `n` total columns."""
    gpu = gpu or TARGETS["h100"]
    return _GATHER_SLOWDOWN * 2 * n / gpu.fp8_flops < _FP8_PERMUTE / gpu.bandwidth


def should_fuse_accumulation(gradient_bytes: int, gpu: Gpu | None, is_replayed: bool) -> bool:
    """Return whether accumulating into ``.grad`` takes longer than a GEMM launch from Python."""
    if gpu is None:
        return False
    launch = gpu.kernel_seconds if is_replayed else gpu.launch_seconds
    return 3 * gradient_bytes / gpu.bandwidth > launch


def _roofline(
    site: Site, role: GemmRole, m: int, n: int, itemsize: int, flops: float, gpu: Gpu
) -> float:
    k = site.in_features
    if site.is_grouped:
        padded = m + _GROUPED_EXTRA_TOKENS
        contraction = {GemmRole.FORWARD: k, GemmRole.GRAD_INPUT: n}.get(role, padded)
        flops *= m / padded / (1 + _GROUPED_EXTRA_K[itemsize] / contraction)
    traffic = itemsize * (m * k + k * n) + 2 * m * n
    return max(2 * m * k * n / flops, traffic / gpu.bandwidth)


def _speedup(siblings: Sequence[Site], m: int, recipe: Recipe, gpu: Gpu, work: Work) -> float:
    """Return the speedup at `m` tokens. For stacked weights, `m` counts the tokens per matrix."""
    site = siblings[0]
    k, n = site.in_features, sum(sibling.out_features for sibling in siblings)
    roles = set(work.roles)
    converted = roles & set(recipe.roles)

    is_blockwise = recipe.weight_format.is_blockwise
    first_cast = _CAST + _AMAX if recipe.weight_format.per_tensor else _CAST
    # Casting the tokens, or their gradients, replaces the permute that bf16 materializes.
    routed = site.input if site.is_grouped and GemmRole.GRAD_WEIGHT in converted else None
    permute = routes.permute_share(routed) if routed else 0
    combine = bool(routed and GemmRole.GRAD_INPUT in converted and routes.feeds_combine(routed))
    if permute:
        traffic = 0
    elif GemmRole.FORWARD in converted:
        traffic = m * k * (first_cast - site.fused_input * _ROUND_TRIP)
    else:  # backward has to find the amaxes itself
        traffic = m * k * _AMAX
    casts = 1
    if GemmRole.FORWARD not in work.precast:
        traffic += k * n * (first_cast if GemmRole.FORWARD in converted else _AMAX)
        casts += len(siblings)
    if GemmRole.GRAD_INPUT in converted and GemmRole.GRAD_INPUT not in work.precast:
        traffic += k * n * _CAST
        casts += len(siblings)
    if GemmRole.GRAD_WEIGHT in converted:
        traffic += 0 if permute else m * k * _CAST
        casts += 1
    if backward := converted - {GemmRole.FORWARD}:
        if not combine:
            traffic += m * n * (_AMAX + len(backward))
        casts += (1 if is_blockwise else 2) * len(siblings)

    rates = _BLOCK_RATES if is_blockwise else {}
    if site.is_grouped:
        is_hopper = gpu.capability[0] == 9
        rates = dict.fromkeys(roles, _HOPPER_GROUPED_RATE if is_hopper else _PORTABLE_GROUPED_RATE)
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
    bf16 = sum(in_bf16.values()) + len(roles) * work.needs_upcast * k * n * _CAST / gpu.bandwidth
    bf16 += m * (permute * k + combine * n) * _BF16_PERMUTE / gpu.bandwidth
    if work.loop_itemsize and m > 1:  # with fewer tokens it may skip most experts
        # At best, fp32 runs as TF32, at half of bf16's rate.
        return step(bf16 * work.loop_itemsize / 2, site.stack * len(roles)) / step(fp8, launches)
    return step(bf16, len(siblings) * len(roles)) / step(fp8, launches)
