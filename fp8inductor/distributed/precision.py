"""Reads FSDP2's mixed precision policy."""

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule


def parameter_dtypes(model: nn.Module) -> dict[nn.Module, torch.dtype]:
    """Return the `param_dtype` of each module whose parameters FSDP2 casts as it gathers them."""
    found: dict[nn.Module, torch.dtype | None] = {}
    for module in model.modules():  # an inner policy comes later, and wins
        if isinstance(module, FSDPModule):
            dtype = module._get_fsdp_state()._mp_policy.param_dtype
            found.update(dict.fromkeys(module.modules(), dtype))
    return {module: dtype for module, dtype in found.items() if dtype is not None}
