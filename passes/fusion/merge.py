"""Merges kernels that read the same matrix, so that it is read once.

kernel(x) -> row-major FP8; kernel(x) -> transposed FP8   ->  kernel(x) -> both
kernel(a, b) -> amax of f(a, b); kernel(a, b) -> amax of g(a, b)  ->  kernel(a, b) -> both
"""

import math
from collections.abc import Hashable, Iterable

import sympy
from torch import fx

from ... import ops
from ...core.options import Options
from ...kernels import tiling
from ...kernels.program import Builder, Program
from ..ir import graphs
from ..ir.graphs import arg
from ..ir.kernel_nodes import (
    emit_kernel,
    fits_in_one_row_block,
    forwarding,
    inputs_of,
    is_cast,
    kernel,
    matrix_loads,
    program_of,
    replay,
)

_MAX_OUTPUTS = 12
_MAX_BARE_LOADS = 4
_SMALL_MATRIX = 2**22
_MAX_OVERTAKING_GEMMS = 1
"""What waits for the first kernel keeps its operands alive, so it should not wait for long."""


def merge_amaxes(graph: fx.Graph, options: Options) -> int:
    """These go first: an amax that merged with a sibling's cast would keep the two casts apart."""
    return _merge_all(node for node in graphs.find(graph, kernel) if not is_cast(node))


def merge_casts(graph: fx.Graph, options: Options) -> int:
    return _merge_all(filter(is_cast, graphs.find(graph, kernel)))


def merge_small_casts(graph: fx.Graph, options: Options) -> int:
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


def _most_blocks(program: Program) -> int:
    """Before registers spill. A square of fp32 values takes a quarter of an SM's."""
    return 3 if program.has_only_strips else 2


def _holds_whole_rows(program: Program) -> bool:
    """A block has registers for a longer row if it writes one matrix and accumulates nothing."""
    written = {output.value for output in program.outputs if len(program.spans[output.value]) > 1}
    is_light = len(written) == 1 and len(program.matrix_loads) <= _MAX_BARE_LOADS
    if is_light and not program.reduces_rows:
        return fits_in_one_row_block(program.shape, tiling.MAX_BARE_ROW_LENGTH)
    return fits_in_one_row_block(program.shape)


def _matrices(node: fx.Node) -> list[Hashable]:
    program = program_of(node)
    return [(program.shape, *load) for load in matrix_loads(program, inputs_of(node))]


def merge(first: fx.Node, second: fx.Node) -> fx.Node | None:
    """One kernel in the place of `second` that does the work of both, if there can be one."""
    if len(first.users) + len(second.users) > _MAX_OUTPUTS:
        return None
    if bool(program_of(first).blocked) != bool(program_of(second).blocked):
        return None
    builder = Builder(program_of(first).shape)
    results = replay(first, builder)
    results += replay(second, builder, forwarding(builder, results))
    program, inputs = builder.finish([output for output, _ in results])
    if program.needs_whole_rows and (program.transposes or not _holds_whole_rows(program)):
        return None
    if program.blocked and program.blocked_values > _most_blocks(program):
        return None
    delayed = graphs.dependents_before([first], second)
    if delayed is None or delayed.keys() & set(inputs):
        return None
    overtaking = [x for x in graphs.between(first, second) if x not in delayed]
    if sum(x.target in ops.FP8_GEMMS for x in overtaking) > _MAX_OVERTAKING_GEMMS:
        return None
    graphs.move_before(delayed, second.next)
    return emit_kernel(second, builder, results)
