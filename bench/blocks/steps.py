"""The step of one block, and the memory that it saves for backward."""

import torch
from torch import Tensor, nn

from fp8inductor.inspection.measure import Step, allocated


def training_step(model: nn.Module, x: Tensor, grad: Tensor) -> Step:
    """Forward and backward, with no gradient accumulated."""
    leaves = [x.requires_grad_(), *model.parameters()]
    return lambda: torch.autograd.grad(model(x), leaves, grad)


def held_bytes(model: nn.Module, x: Tensor) -> int:
    """Return the bytes that a forward pass leaves allocated on the GPU, however they are kept.

    That has a block's output in place of its input, which is as large.
    """
    before = allocated()
    _output = model(x)
    return allocated() - before


def saved_bytes(model: nn.Module, x: Tensor) -> int:
    """Return the bytes that one forward pass saves for backward, without the model's own."""
    storages = {}

    def pack(tensor: Tensor) -> Tensor:
        if type(tensor) in (Tensor, nn.Parameter):  # TransformerEngine also saves empty wrappers
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x)
    tensors = (getattr(t, "_local_tensor", t) for t in (*model.parameters(), *model.buffers()))
    own = {t.untyped_storage().data_ptr() for t in tensors}
    return sum(size for address, size in storages.items() if address not in own)
