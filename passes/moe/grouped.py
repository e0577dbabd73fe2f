"""Turn the grouped GEMMs of stacked experts into casts and a scaled grouped GEMM.

    _grouped_mm(x, w, offs)    ->  grouped_scaled_mm(quantize(x), quantize(w as one matrix), offs)
    _grouped_mm(g.T, x, offs)  ->  grouped_scaled_mm(quantize(g.T), quantize(x.T), offs)

The first is M-grouped (forward, dgrad), and the second K-grouped (wgrad). No scale is shared by two
experts, so one expert's values change no other's result. The rows after the last group may hold
anything. No group's size is read on the host.
"""

from torch import fx

from ... import ops
from ...compat import symbolic
from ...core.recipes import GemmRole
from ..ir import graphs, routing
from ..ir.casts import Cast, cast_emitter, operand_format, quantize, strip_transposes
from ..ir.context import Context
from ..ir.graphs import Emitter, arg, aten, shape, val
from ..ir.nodes import Gemm


def rewrite_grouped_gemms(graph: fx.Graph, context: Context) -> int:
    gemms = [gemm for gemm in Gemm.all(graph) if gemm.is_grouped]
    ids: dict[tuple[fx.Node, object], fx.Node] = {}
    for gemm in gemms:
        with graphs.emit_before(gemm.node) as emit:
            left, right = gemm.factors
            views = cast_emitter(emit)
            if gemm.weight is None:
                rows = views.transpose(left), right
                if (key := (_offs(gemm), shape(right)[0])) not in ids:
                    # Backward has the gradient anyway, and would have the input saved for its size.
                    ids[key] = _group_ids(views, rows[gemm.gradient], _offs(gemm))
                a = _cast_tokens(views, gemm, 0, rows[0], context, ids[key])
                b = _cast_tokens(views, gemm, 1, right, context, ids[key])
            else:
                x, stack = (left, views.transpose(right))[:: 1 if gemm.weight else -1]
                a = _cast_tokens(views, gemm, 1 - gemm.weight, x, context)
                b = _cast_stack(views, gemm, stack, context)
            args = (a.data, b.data, a.scale, b.scale, _offs(gemm), _accumulation(gemm, context))
            result = emit(ops.grouped_scaled_mm, *args)
            if gemm.weight is not None and shape(result)[0] != shape(x)[0]:
                result = emit.narrow_like(result, 0, x)
            result = emit.contiguous(emit.transpose(result) if gemm.weight == 0 else result)
            result = emit.convert(result, val(gemm.node).dtype)
        graphs.replace(gemm.node, result)
    return len(gemms)


def _accumulation(gemm: Gemm, context: Context) -> str:
    if context.options.fast_accum is False:
        return "promoted"
    return "fast" if context.options.fast_accum and gemm.role is GemmRole.FORWARD else "chunked"


def _offs(gemm: Gemm) -> fx.Node:
    return gemm.node.kwargs.get("offs") or arg(gemm.node, 2)  # type: ignore[return-value]


def _group_ids(emit: Emitter, x: fx.Node, offs: fx.Node) -> fx.Node:
    """Return the group of each row of `x`. The rows after the last group get its index."""
    rows = routing.arange_like(emit, x, val(offs).dtype)
    ids = emit(aten.bucketize.Tensor, rows, offs, right=True, out_int32=True)
    return emit(aten.clamp_max.default, ids, int(shape(offs)[0]) - 1)


def _cast_tokens(
    emit: Emitter, gemm: Gemm, side: int, x: fx.Node, context: Context, ids: fx.Node | None = None
) -> Cast:
    """Cast `x`, which has a row for each token. With its rows' group `ids`, cast its transpose."""
    x, flipped = strip_transposes(x)
    x, transpose = emit.transpose(x) if flipped else x, ids is not None
    to = operand_format(gemm, side, shape(x)[not transpose], context)
    amax = emit.item(emit(ops.amax, x, _offs(gemm)), ops.amax_for(to, transpose))
    pad_rows = symbolic.is_data_dependent(val(x).shape[transpose])
    return quantize(emit, x, amax, to, (gemm.role, gemm.operand(side)), transpose, pad_rows, ids)


def _cast_stack(emit: Emitter, gemm: Gemm, stack: fx.Node, context: Context) -> Cast:
    """Cast `stack`, which is (experts, width, contraction), as one matrix."""
    assert gemm.weight is not None
    experts, width, k = map(int, val(stack).shape)
    to = operand_format(gemm, gemm.weight, shape(stack)[2], context)
    transpose = graphs.strides(stack)[2] != 1
    stack, flipped = strip_transposes(stack)
    if flipped != transpose:
        stack = emit.transpose(stack)
    # The amaxes are found in memory order, so that both layouts share that read.
    matrix = emit.view(emit.contiguous(stack), [-1, width if transpose else k])
    amax = emit.item(emit(ops.amax, matrix, None, experts), ops.amax_for(to, transpose))
    if transpose:  # with the experts side by side, each column belongs to one of them
        side_by_side = emit.contiguous(emit(aten.permute.default, stack, [1, 0, 2]))
        matrix, amax = emit.view(side_by_side, [k, -1]), emit.view(amax, [1, -1])
    use = (gemm.role, gemm.operand(gemm.weight))
    data, scale, _ = quantize(emit, matrix, amax, to, use, transpose)
    return Cast(emit.view(data, [experts, width, -1]), emit.view(scale, [experts, width, 1]), to)
