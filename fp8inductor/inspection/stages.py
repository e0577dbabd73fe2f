"""Run the whole pipeline on FakeTensors, and record the graph after every pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx

from .. import ops
from ..compat import monkeypatches, symbolic
from ..kernels import codegen, tiling
from ..kernels.program import Program
from ..passes import runner
from ..passes.ir import graphs
from ..passes.ir.listing import full_listing, node_line
from .explain import FakeRun


class Step(NamedTuple):
    """One run of one pass."""

    name: str
    graph: str  # "joint", "forward", "backward" or "inference"
    matches: int
    before: str
    after: str


class Kernel(NamedTuple):
    name: str
    source: str


@dataclass
class Compilation:
    """The stages of one dynamo graph."""

    dynamo: str
    sites: list[str]  # FQNs, indexed by the nodes' site tags
    steps: list[Step] = field(default_factory=list)
    results: dict[str, fx.Graph] = field(default_factory=dict)
    """The graphs that Inductor would generate code for: forward and backward, or inference."""
    kernels: list[Kernel] = field(default_factory=list)


def record(fake_run: FakeRun) -> list[Compilation]:
    """Return a compilation for each dynamo graph. A repeated block appears only once."""
    compilations: list[Compilation] = []
    listing = graph_kind = ""

    def compile_graph(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        decisions = fake_run.decide(module)
        sites = [decision.site.label for decision in decisions]
        compilations.append(Compilation(module.print_readable(print_output=False), sites))
        return fake_run.compiler.compile(module, example_inputs, decisions)

    def on_pass(name: str, matches: int | None, graph: fx.Graph) -> None:
        nonlocal listing, graph_kind
        before, listing = listing, full_listing(graph)
        if matches is None:
            # Whether a graph is forward or backward is known only once its passes are done.
            graph_kind = "joint" if name.startswith("joint") else ""
        else:
            compilations[-1].steps.append(Step(name, graph_kind, matches, before, listing))

    def on_result(module: fx.GraphModule, kind: str) -> None:
        current = compilations[-1]
        current.steps = [step._replace(graph=step.graph or kind) for step in current.steps]
        current.results[kind] = module.graph
        for part in module.modules():
            if isinstance(part, fx.GraphModule):
                path = "" if part is module else f"{len(current.kernels)}_"
                current.kernels += [
                    Kernel(f"{kind}_{path}{node.name}", _triton_source(node))
                    for node in graphs.find(part.graph, ops.kernel)
                ]

    with runner.observe_passes(on_pass), monkeypatches.stop_before_codegen(on_result):
        fake_run.trace(compile_graph, fake_run.repeats(keep_ends=False))
    return compilations


def _triton_source(node: fx.Node) -> str:
    arguments: Any = fx.map_arg(node.args, graphs.val)
    text, inputs, sizes = arguments
    program = Program.decode(text, [symbolic.expression(size) for size in sizes])
    width = Program.decode(text, [symbolic.hint(size) for size in sizes]).shape[1]
    tiles = tiling.choose(program, int(width), [x.dtype for x in inputs], inputs[0].device)
    strides = [[*map(symbolic.expression, x.stride())] for x in inputs]
    return f"# {node_line(node)}\n# {tiles}\n{codegen.generate(program, tiles, strides).source}"
