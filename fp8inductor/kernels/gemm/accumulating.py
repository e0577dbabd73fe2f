"""FP8 GEMMs that add their product to a matrix, which spares a pass over both."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ...compat import autograd
from . import cublaslt, tma
from .scaled import groups_of_contraction, scaled_reference


def addmm_reference(c: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return scaled_reference(a, b.t(), scale_a, scale_b, c, c.dtype)


def addmm_(
    c: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, fast_accum: bool
) -> None:
    if not c.is_cuda:
        c.copy_(addmm_reference(c, a, b, scale_a, scale_b))
    elif not cublaslt.try_scaled_addmm_(c, a, b, scale_a, scale_b, fast_accum):
        c.add_(_scaled_mm(a, b, scale_a, scale_b, torch.float32, fast_accum))


def _scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype, fast_accum: bool
) -> Tensor:
    operands = (a.contiguous(), b.contiguous().t(), scale_a, scale_b)
    return torch._scaled_mm(*operands, out_dtype=dtype, use_fast_accum=fast_accum)


def addmm(c: Tensor, *gemm: Any) -> Tensor:
    total = c.clone(memory_format=torch.contiguous_format)
    addmm_(total, *gemm)
    return total


def weight_gradient(
    place: Sequence[int], dtype: torch.dtype, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor
) -> Tensor:
    """What autograd has yet to add to ``.grad``: the product, or zeros if this adds it."""
    if (total := autograd.grad_to_add_to(*place)) is not None:
        addmm_(total, a, b, scale_a, scale_b, False)
        return autograd.Zeros(total)
    if not a.is_cuda:
        return scaled_reference(a, b.t(), scale_a, scale_b, None, dtype)
    return _scaled_mm(a, b, scale_a, scale_b, dtype, False)


def grouped_weight_gradient(place: Sequence[int], dtype: torch.dtype, *args: Any) -> Tensor:
    """Run `weight_gradient` for a stack of weights."""
    gemm = cast(tuple[Tensor, Tensor, Tensor, Tensor, Tensor, str], args)
    total = autograd.grad_to_add_to(*place)
    if total is None or not (total.is_contiguous() and tma.can_address(total)):
        return groups_of_contraction(*gemm, dtype=dtype)
    return autograd.Zeros(groups_of_contraction(*gemm, add_to=total))
