"""Turns a converted site's batched GEMMs into plain ones, since FP8 has no batched GEMM.

bmm(x, expand(w))           ->  view(mm(view(x), w))
sum(bmm(x.mT, grad), dim=0) ->  mm(view(x).T, view(grad))
bmm(x, stacked_w)           ->  cat([mm(x[0], stacked_w[0]), ...])
"""

from torch import fx

from ..ir import graphs
from ..ir.context import Context
from ..ir.graphs import Emitter, arg, aten, shape, val
from ..ir.nodes import Gemm

_COPIES = (*graphs.RESHAPES, graphs.CONVERT, aten.expand.default)


def fold_batches(graph: fx.Graph, context: Context) -> int:
    batched = [x for x in Gemm.all(graph) if val(x.node).dim() == 3 and not x.is_grouped]
    for gemm in batched:
        node = gemm.node
        a, b = gemm.factors
        if gemm.weight is None and (total := _batch_sum(node)):
            with graphs.emit_before(total) as emit:
                emit.meta = Emitter(node).meta
                product = _mm(
                    emit, gemm, emit.transpose(_fold(emit, emit.transpose(a))), _fold(emit, b)
                )
                product = emit.convert(product, val(total).dtype)
                graphs.replace(total, emit.view(product, _sum_sizes(emit, total, product)))
            continue
        with graphs.emit_before(node) as emit:
            product = _shared_weight(emit, gemm, a, b) or _unrolled(emit, gemm, a, b)
            result = graphs.add_bias(emit, emit.convert(product, val(node).dtype), node)
        graphs.replace(node, result)
    return len(batched)


def _mm(emit: Emitter, like: Gemm, a: fx.Node, b: fx.Node, swapped: bool = False) -> fx.Node:
    sides = (side if side is None else side ^ swapped for side in (like.weight, like.gradient))
    Gemm(node := emit(aten.mm.default, a, b)).label(like.role, *sides)
    return node


def _fold(emit: Emitter, x: fx.Node) -> fx.Node:
    """(batch, rows, columns) as (batch * rows, columns). The cast reads through the copy."""
    return emit.view(emit.contiguous(x), [-1, emit.size(x, 2)])


def _is_one_matrix(x: fx.Node) -> bool:
    """Whether all members of the batch are the same, perhaps since copied by autocast."""
    while shape(x)[0] != 1 and graphs.strides(x)[0] != 0:
        transposes = x.target is aten.permute.default and arg(x, 1)[0] == 0
        copies = x.target in _COPIES and shape(arg(x, 0)) == shape(x)
        if not (transposes or copies):
            return False
        x = arg(x, 0)
    return True


def _shared_weight(emit: Emitter, gemm: Gemm, a: fx.Node, b: fx.Node) -> fx.Node | None:
    if gemm.weight is None:
        return None
    weight = (a, b)[gemm.weight]
    if not _is_one_matrix(weight):
        return None
    weight_first = gemm.weight == 0
    x, weight = (emit.transpose(b), emit.transpose(a)) if weight_first else (a, b)
    product = _mm(emit, gemm, _fold(emit, x), emit(aten.select.int, weight, 0, 0), weight_first)
    product = emit.view(product, [emit.size(x, 0), emit.size(x, 1), emit.size(weight, 2)])
    return emit.contiguous(emit.transpose(product)) if weight_first else product


def _unrolled(emit: Emitter, gemm: Gemm, a: fx.Node, b: fx.Node) -> fx.Node:
    products = (
        _mm(emit, gemm, emit(aten.select.int, a, 0, i), emit(aten.select.int, b, 0, i))
        for i in range(int(val(a).shape[0]))
    )
    return emit(aten.cat.default, [emit(aten.unsqueeze.default, x, 0) for x in products])


def _batch_sum(bmm: fx.Node) -> fx.Node | None:
    """The sum over all of the batch that is the only use of `bmm`: the backward of an expand."""
    node = bmm
    while len(node.users) == 1:
        (user,) = node.users
        if user.target is aten.sum.dim_IntList:
            rank = val(node).dim()
            summed = {dim % rank for dim in arg(user, 1)}
            kept = [size for dim, size in enumerate(shape(node)[:-2]) if dim not in summed]
            whole_batch = all(size == 1 for size in kept) and max(summed) < rank - 2
            return user if whole_batch and shape(node)[-2:] == shape(bmm)[1:] else None
        if user.target not in (*graphs.RESHAPES, graphs.CONVERT):
            break
        node = user
    return None


def _sum_sizes(emit: Emitter, total: fx.Node, product: fx.Node) -> list[int | fx.Node]:
    return [*[1] * (val(total).dim() - 2), emit.size(product, 0), emit.size(product, 1)]
