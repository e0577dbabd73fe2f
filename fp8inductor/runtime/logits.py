"""Traces a head's logits through the model's eager code, on their way to its loss.

That code runs as it is, on real tensors. The steps are only written down, so that a compiled loss
can start from the logits as the head wrote them, and take the steps again in its own kernels.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..compat import dispatch, dynamo
from ..compat.dispatch import tensors_in

_VIEWS = ("view", "reshape", "flatten", "transpose", "permute", "contiguous", "__getitem__")
_ARITHMETIC = ("float", "to", "mul", "div", "tanh")
_STEPS = {getattr(Tensor, name): name for name in _VIEWS + _ARITHMETIC} | {
    getattr(torch, name): name for name in ("reshape", "flatten", "transpose", "mul", "div", "tanh")
}
_QUERIES = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.__len__),
    *(Tensor.is_contiguous, Tensor.is_floating_point),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "_version")),
    *(getattr(Tensor, name).__get__ for name in ("is_cuda", "is_cpu", "requires_grad")),
}

_DATA = Tensor.data.__get__  # type: ignore[attr-defined]

Step = tuple[str, tuple[Any, ...], dict[str, Any]]
"""A method of Tensor, and its arguments. None of them is a tensor."""


class Path(NamedTuple):
    start: Tensor
    values: Tensor
    """`start`, detached."""
    start_version: int
    steps: tuple[Step, ...]
    version: int


def replay(x: Tensor, steps: tuple[Step, ...]) -> Tensor:
    for name, args, kwargs in steps:
        x = getattr(x, name)(*args, **kwargs)
    return x


class Bypassed:
    """Logits that the loss's gradient goes around."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        # A hook outlives its tensor, but stays in the dict that a first hook has made.
        self._tensors, self._hooks = [], []
        for x in tensors:
            with x.register_hook(print) as handle:
                self._hooks.append(handle.hooks_dict_ref())
            self._tensors.append(weakref.ref(x))

    def are_watched(self) -> bool:
        alive = (x() for x in self._tensors)
        return any(self._hooks) or any(x is not None and x.retains_grad for x in alive)


class LogitsTracer(TorchFunctionMode):
    """Records ops on the logits. A use that may mutate or hook them ends every path."""

    def __init__(self, cross_entropy: Callable[..., Tensor] | None) -> None:
        super().__init__()
        self._cross_entropy = cross_entropy
        self._paths = WeakIdKeyDictionary()
        self._aliases = WeakIdKeyDictionary()
        """Tensors outside any path that share memory with one on a path."""
        self._from_head = False

    def trace(self, logits: Tensor, *, from_head: bool) -> None:
        """Start a path. Unless `from_head`, it keeps only the steps since the upcast."""
        self._from_head = from_head
        self._paths[logits] = Path(logits, logits.detach(), logits._version, (), logits._version)

    def forget(self) -> None:
        self._paths.clear()
        self._aliases.clear()

    def bypassed(self) -> Bypassed:
        """Return every tensor on a path. This counts as a use of them, so it ends the paths."""
        return Bypassed(list(self._paths))

    def path_to(self, x: Tensor) -> Path | None:
        path = self._paths.get(x)
        if path and (path.start._version, x._version) == (path.start_version, path.version):
            return path
        return None

    @dynamo.untraced
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func is F.cross_entropy and self._cross_entropy and set(types) <= {Tensor}:
            return self._cross_entropy(*args, **kwargs)
        result = func(*args, **kwargs)
        if func not in _QUERIES:
            self._note(func, args, kwargs, result)
        return result

    @torch.compiler.disable
    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        tensors = tensors_in([*args, *kwargs.values()])
        if not any(x in self._paths or x in self._aliases for x in tensors):
            return
        is_step = func in _STEPS and len(tensors) == 1 and args and args[0] is tensors[0]
        # Grad mode is off inside an autograd.Function, whose backward a path must not bypass.
        path = self.path_to(args[0]) if is_step and torch.is_grad_enabled() else None
        if path is None or type(result) is not Tensor or not result.requires_grad:
            self._note_other_use(func, tensors, result)
        elif self._from_head or result.itemsize > path.start.itemsize:
            steps = (*path.steps, (_STEPS[func], args[1:], kwargs))
            self._paths[result] = path._replace(steps=steps, version=result._version)
        else:
            self.trace(result, from_head=False)

    def _note_other_use(self, func: Any, inputs: list[Tensor], result: Any) -> None:
        """End the paths unless the op is a read. A write shows in the version counter."""
        results = list(result) if isinstance(result, tuple) else [result]
        returns_tensors = all(type(x) is Tensor for x in results) and bool(results)
        # `.data` has a version counter of its own, and an in-place op may only set a flag.
        if not returns_tensors or func == _DATA or any(x is y for x in results for y in inputs):
            self.forget()
            return
        for x in results:
            if any(dispatch.shares_storage(x, y) for y in inputs):
                self._aliases[x] = None
