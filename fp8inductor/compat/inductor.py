"""Configuring and calling Inductor, and the differences between torch's versions."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import fx
from torch._dynamo.utils import dynamo_timed
from torch._guards import TracingContext
from torch._inductor import compile_fx, config, custom_graph_pass, inductor_prims, pattern_matcher
from torch._inductor.codecache import PyCodeCache
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.utils import BoxedBool

from .cuda import Allocate

aten = torch.ops.aten

FORCE_STRIDES = inductor_prims.force_stride_order
"""Makes Inductor materialize a tensor, with strides in the order of those given."""

InferenceAwarePass: Any = getattr(
    custom_graph_pass, "CustomInferenceAwareGraphPass", CustomGraphPass
)
"""After partitioning, torch 2.13 and later call such a pass with `is_inference` too."""


def modes() -> list[str]:
    return list(torch._inductor.list_mode_options())


def option_names() -> list[str]:
    return list(config.get_config_copy())


def config_patches(mode: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate a mode and options as ``backend="inductor"`` does, and return its config patches."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None).config


def setting(name: str, patches: Mapping[str, Any] | None = None) -> Any:
    return (patches or {}).get(name, operator.attrgetter(name)(config))


def unroll_sums_patch(terms: int) -> dict[str, Any]:
    """Return the patch that unrolls sums of `terms`. As a reduction, MoE combine is 3x slower."""
    return {"unroll_reductions_threshold": max(terms + 1, config.unroll_reductions_threshold)}


def freezes_weights(patches: Mapping[str, Any]) -> bool:
    """Return whether freezing applies. As an option alone it is too late: weights are inputs."""
    return config.freezing and setting("freezing", patches) and not torch.is_grad_enabled()


def custom_passes(hook: str, patches: Mapping[str, Any]) -> list[Any]:
    """Return the passes set on one of Inductor's hooks, which takes a list from torch 2.13 on."""
    passes = setting(hook, patches)
    return list(passes) if isinstance(passes, list | tuple) else [passes] if passes else []


def run(module: fx.GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Any:
    with _keyed_by_autocast():
        return compile_fx.compile_fx(module, inputs, config_patches=patches)


def _keyed_by_autocast() -> contextlib.AbstractContextManager[Any]:
    """Add autocast's dtypes to AOTAutograd's cache key before torch 2.13 (pytorch#181564)."""
    dtypes = {
        x: torch.get_autocast_dtype(x) for x in ("cpu", "cuda") if torch.is_autocast_enabled(x)
    }
    if not dtypes or torch.__version__ >= "2.13":
        return contextlib.nullcontext()
    return keyed_by(str(dtypes))


def keyed_by(text: str) -> contextlib.AbstractContextManager[Any]:
    """Add a text to the keys of torch's caches."""
    settings: Any = torch.compiler.config
    return settings.patch(cache_key_tag=f"{settings.cache_key_tag}{text}")


@contextlib.contextmanager
def without_donated_buffers() -> Iterator[None]:
    """Compile a backward graph that overwrites no saved tensor, so that `retain_graph` works.

    With the option `donated_buffer` off only while compiling, AOTAutograd's check still fails.
    """
    from torch._functorch._aot_autograd import graph_compile

    with (
        mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []),
        keyed_by(" undonated"),
    ):
        yield


Boxed = Callable[[list[Any]], Any]
Allocating = Callable[[Allocate], Boxed]


class CompiledGraph(NamedTuple):
    """A forward, backward or inference graph that Inductor has compiled."""

    function: Boxed
    allocating: Allocating
    """Returns `function` for aligned inputs, with another allocator for Inductor's buffers."""
    is_backward: bool
    parameters: frozenset[int]
    """The positions of parameters and buffers among its inputs. Unknown for a backward graph."""
    mutated: frozenset[int]
    wrap: Callable[[Boxed], None]
    """Makes AOTAutograd call another function in its place."""


