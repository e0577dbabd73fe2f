"""Cast a concatenated gradient part by part, so that it is never materialized in 16 bits.

    quantize(cat(d_gate, d_up))  ->  concat(quantize(d_gate), quantize(d_up))

A projection whose result is cut into chunks, as a fused gate and up is, has such a gradient.
"""

from torch import fx

from ... import ops
from ...core.recipes import Operand
from ...kernels.indexing import divides
from ..ir import graphs
from ..ir.casts import join, recast
from ..ir.context import Context
from ..ir.graphs import arg, aten, shape, val
from ..ir.nodes import Quantize

_MAX_PARTS = 4


def split_gradients(graph: fx.Graph, context: Context) -> int:
    split = 0
    for cast in Quantize.all(graph):
        if cast.operand is not Operand.GRAD_OUTPUT or not (parts := _parts(cast)):
            continue
        with graphs.emit_before(cast.node) as emit:
            casts = []
            for part in parts:
                sizes = [emit.size(cast.x, 0), int(shape(part)[-1])]
                matrix, amax = emit.view(emit.contiguous(part), sizes), None
                if cast.amaxes:
                    amaxes = emit(ops.amax, matrix, cast.amaxes.offs)
                    amax = emit.item(amaxes, ops.amax_for(cast.format, cast.transpose))
                casts.append(recast(emit, cast, matrix, amax))
            whole = join(emit, casts, dim=0 if cast.transpose else 1)
        for position, result in cast.results.items():
            graphs.replace(result, whole.scale if position else whole.data)
        graphs.erase_unused(*(unjoined.node for unjoined in casts))
        split += 1
    return split


def _parts(cast: Quantize) -> list[fx.Node]:
    """Return the inputs of the column-wise `cat` that is cast, if only casts read it."""
    node, width = cast.x, shape(cast.x)[1]
    while node.target in graphs.RESHAPES and shape(arg(node, 0))[-1:] == (width,):
        node = arg(node, 0)
    if node.target is not aten.cat.default:
        return []
    _, readers = graphs.downstream(node, graphs.LAYOUT_OPS)
    if not all(user.target in (ops.amax, ops.quantize, aten.sym_size.int) for user in readers):
        return []
    parts, multiple = arg(node, 0), cast.format.multiples[not cast.transpose]
    widths = [shape(part)[-1] for part in parts]
    is_even = all(x.is_number and x > 0 and divides(multiple, x) for x in widths)
    is_alike = all(val(part).dtype == val(node).dtype for part in parts)
    can_split = is_even and is_alike and sum(widths) == width and len(parts) <= _MAX_PARTS
    return parts if can_split else []
