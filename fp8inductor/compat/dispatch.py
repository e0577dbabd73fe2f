"""Fake tensors, dispatch modes, pytrees and autograd's sequence numbers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import utils as dynamo_utils
from torch._higher_order_ops.utils import registered_hop_fake_fns
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils._device import DeviceContext
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "TorchDispatchMode",
    "no_dispatch",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
"""What an op on fake tensors raises if its result, or the result's shape, depends on values."""


def tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    if type(tree) in (tuple, list):  # a fast path for ops' arguments: pytree is slow
        return [x for branch in tree for x in tensors_in(branch)]
    if tree is None or isinstance(tree, int | float):
        return []
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def has_transforms() -> bool:
    """Return whether this runs inside one of `torch.func`'s."""
    return torch._C._are_functorch_transforms_active()


def has_dispatch_modes() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def no_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    return torch.utils._python_dispatch._disable_current_modes()


@contextlib.contextmanager
def without_meta_default() -> Iterator[None]:
    """Suspend an enclosing ``with torch.device("meta")``."""
    modes = dynamo_utils.get_torch_function_mode_stack()
    dynamo_utils.set_torch_function_mode_stack(
        [x for x in modes if not (isinstance(x, DeviceContext) and x.device.type == "meta")]
    )
    try:
        yield
    finally:
        dynamo_utils.set_torch_function_mode_stack(modes)


def remove_function_mode(mode: Any) -> None:
    """Unlike the mode's ``__exit__``, this leaves any that were entered after it."""
    modes = dynamo_utils.get_torch_function_mode_stack()
    dynamo_utils.set_torch_function_mode_stack([x for x in modes if x is not mode])


def call_as_plain_tensor(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function without the `__torch_function__` of its arguments' classes."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def as_subclass(x: torch.Tensor, kind: type[torch.Tensor]) -> torch.Tensor:
    """Unlike `Tensor.as_subclass`, this takes a class with a `__torch_dispatch__`."""
    return torch.Tensor._make_subclass(kind, x)


def swap_tensors(a: torch.Tensor, b: torch.Tensor) -> None:
    """Unlike `torch.utils.swap_tensors`, this takes tensors that are in use."""
    a.__class__, b.__class__ = type(b), type(a)
    a.__dict__, b.__dict__ = vars(b), vars(a)
    torch._C._swap_tensor_impl(a, b)


def is_in_function_forward() -> bool:
    """An `autograd.Function` turns off forward-mode gradients, which `no_grad` does not."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def forbid_access(x: torch.Tensor, message: str) -> None:
    """Make any use of this tensor's address raise. Only torch's builds for CUDA can."""
    forbid = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
    if forbid and not torch.autograd._profiler_enabled():  # which takes each input's address
        forbid(x.untyped_storage()._cdata, message)


def is_higher_order(op: Any) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator)


def fake_rule(op: Any) -> Callable[..., Any] | None:
    """Return a higher-order op's fake impl, if torch looks it up by the mode's exact class."""
    if not is_higher_order(op) or op in registered_hop_fake_fns:
        return None
    return op.python_key_table.get(FakeTensorMode)


def last_sequence_nr() -> int:
    """Return the `sequence_nr` of the most recently created autograd node."""
    return torch.autograd._get_sequence_nr() - 1


def current_sequence_nr() -> int | None:
    """Return the `sequence_nr` of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def parse_to_dtype(*args: Any, **kwargs: Any) -> torch.dtype | None:
    """Return the dtype that ``Tensor.to`` would convert to, given these arguments."""
    kwargs.pop("copy", None)
    return torch._C._nn._parse_to(*args, **kwargs)[1]


@contextlib.contextmanager
def fake_mode_of(values: Sequence[Any]) -> Iterator[None]:
    mode = next((v.fake_mode for v in values if isinstance(v, FakeTensor)), V.fake_mode)
    with mode, enable_python_dispatcher():
        yield


def storage_of(tensor: torch.Tensor) -> int:
    return id(tensor._base if tensor._base is not None else tensor)


def shares_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def is_in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.layout == torch.strided


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version
