"""Turns the grouped GEMMs of stacked experts into casts and a scaled grouped GEMM.

    _grouped_mm(x, w, ends)    ->  grouped_scaled_mm(quantize(x), quantize(w as one matrix), ends)
    _grouped_mm(g.T, x, ends)  ->  grouped_scaled_mm(quantize(g.T), quantize(x.T), ends)

The second is grad-weight, whose groups are ranges of the contraction. Every operand is cast as a
dense matrix is, so a column has one scale for all experts. The rows after the last group may hold
anything, and count towards no scale. No group's size is read on the host.
"""

from torch import fx

from ... import ops
from ...core.recipes import Role
from ...kernels.program import aligned
from ..ir import graphs, routing
from ..ir.casts import Cast, cast_emitter, cast_operand, under_transposes
from ..ir.context import Context
from ..ir.graphs import Emitter, arg, aten, shape, val
from ..ir.nodes import Gemm


def rewrite_grouped_gemms(graph: fx.Graph, context: Context) -> int:
    gemms = [gemm for gemm in Gemm.all(graph) if gemm.is_grouped]
    masks: dict[tuple[fx.Node, object], fx.Node] = {}

    def tokens(gemm: Gemm, side: int, x: fx.Node, transpose: bool) -> Cast:
        """`x` has a row for each token."""
        if gemm.is_full:
            return cast_operand(gemm, side, x, transpose, context)
        emit, key = cast_emitter(Emitter(gemm.node)), (_ends(gemm), shape(x)[0])
        if key not in masks:
            masks[key] = _rows_in_groups(emit, x, _ends(gemm))
        return cast_operand(gemm, side, x, transpose, context, masks[key])

    for gemm in gemms:
        with graphs.emit_before(gemm.node) as emit:
            left, right = gemm.factors
            views = cast_emitter(emit)
            if gemm.weight is None:
                a, b = tokens(gemm, 0, views.transpose(left), True), tokens(gemm, 1, right, True)
            else:
                x, stack = (left, views.transpose(right))[:: 1 if gemm.weight else -1]
                a = tokens(gemm, 1 - gemm.weight, x, False)
                b = _cast_stack(views, gemm, stack, context)
            args = (a.data, b.data, a.scale, b.scale, _ends(gemm), _accumulation(gemm, context))
            result = emit(ops.grouped_scaled_mm, *args)
            if gemm.weight is not None and shape(result)[0] != shape(x)[0]:
                result = emit.leading(result, 0, x)
            result = emit.contiguous(emit.transpose(result) if gemm.weight == 0 else result)
            result = emit.convert(result, val(gemm.node).dtype)
        graphs.replace(gemm.node, result)
    return len(gemms)


def _accumulation(gemm: Gemm, context: Context) -> str:
    if not context.options.fast_accum:
        return "promoted"
    return "fast" if gemm.role is Role.FORWARD else "chunked"


def _ends(gemm: Gemm) -> fx.Node:
    return gemm.node.kwargs.get("offs") or arg(gemm.node, 2)  # type: ignore[return-value]


def _rows_in_groups(emit: Emitter, x: fx.Node, ends: fx.Node) -> fx.Node:
    rows = routing.count_up(emit, x, val(ends).dtype)
    last = emit(aten.select.int, ends, 0, -1)
    return emit(aten.unsqueeze.default, emit(aten.lt.Tensor, rows, last), 1)


def _cast_stack(emit: Emitter, gemm: Gemm, stack: fx.Node, context: Context) -> Cast:
    """`stack` is (experts, width, contraction). It is cast as a matrix, in the order of memory."""
    assert gemm.weight is not None
    experts, width, k = map(int, val(stack).shape)
    transpose = graphs.strides(stack)[2] != 1
    stack, flipped = under_transposes(stack)
    if flipped != transpose:
        stack = emit.transpose(stack)
    if transpose and (padding := aligned(k) - k):  # TMA reads from aligned addresses
        stack = emit(aten.constant_pad_nd.default, stack, [0, 0, 0, padding], 0)
    matrix = emit.view(emit.contiguous(stack), [-1, width if transpose else k])
    data, scale, to = cast_operand(gemm, gemm.weight, matrix, transpose, context)
    if not transpose:
        return Cast(
            emit.view(data, [experts, width, -1]), emit.view(scale, [experts, width, 1]), to
        )
    data = emit(aten.permute.default, emit.view(data, [width, experts, -1]), [1, 0, 2])
    return Cast(data, emit(aten.expand.default, scale, [experts, width, 1]), to)
