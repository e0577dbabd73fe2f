"""An accumulating FP8 GEMM (beta = 1), which cuBLASLt has and ``_scaled_mm`` does not expose.

This calls the library that torch has loaded, with torch's handle, stream and allocator. The
constants are those of cublasLt.h. cuBLASLt is column-major, so it computes the result's transpose.
"""

import ctypes
import functools
import weakref
from collections.abc import Hashable, Sequence
from ctypes import byref, c_float, c_int8, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from ...compat import inductor
from ...core.diagnostics import log
from ...core.formats import E4M3, E5M2

_ALIGNMENT = 16  # bytes, for every pointer
_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14, E4M3: 28, E5M2: 29}
_COMPUTE_32F, _TRANSPOSED, _SCALE_VECTOR = 68, 1, 3
_TRANSA, _A_SCALE, _B_SCALE, _FAST_ACCUM, _A_SCALE_MODE, _B_SCALE_MODE = 3, 17, 18, 25, 31, 32
_MAX_WORKSPACE, _MIN_ALIGNMENTS = 1, (5, 6, 7, 8)
_WORKSPACE_BYTES = 32 * 2**20
_ONE = byref(c_float(1))


class _Heuristic(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("rest", c_int32 * 6))


class CublasLtError(RuntimeError):
    pass


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*args):
        raise CublasLtError(f"fp8inductor: cublasLt{name} failed with cublasStatus_t {status}")


def _set(kind: str, target: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _pointer(x: Tensor) -> c_void_p:
    return c_void_p(x.data_ptr())


class _Plan:
    """The descriptors of one problem, and the kernel that cuBLASLt chooses for it."""

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        dtypes: Sequence[torch.dtype],
        per_row: bool,
        fast_accum: bool,
        owner: Hashable,
    ) -> None:
        """Build a plan for one `owner` (device, thread): each call sets its scale pointers."""
        a, b, c = dtypes
        self.operation = self._create("MatmulDesc", _COMPUTE_32F, _TYPES[torch.float32])
        _set("MatmulDesc", self.operation, _TRANSA, c_int32(_TRANSPOSED))
        _set("MatmulDesc", self.operation, _FAST_ACCUM, c_int8(fast_accum))
        for mode in (_A_SCALE_MODE, _B_SCALE_MODE) * per_row:
            _set("MatmulDesc", self.operation, mode, c_int32(_SCALE_VECTOR))
        dummy = torch.empty(max(m, n), device="cuda")  # the heuristic needs scale pointers
        self.set_scale_pointers(_pointer(dummy), _pointer(dummy))
        self.b, self.a, self.c = (
            self._create("MatrixLayout", _TYPES[x], c_uint64(rows), c_uint64(cols), c_int64(rows))
            for x, rows, cols in ((b, k, n), (a, k, m), (c, n, m))
        )
        preference = self._create("MatmulPreference")
        _set("MatmulPreference", preference, _MAX_WORKSPACE, c_uint64(_WORKSPACE_BYTES))
        for attribute in _MIN_ALIGNMENTS:
            _set("MatmulPreference", preference, attribute, c_int32(_ALIGNMENT))
        self.heuristic, found = _Heuristic(), c_int32()
        _call(
            "MatmulAlgoGetHeuristic",
            *(_handle(), self.operation, self.b, self.a, self.c, self.c, preference),
            *(1, byref(self.heuristic), byref(found)),
        )
        if not found.value:
            raise CublasLtError(f"fp8inductor: cuBLASLt has no kernel for {m}x{n}x{k} in {dtypes}")
        self.workspace = self.heuristic.workspace

    def _create(self, kind: str, *args: Any) -> c_void_p:
        descriptor = c_void_p()
        _call(f"{kind}Create", byref(descriptor), *args)
        weakref.finalize(self, _call, f"{kind}Destroy", descriptor)
        return descriptor

    def set_scale_pointers(self, scale_a: c_void_p, scale_b: c_void_p) -> None:
        _set("MatmulDesc", self.operation, _A_SCALE, scale_b)
        _set("MatmulDesc", self.operation, _B_SCALE, scale_a)


@functools.lru_cache(maxsize=1024)
def _plan(*problem: Any) -> _Plan | None:
    """Return None if the library is missing, or has no kernel for the problem."""
    try:
        return _Plan(*problem)
    except (OSError, CublasLtError) as error:
        log.info("_scaled_mm and an add replace the accumulating GEMM: %s", error)
        return None


def _handle() -> c_void_p:
    """Return torch's cuBLAS handle, which is valid for cuBLASLt too."""
    return c_void_p(torch.cuda.current_blas_handle())


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() and not x.data_ptr() % _ALIGNMENT


def _dense(x: Tensor) -> Tensor:
    return x if _is_dense(x) else x.clone(memory_format=torch.contiguous_format)


def try_scaled_addmm_(
    c: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, fast_accum: bool
) -> bool:
    """Run ``c += (a @ b.T) * scale_a * scale_b``, or return False and leave `c` as it is.

    It adds in place because cuBLASLt is up to 20% slower out of place.
    """
    if (device := c.get_device()) != torch.cuda.current_device():
        with torch.cuda.device(device):
            return try_scaled_addmm_(c, a, b, scale_a, scale_b, fast_accum)
    (m, n), dtypes = c.shape, (a.dtype, b.dtype, c.dtype)
    if not (m and _is_dense(c)):
        return False
    plan = _plan(m, n, a.shape[1], dtypes, scale_a.dim() > 0, fast_accum, (device, get_ident()))
    if plan is None:
        return False
    a, b, scale_a, scale_b = map(_dense, (a, b, scale_a, scale_b))
    plan.set_scale_pointers(_pointer(scale_a), _pointer(scale_b))
    # A workspace must be aligned to 256 bytes even if it is empty, so an empty one is NULL.
    workspace = c.new_empty(plan.workspace, dtype=torch.uint8) if plan.workspace else None
    _call(
        "Matmul",
        *(_handle(), plan.operation, _ONE, _pointer(b), plan.b, _pointer(a), plan.a),
        *(_ONE, _pointer(c), plan.c, _pointer(c), plan.c, byref(plan.heuristic)),
        *(None if workspace is None else _pointer(workspace), c_size_t(plan.workspace)),
        c_void_p(inductor.raw_stream(device)),
    )
    return True
