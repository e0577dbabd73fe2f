"""Every patch of torch, each with its reason. All but two end with their scope."""

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch._dynamo.variables import ConstantVariable, GetAttrVariable
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, decomposition
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import proxy_tensor
from torch.nn.attention import flex_attention

from . import dispatch, dynamo

aten = torch.ops.aten
_PYTHON_KEY = torch._C.DispatchKey.Python


@contextlib.contextmanager
def keep_gemms(keep: Callable[[Mapping[str, Any]], bool]) -> Iterator[None]:
    """Stop Inductor from decomposing skinny GEMMs into reductions, which it does ahead of any pass.

    `keep` is given the metadata of the forward node being traced. A backward GEMM has none yet, and
    is known by its autograd node. The tables are patched in place, because passing our own to
    `compile_fx` turns the caches off on torch 2.13.
    """
    kept: set[int | None] = set()

    def is_kept() -> bool:
        if not keep(fx.traceback.get_current_meta()):
            return dispatch.current_sequence_nr() in kept
        kept.add(dispatch.last_sequence_nr())
        return True

    def unless_kept(decompose: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (NotImplemented if is_kept() else decompose(*args, **kwargs))

    gemms = {aten.mm.default, aten.addmm.default, aten.bmm.default}
    tables: list[Any] = [decomposition.decompositions, decomposition.fast_random_decomps()]
    with contextlib.ExitStack() as stack:
        for table in tables:
            originals = {gemm: table[gemm] for gemm in gemms if gemm in table}
            stack.callback(table.update, originals)
            table.update({gemm: unless_kept(original) for gemm, original in originals.items()})
        yield


def keep_symbols_sources() -> contextlib.AbstractContextManager[Any]:
    """Stop a size from being traced to itself, which ends in a RecursionError (pytorch#152954).

    The tracer finds a size that it has not seen, such as one in a DTensor's spec, by its symbol.
    An op that simplifies to that symbol, as ``max(s0, 1)`` does, would become the symbol's source.
    """
    register = proxy_tensor._sym_register

    def keeping(tracer: Any, *args: Any) -> None:
        sources = dict(tracer.sympy_expr_tracker)
        register(tracer, *args)
        tracer.sympy_expr_tracker.update(sources)

    return mock.patch.object(proxy_tensor, "_sym_register", keeping)


@contextlib.contextmanager
def stop_before_codegen(receive: Callable[[fx.GraphModule, str], None]) -> Iterator[None]:
    """Run Inductor's graph passes, and hand over each result instead of generating code.

    `receive` is also told which graph it is: "forward", "backward" or "inference".
    """
    from torch._inductor.fx_passes.post_grad import view_to_reshape

    def stop(
        module: fx.GraphModule,
        inputs: Any,
        is_inference: bool = False,
        is_backward: bool = False,
        **_: Any,
    ) -> Any:
        view_to_reshape(module)
        with V.set_fake_mode(compile_fx.fake_tensor_prop(module, inputs)):
            compile_fx._recursive_post_grad_passes(module, is_inference)
        receive(module, "inference" if is_inference else "backward" if is_backward else "forward")
        # What generated code returns is never a view to autograd.
        return make_boxed_func(lambda *args: [*map(_without_base, module(*args))])

    stopping = functools.partial(compile_fx.compile_fx, inner_compile=stop)
    with (
        mock.patch.multiple(compile_fx, compile_fx=stopping, compile_fx_inner=stop),
        torch._functorch.config.patch(
            enable_autograd_cache=False, force_non_lazy_backward_lowering=True
        ),
    ):
        yield


def _without_base(x: Any) -> Any:
    return x.detach() if isinstance(x, torch.Tensor) and x._base is not None else x


@contextlib.contextmanager
def configure_dynamo_for_blocks(count: int) -> Iterator[None]:
    """Multiply the recompile limits by `count`, and trace checkpoints.

    Otherwise a side effect in a checkpointed function keeps all of it out of the graph. This runs
    for each call of a block, for which `config.patch` is too slow.
    """
    if dynamo.has_saved_tensor_hooks():
        _keep_graphs_in_order()
    config = torch._dynamo.config
    limits = config.recompile_limit, config.accumulated_recompile_limit
    flags = config.skip_fwd_side_effects_in_bwd_under_checkpoint, config.skip_nnmodule_hook_guards
    undo = _patcher(*limits, *flags)()  # changes no value, so an interrupt here does no harm
    try:
        # Hooks are guarded also in a frame that sends no graph to the backend.
        _patcher(limits[0] * count, limits[1] * count, True, False)()
        yield
    finally:
        undo()


def _keep_graphs_in_order() -> None:
    """Make a checkpoint recompute with its forward pass's graph (pytorch#166926).

    Dynamo tries its newest graph first, and the one for a later block, with its hooks or dynamic
    sizes, may fit an earlier block too. Torch cannot say whether this was set, so it stays set.
    """
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


@functools.cache
def _patcher(
    limit: int, accumulated_limit: int, traces_checkpoints: bool, skips_hook_guards: bool
) -> Callable[[], Callable[[], None]]:
    return torch._dynamo.config._make_closure_patcher(
        recompile_limit=limit,
        accumulated_recompile_limit=accumulated_limit,
        skip_fwd_side_effects_in_bwd_under_checkpoint=traces_checkpoints,
        skip_nnmodule_hook_guards=skips_hook_guards,
    )


Compiler = Callable[[fx.GraphModule, Any, Mapping[str, Any]], Any]
"""Takes a graph, its example inputs and Inductor's config patches."""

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
"""The open diversions, of which the last is in force."""

_patches = contextlib.ExitStack()
_lock = threading.Lock()


def divert_inductor(compiler: Compiler) -> contextlib.ExitStack:
    """Send the graphs of ``backend="inductor"`` to `compiler`, until the result is closed.

    Checkpoints are traced as under `configure_dynamo_for_blocks`. Both hold for every thread,
    and diversions may be closed in any order.
    """
    diversion = _Diversion(compiler)
    with _lock:
        if not _diversions:
            # `config.patch` holds for one thread only, in some versions of torch.
            entry = torch._dynamo.config._config["skip_fwd_side_effects_in_bwd_under_checkpoint"]  # type: ignore[attr-defined]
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


def trace_parameter_types() -> None:
    """Let dynamo trace ``type(weight).__module__.startswith``, which torch 2.13's cannot.

    PEFT asks that of a base weight, in a loop over its adapters. A break in a loop makes dynamo
    give up the whole function, and with it the call of the base linear.

    Torch has no hook that runs for a backend before dynamo traces. So the patch stays in place, and
    acts only in frames that are traced for one of our backends.
    """
    original = GetAttrVariable.call_method

    def call_method(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        is_match = self.name == "__module__" and getattr(self.obj, "value", None) is nn.Parameter
        if is_match and (_diversions or dynamo.is_tracing_for(tx, "fp8inductor.")):
            return ConstantVariable.create(nn.Parameter.__module__).call_method(tx, *args, **kwargs)
        return original(self, tx, *args, **kwargs)

    GetAttrVariable.call_method = call_method  # type: ignore[method-assign]


def observe_data(
    kind: type, observer: Callable[[torch.Tensor], None]
) -> contextlib.AbstractContextManager[Any]:
    """Report each use of ``.data`` on this class of parameters. No result changes.

    A write through it, which is how PEFT merges an adapter, moves no version counter.
    """
    original: Any = kind.data  # type: ignore[attr-defined]

    @dynamo.untraced
    def read(self: torch.Tensor) -> torch.Tensor:
        # On a graph's first call, AOTAutograd reads it to check the ops' aliasing.
        if sys._getframe(1).f_globals is not vars(runtime_wrappers):
            observe(self)
        return original.__get__(self)

    @dynamo.untraced
    def write(self: torch.Tensor, value: torch.Tensor) -> None:
        observe(self)
        original.__set__(self, value)

    observe = torch.compiler.disable(observer)
    return mock.patch.object(kind, "data", property(read, write))


def without_inductor() -> contextlib.AbstractContextManager[Any]:
    """Run the graphs that are given to Inductor as they are, so that FakeTensors can pass."""
    return mock.patch.object(compile_fx, "compile_fx", lambda module, *_, **__: module.forward)


def flex_attention_anywhere() -> contextlib.AbstractContextManager[Any]:
    """Let FlexAttention be traced with gradients on a CPU, where it has no backward kernel."""
    return mock.patch.object(flex_attention, "_validate_device", lambda *_: None)


def reading_fakes(
    mode: dispatch.FakeTensorMode, read: Callable[[torch.Tensor], Any]
) -> contextlib.AbstractContextManager[Any]:
    """Call `read` where ``torch.tensor([x])`` would read a fake scalar's memory, past `mode`."""

    def conversion(name: str, kind: type) -> Callable[[FakeTensor], Any]:
        def convert(x: FakeTensor) -> Any:
            is_bypassed = torch._C._dispatch_tls_is_dispatch_key_excluded(_PYTHON_KEY)
            if is_bypassed and x.fake_mode is mode:
                return kind(read(x))
            return getattr(torch.Tensor, name)(x)

        return torch.compiler.disable(convert)

    kinds = {"__index__": int, "__int__": int, "__float__": float}
    methods: dict[str, Any] = {name: conversion(name, kind) for name, kind in kinds.items()}
    return mock.patch.multiple(FakeTensor, **methods)
