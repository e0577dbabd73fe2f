"""Kernels as graph nodes, between `outline_casts` and `lower`. A node holds its Program itself."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
from torch import fx

from ...kernels import tiling
from ...kernels.indexing import COL, Index, Size, without_units
from ...kernels.program import Builder, Output, Program
from . import graphs
from .graphs import arg, val

Results = list[tuple[Output, fx.Node]]
"""A program's outputs, each with the node that it replaces."""

POOL = "fp8_pool"
"""The `meta` key under which a kernel's result holds its Slot."""


class Slot(NamedTuple):
    """A place in a zeroed fp32 buffer that several results share."""

    pool: int
    sizes: tuple[Size, ...]
    position: int


def kernel(inputs: Sequence[Any]) -> list[Any]:
    raise NotImplementedError("a kernel node cannot run before it is lowered")


def program_of(node: fx.Node) -> Program:
    return node.meta["fp8_program"]


def inputs_of(node: fx.Node) -> list[fx.Node]:
    return arg(node, 0)


def results_of(node: fx.Node, outputs: Sequence[Output]) -> Results:
    return [(outputs[position], user) for position, user in graphs.results(node)]


def replay(
    node: fx.Node, builder: Builder, load: Callable[[fx.Node, Index], int] | None = None
) -> Results:
    """Add a kernel node's program to `builder`."""
    return results_of(node, builder.replay(program_of(node), inputs_of(node), load))


def is_cast(node: fx.Node) -> bool:
    return program_of(node).is_cast


def amax_kernels(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graphs.find(graph, kernel) if not is_cast(node)]


def matrix_loads(node: fx.Node) -> list[tuple[fx.Node, Index]]:
    return [(inputs_of(node)[position], index) for position, index in program_of(node).matrix_loads]


def forward_stores(builder: Builder, results: Results) -> Callable[[fx.Node, Index], int]:
    """Return a `load` that forwards what the kernel itself stores from registers.

    Another element's value, or a reduction over the rows, stays a load, for the caller to find.
    """
    written = {
        (node, without_units(output.indices)): output.value
        for output, node in results
        if not builder.reduces_rows(output.value) and val(node).dtype.itemsize > 1
    }

    def load(node: fx.Node, index: Index) -> int:
        value = written.get((node, without_units(index)))
        return builder.load(node, index) if value is None else value

    return load


def row_fits(shape: Sequence[Size], limit: int = tiling.MAX_ROW_LENGTH) -> bool:
    """Return whether one thread block can hold a whole row."""
    length = sympy.sympify(shape[COL])
    return bool(length.is_number and length <= limit)


def emit_kernel(before: fx.Node, builder: Builder, results: Results) -> fx.Node:
    """Add a kernel that computes `results`, and erase what it replaces.

    Equal results are written once, unless the graph returns both. Autograd would take one buffer
    for two parameters' gradients, and add to it twice.
    """
    slots: dict[fx.Node, tuple[Output, int]] = {}
    returned: Counter[Output] = Counter()
    for output, old in results:
        if old not in slots:
            is_returned = graphs.is_returned(old)
            slots[old] = (output, returned[output] if is_returned else 0)
            returned[output] += is_returned
    values = {slot: val(old) for old, slot in slots.items()}
    program, inputs = builder.finish([output for output, _ in values])
    with graphs.emit_before(before) as emit:
        node = emit.graph.call_function(kernel, (inputs,))
        node.meta = emit.meta | {"fp8_program": program, "val": list(values.values())}
        new = {slot: emit.item(node, position) for position, slot in enumerate(values)}
    for old, slot in slots.items():
        old.replace_all_uses_with(new[slot])
    for old in slots:
        graphs.erase_unused(old)
    return node


def drop_unused_outputs(graph: fx.Graph) -> None:
    for node in reversed(graphs.find(graph, kernel)):
        if 0 < len(graphs.results(node)) < len(program_of(node).outputs):
            builder = Builder(program_of(node).shape)
            emit_kernel(node, builder, replay(node, builder))
            for user in list(node.users):
                graphs.erase_unused(user)
