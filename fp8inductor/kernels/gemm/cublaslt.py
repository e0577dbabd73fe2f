"""An FP8 GEMM that adds its product to a matrix. cuBLASLt has one, but ``_scaled_mm`` hides it.

This calls the library that torch has loaded, with torch's handle, stream and allocator. The
constants are those of cublasLt.h. cuBLASLt is column-major, so it computes the result's transpose.
"""

import ctypes
import functools
import threading
import weakref
from ctypes import byref, c_float, c_int8, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.formats import E4M3, E5M2

ALIGNMENT = 16
"""Of every address, in bytes."""

_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14, E4M3: 28, E5M2: 29}
_COMPUTE_32F, _TRANSPOSED, _SCALE_VECTOR = 68, 1, 3
_TRANSA, _A_SCALE, _B_SCALE, _FAST_ACCUM, _A_SCALE_MODE, _B_SCALE_MODE = 3, 17, 18, 25, 31, 32
_MAX_WORKSPACE, _MIN_ALIGNMENTS = 1, (5, 6, 7, 8)
_WORKSPACE_BYTES = 32 * 2**20
_ONE = byref(c_float(1))


class _Heuristic(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("rest", c_int32 * 6))


class _Problem(NamedTuple):
    m: int
    n: int
    k: int
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]
    per_row: bool
    fast_accum: bool
    device: int
    thread: int
    """Each call writes its scales' addresses into the plan, so threads cannot share one."""


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*args):
        raise RuntimeError(f"fp8inductor: cublasLt{name} failed with cublasStatus_t {status}")


def _set(kind: str, target: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _address(x: Tensor) -> c_void_p:
    return c_void_p(x.data_ptr())


class _Plan:
    """The descriptors of one problem, and the kernel that cuBLASLt chooses for it."""

    def __init__(self, problem: _Problem, scales: tuple[Tensor, Tensor]) -> None:
        m, n, k, (a, b, out), per_row, fast_accum, *_ = problem
        self.operation = self._create("MatmulDesc", _COMPUTE_32F, _TYPES[torch.float32])
        _set("MatmulDesc", self.operation, _TRANSA, c_int32(_TRANSPOSED))
        _set("MatmulDesc", self.operation, _FAST_ACCUM, c_int8(fast_accum))
        for mode in (_A_SCALE_MODE, _B_SCALE_MODE) * per_row:
            _set("MatmulDesc", self.operation, mode, c_int32(_SCALE_VECTOR))
        self.point_at(*scales)
        self.b, self.a, self.out = (
            self._create("MatrixLayout", _TYPES[x], c_uint64(rows), c_uint64(cols), c_int64(rows))
            for x, rows, cols in ((b, k, n), (a, k, m), (out, n, m))
        )
        wishes = self._create("MatmulPreference")
        _set("MatmulPreference", wishes, _MAX_WORKSPACE, c_uint64(_WORKSPACE_BYTES))
        for attribute in _MIN_ALIGNMENTS:
            _set("MatmulPreference", wishes, attribute, c_int32(ALIGNMENT))
        self.choice, found = _Heuristic(), c_int32()
        _call(
            "MatmulAlgoGetHeuristic",
            *(_handle(), self.operation, self.b, self.a, self.out, self.out, wishes),
            *(1, byref(self.choice), byref(found)),
        )
        if not found.value:
            raise RuntimeError(f"fp8inductor: cuBLASLt has no kernel for {problem}")

    def _create(self, kind: str, *args: Any) -> c_void_p:
        made = c_void_p()
        _call(f"{kind}Create", byref(made), *args)
        weakref.finalize(self, _call, f"{kind}Destroy", made)
        return made

    def point_at(self, scale_a: Tensor, scale_b: Tensor) -> None:
        _set("MatmulDesc", self.operation, _A_SCALE, _address(scale_b))
        _set("MatmulDesc", self.operation, _B_SCALE, _address(scale_a))


@functools.lru_cache(maxsize=1024)
def _slot(problem: _Problem) -> list[_Plan]:
    return []


def _handle() -> c_void_p:
    """A cuBLAS handle serves cuBLASLt too."""
    return c_void_p(torch.cuda.current_blas_handle())


def _dense(x: Tensor) -> Tensor:
    x = x.contiguous()
    return x.clone() if x.data_ptr() % ALIGNMENT else x


def scaled_addmm(
    c: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, fast_accum: bool, out: Tensor
) -> None:
    """``out = c + (a @ b.T) * scale_a * scale_b``. `out` is dense and aligned, and may be `c`."""
    if not out.numel():
        return
    c, a, b, scale_a, scale_b = map(_dense, (c, a, b, scale_a, scale_b))
    dtypes, device = (a.dtype, b.dtype, out.dtype), out.device.index
    settings = (scale_a.dim() > 0, fast_accum, device, threading.get_ident())
    problem = _Problem(a.shape[0], b.shape[0], a.shape[1], dtypes, *settings)
    with torch.cuda.device(device):
        if not (plans := _slot(problem)):
            plans.append(_Plan(problem, (scale_a, scale_b)))
        plan = plans[0]
        plan.point_at(scale_a, scale_b)
        workspace = out.new_empty(plan.choice.workspace, dtype=torch.uint8)
        _call(
            "Matmul",
            *(_handle(), plan.operation, _ONE, _address(b), plan.b, _address(a), plan.a),
            *(_ONE, _address(c), plan.out, _address(out), plan.out, byref(plan.choice)),
            *(_address(workspace), c_size_t(plan.choice.workspace)),
            c_void_p(torch.cuda.current_stream().cuda_stream),
        )
