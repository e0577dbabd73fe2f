"""FP8 GEMMs that add their product to a matrix, which spares a pass over both."""

import torch
from torch import Tensor

from ...compat import autograd
from . import cublaslt
from .scaled import scaled_reference


def addmm_reference(c: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return scaled_reference(a, b.t(), scale_a, scale_b, c, c.dtype)


def addmm(
    c: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, fast_accum: bool
) -> Tensor:
    if not c.is_cuda:
        return addmm_reference(c, a, b, scale_a, scale_b)
    out = c.new_empty(c.shape)
    cublaslt.scaled_addmm(c, a, b, scale_a, scale_b, fast_accum, out)
    return out


def weight_gradient(
    weight: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor
) -> Tensor:
    """What autograd has yet to add to ``weight.grad``: the product, or zeros if this adds it."""
    total = autograd.grad_to_add_to(weight)
    if total is None or not total.is_contiguous() or total.data_ptr() % cublaslt.ALIGNMENT:
        if not a.is_cuda:
            return scaled_reference(a, b.t(), scale_a, scale_b, None, weight.dtype)
        operands = (a.contiguous(), b.contiguous().t(), scale_a, scale_b)
        return torch._scaled_mm(*operands, out_dtype=weight.dtype)
    if total.is_cuda:
        cublaslt.scaled_addmm(total, a, b, scale_a, scale_b, False, total)
    else:
        total.copy_(addmm_reference(total, a, b, scale_a, scale_b))
    return autograd.Zeros(total)
