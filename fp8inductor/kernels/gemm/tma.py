"""What the Triton GEMMs share on the host."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...core.formats import ALIGNMENT

BLOCK_K = 128
"""How much of the contraction one step takes. Promoted accumulation adds up the steps in fp32."""


def describe(x: Tensor, *block: int, size_k: int = BLOCK_K) -> Any:
    """For TMA, which reads zeros beyond the tensor's edges and writes nothing there."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    offsets = (x.data_ptr(), *(stride * x.itemsize for stride in x.stride()[:-1]))
    if x.stride(-1) != 1 or any(offset % ALIGNMENT for offset in offsets):
        x = x.clone(memory_format=torch.contiguous_format)
    return TensorDescriptor.from_tensor(x, [*block, size_k])


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
