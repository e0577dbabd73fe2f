"""Configuring and calling Inductor, and the differences between torch's versions."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.utils import dynamo_timed
from torch._guards import TracingContext
from torch._inductor import compile_fx, config, custom_graph_pass, inductor_prims, pattern_matcher
from torch._inductor.codecache import PyCodeCache
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import BoxedBool

aten = torch.ops.aten

FORCE_STRIDES = inductor_prims.force_stride_order
"""Makes Inductor write a tensor to memory, with strides in the order of those given."""

InferenceAwarePass: Any = getattr(
    custom_graph_pass, "CustomInferenceAwareGraphPass", CustomGraphPass
)
"""After partitioning, torch 2.13 and later call such a pass with `is_inference` too."""


def modes() -> list[str]:
    return list(torch._inductor.list_mode_options())


def option_names() -> list[str]:
    return list(config.get_config_copy())


def config_patches(mode: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """What ``backend="inductor"`` makes of a mode and options, checks included."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None).config


def setting(name: str, patches: Mapping[str, Any] | None = None) -> Any:
    return (patches or {}).get(name, operator.attrgetter(name)(config))


def unrolling_sums(terms: int) -> dict[str, Any]:
    """As a reduction, the sum of a token's gathered results takes three times as long."""
    return {"unroll_reductions_threshold": max(terms + 1, config.unroll_reductions_threshold)}


def freezes_weights(patches: Mapping[str, Any]) -> bool:
    """As an option alone, freezing comes too late: dynamo has made the weights inputs by then."""
    return config.freezing and setting("freezing", patches) and not torch.is_grad_enabled()


def custom_passes(hook: str, patches: Mapping[str, Any]) -> list[Any]:
    """The passes set on one of Inductor's hooks, which takes a list from torch 2.13 on."""
    passes = setting(hook, patches)
    return list(passes) if isinstance(passes, list | tuple) else [passes] if passes else []


def run(module: fx.GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Any:
    with _keyed_by_autocast():
        return compile_fx.compile_fx(module, inputs, config_patches=patches)


def _keyed_by_autocast() -> contextlib.AbstractContextManager[Any]:
    """Add autocast's dtypes to AOTAutograd's cache key, which lacks them before torch 2.13."""
    dtypes = {
        x: torch.get_autocast_dtype(x) for x in ("cpu", "cuda") if torch.is_autocast_enabled(x)
    }
    if not dtypes or torch.__version__ >= "2.13":
        return contextlib.nullcontext()
    settings: Any = torch.compiler.config
    return settings.patch(cache_key_tag=f"{settings.cache_key_tag}{dtypes}")


@contextlib.contextmanager
def without_donated_buffers() -> Iterator[None]:
    """Compile a backward graph that overwrites no saved tensor, so that `retain_graph` works.

    With the option `donated_buffer` off only while compiling, AOTAutograd's check still fails.
    """
    from torch._functorch._aot_autograd import graph_compile

    settings: Any = torch.compiler.config
    with (
        mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []),
        settings.patch(cache_key_tag=f"{settings.cache_key_tag} undonated"),
    ):
        yield


def run_through(
    compiler: Callable[..., Any],
    module: fx.GraphModule,
    inputs: Sequence[Any],
    patches: dict[str, Any],
) -> Any:
    """As `run`, with `compiler` in the place of `compile_graph`.

    AOTAutograd's cache is off, because a hit would skip `compiler`. Inductor's own stays on.
    """
    with torch._functorch.config.patch(
        enable_autograd_cache=False, enable_remote_autograd_cache=False
    ):
        return compile_fx.compile_fx(module, inputs, inner_compile=compiler, config_patches=patches)


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
    """Compiles a forward, backward or inference graph into a function of one list."""
    return compile_fx.compile_fx_inner(module, inputs, **settings)


def compile_aside(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Compiles one more graph during the compile of another, and never as a CUDA graph."""
    output: Any = module.graph.output_node()
    output.meta["user_visible_output_idxs"] = [*range(len(output.args[0]))]  # keeps their strides
    with TracingContext.report_output_strides():  # or they would be taken for the other graph's
        return compile_graph(module, inputs, cudagraphs=BoxedBool(False), is_inference=True)


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd that the function takes its arguments as one list."""
    vars(function)["_boxed_call"] = True
    return function


def workarounds(patches: Mapping[str, Any], on_cpu: bool, may_be_empty: bool) -> dict[str, Any]:
    """More config patches, for faults that torch 2.13 no longer has."""
    if torch.__version__ >= "2.13":
        return {}
    found: dict[str, Any] = {}
    if on_cpu:
        # Fusing C++ loops can forget that a buffer is read before it is overwritten. Reordering for
        # memory would then move our kernel, which reads it, behind the write.
        found["reorder_for_peak_memory"] = False
    if may_be_empty and "triton.max_tiles" not in patches:
        found["triton.max_tiles"] = 1  # a grid of two dimensions would divide by its zero rows
    if patches.get("cpp_wrapper"):
        # The backward graph is compiled later, and misses the settings that the wrapper needs.
        with config.patch(dict(patches)):
            found |= compile_fx.get_cpp_wrapper_config()
    return found


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


def raw_stream(device: int) -> int:
    """The current one. ``torch.cuda.current_stream`` takes as long as a launch."""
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
    """Of a joint graph, which overwrites them itself or returns their new values to AOTAutograd."""
    writes = (aten.copy_.default, aten.set_.source_Tensor)  # the latter is ``x.data = ...``
    overwritten = [node.args[0] for node in graph.nodes if node.target in writes]
    results = graph.output_node().meta.get("desc") or ()
    returned = [x.mutated_input for x in results if hasattr(x, "mutated_input")]
    inputs = graph.find_nodes(op="placeholder")
    return [x for x in inputs if x in overwritten or x.meta.get("desc") in returned]


def forward_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Of a joint graph: all that its outputs and side effects need, but for those of backward."""
    backward = {x for x in graph.find_nodes(op="placeholder") if "tangents" in str(x.target)}
    for node in graph.nodes:
        if not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
    ends = [*graph.output_node().all_input_nodes, *filter(fx.Node.is_impure, graph.nodes)]
    forward = set(ends) - backward
    for node in reversed(graph.nodes):
        if node in forward:
            forward.update(node.all_input_nodes)
    return forward | {graph.output_node()}


def timed(name: str) -> contextlib.AbstractContextManager[Any]:
    """The time appears in torch's own breakdown of a compile, and in ``TORCH_TRACE``."""
    return dynamo_timed(name)
