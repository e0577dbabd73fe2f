"""The grouped GEMMs: their plain-torch reference, and the choice of a kernel for each card."""

import functools
import itertools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...core.diagnostics import warn_once
from ...core.formats import E4M3
from .scaled import gather_rows, matmul_fp32


def reference(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Compute an M-grouped GEMM if `b` is 3D, or else a K-grouped one with scales per group."""
    groups = [slice(*bounds) for bounds in itertools.pairwise([0, *offs.tolist()])]
    if b.dim() == 2:
        sums = torch.stack([matmul_fp32(a[:, group], b[:, group].t()) for group in groups])
        return (sums * scale_a * scale_b.mT).to(dtype)
    result = a.new_zeros((len(a), b.shape[1]), dtype=dtype)
    for rows, matrix, scale in zip(groups, b, scale_b, strict=True):
        result[rows] = matmul_fp32(a[rows], matrix.t()) * scale_a[rows] * scale.t()
    return result


def run(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor,
    accumulation: str,
    sources: Tensor | None = None,
) -> Tensor:
    """Run an M-grouped or a K-grouped GEMM. `accumulation` is "fast", "chunked" or "promoted"."""
    gemm = a, b, scale_a, scale_b, offs
    if b.dim() == 2:
        return k_grouped(*gemm, accumulation)
    if not (a.numel() and len(scale_a)):  # TMA cannot describe the tokens of a rank that got none
        return scale_a.new_zeros((len(scale_a), b.shape[-2]), dtype=torch.bfloat16)
    if not a.is_cuda:
        return reference(a if sources is None else gather_rows(a, sources), *gemm[1:])
    with torch.cuda.device(a.device):
        return kernels_for(a.device).m_grouped(*gemm, accumulation, sources)


def k_grouped(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor,
    accumulation: str,
    dtype: torch.dtype = torch.bfloat16,
    add_to: Tensor | None = None,
) -> Tensor:
    gemm = a, b, scale_a, scale_b, offs
    if a.is_cuda and a.numel():
        with torch.cuda.device(a.device):
            return kernels_for(a.device).k_grouped(*gemm, accumulation, dtype, add_to)
    if a.numel():
        result = reference(*gemm, dtype)
    else:
        result = a.new_zeros((len(offs), len(a), b.shape[-2]), dtype=dtype)
    return result if add_to is None else add_to.add_(result)


@functools.cache
def kernels_for(device: torch.device) -> ModuleType:
    """Gluon is experimental, so Hopper's kernel is first tried against the reference."""
    from . import portable

    if torch.cuda.get_device_capability(device)[0] != 9:
        return portable
    try:
        from . import hopper

        problem = "" if _is_exact(hopper, device) else "it differs from its reference"
    except Exception as error:  # Triton's errors are no RuntimeErrors
        problem = type(error).__name__
    if problem:
        warn_once(
            f"experts run in a slower FP8 kernel, as Hopper's fails in this Triton ({problem})"
        )
    return portable if problem else hopper


def _is_exact(kernels: Any, device: torch.device) -> bool:
    """Small integers sum exactly, also across a promotion."""
    generator, length = torch.Generator().manual_seed(0), 1568
    values = torch.randint(-1, 2, (2, length, length), generator=generator, device="cpu")
    a, b = values.to(device, E4M3)
    offs = torch.tensor([100, length], dtype=torch.int32, device=device)
    ones = torch.ones(2, len(a), 1, dtype=torch.float32, device=device)
    by_rows, by_k = (
        (a, b.view(2, -1, length), ones[0], ones[:, ::2], offs),
        (a, b, ones, ones, offs),
    )
    backwards = torch.arange(length, dtype=torch.int32, device=device).flip(0)
    flipped = values[0].flip(0).to(device, E4M3)
    pairs = (
        (kernels.m_grouped(*by_rows, "chunked"), by_rows),
        (kernels.m_grouped(flipped, *by_rows[1:], "chunked", backwards), by_rows),
        (kernels.k_grouped(*by_k, "chunked"), by_k),
    )
    return all(torch.equal(result, reference(*gemm)) for result, gemm in pairs)
