"""Host-side TMA helpers for the Triton GEMMs."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...core.formats import ALIGNMENT

BLOCK_K = 128


def descriptor(x: Tensor, *block: int, inner: int = BLOCK_K) -> Any:
    """Return a TMA descriptor. Out of bounds, it loads zeros and stores nothing."""
    from triton.tools.tensor_descriptor import TensorDescriptor  # a CPU needs no Triton

    if not is_aligned(x):
        x = x.clone(memory_format=torch.contiguous_format)
    return TensorDescriptor(x, x.shape, x.stride(), [*block, inner])


def is_aligned(x: Tensor) -> bool:
    *outer, inner = x.stride()
    return inner == 1 and math.gcd(x.data_ptr(), x.itemsize * math.gcd(*outer)) % ALIGNMENT == 0


def empty_output(like: Tensor, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Allocate a GEMM's output, with rows padded to TMA's alignment."""
    padding = -shape[-1] % (ALIGNMENT // dtype.itemsize)
    return like.new_empty((*shape[:-1], shape[-1] + padding), dtype=dtype)


def unpad(result: Tensor, width: int) -> Tensor:
    return result if result.shape[-1] == width else result[..., :width].contiguous()


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
