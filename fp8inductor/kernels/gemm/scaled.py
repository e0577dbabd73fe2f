"""Dense scaled GEMMs: operand layouts for cuBLAS, and plain-torch references."""

from typing import Any

import torch
from torch import Tensor

from ...core.formats import Format


def matmul_fp32(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()


def scaled_reference(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Compute ``torch._scaled_mm`` in plain torch."""
    result = matmul_fp32(a, b) * scale_a * scale_b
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
    return matmul_fp32(a, b.t()).to(dtype)


def gather_rows(a: Tensor, sources: Tensor) -> Tensor:
    """Return ``a[sources]``, with a row of zeros for each negative index."""
    rows = a.view(torch.uint8)[sources.clamp(min=0)]
    return rows.masked_fill(sources[:, None] < 0, 0).view(a.dtype)
