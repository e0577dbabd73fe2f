"""Dynamo's private interfaces: its guards, its frames, and how a module is compiled in place."""

import contextlib
import dataclasses
import functools
import sys
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import fx, nn
from torch._dynamo import config, eval_frame

from . import compat

_Function = TypeVar("_Function", bound=Callable[..., Any])


def has_fsdp_weights(graph: fx.GraphModule) -> bool:
    inputs = graph.graph.find_nodes(op="placeholder")
    sources = (getattr(node.meta.get("grapharg"), "source", None) for node in inputs)
    return any(source and source.guard_source.is_fsdp_module() for source in sources)


def untraced(function: _Function) -> _Function:
    """Dynamo will start no graph in this function, but may in those that it calls."""
    eval_frame.skip_code(function.__code__)
    return function


def is_stock(module: nn.Module) -> bool:
    """Dynamo never starts a graph in torch's own `forward`."""
    return type(module).forward.__module__.startswith("torch.nn.")


def in_own_frame(method: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
    """`method` bound to a stock module, as a place for dynamo to start a graph."""
    return types.MethodType(_copy(method, repr(module)), module)


@functools.cache
def _copy(function: Callable[..., Any], kind: str) -> Callable[..., Any]:
    """Each kind of module gets a code object of its own, and with it its own recompile limit."""
    return types.FunctionType(function.__code__.replace(), function.__globals__)


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """What calling a module runs, hooks included, if it is not compiled."""
    return module._call_impl


def replace_call(module: nn.Module, call: Callable[..., Any]) -> None:
    """As ``Module.compile`` does. Dynamo ignores it when inlining, and copies drop it."""
    module._compiled_call_impl = call


@untraced
def caller() -> Any:
    """Inside a function given to `replace_call`, the module that it is called for."""
    return compat.callee(sys._getframe(2))


def tracing_checkpoints() -> Any:
    """Without this, a side effect in a checkpointed function keeps all of it out of the graph."""
    if config.skip_fwd_side_effects_in_bwd_under_checkpoint:
        # A patch would write back the value that `divert_inductor` forces, and so outlast it.
        return contextlib.nullcontext()
    return config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def has_saved_tensor_hooks() -> bool:
    """As inside a checkpoint that is not compiled."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


class DroppedCheckpoints:
    """Watches for dynamo leaving a checkpointed function out of its graphs, for a side effect."""

    def __init__(self) -> None:
        self._count = 0
        self.any_new()

    def any_new(self) -> bool:
        """Since the last call. Dynamo keeps only its messages, which name the remedy."""
        remedy = "skip_fwd_side_effects_in_bwd_under_checkpoint"
        before = self._count
        self._count = sum(n for text, n in compat.untraceable_counts().items() if remedy in text)
        return self._count > before and not getattr(config, remedy)


def multiplied_recompile_limits(factor: int) -> Any:
    return config.patch(
        recompile_limit=config.recompile_limit * factor,
        accumulated_recompile_limit=config.accumulated_recompile_limit * factor,
    )


Compiler = Callable[[fx.GraphModule, Any, Mapping[str, Any]], Any]
"""Given a graph, its example inputs and Inductor's config patches."""

_Inductor = torch._TorchCompileInductorWrapper
_INDUCTORS_INIT, _INDUCTORS_CALL = _Inductor.__init__, _Inductor.__call__


class _Diverted(_Inductor):
    """A ``backend="inductor"`` that was asked for under `divert_inductor`, and stays diverted."""

    compiler: Compiler

    def __call__(self, module: Any, inputs: Any, *, config_patches: Any = None) -> Any:
        return self.compiler(module, inputs, self.config | (config_patches or {}))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Diverted)
            and self.compiler == other.compiler
            and super().__eq__(other)
        )


@dataclasses.dataclass(eq=False)
class _Diversion:
    compiler: Compiler
    has_unguarded_graphs: bool = False


_diversions: list[_Diversion] = []
"""The open ones. The last is in force."""
_patches = contextlib.ExitStack()
_lock = threading.Lock()


def divert_inductor(compiler: Compiler) -> contextlib.ExitStack:
    """Send the graphs of ``backend="inductor"`` to `compiler`, until the result is closed.

    Checkpoints are traced as under `tracing_checkpoints`. Both hold for every thread, and
    diversions may be closed in any order.
    """
    diversion = _Diversion(compiler)
    with _lock:
        if not _diversions:
            # `config.patch` holds for one thread only, in some versions of torch.
            entry = config._config["skip_fwd_side_effects_in_bwd_under_checkpoint"]  # type: ignore[attr-defined]
            _patches.enter_context(mock.patch.object(entry, "env_value_force", True))
            _patches.enter_context(mock.patch.multiple(_Inductor, __init__=_init, __call__=_call))
        _diversions.append(diversion)
    # What was compiled on one side of the switch carries no guard against the other.
    torch.compiler.reset()
    undo = contextlib.ExitStack()
    undo.callback(_close, diversion)
    return undo


def _close(diversion: _Diversion) -> None:
    with _lock:
        _diversions.remove(diversion)
        if not _diversions:
            _patches.close()
    if diversion.has_unguarded_graphs:
        torch.compiler.reset()


def _in_force(backend: Any) -> _Diversion | None:
    with _lock:
        # AOTInductor's wrapper is a subclass.
        return _diversions[-1] if _diversions and type(backend) is _Inductor else None


def _init(self: Any, *args: Any, **kwargs: Any) -> None:
    _INDUCTORS_INIT(self, *args, **kwargs)
    if diversion := _in_force(self):
        self.__class__ = _Diverted
        vars(self)["compiler"] = diversion.compiler


def _call(self: Any, module: Any, inputs: Any, **kwargs: Any) -> Any:
    if not (diversion := _in_force(self)):
        return _INDUCTORS_CALL(self, module, inputs, **kwargs)
    diversion.has_unguarded_graphs = True
    return diversion.compiler(module, inputs, self.config | (kwargs.get("config_patches") or {}))
