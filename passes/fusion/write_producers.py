"""Make an amax kernel materialize the value that it reduces, if a high-precision GEMM needs it.

    y = silu(gate) * up; kernel(y) -> amax; mm(y, a)  ->  kernel(gate, up) -> amax, y; mm(y, a)

Otherwise Inductor computes `y` for the GEMM, and the kernel reads it, or its inputs, once more.
That GEMM is a LoRA adapter's or a router's, or wgrad under `rowwise_with_gw_hp`.
"""

from torch import fx

from ...kernels import indexing
from ...kernels.program import Builder, Output
from ..ir import graphs, producers
from ..ir.context import Context
from ..ir.graphs import val
from ..ir.kernel_nodes import amax_kernels, emit_kernel, inputs_of, program_of, replay
from ..ir.nodes import Gemm


def write_producers(graph: fx.Graph, context: Context) -> int:
    return sum(map(_materialize, amax_kernels(graph)))


def _materialize(node: fx.Node) -> bool:
    value, *others = inputs_of(node)
    value = graphs.skip(value, graphs.LAYOUT_OPS)
    if others or not (producers.is_pointwise(value) and val(value).dtype in producers.ROUNDING):
        return False
    readers = graphs.downstream(value, graphs.LAYOUT_OPS)[1]
    if not (graphs.is_contiguous(value) and any(map(Gemm.matches, readers))):
        return False
    builder = Builder(program_of(node).shape)
    index = indexing.reshape(indexing.matrix_index(builder.shape), graphs.shape(value))
    if index is None or not value.all_input_nodes:
        return False

    # Later casts read what is written, so their amax is that of the rounded values.
    computed = producers.Translator(builder, lambda x: x is value)(value, index)
    rounded = builder.add(producers.ROUNDING[val(value).dtype], computed)

    def load(x: fx.Node, at: indexing.Index) -> int:
        is_in_order = x is value and indexing.without_units(at) == indexing.without_units(index)
        return rounded if is_in_order else builder.load(x, at)

    results = replay(node, builder, producers.Translator(builder, lambda _: False, load))
    results.append((Output(rounded, val(value).dtype, index), value))
    if max(builder.finish([output for output, _ in results])[1]) >= value:
        return False
    emit_kernel(value, builder, results)
    return True
