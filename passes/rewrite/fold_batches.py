"""Turn a converted site's batched GEMMs into plain or grouped ones, since FP8 has no batched GEMM.

bmm(x, expand(w))           ->  view(mm(view(x), w))
sum(bmm(x.mT, grad), dim=0) ->  mm(view(x).T, view(grad))
bmm(x, stacked_w)           ->  view(_grouped_mm(view(x), stacked_w, offs))

Where the plan has no grouped GEMM, the last is ``cat([mm(x[0], stacked_w[0]), ...])``.
"""

import torch
from torch import fx

from ..ir import graphs, routing
from ..ir.casts import strip_transposes
from ..ir.context import Context
from ..ir.graphs import Emitter, arg, aten, shape, val
from ..ir.nodes import Gemm

_VALUE_PRESERVING = (*graphs.RESHAPES, graphs.CONVERT, aten.expand.default)


def fold_batches(graph: fx.Graph, context: Context) -> int:
    batched = [x for x in Gemm.all(graph) if val(x.node).dim() == 3 and not x.is_grouped]
    for gemm in batched:
        node = gemm.node
        a, b = gemm.factors
        if gemm.weight is None and (total := _batch_sum(node)):
            with graphs.emit_before(total) as emit:
                emit.meta = Emitter(node).meta
                left = emit.transpose(_fold(emit, emit.transpose(a)))
                product = emit.convert(_mm(emit, gemm, left, _fold(emit, b)), val(total).dtype)
                sizes = [*[1] * (val(total).dim() - 2), *emit.sizes(product)]
                graphs.replace(total, emit.view(product, sizes))
            continue
        with graphs.emit_before(node) as emit:
            in_groups = context.site(node).batch_as_groups and shape(a)[0] != 1
            stacked = _to_grouped_mm if in_groups else _unroll
            product = _fold_shared_weight(emit, gemm, a, b) or stacked(emit, gemm, a, b)
            result = graphs.add_bias(emit, emit.convert(product, val(node).dtype), node)
        graphs.replace(node, result)
    return len(batched)


def _mm(emit: Emitter, like: Gemm, a: fx.Node, b: fx.Node, swapped: bool = False) -> fx.Node:
    return _label_like(emit(aten.mm.default, a, b), like, swapped)


def _label_like(node: fx.Node, like: Gemm, swapped: bool) -> fx.Node:
    sides = (side if side is None else side ^ swapped for side in (like.weight, like.gradient))
    Gemm(node).label(like.role, *sides)
    return node


def _fold(emit: Emitter, x: fx.Node) -> fx.Node:
    """Flatten (batch, rows, columns) to (batch * rows, columns). The cast fuses the clone."""
    return emit.view(emit.contiguous(x), [-1, emit.size(x, 2)])


def _is_expanded(x: fx.Node) -> bool:
    """Return whether the batch is one matrix expanded, perhaps since copied by autocast."""
    while shape(x)[0] != 1 and graphs.strides(x)[0] != 0:
        transposes = x.target is aten.permute.default and arg(x, 1)[0] == 0
        keeps_values = x.target in _VALUE_PRESERVING and shape(arg(x, 0)) == shape(x)
        if not (transposes or keeps_values):
            return False
        x = arg(x, 0)
    return True


def _fold_shared_weight(emit: Emitter, gemm: Gemm, a: fx.Node, b: fx.Node) -> fx.Node | None:
    if gemm.weight is None:
        return None
    weight = (a, b)[gemm.weight]
    if not _is_expanded(weight):
        return None
    weight_first = gemm.weight == 0
    x, weight = (emit.transpose(b), emit.transpose(a)) if weight_first else (a, b)
    product = _mm(emit, gemm, _fold(emit, x), emit(aten.select.int, weight, 0, 0), weight_first)
    product = emit.view(product, [emit.size(x, 0), emit.size(x, 1), emit.size(weight, 2)])
    return emit.contiguous(emit.transpose(product)) if weight_first else product


def _to_grouped_mm(emit: Emitter, gemm: Gemm, a: fx.Node, b: fx.Node) -> fx.Node:
    def rows(x: fx.Node, transpose: bool) -> fx.Node:
        """Flatten `x` the same way in all three GEMMs, so that CSE shares its amaxes."""
        x, flipped = strip_transposes(x)
        return _fold(emit, emit.transpose(x) if flipped != transpose else x)

    groups = int(val(a).shape[0])
    if gemm.weight is None:
        factors = (emit.transpose(rows(a, True)), rows(b, False))
        return _grouped_mm(emit, gemm, *factors, groups, emit.size(b, 1))
    weight_first = gemm.weight == 0
    x, stack = (b, emit.transpose(a)) if weight_first else (a, b)
    tokens = emit.size(x, 2 if weight_first else 1)
    product = _grouped_mm(emit, gemm, rows(x, weight_first), stack, groups, tokens)
    product = emit.view(product, [groups, tokens, emit.size(stack, 2)])
    return emit.contiguous(emit.transpose(product)) if weight_first else product


def _grouped_mm(
    emit: Emitter, like: Gemm, a: fx.Node, b: fx.Node, groups: int, tokens: int | fx.Node
) -> fx.Node:
    settings = {"start": 1, "step": 1, "dtype": torch.int32, "requires_grad": False}
    counts = emit(routing.IOTA, groups, device=val(a).device, **settings)
    offs = emit(aten.mul.Tensor, counts, tokens)
    # torch's meta function rejects dtypes and sizes that our GEMM, which replaces this one, takes.
    sizes = (*[groups] * (like.weight is None), val(a).shape[0], val(b).shape[-1])
    node = emit.graph.call_function(aten._grouped_mm.default, (a, b, offs))
    node.meta = emit.meta | {"val": val(like.node).new_empty(sizes)}
    return _label_like(node, like, swapped=like.weight == 0)


def _unroll(emit: Emitter, gemm: Gemm, a: fx.Node, b: fx.Node) -> fx.Node:
    products = (
        _mm(emit, gemm, emit(aten.select.int, a, 0, i), emit(aten.select.int, b, 0, i))
        for i in range(int(val(a).shape[0]))
    )
    return emit(aten.cat.default, [emit(aten.unsqueeze.default, x, 0) for x in products])


def _batch_sum(bmm: fx.Node) -> fx.Node | None:
    """Return the sum over the batch that is the only use of `bmm`: the backward of an expand."""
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
