"""The one wrapper that `prepare` puts around a module's call, and the hooks that it runs."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from ..compat import dynamo, interception


class Call:
    """One call of a region. A hook may replace what it holds: `result` on its way out."""

    __slots__ = ("args", "function", "kwargs", "result")

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.result: Any = None


Hook = Callable[[Call], AbstractContextManager[Any]]
"""Its context is open during the call. Dynamo traces no hook, and none adds a stack frame."""


class Region:
    """Runs `function` inside the hooks' contexts, of which the first is the outermost."""

    def __init__(self, function: Callable[..., Any], module: nn.Module | None = None) -> None:
        self.function, self.module = function, module
        self.hooks: list[Hook] = []
        self.owner: Any = None
        """The `PreparedModel`."""

    def __deepcopy__(self, memo: Any) -> None:
        """Leave a copy plain. Torch sees to that itself, except in a parametrized module."""

    @dynamo.untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Dynamo traces into this function if the module has a hook or a `forward` of its own.
        if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
            plain = self.function if self.module is None else dynamo.plain_call(self.module)
            return plain(*args, **kwargs)
        tracer = dynamo.set_tracer(None)
        try:
            if self.module is not None and interception.is_capturing():
                return dynamo.plain_call(self.module)(*args, **kwargs)
            if dynamo.is_called_for_replica():  # it would run the original's weights
                raise RuntimeError(
                    "fp8inductor: a prepared model cannot run under nn.DataParallel. Start one "
                    "process for each GPU, with torchrun or accelerate launch"
                )
            if self.owner is not None and self.module is self.owner.model:
                self.owner.refresh()
            call = Call(self.function, args, kwargs)
            with contextlib.ExitStack() as stack:
                for hook in self.hooks:
                    stack.enter_context(hook(call))
                try:
                    dynamo.set_tracer(tracer)
                    call.result = call.function(*call.args, **call.kwargs)
                finally:
                    dynamo.set_tracer(None)
            return call.result
        finally:
            dynamo.set_tracer(tracer)
