"""Fuse the views and pointwise ops that feed a kernel into it, as its prologue.

kernel(view(mul(silu(gate), up)))  ->  kernel(gate, up)
"""

from torch import fx

from ...kernels.program import Builder
from ..ir import graphs, producers
from ..ir.context import Context
from ..ir.inlining import choose_inlined
from ..ir.kernel_nodes import emit_kernel, inputs_of, kernel, program_of, replay


def absorb_producers(graph: fx.Graph, context: Context) -> int:
    inlined = choose_inlined(graph)
    absorbed = 0
    for node in graphs.find(graph, kernel):
        builder = Builder(program_of(node).shape)
        results = replay(node, builder, producers.Translator(builder, inlined.__contains__))
        inputs = builder.finish([output for output, _ in results])[1]
        # A cast of a constant has no input left to tell the kernel its device.
        if inputs and inputs != inputs_of(node):
            emit_kernel(node, builder, results)
            absorbed += 1
    return absorbed
