"""torch's private interfaces, and the differences between its versions."""

import contextlib
import functools
import inspect
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType, ModuleType
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import utils as dynamo_utils
from torch._functorch.aot_autograd import make_boxed_func
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._higher_order_ops.utils import registered_hop_fake_fns
from torch._inductor import (
    compile_fx,
    config,
    custom_graph_pass,
    decomposition,
    ir,
    lowering,
    pattern_matcher,
)
from torch._inductor.codecache import PyCodeCache
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils._device import DeviceContext
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

__all__ = ["CustomGraphPass", "FakeTensorMode", "FloorDiv", "Max", "OpOverload"]

aten = torch.ops.aten
OpOverload = torch._ops.OpOverload
InferenceAwarePass: Any = getattr(
    custom_graph_pass, "CustomInferenceAwareGraphPass", CustomGraphPass
)
"""After partitioning, torch 2.13 and later call such a pass with `is_inference` too."""

UNKNOWN_SIZE = 8192
"""Stands in for a data-dependent size when weighing choices."""


# Configuring and calling Inductor


def inductor_modes() -> list[str]:
    return list(torch._inductor.list_mode_options())


def inductor_option_names() -> list[str]:
    return list(config.get_config_copy())


def inductor_patches(mode: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """What ``backend="inductor"`` makes of a mode and options, checks included."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None).config


def inductor_setting(name: str, patches: Mapping[str, Any] | None = None) -> Any:
    return (patches or {}).get(name, operator.attrgetter(name)(config))


def custom_passes(hook: str, patches: Mapping[str, Any]) -> list[Any]:
    """The passes set on one of Inductor's hooks, which takes a list from torch 2.13 on."""
    setting = inductor_setting(hook, patches)
    return list(setting) if isinstance(setting, list | tuple) else [setting] if setting else []


def run_inductor(module: fx.GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Any:
    return compile_fx.compile_fx(module, inputs, config_patches=patches)


@contextlib.contextmanager
def keeping_gemms(keep: Callable[[Mapping[str, Any]], bool]) -> Iterator[None]:
    """Stop Inductor from decomposing thin GEMMs into reductions, which it does ahead of any pass.

    `keep` is given the metadata of the forward node being traced. A backward GEMM has none yet, and
    is known by its autograd node. The tables are patched in place, because passing our own to
    `compile_fx` turns the caches off on torch 2.13.
    """
    kept: set[int | None] = set()

    def is_kept() -> bool:
        if not keep(fx.traceback.get_current_meta()):
            return running_autograd_number() in kept
        kept.add(last_autograd_number())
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


@contextlib.contextmanager
def stopping_before_codegen(receive: Callable[[fx.GraphModule, str], None]) -> Iterator[None]:
    """Inductor runs its graph passes, and hands over each result instead of generating code.

    `receive` is also told which graph it is: "forward", "backward" or "inference".
    """
    from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape

    def stop(
        module: fx.GraphModule,
        inputs: Any,
        is_inference: bool = False,
        is_backward: bool = False,
        **_: Any,
    ) -> Any:
        view_to_reshape(module)
        with V.set_fake_mode(compile_fx.fake_tensor_prop(module, inputs)):
            post_grad_passes(module, is_inference)
        receive(module, "inference" if is_inference else "backward" if is_backward else "forward")
        return make_boxed_func(module)

    stopping = functools.partial(compile_fx.compile_fx, inner_compile=stop)
    with (
        mock.patch.object(compile_fx, "compile_fx", stopping),
        torch._functorch.config.patch(
            enable_autograd_cache=False, force_non_lazy_backward_lowering=True
        ),
    ):
        yield


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


def import_source(source: str) -> ModuleType:
    """Import generated code from a file in Inductor's cache: Triton reads a kernel's file."""
    return PyCodeCache.load(source)


# Watching a compile or a run

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
"""What an op on fake tensors raises if its result, or the result's shape, depends on values."""


def trace_artifact(name: str, content: Callable[[], str], encoding: str = "string") -> None:
    """Add a file to the ``TORCH_TRACE`` log. Without one, `content` is not called."""
    metadata = {"name": name, "encoding": encoding}
    torch._logging.trace_structured("artifact", lambda: metadata, payload_fn=content)


def graph_breaks() -> list[Any]:
    """Where dynamo ended a graph early since its last reset: each has a reason and a user_stack."""
    return list(dynamo_utils.graph_break_reasons)


def untraceable_counts() -> Counter[str]:
    """How often dynamo gave each message, which it also does when it gives up a whole frame."""
    return dynamo_utils.counters["graph_break"] + dynamo_utils.counters["unimplemented"]


_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__


def callee(frame: FrameType) -> Any:
    """The module or compiled function that this frame of torch's is calling, if it is one."""
    if frame.f_code is _MODULE_CALL:
        module = frame.f_locals["self"]
        return getattr(module, "_orig_mod", module)
    if frame.f_code.co_name == "compile_wrapper" and "fn" in frame.f_code.co_freevars:
        function = frame.f_locals["fn"]
        return getattr(function, "__self__", function)
    return None


def no_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    return torch.utils._python_dispatch._disable_current_modes()


@contextlib.contextmanager
def without_meta_default() -> Iterator[None]:
    """Suspends an enclosing ``with torch.device("meta")``."""
    modes = dynamo_utils.get_torch_function_mode_stack()
    dynamo_utils.set_torch_function_mode_stack(
        [x for x in modes if not (isinstance(x, DeviceContext) and x.device.type == "meta")]
    )
    try:
        yield
    finally:
        dynamo_utils.set_torch_function_mode_stack(modes)


def fake_rule(op: Any) -> Callable[..., Any] | None:
    """A higher-order op's rule for fake tensors, if torch finds it by the mode's exact class."""
    if not isinstance(op, torch._ops.HigherOrderOperator) or op in registered_hop_fake_fns:
        return None
    return op.python_key_table.get(FakeTensorMode)


def last_autograd_number() -> int:
    """The sequence number of the autograd node that was made last."""
    return torch.autograd._get_sequence_nr() - 1


def running_autograd_number() -> int | None:
    """The sequence number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor. Any other tensor is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def with_local_tensor(dtensor: Any, local: torch.Tensor) -> torch.Tensor:
    return type(dtensor)(local, dtensor._spec, requires_grad=False)


def dtype_asked_of_to(*args: Any, **kwargs: Any) -> torch.dtype | None:
    kwargs.pop("copy", None)
    return torch._C._nn._parse_to(*args, **kwargs)[1]


def join_fake_process_group(rank: int, size: int) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)


# Graphs and symbolic sizes


def sort_nodes(graph: fx.Graph) -> None:
    pattern_matcher.stable_topological_sort(graph)


def expression(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def hint(size: int | torch.SymInt) -> int:
    """The size in the call that is being compiled. Reading it adds no guard."""
    if not isinstance(size, torch.SymInt):
        return size
    return UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)


def python_operator(size: sympy.Expr) -> Callable[..., Any]:
    """The function that a graph calls for the outermost operation of a symbolic size."""
    operators: dict[Any, Callable[..., Any]] = {
        sympy.Add: operator.add,
        sympy.Mul: operator.mul,
        sympy.Pow: operator.pow,
        FloorDiv: operator.floordiv,
        Mod: operator.mod,
        PythonMod: operator.mod,
        Max: torch.sym_max,
        Min: torch.sym_min,
    }
    return next(operators[kind] for kind in type(size).__mro__ if kind in operators)


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return [*map(expression, a)] == [*map(expression, b)]


def is_data_dependent(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint is None


def can_guard(size: int | torch.SymInt) -> bool:
    """Whether the size varies, and a guard on it would break no range that the user promised."""
    if not isinstance(size, torch.SymInt) or is_data_dependent(size):
        return False
    ranges = [size.node.shape_env.var_to_range[symbol] for symbol in size.node.expr.free_symbols]
    return bool(ranges) and all(r.lower <= 2 and not r.upper.is_Integer for r in ranges)


@contextlib.contextmanager
def fake_mode_of(values: Sequence[Any]) -> Iterator[None]:
    mode = next((v.fake_mode for v in values if isinstance(v, FakeTensor)), V.fake_mode)
    with mode, enable_python_dispatcher():
        yield


def source_of(placeholder: fx.Node) -> str:
    """Where dynamo found a graph input, such as ``L['self']._parameters['weight']``."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    return source.name if source is not None else ""


def storage_of(tensor: torch.Tensor) -> int:
    return id(tensor._base if tensor._base is not None else tensor)


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.layout == torch.strided


def mutated_inputs(graph: fx.Graph) -> list[fx.Node]:
    """Of a joint graph, which overwrites them itself or returns their new values to AOTAutograd."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    overwritten = [node.args[0] for node in copies]
    results = graph.output_node().meta.get("desc") or ()
    returned = [x.mutated_input for x in results if hasattr(x, "mutated_input")]
    inputs = graph.find_nodes(op="placeholder")
    return [x for x in inputs if x in overwritten or x.meta.get("desc") in returned]


def mutates(target: Any) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


# Inductor's IR, for use inside a lowering


def register_lowering(op: Any) -> Callable[..., Any]:
    return lowering.register_lowering(op, type_promotion_kind=None)


def call_eagerly(op: Any, *args: Any) -> Any:
    return lowering.fallback_handler(op, add_to_fallback_set=False)(*args)


def simplify(size: Any) -> sympy.Expr:
    return V.graph.sizevars.simplify(sympy.sympify(size))


def lowering_hint(size: Any) -> int:
    return V.graph.sizevars.optimization_hint(sympy.sympify(size), fallback=UNKNOWN_SIZE)


def realize(tensor: Any) -> tuple[Any, list[sympy.Expr]]:
    """Put a tensor in memory, in whatever layout Inductor likes, and return it with its strides."""
    stored = ir.ExternKernel.realize_input(tensor)
    _, layout = ir.as_storage_and_layout(stored, freeze=True)
    return ir.TensorBox(stored), [simplify(stride) for stride in layout.stride]


def allocate(shape: Sequence[Any], dtype: torch.dtype, device: torch.device, zeroed: bool) -> Any:
    shape = [sympy.sympify(size) for size in shape]
    strides = ir.FlexibleLayout.contiguous_strides(shape)
    if not zeroed:
        return lowering.empty_strided(shape, strides, dtype=dtype, device=device)
    zeros = lowering.full(shape, 0, dtype=dtype, device=device)
    zeros.realize()
    ir.as_storage_and_layout(zeros, freeze=True, exact_strides=strides)
    return zeros


def current_node() -> fx.Node:
    return V.graph.current_node


def lowering_state() -> dict[Any, Any]:
    """A dict that lasts as long as the lowering of the current graph."""
    return V.graph.__dict__.setdefault("fp8inductor_state", {})


def window(tensor: Any, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> Any:
    """A view of a tensor from `allocate`."""
    storage, layout = ir.as_storage_and_layout(tensor)
    sizes, steps = ([*map(sympy.sympify, xs)] for xs in (shape, strides))
    view = ir.FixedLayout(layout.device, layout.dtype, sizes, steps, sympy.sympify(offset))
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=view))


def sum_first_dim(tensor: Any, dtype: torch.dtype) -> Any:
    """In one launch. Inductor would split so narrow a sum in two."""
    with config.patch(split_reductions=False):
        return lowering.to_dtype(lowering.sum_(tensor, [0]), dtype)


def launch_triton(kernel: Any, blocks: Any, args: Sequence[Any]) -> None:
    parameters = inspect.signature(ir.UserDefinedTritonKernel.__init__).parameters
    extra: dict[str, Any] = {"launch_kwargs": ()} if "launch_kwargs" in parameters else {}
    ir.UserDefinedTritonKernel(
        kernel_idx=kernel_side_table.add_kernel(kernel),
        grid=[(sympy.sympify(blocks), 1, 1)],
        tma_descriptor_metadata={},
        kernel_args=dict(zip(kernel.arg_names, args, strict=True)),
        **extra,
    )
