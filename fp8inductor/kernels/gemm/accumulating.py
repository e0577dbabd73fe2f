"""FP8 GEMMs that accumulate into a matrix, which saves a separate add kernel."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ...compat import autograd, cuda
from ...core.formats import ALIGNMENT
from . import cublaslt
from .grouped import k_grouped
from .scaled import scaled_reference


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
    out = cuda.empty((len(a), len(b)), dtype, a.device)
    return torch._scaled_mm(*operands, out_dtype=dtype, use_fast_accum=fast_accum, out=out)


def addmm(c: Tensor, *gemm: Any) -> Tensor:
    out = c.clone(memory_format=torch.contiguous_format)
    addmm_(out, *gemm)
    return out


def weight_gradient(
    place: Sequence[int], dtype: torch.dtype, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor
) -> Tensor:
    """Accumulate the wgrad into ``.grad`` and return `Zeros` if that is safe, or else return it."""
    if (grad := autograd.accumulation_target(*place)) is not None:
        addmm_(grad, a, b, scale_a, scale_b, False)
        return autograd.Zeros(grad)
    if not a.is_cuda:
        return scaled_reference(a, b.t(), scale_a, scale_b, None, dtype)
    return _scaled_mm(a, b, scale_a, scale_b, dtype, False)


def _has_aligned_rows(x: Tensor) -> bool:
    return not (x.data_ptr() % ALIGNMENT or x.shape[-1] * x.itemsize % ALIGNMENT)


def grouped_weight_gradient(place: Sequence[int], dtype: torch.dtype, *args: Any) -> Tensor:
    """Run `weight_gradient` as a K-grouped GEMM, for a stack of weights."""
    gemm = cast(tuple[Tensor, Tensor, Tensor, Tensor, Tensor, str], args)
    grad = autograd.accumulation_target(*place)
    if grad is None or not (grad.is_contiguous() and _has_aligned_rows(grad)):
        return k_grouped(*gemm, dtype=dtype)
    return autograd.Zeros(k_grouped(*gemm, add_to=grad))
