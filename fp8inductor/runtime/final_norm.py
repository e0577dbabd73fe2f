"""Compiles the norm that follows the blocks, if it is written in Python as the blocks' norms are.

In eager it takes twenty passes over the hidden states, half of them in fp32.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import dispatch, dynamo
from .compiling import own_forward, plain_inductor
from .prepared import PreparedModel
from .region import Call

_MIN_ELEMENTS = 1 << 22
"""On fewer, calling a graph takes as long as it saves."""


def install(prepared: PreparedModel) -> None:
    inside = {x for block in prepared.blocks for x in block.modules()}
    kinds = {type(x) for x in inside if _is_norm(x)}
    for norm in (x for x in prepared.names if x not in inside and type(x) in kinds):
        compiled = torch.compile(own_forward(norm), backend=plain_inductor)
        prepared.add_hook(norm, functools.partial(_in_norm, norm, compiled))


def _is_norm(module: nn.Module) -> bool:
    """torch's own norms have fused kernels."""
    ranks = {x.dim() for x in module.parameters()}
    return ranks == {1} and not (dynamo.is_stock(module) or any(module.children()))


def _in_norm(
    norm: nn.Module, compiled: Callable[..., Any], call: Call
) -> contextlib.AbstractContextManager[None]:
    """Also without gradients, so that a trainer's reference model rounds as its policy does."""
    x = call.args[0] if len(call.args) == 1 and not call.kwargs else None
    if type(x) is Tensor and not x.is_nested and x.numel() >= _MIN_ELEMENTS:
        is_watched = dynamo.has_hooks(norm) or "forward" in vars(norm)
        if not (is_watched or dynamo.is_in_checkpoint() or dispatch.has_transforms()):
            # The graph saves its input, which the caller may edit: eager saves a copy in fp32.
            call.function, call.args = compiled, (x.clone() if torch.is_grad_enabled() else x,)
    return contextlib.nullcontext()
