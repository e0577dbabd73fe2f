"""What CUDA graphs need of torch's allocator and tensors."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_guards: Any = torch._C._dynamo.guards
Allocate = Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]
_allocate: ContextVar[Allocate | None] = ContextVar("allocate", default=None)


def end_capture(graph: Any, pool: Any, generators: Sequence[torch.Generator]) -> None:
    """If that fails, torch 2.11 leaves the allocator and the generators in capture mode."""
    try:
        graph.capture_end()
    except RuntimeError:
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        harmless = torch.cuda.CUDAGraph()
        for generator in generators:
            harmless.register_generator_state(generator)
        harmless.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device="cuda")
        harmless.capture_end()
        raise


def allocator(device: torch.device) -> Allocate:
    """Return a ``torch.empty_strided`` without the dispatcher. A GPU must be the current one."""
    return _guards._empty_strided_cuda if device.type == "cuda" else _guards._empty_strided_cpu


@contextlib.contextmanager
def allocating_with(allocate: Allocate) -> Iterator[None]:
    token = _allocate.set(allocate)
    try:
        yield
    finally:
        _allocate.reset(token)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate an op's result, where a CUDA graph that is being captured may want it."""
    if allocate := _allocate.get():
        return allocate(shape, tuple(math.prod(shape[at + 1 :]) for at in range(len(shape))), dtype)
    return torch.empty(shape, dtype=dtype, device=device)


def alias(
    base: Tensor, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int
) -> Tensor:
    """Return a tensor that starts `offset` bytes after `base`, and is no view for autograd."""
    if dtype == base.dtype:
        return _guards._reinterpret_tensor(base, shape, strides, offset // dtype.itemsize)
    start = (base.storage_offset() * base.itemsize + offset) // dtype.itemsize
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)
