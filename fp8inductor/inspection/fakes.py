"""Copy a model onto FakeTensors, which have shapes but no storage and no values."""

import copy
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..compat import dispatch, distributed
from ..compat.dispatch import tensors_in, tree_map_only
from ..storage.tensor import FrozenWeight
from .known_values import KnownValues

T = TypeVar("T")

_MAX_GUESSES = 20_000


class CannotInspectError(ValueError):
    """The model can run, but cannot be inspected."""


class FakeMode(dispatch.FakeTensorMode):
    """A FakeTensorMode that runs data-dependent ops, with ones in place of unknown values."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.guesses = 0
        self.values = KnownValues()
        self._is_inside_op = False

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if rule := dispatch.fake_rule(func):
            return rule(self, *args, **kwargs)
        if self._is_inside_op:  # a decomposition, whose mutations must not be applied twice
            return super().dispatch(func, types, args, kwargs)
        self._is_inside_op = True
        try:
            result = self._fake_result(func, types, args, kwargs)
        finally:
            self._is_inside_op = False
        if result is not NotImplemented:
            self.values.propagate(func, args, kwargs, result)
        return result

    def item(self, x: Tensor) -> Any:
        self.guesses += not self.values.knows(x)
        return self.values.run(Tensor.item, (x,), {})

    def _fake_result(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func is torch.ops.aten._grouped_mm.default and args[0].dtype != torch.bfloat16:
            # In torch 2.11 and 2.13 its meta kernel takes only bf16. Eager takes fp32 and fp16 too.
            with self:
                factors = [x.bfloat16() for x in args[:2]]
                return func(*factors, *args[2:], **kwargs).to(args[0].dtype)
        try:
            return super().dispatch(func, types, args, kwargs)
        except dispatch.NEEDS_VALUES:
            self.guesses += not self.values.knows(args)
        if self.guesses > _MAX_GUESSES:
            raise CannotInspectError(
                "fp8inductor: the model keeps reading tensors' values, which fake tensors lack. "
                "Use fp8inductor.capture() around a real run"
            )
        device = tensors_in(args)[0].device
        result = self.values.run(func, args, kwargs)
        with self:
            return tree_map_only(
                Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device=device), result
            )


def fake_copy(model: nn.Module, extras: T, mode: FakeMode) -> tuple[nn.Module, T]:
    """Deep-copy onto FakeTensors. Small integer tensors keep their values, and meta becomes CPU."""
    memo: dict[int, Any] = {id(x): _fake(x, mode) for x in (*model.parameters(), *model.buffers())}
    shared = (dist.ProcessGroup, dist.DeviceMesh) if dist.is_available() else ()
    for module in model.modules():
        memo |= {id(x): x for x in vars(module).values() if isinstance(x, shared)}
    try:
        with _FakeCopyMode(mode):
            return copy.deepcopy((model, extras), memo)
    except (TypeError, AssertionError, RuntimeError) as error:
        raise CannotInspectError(
            f"fp8inductor: cannot copy the model and its inputs ({error}). "
            "Use fp8inductor.capture() around a real run"
        ) from error


class _FakeCopyMode(TorchFunctionMode):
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
    if isinstance(x, FrozenWeight):
        frozen = FrozenWeight(_fake(x._data, mode), _fake(x._scale, mode), x.fp8_layout, x.dtype)
        return nn.Parameter(frozen, x.requires_grad)
    if type(x).__name__ == "Float8Tensor":  # torchao's
        return mode.from_tensor(x, static_shapes=True)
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
        fake.requires_grad_(x.requires_grad)
    if type(x) is Tensor and not x.is_floating_point():
        mode.values.remember(fake, x)
    return fake
