"""Has an amax kernel write the value that it computes, if a high-precision GEMM needs that too.

    y = silu(gate) * up; kernel(y) -> amax; mm(y, a)  ->  kernel(gate, up) -> amax, y; mm(y, a)

Otherwise Inductor computes `y` for the GEMM, and the kernel reads it, or its inputs, once more.
That GEMM is a LoRA adapter's or a router's, or grad-weight under `rowwise_with_gw_hp`.
"""

import torch
from torch import fx

from ...kernels import indexing
from ...kernels.program import Builder, Output
from ..ir import graphs, producers
from ..ir.context import Context
from ..ir.graphs import arg, aten, val
from ..ir.kernel_nodes import emit_kernel, inputs_of, is_cast, kernel, program_of, replay
from ..ir.nodes import Gemm

_ROUNDING = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


def write_producers(graph: fx.Graph, context: Context) -> int:
    return sum(_write(node) for node in graphs.find(graph, kernel) if not is_cast(node))


def _write(node: fx.Node) -> bool:
    value, *others = inputs_of(node)
    while value.target in (*graphs.RESHAPES, aten.permute.default):
        value = arg(value, 0)
    if others or not (producers.is_pointwise(value) and val(value).dtype in _ROUNDING):
        return False
    readers = graphs.downstream(value, graphs.one_of(*graphs.RESHAPES, aten.permute.default))[1]
    if not (graphs.is_contiguous(value) and any(map(Gemm.is_one, readers))):
        return False
    builder = Builder(program_of(node).shape)
    index = indexing.reshape(indexing.matrix_index(builder.shape), graphs.shape(value))
    if index is None or not value.all_input_nodes:
        return False

    # Later casts read what is written, so their amax is that of the rounded values.
    computed = producers.Translator(builder, lambda x: x is value)(value, index)
    rounded = builder.add(_ROUNDING[val(value).dtype], computed)

    def load(x: fx.Node, at: indexing.Index) -> int:
        is_in_order = x is value and indexing.without_units(at) == indexing.without_units(index)
        return rounded if is_in_order else builder.load(x, at)

    results = replay(node, builder, producers.Translator(builder, lambda _: False, load))
    results.append((Output(rounded, val(value).dtype, index), value))
    if max(builder.finish([output for output, _ in results])[1]) >= value:
        return False
    emit_kernel(value, builder, results)
    return True
