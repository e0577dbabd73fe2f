"""Runs the whole pipeline on fake tensors, and keeps the graph at every step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx

from .. import ops
from ..compat import monkeypatches, symbolic
from ..kernels import codegen, tiling
from ..kernels.gemm import epilogue
from ..kernels.program import Program
from ..passes import runner
from ..passes.ir import graphs
from ..passes.ir.listing import full_listing, node_line
from .explain import FakeRun


class Step(NamedTuple):
    """One run of one pass."""

    name: str
    graph: str
    """One of "joint", "forward", "backward" or "inference"."""
    matches: int
    before: str
    after: str


class Kernel(NamedTuple):
    name: str
    source: str


@dataclass
class Compilation:
    """What becomes of one dynamo graph."""

    dynamo: str
    sites: list[str]
    """Their names, by the numbers that their nodes are tagged with."""
    steps: list[Step] = field(default_factory=list)
    results: dict[str, fx.Graph] = field(default_factory=dict)
    """What Inductor would generate code for: the forward and backward, or the inference graph."""
    kernels: list[Kernel] = field(default_factory=list)


def record(fake_run: FakeRun) -> list[Compilation]:
    """One compilation for each dynamo graph. A repeated block appears only once."""
    recorder = _Recorder(fake_run)
    with (
        runner.observing(recorder.on_pass),
        monkeypatches.stopping_before_codegen(recorder.on_result),
    ):
        fake_run.trace(recorder.compile, fake_run.repeats(keep_ends=False))
    return recorder.compilations


class _Recorder:
    def __init__(self, fake_run: FakeRun) -> None:
        self.compilations: list[Compilation] = []
        self._decide = fake_run.decide
        self._compile = fake_run.compiler.compile
        self._listing = self._graph = ""

    def compile(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        decisions = self._decide(module)
        sites = [decision.site.label for decision in decisions]
        self.compilations.append(Compilation(module.print_readable(print_output=False), sites))
        return self._compile(module, example_inputs, decisions)

    def on_pass(self, name: str, matches: int | None, graph: fx.Graph) -> None:
        before, self._listing = self._listing, full_listing(graph)
        if matches is None:
            # Which half of the joint graph it is becomes known only once its passes are done.
            self._graph = "joint" if name.startswith("joint") else ""
        else:
            step = Step(name, self._graph, matches, before, self._listing)
            self.compilations[-1].steps.append(step)

    def on_result(self, module: fx.GraphModule, kind: str) -> None:
        current = self.compilations[-1]
        current.steps = [step._replace(graph=step.graph or kind) for step in current.steps]
        current.results[kind] = module.graph
        for part in module.modules():
            if isinstance(part, fx.GraphModule):
                path = "" if part is module else f"{len(current.kernels)}_"
                current.kernels += [
                    Kernel(f"{kind}_{path}{node.name}", source(node))
                    for op, source in (
                        (ops.kernel, _triton_source),
                        (ops.gemm_kernel, _gemm_source),
                    )
                    for node in graphs.find(part.graph, op)
                ]


def _gemm_source(node: fx.Node) -> str:
    arguments: Any = fx.map_arg(node.args, graphs.val)
    text, *rest = arguments[6:]
    kernel = epilogue.generate(epilogue.Operands(*arguments[:6]), Program.decode(text, ()), *rest)
    return f"# {node_line(node)}\n{kernel.source}"


def _triton_source(node: fx.Node) -> str:
    arguments: Any = fx.map_arg(node.args, graphs.val)
    text, inputs, sizes = arguments
    program = Program.decode(text, [symbolic.expression(size) for size in sizes])
    width = Program.decode(text, [symbolic.hint(size) for size in sizes]).shape[1]
    tiles = tiling.choose(program, int(width), [x.dtype for x in inputs], inputs[0].device)
    strides = [[*map(symbolic.expression, x.stride())] for x in inputs]
    return f"# {node_line(node)}\n# {tiles}\n{codegen.generate(program, tiles, strides).source}"
