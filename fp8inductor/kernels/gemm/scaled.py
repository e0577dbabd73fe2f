"""Scaled GEMMs: operand layouts for cuBLAS, dispatch to Triton, and plain-torch references."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ...core.formats import Format


def _matmul_fp32(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()


def scaled_reference(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Compute ``torch._scaled_mm`` in plain torch."""
    result = _matmul_fp32(a, b) * scale_a * scale_b
    return (result if bias is None else result + bias).to(dtype)


def _scales_per_row(scale: Tensor, fmt: Format) -> Tensor:
    """Return block scales with one row for each row of the data."""
    if fmt.is_mx:  # undo `casts.swizzled`
        tiles = scale.unflatten(1, (-1, 32, 4, 4)).permute(0, 3, 2, 1, 4)
        return tiles.flatten(0, 2).flatten(1).view(fmt.scale_dtype).float()
    scale = scale.t() if fmt.transposed_scales else scale
    return scale if fmt.block[0] == 1 else scale.repeat_interleave(fmt.block[0], 0)


def _for_cublas(scale: Tensor, fmt: Format) -> Tensor:
    """Lay out block scales for ``_scaled_mm``, which tells 1x128 from 128x128 by their strides."""
    # cuBLAS reads a row of the latter's scales with a stride that is a multiple of 16 bytes.
    if fmt.block[0] > 1 and not fmt.transposed_scales and scale.shape[1] % 4 == 0:
        return scale.contiguous()
    return _scales_per_row(scale, fmt).t().contiguous().t()


def block_operands(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, format_a: str, format_b: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    fmt_a, fmt_b = Format.decode(format_a), Format.decode(format_b)
    if fmt_a.is_mx:
        scale_a, scale_b = (x.flatten().view(fmt_a.scale_dtype) for x in (scale_a, scale_b))
    else:
        scale_a, scale_b = _for_cublas(scale_a, fmt_a), _for_cublas(scale_b, fmt_b).t()
    return a.contiguous(), b.contiguous().t(), scale_a, scale_b


def block_scaled(*args: Any) -> Tensor:
    """Run a block-scaled GEMM on the arguments of `block_operands`, followed by `out_dtype`."""
    return (block_cublas if args[0].is_cuda else block_reference)(*args)


def block_cublas(*args: Any) -> Tensor:
    return torch._scaled_mm(*block_operands(*args[:-1]), out_dtype=args[-1])


def block_reference(*args: Any) -> Tensor:
    a, b, scale_a, scale_b, format_a, format_b, dtype = args

    def dequantize(data: Tensor, scale: Tensor, fmt: Format) -> Tensor:
        blocks = data.float().unflatten(1, (-1, fmt.block[1]))
        return (blocks * _scales_per_row(scale, fmt)[..., None]).flatten(1)

    a = dequantize(a, scale_a, Format.decode(format_a))
    b = dequantize(b, scale_b, Format.decode(format_b))
    return _matmul_fp32(a, b.t()).to(dtype)


def grouped_reference(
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
        sums = torch.stack([_matmul_fp32(a[:, group], b[:, group].t()) for group in groups])
        return (sums * scale_a * scale_b.mT).to(dtype)
    result = a.new_zeros((len(a), b.shape[1]), dtype=dtype)
    for rows, matrix, scale in zip(groups, b, scale_b, strict=True):
        result[rows] = _matmul_fp32(a[rows], matrix.t()) * scale_a[rows] * scale.t()
    return result


def gather_rows(a: Tensor, indices: Tensor) -> Tensor:
    """Return ``a[indices]``, with a row of zeros for each negative index."""
    rows = a.view(torch.uint8)[indices.clamp(min=0)]
    return rows.masked_fill(indices[:, None] < 0, 0).view(a.dtype)


def grouped(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor,
    accumulation: str,
    indices: Tensor | None = None,
) -> Tensor:
    """Run an M-grouped or a K-grouped GEMM. `accumulation` is a key of `template.CONFIGS`."""
    if b.dim() == 2:
        return k_grouped(a, b, scale_a, scale_b, offs, accumulation)
    if not (a.numel() and len(scale_a)):  # TMA cannot describe the tokens of a rank that got none
        return scale_a.new_zeros((len(scale_a), b.shape[-2]), dtype=torch.bfloat16)
    if not a.is_cuda:
        permuted = a if indices is None else gather_rows(a, indices)
        return grouped_reference(permuted, b, scale_a, scale_b, offs)
    from . import m_grouped, m_grouped_gather, portable, template

    gemm = (a, b, scale_a, scale_b, offs, template.CONFIGS[accumulation])
    with torch.cuda.device(a.device):
        if config := portable.config_on(a.device):
            return portable.m_grouped(*gemm[:-1], config, indices)
        return m_grouped.run(*gemm) if indices is None else m_grouped_gather.run(*gemm, indices)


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
    if a.is_cuda and a.numel():
        from . import k_grouped, portable, template

        gemm = a, b, scale_a, scale_b, offs
        with torch.cuda.device(a.device):
            if config := portable.config_on(a.device):
                return portable.k_grouped(*gemm, config, dtype, add_to)
            return k_grouped.run(*gemm, template.CONFIGS[accumulation], dtype, add_to)
    if a.numel():
        result = grouped_reference(a, b, scale_a, scale_b, offs, dtype)
    else:
        result = a.new_zeros((len(offs), len(a), b.shape[-2]), dtype=dtype)
    return result if add_to is None else add_to.add_(result)
