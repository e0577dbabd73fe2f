"""Takes the casts of cached weights out of a forward or backward graph, ahead of fusion.

    f(x, w) = gemm(cast(x), cast(w))  ->  g(w) = cast(w),  f(x, w, w8) = gemm(cast(x), w8)

Each GEMM's `g` is compiled as a graph of its own, and runs only when its copy is missing or stale.
To `f` the copies are inputs like its parameters: Inductor never writes to them, and CUDA graphs
read them where they are. This is no pass, because a pass cannot add an input.
"""

import hashlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from ... import ops
from ...cache import copies
from ...compat import inductor
from ..ir import graphs, weight_casts
from ..ir.graphs import arg, val


class CachingCompiler:
    """Stands in for Inductor's compiler of the graphs that AOTAutograd makes of one of dynamo's."""

    def __init__(self, is_replayed: Callable[[], bool]) -> None:
        self._is_replayed = is_replayed
        self._compiled: dict[str, Callable[..., Any]] = {}

    def __call__(self, module: fx.GraphModule, examples: Sequence[Any], **settings: Any) -> Any:
        graph = module.graph
        groups = _groups(weight_casts.find(graph))
        if not groups:
            return inductor.compile_graph(module, examples, **settings)
        inputs = graph.find_nodes(op="placeholder")
        casts = [self._cast(group, inputs, examples, settings) for group in groups]
        results = [node for group in groups for node in group]
        added = [*range(len(inputs), len(inputs) + len(results))]
        examples = [*examples, *map(val, results)]
        _turn_into_inputs(results, inputs[-1])
        module.recompile()
        settings["static_input_idxs"] = [*settings["static_input_idxs"], *added]
        compiled = inductor.compile_graph(module, examples, **settings)
        devices = {val(node).device for node in results}

        def run(args: list[Any]) -> Any:
            for device in devices:
                copies.make_room(device)
            for cast, positions in casts:
                args.extend(cast([args[at] for at in positions]))
            return compiled(args)

        return inductor.boxed(run)

    def _cast(
        self,
        results: list[fx.Node],
        inputs: list[fx.Node],
        examples: Sequence[Any],
        settings: dict[str, Any],
    ) -> tuple[copies.Cast, list[int]]:
        """What makes `results`, and which of the graph's inputs it takes."""
        nodes = weight_casts.ancestors(results)
        positions = [inputs.index(node) for node in nodes if node.op == "placeholder"]
        key = _key(nodes, results)
        if key not in self._compiled:
            own = [examples[at] for at in positions]
            self._compiled[key] = inductor.compile_auxiliary(_extract(nodes, results), own)
        cast = copies.Cast(
            key,
            self._compiled[key],
            nbytes=sum(map(graphs.stored_bytes, results)),
            in_cuda_graph=self._is_replayed,
            is_inference=bool(settings.get("is_inference")),
        )
        return cast, positions


def _groups(found: set[fx.Node]) -> list[list[fx.Node]]:
    """The values that the rest of the graph reads, with those of one GEMM's operand together.

    Two layouts of a weight share only its amax, which each then finds for itself.
    """

    def is_past_amax(node: fx.Node) -> bool:
        source = arg(node, 0) if node.target is operator.getitem else node
        return node in found and source.target is not ops.amax

    read = {graphs.base(node) for node in found if not found.issuperset(node.users)}
    groups: list[tuple[set[fx.Node], list[fx.Node]]] = []
    for result in sorted(read):
        steps, members = {result, *weight_casts.ancestors([result], is_past_amax)}, [result]
        for other in [group for group in groups if not steps.isdisjoint(group[0])]:
            groups.remove(other)
            steps, members = steps | other[0], other[1] + members
        groups.append((steps, members))
    return [sorted(members, key=lambda x: (-graphs.numel(x), x)) for _, members in groups]


def _key(nodes: list[fx.Node], results: list[fx.Node]) -> str:
    """Equal for the same computation, in whichever graph and under whatever names."""
    numbers = {node: f"%{number}" for number, node in enumerate(nodes)}
    lines = [
        (val(x).dtype, val(x).device, graphs.shape(x), graphs.strides(x))
        if x.op == "placeholder"
        else (str(x.target), fx.map_arg((x.args, x.kwargs), numbers.__getitem__))
        for x in nodes
    ]
    return hashlib.sha256(repr((lines, [numbers[x] for x in results])).encode()).hexdigest()


def _extract(nodes: list[fx.Node], results: list[fx.Node]) -> fx.GraphModule:
    graph, new = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in sorted(nodes, key=lambda node: node.op != "placeholder"):
        new[node] = graph.node_copy(node, new.__getitem__)
    graph.output(tuple(new[node] for node in results))
    return fx.GraphModule({}, graph)


def _turn_into_inputs(nodes: list[fx.Node], last_input: fx.Node) -> None:
    for number, node in enumerate(nodes):
        with node.graph.inserting_after(last_input):
            last_input = node.graph.placeholder(f"fp8_copy_{number}")
        last_input.meta["val"] = val(node)
        node.replace_all_uses_with(last_input)
    unused = [x for x in weight_casts.ancestors(nodes) if x.op != "placeholder"]
    for node in reversed(unused):
        if not node.users:
            node.graph.erase_node(node)
