"""Predicts whether FP8 makes a site faster."""

from ..devices import Gpu
from .sites import Site

_LAUNCH_SECONDS = 20e-6


def speedup(site: Site, gpu: Gpu) -> float:
    """bf16's time over FP8's, for one GEMM and the casts of its operands."""
    m, k, n = site.tokens, site.in_features, site.out_features
    flops, operands = 2 * m * k * n, m * k + k * n
    bf16 = max(flops / gpu.bf16_flops, 2 * (operands + m * n) / gpu.bandwidth)
    gemm = max(flops / gpu.fp8_flops, (operands + 2 * m * n) / gpu.bandwidth)
    return bf16 / (gemm + 4 * operands / gpu.bandwidth + _LAUNCH_SECONDS)
