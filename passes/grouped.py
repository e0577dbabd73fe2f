"""Turns the grouped GEMMs of stacked experts into casts and a scaled grouped GEMM.

    _grouped_mm(x, w, ends)    ->  grouped_scaled_mm(quantize(x), quantize(w as one matrix), ends)
    _grouped_mm(g.T, x, ends)  ->  the same, of space(g) and space(x)

The second is grad-weight, whose groups are ranges of the contraction. FP8 needs those to be
multiples of 16 long, so `space` moves them apart and leaves out the rows after the last. A column
there has one scale for all experts. No group's size is read on the host.
"""

from torch import fx

from .. import ops
from ..kernels.program import aligned
from ..options import Options
from ..recipes import RECIPES, Recipe, Role
from . import graphs
from .gemms import Gemm, find_gemms, operands
from .graphs import Emitter, arg, aten, shape, val
from .rewrite import Cast, cast, cast_emitter


def rewrite_grouped_gemms(graph: fx.Graph, options: Options) -> int:
    gemms = [gemm for gemm in find_gemms(graph, options) if gemm.is_grouped]
    recipe = RECIPES[options.recipe].for_groups
    for gemm in gemms:
        with graphs.emit_before(gemm.node) as emit:
            if gemm.weight is None:
                result = _along_the_contraction(emit, gemm, recipe)
            else:
                fast_accum = options.fast_accum and gemm.role is Role.FORWARD
                result = _against_a_stack(emit, gemm, gemm.weight, recipe, fast_accum)
        graphs.replace(gemm.node, result)
    return len(gemms)


def _ends(gemm: Gemm) -> fx.Node:
    return gemm.node.kwargs.get("offs") or arg(gemm.node, 2)  # type: ignore[return-value]


def _against_a_stack(
    emit: Emitter, gemm: Gemm, side: int, recipe: Recipe, fast_accum: bool
) -> fx.Node:
    views = cast_emitter(emit)
    x, stack = operands(gemm.node)[1 - side], operands(gemm.node)[side]
    if side == 0:  # the result is transposed too
        x = views.transpose(x)
    else:
        stack = views.transpose(stack)
    a, b = cast(gemm, 1 - side, x, False, recipe), _cast_stack(views, gemm, side, stack, recipe)
    result = emit(ops.grouped_scaled_mm, a.data, b.data, a.scale, b.scale, _ends(gemm), fast_accum)
    if shape(result)[0] != shape(x)[0]:
        result = emit.leading(result, 0, x)
    result = _cut(emit, result, 1, int(val(stack).shape[1]))
    return emit.contiguous(emit.transpose(result) if side == 0 else result)


def _cast_stack(emit: Emitter, gemm: Gemm, side: int, stack: fx.Node, recipe: Recipe) -> Cast:
    """`stack` is (experts, width, contraction). It is cast as a matrix, in the order of memory."""
    experts, width, depth = map(int, val(stack).shape)
    transpose = graphs.strides(stack)[2] != 1
    if padding := aligned(width) - width:
        stack = emit(aten.constant_pad_nd.default, stack, [0, 0, 0, padding], 0)
    if transpose:
        columns = emit(aten.permute.default, stack, [2, 0, 1])
        matrix = emit.view(emit.contiguous(columns), [depth, -1])
    else:
        matrix = emit.view(emit.contiguous(stack), [-1, depth])
    parts = cast(gemm, side, matrix, transpose, recipe)
    sizes = [experts, width + padding, -1]
    return Cast(emit.view(parts.data, sizes), emit.view(parts.scale, sizes))


def _along_the_contraction(emit: Emitter, gemm: Gemm, recipe: Recipe) -> fx.Node:
    left, right = operands(gemm.node)
    spacing = emit(ops.space_groups, _ends(gemm), emit.size(right, 0))
    rows, ends = emit.item(spacing, 0), emit.item(spacing, 1)
    kept = emit(aten.unsqueeze.default, emit(aten.ge.Scalar, rows, 0), 1)

    def spaced(side: int, x: fx.Node) -> Cast:
        moved = emit(aten._unsafe_masked_index.default, x, kept, [rows], 0)
        return cast(gemm, side, moved, True, recipe)

    a, b = spaced(0, emit.transpose(left)), spaced(1, right)
    result = emit(ops.grouped_scaled_mm, a.data, b.data, a.scale, b.scale, ends, False)
    return emit.contiguous(_cut(emit, result, 2, int(val(right).shape[1])))


def _cut(emit: Emitter, x: fx.Node, dim: int, size: int) -> fx.Node:
    return x if shape(x)[dim] == size else emit(aten.slice.Tensor, x, dim, 0, size)
