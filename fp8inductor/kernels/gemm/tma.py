"""What the Triton GEMMs share on the host."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...core.formats import ALIGNMENT

BLOCK_K = 128
"""How much of the contraction one step takes."""


def describe(x: Tensor, *block: int, size_k: int = BLOCK_K) -> Any:
    """For TMA, which reads zeros beyond the tensor's edges and writes nothing there."""
    if not can_address(x):
        x = x.clone(memory_format=torch.contiguous_format)
    return _descriptor()(x, x.shape, x.stride(), [*block, size_k])


def can_address(x: Tensor) -> bool:
    *outer, inner = x.stride()
    return inner == 1 and math.gcd(x.data_ptr(), x.itemsize * math.gcd(*outer)) % ALIGNMENT == 0


def new_result(like: Tensor, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Its rows are padded, if TMA could not address them otherwise."""
    padding = -shape[-1] % (ALIGNMENT // dtype.itemsize)
    return like.new_empty((*shape[:-1], shape[-1] + padding), dtype=dtype)


def without_padding(result: Tensor, width: int) -> Tensor:
    return result if result.shape[-1] == width else result[..., :width].contiguous()


@functools.cache
def _descriptor() -> Any:
    """Triton is imported only on a GPU."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
