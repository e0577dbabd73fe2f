"""Logits that are computed only if someone reads them.

A `LazyLogits` wraps a plain tensor that has its place in the autograd graph, but no values.
Scaling, soft-capping or casting it gives another. Any other use, from Python or from C++, fills all
of a call's plain tensors, and swaps each with its wrapper.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compat import dispatch, dynamo
from ..compat.dispatch import call_as_plain_tensor, tensors_in
from ..core.formats import HIGH_PRECISION

Expression = tuple[Any, ...]
"""("linear", index), ("add", a, b), ("tanh", a), ("to", a, dtype), or ("mul" or "div", a, number).

A number is a string, because dynamo would make a float dynamic once it had seen two.
"""

_QUERIES = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__),
    *(Tensor.is_floating_point, torch.is_floating_point),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "_base")),
    *(getattr(Tensor, name).__get__ for name in ("is_cuda", "is_cpu", "requires_grad")),
}
_EXPORTS = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__reduce_ex__, Tensor.__repr__}
_CASTS = {Tensor.float, Tensor.bfloat16, Tensor.half, Tensor.to, Tensor.contiguous}
_ARITHMETIC = {
    **dict.fromkeys((Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul), "mul"),
    **dict.fromkeys((Tensor.div, Tensor.__truediv__, torch.div), "div"),
    **dict.fromkeys((Tensor.add, Tensor.__add__, torch.add), "add"),
    **dict.fromkeys((Tensor.tanh, torch.tanh), "tanh"),
}
_UNSEEN = (
    "fp8inductor: these logits are computed when they are first read, which cannot happen through "
    "their address. Pass `logits.clone()` instead"
)
_STALE = (
    "fp8inductor: the model changed its head's weight or input in place before it read the logits. "
    "A forward hook on the head makes it compute them at once"
)


def evaluate(expression: Expression, linear: Callable[[int], Tensor]) -> Tensor:
    name = expression[0]
    if name == "linear":
        return linear(expression[1])
    x = evaluate(expression[1], linear)
    if name == "add":
        return x + evaluate(expression[2], linear)
    if name == "tanh":
        return x.tanh()
    return x.to(expression[2]) if name == "to" else getattr(x, name)(float(expression[2]))


def autocast_state(device: torch.device) -> tuple[str, torch.dtype, bool]:
    kind = device.type
    return kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)


def compute(expression: Expression, operands: Sequence[Any], autocast: tuple[Any, ...]) -> Tensor:
    """Return an expression's values. `operands` has each linear's input, weight and bias."""
    kind, dtype, is_enabled = autocast
    precision = torch.autocast(kind, dtype, is_enabled, cache_enabled=False)
    with torch.inference_mode(False), torch.no_grad(), precision:
        return evaluate(expression, lambda at: F.linear(*operands[3 * at : 3 * at + 3]))


class Progress:
    """What autograd's nodes may keep of a `Deferred`. They live as long as the loss does."""

    def __init__(self, autocast: tuple[Any, ...]) -> None:
        self.autocast = autocast
        self.has_loss = self.is_read = self.has_backward = False
        self._is_offloaded = dynamo.has_saved_tensor_hooks()

    def saved_by(self, ctx: Any) -> Sequence[Tensor]:
        """Unread logits need no operands, so those may have changed. An offloader expects each."""
        return ctx.saved_tensors if self.is_read or self._is_offloaded else ()


