"""Casts a gradient that is a concatenation part by part, so that it is never written in 16 bits.

    quantize(cat(d_gate, d_up))  ->  concat(quantize(d_gate), quantize(d_up))

A projection whose result is cut into chunks, as a fused gate and up is, has such a gradient.
"""

from torch import fx

from ... import ops
from ...core.options import Options
from ...kernels.indexing import divides
from ...kernels.program import ALIGNMENT, BLOCK
from ..ir import graphs
from ..ir.casts import in_blocks, join
from ..ir.graphs import arg, aten, shape, val
from .rewrite import OPERAND

_MAX_PARTS = 4


def split_gradients(graph: fx.Graph, options: Options) -> int:
    split = 0
    for cast in graphs.find(graph, ops.quantize):
        if cast.meta[OPERAND] != "grad_output" or not (parts := _parts(cast)):
            continue
        x, amax, transpose = arg(cast, 0), arg(cast, 1), arg(cast, 4)
        with graphs.emit_before(cast) as emit:
            casts = []
            for part in parts:
                sizes = [emit.size(x, 0), int(shape(part)[-1])]
                matrix = emit.view(emit.contiguous(part), sizes)
                own = amax and emit.item(
                    emit(ops.amax, matrix, *arg(amax, 0).args[1:]), arg(amax, 1)
                )
                casts.append(emit(ops.quantize, matrix, own, *cast.args[2:]))
                casts[-1].meta = cast.meta | {"val": val(casts[-1])}
            whole = join(emit, casts, dim=0 if transpose else 1)
        for position, result in graphs.results(cast):
            graphs.replace(result, whole.scale if position else whole.data)
        for unjoined in casts:
            graphs.erase_unused(unjoined)
        split += 1
    return split


def _parts(cast: fx.Node) -> list[fx.Node]:
    """What lies side by side in the matrix, if nothing but casts reads the whole."""
    node, width = arg(cast, 0), shape(arg(cast, 0))[1]
    while node.target in graphs.RESHAPES and shape(arg(node, 0))[-1:] == (width,):
        node = arg(node, 0)
    masks = [] if in_blocks(cast) else arg(arg(cast, 1), 0).all_input_nodes[1:]
    if any(shape(mask)[1] != 1 for mask in masks):  # an expert's tokens lie along the columns
        return []
    if node.target is not aten.cat.default or not _is_only_cast(node):
        return []
    parts, multiple = arg(node, 0), BLOCK if in_blocks(cast) else ALIGNMENT
    widths = [shape(part)[-1] for part in parts]
    is_even = all(x.is_number and x > 0 and divides(multiple, x) for x in widths)
    is_alike = all(val(part).dtype == val(node).dtype for part in parts)
    return (
        parts if is_even and is_alike and sum(widths) == width and len(parts) <= _MAX_PARTS else []
    )


def _is_only_cast(node: fx.Node) -> bool:
    _, readers = graphs.downstream(node, graphs.one_of(*graphs.RESHAPES, aten.permute.default))
    return all(user.target in (ops.amax, ops.quantize, aten.sym_size.int) for user in readers)
