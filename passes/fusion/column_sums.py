"""Fuse the column sums that make bias and norm-weight gradients into an amax kernel.

    sum(grad, dim=0); kernel(grad) -> amax  ->  kernel(grad) -> amax, column sums

A sum joins a kernel only if it needs no matrix that the kernel does not already read or write.
"""

from collections.abc import Iterator

from torch import fx

from ...kernels import indexing
from ...kernels.indexing import ROW
from ...kernels.program import Builder, Output
from ..ir import graphs, kernel_nodes, producers
from ..ir.context import Context
from ..ir.graphs import arg, aten, val
from ..ir.kernel_nodes import emit_kernel, inputs_of, matrix_loads, program_of, replay

_MAX_DISTANCE = 12
_MAX_SUMS = 3
"""Each one takes a register for every element of the tile."""


def fuse_column_sums(graph: fx.Graph, context: Context) -> int:
    fused = 0
    for node in kernel_nodes.amax_kernels(graph):
        count = 0
        for total in sorted(set(_sums_near(node))):
            if count < _MAX_SUMS and (new := _fuse(node, total)):
                node, count = new, count + 1
        fused += count
    return fused


def _sums_near(node: fx.Node) -> Iterator[fx.Node]:
    frontier = {*node.users, *(x for x, _ in matrix_loads(node))}
    for _ in range(_MAX_DISTANCE):
        users = {user for x in frontier for user in x.users}
        yield from (user for user in users if user.target is aten.sum.dim_IntList)
        frontier = set(filter(producers.is_pointwise_or_view, users))


def _fuse(node: fx.Node, total: fx.Node) -> fx.Node | None:
    program, source = program_of(node), arg(total, 0)
    matrix = indexing.matrix_index(program.shape)
    index = indexing.reshape(matrix, graphs.shape(source))
    per_column = indexing.reshape(matrix[1:], graphs.shape(total))
    dims = producers.reduced_dims(total)
    if index is None or per_column is None or not dims or dims != list(range(len(dims))):
        return None

    builder = Builder(program.shape)
    results = replay(node, builder)
    available = {*inputs_of(node), *node.users}
    load = kernel_nodes.forward_stores(builder, results)
    translate = producers.Translator(
        builder, lambda x: x not in available and producers.is_pointwise(x), load
    )
    value = builder.add("sum", translate(source, index), attr=(ROW,))
    results.append((Output(value, val(total).dtype, per_column), total))
    merged, inputs = builder.finish([output for output, _ in results])
    reads = {(inputs[position], at) for position, at in merged.matrix_loads}
    if reads != set(matrix_loads(node)) or set(inputs) & set(node.users):
        return None
    if max(inputs) >= min(node, total):
        return None
    return emit_kernel(min(node, total), builder, results)