class Deferred:
    """The linears of one call of a head, which its lazy logits keep alive."""

    def __init__(self, device: torch.device, on_early_read: Callable[[str], None]) -> None:
        self.autocast = autocast_state(device)
        self.progress = Progress(self.autocast)
        self.operands: list[Tensor | None] = []
        """Each linear's input, weight and bias, detached."""
        self._versions: list[int | None] = []
        self._copies: dict[int, Tensor] = {}
        self._members: list[weakref.ref[Tensor]] = []
        self._on_early_read = on_early_read
        self._streams = torch.get_device_module(device)
        self._device, self._stream = device, self._streams.current_stream(device)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        expression = ("linear", len(self.operands) // 3)
        for operand in (x, weight, bias):
            self.operands.append(None if operand is None else operand.detach())
            self._versions.append(None if operand is None else operand._version)
        _, dtype, is_autocast = self.autocast
        shape, dtype = (*x.shape[:-1], len(weight)), dtype if is_autocast else x.dtype
        logits = _Linear.apply(self.progress, shape, dtype, x, weight, bias)
        return self._adopt(logits, expression)

    def step(self, name: str, parents: Sequence[Any], dtype: torch.dtype, *rest: Any) -> Tensor:
        expression = (name, *(x.expression for x in parents), *rest)
        return self._adopt(_Step.apply(self, expression, dtype, *parents), expression)

    def _adopt(self, plain: Tensor, expression: Expression) -> Tensor:
        x = _Wrap.apply(plain)
        vars(x).update(deferred=self, expression=expression, plain=plain)
        self._members.append(weakref.ref(x))
        return x

    def is_unchanged(self) -> bool:
        return all(at in self._copies or self._is_current(at) for at in range(len(self.operands)))

    def _is_current(self, at: int) -> bool:
        return (x := self.operands[at]) is None or x._version == self._versions[at]

    def copy_operands(self) -> None:
        """Keep the logits computable. A fused optimiser or FSDP changes a weight without trace."""
        for at, x in enumerate(self.operands):
            if x is not None and at not in self._copies and self._is_current(at):
                self._copies[at] = x.clone()

    def materialize(self, reader: str) -> None:
        if not self.is_unchanged():
            raise RuntimeError(_STALE)
        operands = [self._copies.get(at, x) for at, x in enumerate(self.operands)]
        members = [x for x in (member() for member in self._members) if x is not None]
        with self._streams.stream(self._stream):  # which owns the copies' memory
            values = [compute(vars(x)["expression"], operands, self.autocast) for x in members]
        self._streams.current_stream(self._device).wait_stream(self._stream)
        for x, data in zip(members, values, strict=True):
            _fill(x, data)
        self.progress.is_read = True
        self.operands, self._copies, self._members = [], {}, []
        if not self.progress.has_backward:
            self._on_early_read(reader)


def _fill(wrapper: Tensor, data: Tensor) -> None:
    plain = vars(wrapper)["plain"]
    vars(wrapper).update(deferred=None, expression=(), plain=data)
    wrapper.data = plain.data = data
    # A Function's input must stay what it is, or autograd would take it for a new output.
    if not dispatch.is_in_function_forward():
        dispatch.swap_tensors(wrapper, plain)  # C++ may still hold the wrapper


class LazyLogits(Tensor):
    deferred: Deferred
    """None once they have been read."""
    expression: Expression
    plain: Tensor

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in([*args, *kwargs.values()])
        if func in _EXPORTS and not is_unread(args[0]):
            return func(args[0].plain, *args[1:], **kwargs)
        if func in _QUERIES or not any(map(is_unread, tensors)):
            return call_as_plain_tensor(func, args, kwargs)
        if func is Tensor.register_hook and _is_fsdps(*args[1:], **kwargs):
            return args[0].plain.register_hook(*args[1:], **kwargs)
        if args and is_unread(args[0]) and torch.is_grad_enabled():
            result = _defer(func, args, kwargs, tensors)
            if result is not None:
                return result
        # A property's getter and setter have no names of their own.
        reader = getattr(getattr(func, "__self__", func), "__name__", "an op")
        _read(tensors, reader)
        return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """TorchScript, extensions and `torch.tensor` come here without `__torch_function__`."""
        _read(tensors_in((args, kwargs)), func.__name__)
        args, kwargs = dispatch.tree_map_only(LazyLogits, lambda x: x.plain, (args, kwargs or {}))
        return func(*args, **kwargs)


# Dynamo's errors under fullgraph=True quote the class's name, and nothing else of ours.
LazyLogits.__name__ = "LazyLogits of fp8inductor. Pass `logits.clone()` instead"


def is_unread(x: Any) -> bool:
    return isinstance(x, LazyLogits) and x.deferred is not None


def _read(tensors: Sequence[Any], reader: str) -> None:
    for x in filter(is_unread, tensors):
        x.deferred.materialize(reader)


def _is_fsdps(hook: Any) -> bool:
    """FSDP2 hooks each output, only to learn when backward starts."""
    return dynamo.is_defined_in(hook, "torch.distributed.fsdp")


def _defer(func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Any]) -> Tensor | None:
    """Return the op's result as lazy logits, or None if it is a read."""
    x, *rest = args
    deferred, name = x.deferred, _ARITHMETIC.get(func)
    if func in _CASTS and len(tensors) == 1:
        empty = torch.empty(0, dtype=x.dtype, device=x.device)
        if (cast := func(empty, *rest, **kwargs)) is empty:
            return x
        if cast.device == x.device and cast.dtype in HIGH_PRECISION and cast.dtype != x.dtype:
            return deferred.step("to", [x], cast.dtype, cast.dtype)
    if kwargs or deferred.progress.has_loss:
        return None
    if name == "tanh":
        return deferred.step(name, [x], x.dtype)
    if name in ("mul", "div") and type(rest[0]) in (int, float):
        return deferred.step(name, [x], x.dtype, repr(rest[0]))
    other = rest[0] if name == "add" else None
    if isinstance(other, LazyLogits) and other.deferred is deferred and other.shape == x.shape:
        return deferred.step("add", [x, other], torch.promote_types(x.dtype, other.dtype))
    return None


def _placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    nan = torch.full((), torch.nan, dtype=dtype, device=device)
    dispatch.forbid_access(nan, _UNSEEN)
    return nan.expand(shape).detach()


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return dispatch.as_subclass(plain.detach(), LazyLogits)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


class _Linear(torch.autograd.Function):
    """A linear whose forward is deferred. It gets no gradient unless its result was read."""

    @staticmethod
    def forward(
        ctx: Any, progress: Progress, shape: Sequence[int], dtype: torch.dtype, *operands: Any
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.progress = progress
        ctx.save_for_backward(*operands[:2])
        return _placeholder(shape, dtype, operands[0].device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.progress.saved_by(ctx)
        if gradient is None:
            return (None,) * 6
        if not ctx.progress.is_read:  # the gradient was computed from the placeholder
            raise RuntimeError(_UNSEEN)
        (x, weight), rows = saved, gradient.flatten(0, -2)
        *_, needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            *(None, None, None),
            gradient @ weight.to(rows.dtype) if needs_input else None,
            rows.t() @ x.flatten(0, -2).to(rows.dtype) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


class _Step(torch.autograd.Function):
    """A pointwise op on lazy logits."""

    @staticmethod
    def forward(
        ctx: Any, deferred: Deferred, expression: Expression, dtype: torch.dtype, *parents: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.expression, ctx.progress, ctx.parents = expression, deferred.progress, len(parents)
        if expression[0] == "tanh":
            ctx.save_for_backward(*deferred.operands)
        return _placeholder(parents[0].shape, dtype, parents[0].device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        name, saved = ctx.expression[0], ctx.progress.saved_by(ctx)
        if gradient is not None and name == "tanh":
            result = compute(ctx.expression, saved, ctx.progress.autocast)
            gradient = torch.ops.aten.tanh_backward(gradient, result)
        elif gradient is not None and name in ("mul", "div"):
            gradient = getattr(gradient, name)(float(ctx.expression[2]))
        return None, None, None, *[gradient] * ctx.parents
