"""Dynamo's frames and graph breaks, and how a module is compiled in place."""

import copy
import functools
import inspect
import operator
import re
import sys
import types
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import fx, nn
from torch._dynamo import config, eval_frame
from torch._dynamo import utils as dynamo_utils
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable
from torch.nn.parallel import DistributedDataParallel


def graph_breaks() -> list[Any]:
    """Return the graph breaks since dynamo's last reset, each with a reason and a user_stack."""
    return list(dynamo_utils.graph_break_reasons)


def untraceable_counts() -> Counter[str]:
    """Count each graph-break message, also those of the frames that dynamo skipped whole."""
    return dynamo_utils.counters["graph_break"] + dynamo_utils.counters["unimplemented"]


def given_up_frames() -> list[Any]:
    """Return the recent compiles that failed at a known line of the traced code."""
    return [x for x in dynamo_utils.get_compilation_metrics() if x.fail_user_frame_filename]


_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__


def original_module(module: nn.Module) -> nn.Module:
    """Return the module inside an OptimizedModule, or any other module as it is."""
    return getattr(module, "_orig_mod", module)


def callee(frame: FrameType) -> Any:
    """Return the module or compiled function that this frame of torch's is calling, or None."""
    if frame.f_code is _MODULE_CALL:
        return original_module(frame.f_locals["self"])
    if frame.f_code.co_name == "compile_wrapper" and "fn" in frame.f_code.co_freevars:
        function = frame.f_locals["fn"]
        return getattr(function, "__self__", function)
    return None


_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """Make dynamo skip this function's frame, though not the frames that it calls."""
    eval_frame.skip_code(function.__code__)
    return function


def is_stock(module: nn.Module) -> bool:
    """Return whether `forward` is one of torch.nn's, in which dynamo never starts a graph."""
    return type(module).forward.__module__.startswith("torch.nn.")


