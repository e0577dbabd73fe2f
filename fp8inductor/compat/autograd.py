"""Lets a compiled backward accumulate into a parameter's ``.grad``, bypassing AccumulateGrad."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd.descriptors import GradAOTOutput, PlainAOTInput
from torch.utils._pytree import tree_map_only

_stand_in: ContextVar[Tensor | None] = ContextVar("stand_in", default=None)


def returns_a_gradient_per_input(graph: fx.Graph) -> bool:
    """Return whether a backward graph's outputs line up with its autograd node's inputs.

    They do not where AOTAutograd has unpacked a tensor subclass, or added outputs of its own.
    """
    results = graph.output_node().meta.get("desc") or ()
    return bool(results) and all(
        x is None or (isinstance(x, GradAOTOutput) and isinstance(x.grad_of, PlainAOTInput))
        for x in results
    )


def accumulation_target(position: int, num_inputs: int) -> Tensor | None:
    """Return the ``.grad`` of an input of the running autograd node, if no hook sees its gradient.

    The input itself need not have been saved: under autocast only its FP8 copy is.
    """
    if (stand_in := _stand_in.get()) is not None:
        return stand_in
    node: Any = torch._C._current_autograd_node()
    needed = getattr(node, "needs_input_grad", ())
    if len(needed) != num_inputs or not needed[position] or torch.is_anomaly_enabled():
        return None
    accumulator = [x for x, _ in node.next_functions if x is not None][sum(needed[:position])]
    weight = getattr(accumulator, "variable", None)
    if weight is None or weight._backward_hooks:
        return None
    grad = weight.grad
    if type(grad) is not Tensor or grad.layout != torch.strided or grad.requires_grad:
        return None
    registrars = (node.register_hook, accumulator.register_prehook, accumulator.register_hook)
    if grad.dtype != weight.dtype or any(map(_has_hooks, registrars)):
        return None
    try:
        return grad if torch._C._will_engine_execute_node(accumulator) else None
    except RuntimeError:  # torch.autograd.grad is to return this gradient
        return None


@contextlib.contextmanager
def accumulating_into(stand_in: Tensor) -> Iterator[None]:
    token = _stand_in.set(stand_in)
    try:
        yield
    finally:
        _stand_in.reset(token)


def _has_hooks(register: Callable[..., Any]) -> bool:
    """Return whether a node has Python hooks, which it shows only in the handle of one more."""
    with register(print) as handle:
        return len(handle.hooks_dict_ref()) > 1


class Zeros(Tensor):
    """A zero gradient without storage, whose accumulation launches no kernel. Unlike None, it still
    triggers post-accumulate hooks. A C++ hook cannot be detected, so reading it is an error.
    """

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, like: Tensor) -> "Zeros":
        return Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    def _materialize(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.add_.Tensor and not isinstance(args[0], cls):
            return args[0]
        if func.overloadpacket not in (torch.ops.aten.add, torch.ops.aten.add_):
            raise RuntimeError(
                f"fp8inductor: a C++ autograd hook ran {func} on a gradient that its GEMM has "
                "already added to .grad. Any Python hook on the weight keeps the two apart: "
                "weight.register_hook(lambda grad: None)"
            )
        args, kwargs = tree_map_only(cls, cls._materialize, (args, kwargs or {}))
        return func(*args, **kwargs)
