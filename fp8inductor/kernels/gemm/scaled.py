"""The FP8 GEMMs: how CUDA's libraries want their operands, and their plain-torch references."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ...core.formats import Format


def _product(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()


def scaled_reference(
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


def _by_row(scale: Tensor, of: Format) -> Tensor:
    """The scales of blocks, with a row for each row of the data."""
    if of.is_mx:  # `casts.swizzled` has their order
        squares = scale.unflatten(1, (-1, 32, 4, 4)).permute(0, 3, 2, 1, 4)
        return squares.flatten(0, 2).flatten(1).view(of.scale_dtype).float()
    scale = scale.t() if of.transposed_scales else scale
    return scale if of.block[0] == 1 else scale.repeat_interleave(of.block[0], 0)


def _for_cublas(scale: Tensor, of: Format) -> Tensor:
    """``torch._scaled_mm`` tells 1x128 blocks from 128x128 ones by the strides of their scales."""
    # cuBLAS reads a row of the latter's scales with a stride that is a multiple of 16 bytes.
    if of.block[0] > 1 and not of.transposed_scales and scale.shape[1] % 4 == 0:
        return scale.contiguous()
    return _by_row(scale, of).t().contiguous().t()


def block_operands(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, format_a: str, format_b: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    of_a, of_b = Format.decode(format_a), Format.decode(format_b)
    if of_a.is_mx:
        scale_a, scale_b = (x.flatten().view(of_a.scale_dtype) for x in (scale_a, scale_b))
    else:
        scale_a, scale_b = _for_cublas(scale_a, of_a), _for_cublas(scale_b, of_b).t()
    return a.contiguous(), b.contiguous().t(), scale_a, scale_b


def block_scaled(*args: Any) -> Tensor:
    """Takes the arguments of `block_operands`, and the result's dtype."""
    return (block_cublas if args[0].is_cuda else block_reference)(*args)


def block_cublas(*args: Any) -> Tensor:
    return torch._scaled_mm(*block_operands(*args[:-1]), out_dtype=args[-1])


def block_reference(*args: Any) -> Tensor:
    a, b, scale_a, scale_b, format_a, format_b, dtype = args

    def values(data: Tensor, scale: Tensor, of: Format) -> Tensor:
        blocks = data.float().unflatten(1, (-1, of.block[1]))
        return (blocks * _by_row(scale, of)[..., None]).flatten(1)

    a, b = values(a, scale_a, Format.decode(format_a)), values(b, scale_b, Format.decode(format_b))
    return _product(a, b.t()).to(dtype)


# Groups. Either `b` is a stack of matrices and the groups are rows of `a`, or they are ranges of
# the contraction, each with its own scales. `ends` holds where each one ends.


def grouped_reference(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    ends: Tensor,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    groups = [slice(*bounds) for bounds in itertools.pairwise([0, *ends.tolist()])]
    if b.dim() == 2:
        sums = torch.stack([_product(a[:, group], b[:, group].t()) for group in groups])
        return (sums * scale_a * scale_b.mT).to(dtype)
    result = a.new_zeros((len(a), b.shape[1]), dtype=dtype)
    for rows, matrix, scale in zip(groups, b, scale_b, strict=True):
        result[rows] = _product(a[rows], matrix.t()) * scale_a[rows] * scale.t()
    return result


def gathered(a: Tensor, sources: Tensor) -> Tensor:
    """The rows with these numbers, and zeros for a negative one."""
    copies = a.view(torch.uint8)[sources.clamp(min=0)]
    return copies.masked_fill(sources[:, None] < 0, 0).view(a.dtype)


def grouped(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    ends: Tensor,
    accumulation: str,
    sources: Tensor | None = None,
) -> Tensor:
    """`accumulation` is a key of `template.TILES`."""
    if b.dim() == 2:
        return groups_of_contraction(a, b, scale_a, scale_b, ends, accumulation)
    if not (a.numel() and len(scale_a)):  # TMA cannot describe the tokens of a rank that got none
        return _zeros(scale_a, b)
    if not a.is_cuda:
        copies = a if sources is None else gathered(a, sources)
        return grouped_reference(copies, b, scale_a, scale_b, ends)
    from . import gathering, rows, template

    gemm = (a, b, scale_a, scale_b, ends, template.TILES[accumulation])
    with torch.cuda.device(a.device):
        return rows.run(*gemm) if sources is None else gathering.run(*gemm, sources)


def groups_of_contraction(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    ends: Tensor,
    accumulation: str,
    dtype: torch.dtype = torch.bfloat16,
    add_to: Tensor | None = None,
) -> Tensor:
    if a.is_cuda and a.numel():
        from . import contraction, template

        with torch.cuda.device(a.device):
            tiles = template.TILES[accumulation]
            return contraction.run(a, b, scale_a, scale_b, ends, tiles, dtype, add_to)
    if a.numel():
        result = grouped_reference(a, b, scale_a, scale_b, ends, dtype)
    else:
        result = _zeros(a, b, len(ends), dtype=dtype)
    return result if add_to is None else add_to.add_(result)


def _zeros(a: Tensor, b: Tensor, *stack: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return a.new_zeros((*stack, len(a), b.shape[-2]), dtype=dtype)