def in_own_frame(method: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
    """Bind `method` to a module, to give dynamo a frame that it will compile."""
    return types.MethodType(with_own_code(method, repr(module)), module)


def is_in_own_frame(bound: Any, method: Callable[..., Any]) -> bool:
    """Return whether `in_own_frame` made `bound` of `method`."""
    return getattr(getattr(bound, "__func__", None), "__code__", None) == method.__code__


@functools.cache
def with_own_code(function: Callable[..., Any], kind: str) -> Callable[..., Any]:
    """Give each kind of caller its own code object, and with it its own recompile limit."""
    return types.FunctionType(function.__code__.replace(), function.__globals__)


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """Return what calling a module runs, hooks included, if it is not compiled."""
    return module._call_impl


def replace_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    """Do what ``Module.compile`` does. Copies drop it, and dynamo ignores it in a plain module."""
    if call is None:
        vars(module).pop("_compiled_call_impl", None)
    else:
        module._compiled_call_impl = call


def replaced_call(module: nn.Module) -> Callable[..., Any] | None:
    return module._compiled_call_impl


set_tracer = torch._C._dynamo.eval_frame.set_eval_frame
"""Sets the callback that dynamo runs for new frames, and returns the last. None turns it off."""


@untraced
def is_called_for_replica() -> bool:
    """Return whether the calling `replace_call` function runs for a DataParallel replica."""
    frame = sys._getframe(2)
    return frame.f_code is _MODULE_CALL and "_is_replica" in vars(frame.f_locals["self"])


def has_hooks(module: nn.Module) -> bool:
    """Return whether calling a module does more than its class's `forward`."""
    return bool(hooks_of(module)) or has_global_hooks()


def has_hooks_besides_fsdps(module: nn.Module) -> bool:
    """Return what `has_hooks` does, but for the hooks with which FSDP2 gathers the weights."""
    is_changed = module._backward_hooks or module._backward_pre_hooks or "forward" in vars(module)
    return bool(is_changed) or not has_only_hooks_of(module, ("torch.distributed.fsdp",))


@untraced
def is_defined_in(function: Any, packages: str | tuple[str, ...]) -> bool:
    return str(getattr(function, "__module__", None)).startswith(packages)


@untraced
def has_only_hooks_of(module: nn.Module, packages: tuple[str, ...]) -> bool:
    """Return whether each of a module's forward hooks is defined in one of these packages."""
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if not is_defined_in(hook, packages):
            return False
    return not nn.modules.module._has_any_global_hook()


def hooks_of(module: nn.Module) -> list[Any]:
    """Return what runs in a module's call besides its class's `forward`, global hooks aside."""
    found = vars(module)
    hooks = [x for kind in _HOOKS if found[kind] for x in found[kind].values()]
    return [*hooks, found["forward"]] if "forward" in found else hooks


def walk(root: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """Return all modules, and those that have `hooks_of`. It is fast enough for every step."""
    found: list[Any] = [root]
    hooked, get_hooks = [], operator.itemgetter(*_HOOKS)
    for module in found:
        attributes = module.__dict__
        if "forward" in attributes or any(get_hooks(attributes)):
            hooked.append(module)
        if children := attributes["_modules"]:
            found += [x for x in children.values() if x is not None]
    return found, hooked


def forward_hook_dicts(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def bare_copy(module: nn.Module) -> Any:
    """Return a module of the same class and settings, without children, tensors or hooks."""
    bare = object.__new__(type(module))
    nn.Module.__init__(bare)
    own = {key: _copy_containers(x) for key, x in vars(module).items() if key not in vars(bare)}
    vars(bare).update(own, training=module.training, _compiled_call_impl=None)
    vars(bare).pop("forward", None)
    return bare


def _copy_containers(x: Any) -> Any:
    """A `forward` may cache into them."""
    if not isinstance(x, dict | list | set):
        return x
    copied: Any = copy.copy(x)
    for key, item in x.items() if isinstance(x, dict) else enumerate(x):
        if isinstance(item, dict | list | set):
            copied[key] = _copy_containers(item)
    return copied


def with_dynamic_size(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Spare a size that is sure to change its first, static graph."""
    torch._dynamo.maybe_mark_dynamic(x, dim)
    return x


def is_forced_eager() -> bool:
    return eval_frame._stance.stance == "force_eager"


@untraced
def has_saved_tensor_hooks() -> bool:
    """Return True inside an eager activation checkpoint, for example."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_in_checkpoint() -> bool:
    """Return True inside an eager checkpoint, but not under other hooks on saved tensors."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


@untraced
def open_contexts() -> tuple[Any, ...]:
    """Return a value that changes once a torch function mode or a checkpoint is entered."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return torch._C._len_torch_function_stack(), hooks


@untraced
def innermost_function_mode() -> Any:
    return torch.overrides._get_current_function_mode()


@untraced
def is_read_from_attribute(name: str, value: Any) -> bool:
    """Return whether dynamo is tracing, and `value` is a (sub)module's attribute `name`.

    This adds no guard on the value, as a test of it would, or even passing it as a first argument.
    """
    answer = False
    if torch.compiler.is_dynamo_compiling():
        comptime(_set_answer)
    return answer


def _set_answer(context: ComptimeContext) -> None:
    variables = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().symbolic_locals
    source, name = variables["value"].source, variables["name"].as_python_constant()
    pattern = rf"L\['self'\](\._modules\['\w+'\])*\.{name}"
    variables["answer"] = ConstantVariable.create(
        bool(source and re.fullmatch(pattern, source.name))
    )


class DroppedCheckpoints:
    """Notices when dynamo skips a checkpointed function because it has a side effect."""

    def __init__(self) -> None:
        self._count = 0
        self.any_new()

    def any_new(self) -> bool:
        """Return whether it has since the last call. Dynamo records only messages."""
        flag = "skip_fwd_side_effects_in_bwd_under_checkpoint"
        before = self._count
        self._count = sum(n for text, n in untraceable_counts().items() if flag in text)
        return self._count > before and not getattr(config, flag)


def is_tracing_for(tx: InstructionTranslator, package: str) -> bool:
    """Return whether the frame's backend is defined in this package, also under DDP's splitter."""
    backend: Any = inspect.unwrap(tx.output.compiler_fn or print)
    splitter = getattr(backend, "__self__", None)
    backend = inspect.unwrap(getattr(splitter, "backend_compile_fn", backend))
    backend = getattr(backend, "compiler_fn", backend)
    return is_defined_in(backend, package)


def whole_graph(piece: fx.GraphModule) -> fx.GraphModule | None:
    """Return the graph that dynamo cut `piece` out of, as it does under DDP."""
    if DistributedDataParallel._get_active_ddp_module() is None:
        return None
    whole = InstructionTranslator.current_tx().output.graph.owning_module
    return None if whole is None or whole.graph is piece.graph else whole