@contextlib.contextmanager
def collecting_graphs() -> Iterator[list[CompiledGraph]]:
    """Yield a list that ends up with the graphs of one compile, even if they come from a cache.

    An `inner_compile` would not see those. The backward graph is compiled at once, to be included.
    """
    found: dict[int, tuple[Any, Any]] = {}
    finish, graphs = CompiledFxGraph.post_compile, list[CompiledGraph]()

    def note(graph: Any, *args: Any, **kwargs: Any) -> None:
        if graph.fx_kwargs.get("graph_id") is not None:  # or it is from `compile_auxiliary`
            found.setdefault(id(graph), (graph, graph.current_callable))
        finish(graph, *args, **kwargs)

    with (
        mock.patch.object(CompiledFxGraph, "post_compile", note),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield graphs
    for x, generated in found.values():
        is_backward = bool(x.fx_kwargs.get("is_backward"))
        fixed = frozenset(() if is_backward else x.fx_kwargs.get("static_input_idxs", ()))
        wrap = functools.partial(setattr, x, "current_callable")
        mutated = frozenset(x.mutated_input_idxs)
        function = x.current_callable
        allocating = functools.partial(_with_allocator, generated, function)
        graphs.append(CompiledGraph(function, allocating, is_backward, fixed, mutated, wrap))


def _with_allocator(generated: Any, fallback: Boxed, allocate: Allocate) -> Boxed:
    code = getattr(generated, "__func__", generated)
    if "empty_strided_cuda" not in getattr(code, "__globals__", ()):
        return fallback
    copy = FunctionType(code.__code__, code.__globals__ | {"empty_strided_cuda": allocate})
    return copy if code is generated else MethodType(copy, generated.__self__)


def run_with_inner_compile(
    compiler: Callable[..., Any],
    module: fx.GraphModule,
    inputs: Sequence[Any],
    patches: dict[str, Any],
) -> Any:
    """Compile as `run` does, with `compiler` in place of `compile_graph`.

    AOTAutograd's cache is off, because a hit would skip `compiler`. Inductor's own stays on.
    """
    with torch._functorch.config.patch(
        enable_autograd_cache=False, enable_remote_autograd_cache=False
    ):
        return compile_fx.compile_fx(module, inputs, inner_compile=compiler, config_patches=patches)


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
    """Compile a forward, backward or inference graph into a boxed function."""
    return compile_fx.compile_fx_inner(module, inputs, **settings)


def compile_auxiliary(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Compile an extra graph during another graph's compile, never as a CUDA graph."""
    output: Any = module.graph.output_node()
    output.meta["user_visible_output_idxs"] = [*range(len(output.args[0]))]  # keeps their strides
    with TracingContext.report_output_strides():  # or they would be taken for the other graph's
        return compile_graph(module, inputs, cudagraphs=BoxedBool(False), is_inference=True)


def boxed(function: Boxed) -> Boxed:
    """Mark a function as boxed for AOTAutograd: it takes its arguments as one list."""
    vars(function)["_boxed_call"] = True
    return function


def workarounds(patches: Mapping[str, Any], on_cpu: bool, may_be_empty: bool) -> dict[str, Any]:
    """Return config patches that avoid Inductor bugs fixed by torch 2.13."""
    if torch.__version__ >= "2.13":
        return {}
    found: dict[str, Any] = {}
    if on_cpu:
        # C++ loop fusion can drop a write-after-read dependency (pytorch#177816). Reordering for
        # memory would then move our kernel, which reads the buffer, behind the write.
        found["reorder_for_peak_memory"] = False
    if may_be_empty and "triton.max_tiles" not in patches:
        found["triton.max_tiles"] = 1  # an empty 2D grid divides by zero (pytorch#178878)
    if patches.get("cpp_wrapper"):
        # The lazily compiled backward misses the settings that the wrapper needs (pytorch#178847).
        with config.patch(dict(patches)):
            found |= compile_fx.get_cpp_wrapper_config()
    return found


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


def raw_stream(device: int) -> int:
    """Return the current CUDA stream. ``torch.cuda.current_stream`` takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(device)


def import_source(source: str) -> ModuleType:
    """Import generated code from a file in Inductor's cache: Triton reads a kernel's file."""
    return PyCodeCache.load(source)


def trace_artifact(name: str, content: Callable[[], str], encoding: str = "string") -> None:
    """Add a file to the ``TORCH_TRACE`` log. Without one, `content` is not called."""
    metadata = {"name": name, "encoding": encoding}
    torch._logging.trace_structured("artifact", lambda: metadata, payload_fn=content)


def sort_nodes(graph: fx.Graph) -> None:
    pattern_matcher.stable_topological_sort(graph)


def mutated_inputs(graph: fx.Graph) -> list[fx.Node]:
    """Return the inputs that a joint graph mutates, in place or by returning their new values."""
    writes = (aten.copy_.default, aten.set_.source_Tensor)  # the latter is ``x.data = ...``
    overwritten = [node.args[0] for node in graph.nodes if node.target in writes]
    results = graph.output_node().meta.get("desc") or ()
    returned = [x.mutated_input for x in results if hasattr(x, "mutated_input")]
    inputs = graph.find_nodes(op="placeholder")
    return [x for x in inputs if x in overwritten or x.meta.get("desc") in returned]


def forward_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes of a joint graph needed by outputs and side effects that use no tangent."""
    backward = {x for x in graph.find_nodes(op="placeholder") if "tangents" in str(x.target)}
    for node in graph.nodes:
        if not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
    roots = [*graph.output_node().all_input_nodes, *filter(fx.Node.is_impure, graph.nodes)]
    forward = set(roots) - backward
    for node in reversed(graph.nodes):
        if node in forward:
            forward.update(node.all_input_nodes)
    return forward | {graph.output_node()}


def timed(name: str) -> contextlib.AbstractContextManager[Any]:
    """Time a region for torch's own compile-time breakdown and for ``TORCH_TRACE``."""
    return dynamo_timed(name)
