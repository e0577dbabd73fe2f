"""Fuse a norm, or its backward, into the kernel that takes the amax of its result.

    rstd = rsqrt(mean(x * x)); kernel(x, rstd, gain) -> amax  ->  kernel(x, gain) -> amax, rstd

A norm is any reduction along the kernel's rows, so the built-in ones and those written by hand
are the same to this pass. The kernel also writes those results of the norm that others need.
"""

from torch import fx

from ...kernels import indexing
from ...kernels.indexing import COL, Index
from ...kernels.program import LOADS, Builder, Output
from ..ir import graphs, producers
from ..ir.context import Context
from ..ir.graphs import val
from ..ir.inlining import choose_inlined, is_materialized
from ..ir.kernel_nodes import amax_kernels, emit_kernel, inputs_of, program_of, replay, row_fits

_MAX_FUSED = 32


def fuse_norms(graph: fx.Graph, context: Context) -> int:
    inlined = choose_inlined(graph)
    kernels = [x for x in amax_kernels(graph) if row_fits(program_of(x).shape)]
    return sum(_fuse(node, inlined) for node in kernels)


def _fuse(node: fx.Node, inlined: set[fx.Node]) -> bool:
    """Inline the kernel's inputs one at a time, always the one that is computed last.

    Every input that remains then comes before all that were moved, so the kernel can take the place
    of the earliest of those, ahead of their other users.
    """
    shape = program_of(node).shape
    fused: dict[fx.Node, Index] = {}
    while True:
        builder = Builder(shape)
        translate = producers.Translator(builder, lambda x: x in fused or x in inlined)
        results = replay(node, builder, translate)
        program, inputs = builder.finish([output for output, _ in results])
        if not inputs:  # the amax of a constant
            return False
        latest = max(inputs)
        reads = [v for v in program.values if v.op in LOADS and inputs[v.attr[0]] is latest]
        loads = [(v.op, v.attr[1]) for v in reads]
        if len(fused) == _MAX_FUSED or loads != [("load", _computable_at(latest, shape))]:
            break
        fused[latest] = loads[0][1]
    if not (fused and program.needs_whole_rows):
        return False

    for value, index in fused.items():
        if COL not in indexing.axes_of(index) or is_materialized(value) or value in inputs_of(node):
            results.append((Output(translate(value, index), val(value).dtype, index), value))
    emit_kernel(min(fused), builder, results)
    return True


def _computable_at(node: fx.Node, shape: tuple[indexing.Size, indexing.Size]) -> Index | None:
    """Return the index at which the kernel could compute and store each element once, or None."""
    reduces = producers.is_row_reduction(node, shape[COL])
    if not (reduces or producers.is_pointwise(node)) or not graphs.is_contiguous(node):
        return None
    matrix = indexing.matrix_index(shape)
    per_row = indexing.reshape(matrix[:1], graphs.shape(node))
    if reduces or per_row is not None:
        return per_row
    return indexing.reshape(matrix, graphs.shape(node))
