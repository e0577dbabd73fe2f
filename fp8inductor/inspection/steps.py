"""Run real training steps of an arbitrary model."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import distributed, dynamo
from ..compat.dispatch import tensors_in
from ..storage.freezing import is_in_fp8
from .explain import Example
from .fakes import CannotInspectError

ALL_EXCLUDED = {"exclude": ["*"], "strict": False}
"""Under these options the backend is plain Inductor."""


def check_is_real(example: Example) -> None:
    tensors = [*example.model.parameters(), *tensors_in(example[1:])]
    if any(x.is_meta or distributed.local_tensor(x) is not x for x in tensors):
        raise CannotInspectError(
            "fp8inductor: this needs whole, real weights and inputs, not meta or sharded ones"
        )


def sharing_parameters(example: Example) -> nn.Module:
    """Return a copy of the model that shares its parameters, and can be compiled in place."""
    model = dynamo.original_module(example.model)
    try:
        return copy.deepcopy(model, shared_parameters(model))
    except (TypeError, RuntimeError) as error:
        raise CannotInspectError(f"fp8inductor: cannot copy the model ({error})") from error


def shared_parameters(model: nn.Module) -> dict[int, Tensor]:
    """Return a memo for `deepcopy`. A frozen weight shares only its memory, as `prepare` may swap
    its contents for FP8 ones.
    """
    return {
        id(x): x if x.requires_grad or type(x) is not nn.Parameter else nn.Parameter(x, False)
        for x in model.parameters()
    }


def unused_bytes(original: nn.Module, prepared: nn.Module) -> int:
    """Return the size of the original's weights that its copy has replaced by FP8 ones."""
    sizes = [
        sum(x.nbytes for x in model.parameters() if is_in_fp8(x)) for model in (prepared, original)
    ]
    return sizes[0] - sizes[1]


def leaves(example: Example) -> list[Tensor]:
    """Return the parameters and inputs that accumulate a gradient."""
    tensors = [*example.model.parameters(), *tensors_in(example[1:])]
    return [x for x in dict.fromkeys(tensors) if x.requires_grad and x.is_leaf]


def zero_grads(tensors: list[Tensor]) -> None:
    for x in tensors:
        x.grad = None


def in_16_bits(model: nn.Module) -> torch.autocast:
    """Return a bf16 autocast, enabled if most of the model's parameters are fp32."""
    parameters = list(model.parameters())
    excess = sum(x.numel() * (1 if x.dtype == torch.float32 else -1) for x in parameters)
    device = parameters[0].device.type if parameters else "cpu"
    return torch.autocast(device, torch.bfloat16, enabled=excess > 0)


def named(output: Any, name: str) -> Tensor | None:
    found = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
    return found if isinstance(found, Tensor) else None


def loss_of(output: Any) -> Tensor | None:
    """Return the output named ``loss``, or else the first scalar one that requires grad."""
    loss = named(output, "loss")
    scalars = (x for x in tensors_in(output) if x.requires_grad and x.dim() == 0)
    return next(scalars, None) if loss is None else loss


class Backward:
    """Backpropagate the loss. Without one, outputs get the same random gradients in every call."""

    def __init__(self) -> None:
        self.noise: list[Tensor] = []

    def __call__(self, output: Any) -> None:
        results = [x for x in tensors_in(output) if x.requires_grad]
        if (loss := loss_of(output)) is not None and loss.requires_grad:
            loss.sum().backward()
        elif results:
            if [x.shape for x in self.noise] != [x.shape for x in results]:
                generator = torch.Generator().manual_seed(0)
                self.noise = [torch.randn(x.shape, generator=generator).to(x) for x in results]
            torch.autograd.backward(results, self.noise)
