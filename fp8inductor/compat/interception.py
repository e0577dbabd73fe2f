"""Sees a script's calls of modules and of ``torch.compile``, for `fp8inductor run` alone.

A global forward hook would run too late to replace a call, and would be traced into every graph.
This file imports nothing of dynamo's, which takes seconds.
"""

import functools
import importlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

_set_tracer = torch._C._dynamo.eval_frame.set_eval_frame

settled: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The modules whose calls are no longer reported."""


def install(start: Callable[[], Callable[[nn.Module], None]]) -> None:
    """Call `start` at the first compile, or the first call of a module with parameters.

    It returns what to run before each call of a module that is not settled. That may give the
    module a `_compiled_call_impl` of its own, which then takes this call.
    """
    compile = torch.compile

    @functools.cache
    def started() -> Callable[[nn.Module], None]:
        torch.compile = compile
        before_call = start()
        importlib.import_module("torch._dynamo.eval_frame").skip_code(call.__code__)
        return before_call

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._call_impl(*args, **kwargs)
        tracer = _set_tracer(None)  # a graph break may have led here
        try:
            # A transform in a data loader has no parameters.
            if self not in settled and any(True for _ in self.parameters()) and not is_capturing():
                started()(self)
        finally:
            _set_tracer(tracer)
        return (vars(self).get("_compiled_call_impl") or self._call_impl)(*args, **kwargs)

    @functools.wraps(compile)
    def start_and_compile(*args: Any, **kwargs: Any) -> Any:
        started()
        return compile(*args, **kwargs)

    nn.Module._compiled_call_impl, torch.compile = call, start_and_compile
    torch.jit._recursive.ignored_attributes.append(
        "_compiled_call_impl"
    )  # the script cannot unprepare


def is_installed() -> bool:
    return nn.Module._compiled_call_impl is not None


def is_capturing() -> bool:
    """Return whether ``torch.export``, ``torch.jit.trace`` or FX wants to see the plain model."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing() or is_fx_symbolic_tracing()


def bypass_compile(wrapper: nn.Module, inner: nn.Module) -> None:
    """Make ``torch.compile``'s wrapper call its module as it is."""
    vars(wrapper)["forward"] = inner.__call__
