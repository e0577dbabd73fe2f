"""The FP8 GEMMs: how CUDA's libraries want their operands, and twins with fp32 accumulation."""

import itertools

import torch
from torch import Tensor

from ..program import BLOCK


def _product(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()


def scaled_twin(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """Of ``torch._scaled_mm``."""
    result = _product(a, b) * scale_a * scale_b
    return (result if bias is None else result + bias).to(out_dtype)


# Scales by block, as `casts.quantize_blocks` writes them


def _has_squares(data: Tensor, scale: Tensor) -> bool:
    return scale.numel() * BLOCK != data.numel()


def _as_strips(data: Tensor, scale: Tensor) -> Tensor:
    if not _has_squares(data, scale):
        return scale
    return scale.t()[..., None].expand(-1, -1, BLOCK).flatten(1)


def block_twin(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype
) -> Tensor:
    def values(data: Tensor, scale: Tensor) -> Tensor:
        strips = _as_strips(data, scale).t()
        return (data.float().unflatten(1, (-1, BLOCK)) * strips[..., None]).flatten(1)

    return _product(values(a, scale_a), values(b, scale_b).t()).to(dtype)


def block_operands(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For ``torch._scaled_mm``, which tells strips from squares by their strides."""

    def laid_out(data: Tensor, scale: Tensor) -> Tensor:
        # cuBLAS reads a row of squares' scales with a stride that is a multiple of 16 bytes.
        if _has_squares(data, scale) and scale.shape[1] % 4 == 0:
            return scale.contiguous()
        return _as_strips(data, scale).contiguous().t()

    return a.contiguous(), b.contiguous().t(), laid_out(a, scale_a), laid_out(b, scale_b).t()


def block(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype) -> Tensor:
    if not a.is_cuda:
        return block_twin(a, b, scale_a, scale_b, dtype)
    return torch._scaled_mm(*block_operands(a, b, scale_a, scale_b), out_dtype=dtype)


# Groups. Either `b` is a stack of matrices and the groups are rows of `a`, or they are ranges of
# the contraction. `ends` holds where each one ends.


def grouped_twin(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, ends: Tensor) -> Tensor:
    groups = [slice(*bounds) for bounds in itertools.pairwise([0, *ends.tolist()])]
    if b.dim() == 2:
        sums = torch.stack([_product(a[:, group], b[:, group].t()) for group in groups])
        return (sums * scale_a * scale_b.t()).bfloat16()
    result = a.new_zeros((len(a), b.shape[1]), dtype=torch.bfloat16)
    for rows, matrix, scale in zip(groups, b, scale_b, strict=True):
        result[rows] = _product(a[rows], matrix.t()) * scale_a[rows] * scale.t()
    return result


def grouped(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, ends: Tensor, fast_accum: bool
) -> Tensor:
    if not a.is_cuda:
        return grouped_twin(a, b, scale_a, scale_b, ends)
    from . import grouped

    with torch.cuda.device(a.device):
        if b.dim() == 2:
            return grouped.of_depth(a, b, scale_a, scale_b, ends)
        return grouped.of_rows(a, b, scale_a, scale_b, ends, fast_accum)
