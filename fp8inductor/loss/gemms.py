"""The three GEMMs of a fused head, each in high precision or in FP8, outside any graph."""

import functools

import torch
from torch import Tensor

from .. import ops
from ..core import devices
from ..core.formats import ALIGNMENT, Format
from ..core.recipes import GemmRole
from ..kernels.gemm import accumulating, scaled
from .settings import Settings

_TRANSPOSES = {
    GemmRole.FORWARD: (False, False),
    GemmRole.GRAD_INPUT: (False, True),
    GemmRole.GRAD_WEIGHT: (True, True),
}
"""Which factors are transposed to make the GEMM ``a @ b.T``."""


class Matrix:
    """A factor of GEMMs. It keeps its casts, so that all chunks share those of the weight."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._amaxes: tuple[Tensor, ...] = ()
        self._casts: dict[tuple[Format, bool], tuple[Tensor, Tensor]] = {}

    def cast(self, to: Format, transpose: bool) -> tuple[Tensor, Tensor]:
        """Return K-major FP8 data, padded with zeros, and its scale."""
        if (to, transpose) not in self._casts:
            amax = None
            if not to.is_blockwise:
                self._amaxes = self._amaxes or ops.amax(self.values)
                amax = self._amaxes[ops.amax_for(to, transpose)]
            pad_rows = to.is_blockwise or self.values.size(int(transpose)) % ALIGNMENT != 0
            cast = ops.quantize(self.values, amax, to.encode(), transpose, pad_rows)
            self._casts[to, transpose] = cast
        return self._casts[to, transpose]

    def drop_casts(self) -> None:
        self._casts.clear()


def multiply(
    settings: Settings,
    role: GemmRole,
    a: Matrix,
    b: Matrix,
    dtype: torch.dtype,
    add_to: Tensor | None = None,
) -> Tensor:
    """Return the GEMM of this role's factors in `dtype`, or accumulate it into `add_to`."""
    flip_a, flip_b = _TRANSPOSES[role]
    left, right = a.values.t() if flip_a else a.values, b.values if flip_b else b.values.t()
    if not (formats := settings.formats_of(role)):
        return _high_precision(left, right, dtype, add_to)
    (data_a, scale_a), (data_b, scale_b) = a.cast(formats[0], flip_a), b.cast(formats[1], flip_b)
    gemms, shape = devices.gemms(left.device, settings.target), (left.size(0), right.size(1))
    fast_accum = settings.fast_accum and role is GemmRole.FORWARD
    written = torch.bfloat16 if formats[0].per_row and not gemms.rowwise_to_any_dtype else dtype
    if formats[0].is_blockwise:
        encoded = (x.encode() for x in formats)
        result = ops.block_scaled_mm(data_a, data_b, scale_a, scale_b, *encoded, written)
    else:
        scale_b = scale_b.t() if formats[1].per_row else scale_b
        if add_to is not None and gemms.accumulating and (len(data_a), len(data_b)) == shape:
            accumulating.addmm_(add_to, data_a, data_b, scale_a, scale_b, fast_accum)
            return add_to
        operands = (data_a, data_b.t(), scale_a, scale_b)
        if left.is_cuda:
            result = torch._scaled_mm(*operands, out_dtype=written, use_fast_accum=fast_accum)
        else:
            result = scaled.scaled_reference(*operands, None, written)
    result = result[: shape[0], : shape[1]]
    return result.to(dtype).contiguous() if add_to is None else add_to.add_(result)


def _high_precision(a: Tensor, b: Tensor, dtype: torch.dtype, add_to: Tensor | None) -> Tensor:
    if a.dtype != dtype and a.is_cuda and _has_fp32_output(a.device, a.dtype):
        if add_to is None:
            return torch.mm(a, b, out_dtype=dtype)
        return torch.addmm(add_to, a, b, out_dtype=dtype, out=add_to)
    if a.dtype != dtype and (a.dtype == torch.float16 or not a.is_cuda):  # fp16 could overflow
        a, b = a.to(dtype), b.to(dtype)
    if add_to is None:
        return (a @ b).to(dtype)
    return add_to.addmm_(a, b) if a.dtype == dtype else add_to.add_(a @ b)


@functools.cache
def _has_fp32_output(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether 16-bit GEMMs can write and accumulate into fp32. Some torches refuse."""
    x = torch.ones(ALIGNMENT, ALIGNMENT, dtype=dtype, device=device)
    try:
        total = torch.mm(x, x, out_dtype=torch.float32)
        torch.addmm(total, x, x, out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return bool((total == 2 * ALIGNMENT).all())
