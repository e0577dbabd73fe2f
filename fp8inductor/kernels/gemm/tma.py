"""What the Triton GEMMs share on the host."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...core.formats import ALIGNMENT

BLOCK_K = 128
"""How much of the contraction one step takes."""


def describe(x: Tensor, *block: int, size_k: int = BLOCK_K) -> Any:
    """For TMA, which reads zeros beyond the tensor's edges and writes nothing there."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    if not can_address(x):
        x = x.clone(memory_format=torch.contiguous_format)
    return TensorDescriptor.from_tensor(x, [*block, size_k])


def can_address(x: Tensor) -> bool:
    offsets = (x.data_ptr(), *(stride * x.itemsize for stride in x.stride()[:-1]))
    return x.stride(-1) == 1 and not any(offset % ALIGNMENT for offset in offsets)


def new_result(like: Tensor, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Its rows are padded, if TMA could not address them otherwise."""
    padding = -shape[-1] % (ALIGNMENT // dtype.itemsize)
    return like.new_empty((*shape[:-1], shape[-1] + padding), dtype=dtype)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
