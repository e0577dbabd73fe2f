"""Run a training step, and compare its output and gradients with eager's."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

_MAX_ERROR = 0.2  # for any row or column. FP8 rounding gives about 0.1, under `tensorwise`
_MIN_OUTPUT_ERROR = 0.01  # a closer output was not computed in FP8


class MismatchError(Exception):
    """A check ran, and its result is wrong."""


def options(recipe: str) -> dict[str, Any]:
    """Return options that convert every site and skip the FX graph cache, whatever the env says."""
    given = {"recipe": recipe, "policy": "always", "exclude": [], "mode": "default"}
    return given | {"strict": True, "fp8_all_gather": False, "fx_graph_cache": False}


def mlp(width: int, hidden: int, bias: bool = True) -> nn.Sequential:
    up, down = nn.Linear(width, hidden, bias=bias), nn.Linear(hidden, width, bias=bias)
    return nn.Sequential(up, nn.GELU(), down)


def results(model: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    """Return the output and gradients. DTensors are gathered, so every rank must call this."""
    leaves = {"input": x, **dict(model.named_parameters())}
    found = {"output": y}
    for name, leaf in leaves.items():
        if (grad := leaf.grad) is None:
            raise MismatchError(f"{name} got no gradient")
        found[f"gradient of {name}"] = grad.full_tensor() if isinstance(grad, DTensor) else grad
    return found


def step(
    model: nn.Module, run: Callable[..., Tensor], x: Tensor, grad: Tensor
) -> dict[str, Tensor]:
    x = x.detach().requires_grad_()
    y = run(x)
    y.backward(grad)
    return results(model, x, y)


def fp32_reference(model: nn.Module, x: Tensor, grad: Tensor) -> dict[str, Tensor]:
    """Return eager's results on an fp32 copy of the model, which must have no gradients yet."""
    model = copy.deepcopy(model).float()
    return step(model, model, x.float(), grad.float())


def _error(actual: Tensor, expected: Tensor) -> float:
    """Return the error of the worst row or column. A whole matrix's norm would hide a bad edge."""
    expected = expected.detach().flatten(0, -2) if expected.dim() > 1 else expected
    difference = actual.detach().reshape(expected.shape).float() - expected
    errors = [
        difference.norm(dim=dim).max() / expected.norm(dim=dim).max()
        for dim in range(expected.dim())
    ]
    return torch.stack(errors).max().item()


def worst_error(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], case: str) -> float:
    errors = {name: _error(actual[name], expected[name]) for name in expected}
    for name, error in errors.items():
        if not error <= _MAX_ERROR:
            raise MismatchError(f"{case}: the {name} is off by {error:.1%}, over {_MAX_ERROR:.0%}")
    if errors["output"] < _MIN_OUTPUT_ERROR:
        raise MismatchError(f"{case}: the output shows none of FP8's rounding")
    return max(errors.values())
