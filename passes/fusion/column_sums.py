"""Takes the gradients of biases and norm gains in the same read as an amax.

    sum(grad, dim=0); kernel(grad) -> amax  ->  kernel(grad) -> amax, column sums

A sum joins a kernel only if it needs no matrix that the kernel does not already read or write.
"""

from collections.abc import Iterator

from torch import fx

from ...kernels import indexing
from ...kernels.indexing import ROW
from ...kernels.program import Builder, Output
from ..ir import graphs, producers
from ..ir.context import Context
from ..ir.graphs import arg, aten, val
from ..ir.kernel_nodes import (
    emit_kernel,
    forwarding,
    inputs_of,
    is_cast,
    kernel,
    matrix_loads,
    program_of,
    replay,
)

_MAX_DISTANCE = 12
_MAX_SUMS = 3
"""Each one takes a register for every element of the tile."""


def fuse_column_sums(graph: fx.Graph, context: Context) -> int:
    fused = 0
    for node in graphs.find(graph, kernel):
        if is_cast(node):
            continue
        count = 0
        for total in sorted(set(_sums_near(node))):
            if count < _MAX_SUMS and (new := _fuse(node, total)):
                node, count = new, count + 1
        fused += count
    return fused


def _is_elementwise(node: fx.Node) -> bool:
    return node.target in producers.VIEWS or producers.is_pointwise(node)


def _sums_near(node: fx.Node) -> Iterator[fx.Node]:
    frontier = {*node.users, *(x for x, _ in matrix_loads(program_of(node), inputs_of(node)))}
    for _ in range(_MAX_DISTANCE):
        users = {user for x in frontier for user in x.users}
        yield from (user for user in users if user.target is aten.sum.dim_IntList)
        frontier = set(filter(_is_elementwise, users))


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
    at_hand = {*inputs_of(node), *node.users}
    translate = producers.Translator(
        builder,
        lambda x: x not in at_hand and producers.is_pointwise(x),
        forwarding(builder, results),
    )
    value = builder.add("sum", translate(source, index), attr=(ROW,))
    results.append((Output(value, val(total).dtype, per_column), total))
    merged, inputs = builder.finish([output for output, _ in results])
    reads = set(matrix_loads(merged, inputs))
    if reads != set(matrix_loads(program, inputs_of(node))) or set(inputs) & set(node.users):
        return None
    if max(inputs) >= min(node, total):
        return None
    return emit_kernel(min(node, total), builder, results)
