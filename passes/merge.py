"""Merges kernels that read the same matrix, so that it is read once.

kernel(x) -> row-major FP8; kernel(x) -> transposed FP8   ->  kernel(x) -> both
kernel(a, b) -> amax of f(a, b); kernel(a, b) -> amax of g(a, b)  ->  kernel(a, b) -> both
"""

from collections.abc import Hashable, Iterable

from torch import fx

from ..kernels.indexing import AXES
from ..kernels.program import Builder
from ..options import Options
from . import graphs
from .kernel_nodes import emit_kernel, inputs_of, kernel, program_of, results_of

_MAX_OUTPUTS = 12


def merge_kernels(graph: fx.Graph, options: Options) -> int:
    # Amaxes go first: one that merged with a sibling's cast would keep the two casts apart.
    amaxes = [node for node in graphs.find(graph, kernel) if not _casts(node)]
    return _merge_all(amaxes) + _merge_all(filter(_casts, graphs.find(graph, kernel)))


def _casts(node: fx.Node) -> bool:
    return any(value.op == "scale" for value in program_of(node).values)


def _merge_all(nodes: Iterable[fx.Node]) -> int:
    readers: dict[Hashable, list[fx.Node]] = {}
    merged = 0
    for node in nodes:
        candidates = {other for key in _matrices(node) for other in readers.get(key, ())}
        for other in sorted(candidates, reverse=True):
            if other.users and (new := _merge(other, node)):
                node = new
                merged += 1
        for key in _matrices(node):
            readers[key] = [*(x for x in readers.get(key, ()) if x.users), node]
    return merged


def _matrices(node: fx.Node) -> list[Hashable]:
    program, inputs = program_of(node), inputs_of(node)
    return [
        (program.shape, inputs[value.attr[0]], value.attr[1])
        for value, span in zip(program.values, program.spans, strict=True)
        if value.op == "load" and len(span) == len(AXES)
    ]


def _merge(first: fx.Node, second: fx.Node) -> fx.Node | None:
    if len(first.users) + len(second.users) > _MAX_OUTPUTS:
        return None
    delayed = graphs.dependents_before(first, second)
    if delayed is None or delayed.keys() & set(second.all_input_nodes):
        return None
    builder = Builder(program_of(first).shape)
    results = [
        result
        for node in (first, second)
        for result in results_of(node, builder.replay(program_of(node), inputs_of(node)))
    ]
    graphs.move_before(delayed, second.next)
    return emit_kernel(second, builder, results)
