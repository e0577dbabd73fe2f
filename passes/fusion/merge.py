"""Merge kernels that read the same matrix, so that it is read once.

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
from ..ir.kernel_nodes import amax_kernels, is_cast, kernel, matrix_loads, program_of
from ..ir.merging import merge

_SMALL_MATRIX = 2**22


def merge_amaxes(graph: fx.Graph, context: Context) -> int:
    """Merge amax kernels first: one merged with a sibling's cast would keep the casts apart."""
    return _merge_all(amax_kernels(graph))


def merge_casts(graph: fx.Graph, context: Context) -> int:
    return _merge_all(filter(is_cast, graphs.find(graph, kernel)))


def merge_small_casts(graph: fx.Graph, context: Context) -> int:
    """Cast siblings' weights of one shape in one kernel, if launch overhead dominates them."""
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
    numel = sympy.sympify(math.prod(program.shape))
    return bool(numel.is_number and numel <= _SMALL_MATRIX and len(program.matrix_loads) == 1)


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
    return [(program_of(node).shape, *load) for load in matrix_loads(node)]
