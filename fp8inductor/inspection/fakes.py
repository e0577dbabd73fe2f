"""Copies of models on fake tensors, which have shapes but no memory and no values."""

import copy
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..compat import dispatch, distributed
from ..compat.dispatch import no_dispatch, tree_map_only

T = TypeVar("T")

_MAX_GUESSES = 20_000


class CannotInspectError(ValueError):
    """The model is fine to run, but not to be inspected."""


class FakeMode(dispatch.FakeTensorMode):
    """Answers an op that needs values, such as ``.item()``, as if its inputs were all ones."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.guesses = 0

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if rule := dispatch.fake_rule(func):
            return rule(self, *args, **(kwargs or {}))
        try:
            return super().dispatch(func, types, args, kwargs)
        except dispatch.NEEDS_VALUES:
            self.guesses += 1
        if self.guesses > _MAX_GUESSES:
            raise CannotInspectError(
                "fp8inductor: the model keeps reading tensors' values, which fake tensors lack. "
                "Use fp8inductor.capture() around a real run"
            )
        device = next(x.device for x in args if isinstance(x, Tensor))

        def ones(x: Tensor) -> Tensor:
            return torch.ones((), dtype=x.dtype).expand(x.shape)

        with no_dispatch():
            real_args, real_kwargs = tree_map_only(Tensor, ones, (args, kwargs or {}))
            result = func(*real_args, **real_kwargs)
        with self:
            return tree_map_only(
                Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device=device), result
            )


def fake_copy(model: nn.Module, extras: T, mode: FakeMode) -> tuple[nn.Module, T]:
    """The originals are neither changed nor read. Meta tensors land on the CPU."""
    memo: dict[int, Any] = {id(x): _fake(x, mode) for x in (*model.parameters(), *model.buffers())}
    shared = (dist.ProcessGroup, dist.DeviceMesh) if dist.is_available() else ()
    for module in model.modules():
        memo |= {id(x): x for x in vars(module).values() if isinstance(x, shared)}
    try:
        with _FakingCopies(mode):
            return copy.deepcopy((model, extras), memo)
    except (TypeError, AssertionError, RuntimeError) as error:
        raise CannotInspectError(
            f"fp8inductor: cannot copy the model and its inputs ({error}). "
            "Use fp8inductor.capture() around a real run"
        ) from error


class _FakingCopies(TorchFunctionMode):
    def __init__(self, mode: FakeMode) -> None:
        super().__init__()
        self.mode = mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return _fake(args[0], self.mode)
        return func(*args, **(kwargs or {}))


def _fake(x: Tensor, mode: FakeMode) -> Tensor:
    if nn.parameter.is_lazy(x):
        raise CannotInspectError("fp8inductor: the model has lazy parameters: run it once first")
    local = distributed.local_tensor(x)
    if local.layout != torch.strided:
        return mode.from_tensor(x, static_shapes=True)
    device = "cpu" if local.is_meta else local.device
    with mode, torch.inference_mode(False):
        fake = torch.empty_strided(local.shape, local.stride(), dtype=local.dtype, device=device)
        if local is not x:
            fake = distributed.with_local_tensor(x, fake)
        if isinstance(x, nn.Parameter):
            return nn.Parameter(fake, x.requires_grad)
        return fake.requires_grad_(x.requires_grad)
