"""Merges kernels that read the same matrix, so that it is read once.

kernel(x) -> row-major FP8; kernel(x) -> transposed FP8   ->  kernel(x) -> both
kernel(a, b) -> amax of f(a, b); kernel(a, b) -> amax of g(a, b)  ->  kernel(a, b) -> both
"""

import math
from collections.abc import Hashable, Iterable

import sympy
from torch import fx

from ... import ops
from ...kernels.program import Program
from ..ir import graphs
from ..ir.context import Context
from ..ir.graphs import arg
from ..ir.kernel_nodes import (
    inputs_of,
    is_cast,
    kernel,
    matrix_loads,
    program_of,
)
from ..ir.merging import merge

_SMALL_MATRIX = 2**22


def merge_amaxes(graph: fx.Graph, context: Context) -> int:
    """These go first: an amax that merged with a sibling's cast would keep the two casts apart."""
    return _merge_all(node for node in graphs.find(graph, kernel) if not is_cast(node))


def merge_casts(graph: fx.Graph, context: Context) -> int:
    return _merge_all(filter(is_cast, graphs.find(graph, kernel)))


def merge_small_casts(graph: fx.Graph, context: Context) -> int:
    """Siblings' weights of one shape share a launch, while that is a large part of their cost."""
    merged = 0
    for concat in graphs.find(graph, ops.concat):
        latest: dict[Hashable, fx.Node] = {}
        for node in sorted({x for part in arg(concat, 0) for x in part.all_input_nodes}):
            if node.target is kernel and _is_small(program_of(node)):
                earlier = latest.get(program_of(node).shape)
                new = earlier and merge(earlier, node)
                latest[program_of(node).shape] = new or node
                merged += bool(new)
    return merged


def _is_small(program: Program) -> bool:
    cells = sympy.sympify(math.prod(program.shape))
    return bool(cells.is_number and cells <= _SMALL_MATRIX and len(program.matrix_loads) == 1)


def _merge_all(nodes: Iterable[fx.Node]) -> int:
    readers: dict[Hashable, list[fx.Node]] = {}
    merged = 0
    for node in nodes:
        candidates = {other for key in _matrices(node) for other in readers.get(key, ())}
        for other in sorted(candidates, reverse=True):
            if other.users and (new := merge(other, node)):
                node = new
                merged += 1
        for key in _matrices(node):
            readers[key] = [*(x for x in readers.get(key, ()) if x.users), node]
    return merged


def _matrices(node: fx.Node) -> list[Hashable]:
    program = program_of(node)
    return [(program.shape, *load) for load in matrix_loads(program, inputs_of(node))]
