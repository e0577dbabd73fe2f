"""Kernels as graph nodes, between `outline_casts` and `lower`. A node holds its Program itself."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from ..kernels.program import Builder, Output, Program
from . import graphs
from .graphs import arg, val

Results = Sequence[tuple[Output, fx.Node]]
"""Outputs, each with the node that it takes the place of."""


def kernel(inputs: Sequence[Any]) -> list[Any]:
    raise NotImplementedError("a kernel node cannot run before it is lowered")


def program_of(node: fx.Node) -> Program:
    return node.meta["fp8_program"]


def inputs_of(node: fx.Node) -> list[fx.Node]:
    return arg(node, 0)


def results_of(node: fx.Node, outputs: Sequence[Output]) -> Results:
    return [(outputs[position], user) for position, user in graphs.results(node)]


def emit_kernel(before: fx.Node, builder: Builder, results: Results) -> fx.Node:
    """Add a kernel that computes `results`, and erase what it replaces."""
    values = {output: val(old) for output, old in results}
    program, inputs = builder.finish(list(values))
    with graphs.emit_before(before) as emit:
        node = emit.graph.call_function(kernel, (inputs,))
        node.meta = emit.meta | {"fp8_program": program, "val": list(values.values())}
        new = {output: emit.item(node, position) for position, output in enumerate(values)}
    for output, old in results:
        old.replace_all_uses_with(new[output])
    for _, old in results:
        graphs.erase_unused(old)
    return node
