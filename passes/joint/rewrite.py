"""Turns each GEMM of a converted site into casts and a scaled matmul.

    mm(a, b)  ->  _scaled_mm(quantize(a, amax(a)), quantize(b.T, amax(b.T)).T)

CUDA wants both operands contiguous along the contraction, so `b` is cast as its transpose. A cast
pads with zeros, which add nothing to a product; padded columns are cut off the result.
"""

import operator
from typing import NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ... import ops
from ...compat import symbolic
from ...core import devices
from ...core.options import Options
from ...core.recipes import E4M3, RECIPES, Recipe, Role
from ..ir import graphs
from ..ir.gemms import Gemm, find_gemms, operands
from ..ir.graphs import Emitter, arg, aten, shape, val

OPERAND = "fp8_operand"
"""In the metadata of a `quantize` node: "input", "weight" or "grad_output"."""
ROLE = "fp8_role"
"""In the metadata of a `quantize` or `_scaled_mm` node: the Role of its GEMM."""


class Cast(NamedTuple):
    data: fx.Node
    scale: fx.Node
    in_blocks: bool = False


def rewrite_gemms(graph: fx.Graph, options: Options) -> int:
    gemms = [gemm for gemm in find_gemms(graph, options) if not gemm.is_grouped]
    for gemm in gemms:
        graphs.replace(gemm.node, _rewrite(gemm, options))
    return len(gemms)


def _rewrite(gemm: Gemm, options: Options) -> fx.Node:
    node, recipe = gemm.node, RECIPES[options.recipe]
    dtype = out_dtype = val(node).dtype
    if recipe.per_slice and not devices.has_cublas_scales(val(node).device):
        out_dtype = torch.bfloat16  # torch's own kernel writes bf16, whatever it is asked for
    with graphs.emit_before(node) as emit:
        a, b = (cast(gemm, side, x, side == 1, recipe) for side, x in enumerate(operands(node)))
        padded = shape(b.data)[0] != shape(node)[1]
        bias = None if padded or recipe.blocks or out_dtype != dtype else _fusable_bias(node)
        fast_accum = options.fast_accum and gemm.role is Role.FORWARD
        result = scaled_mm(emit, a, b, bias, out_dtype, fast_accum)
        result.meta[ROLE] = gemm.role
        for dim, operand in enumerate(operands(node)):
            if shape(result)[dim] != shape(node)[dim]:
                result = emit.contiguous(emit.leading(result, dim, operand))
        result = emit.convert(result, dtype)
        return result if bias else graphs.add_bias(emit, result, node)


def scaled_mm(
    emit: Emitter, a: Cast, b: Cast, bias: fx.Node | None, dtype: torch.dtype, fast_accum: bool
) -> fx.Node:
    """``a @ b.T``. Inductor's async TP reads these arguments by position."""
    if a.in_blocks:  # each block's product is promoted to be scaled, so there is no fast form
        return emit(ops.block_scaled_mm, a.data, b.data, a.scale, b.scale, dtype)
    views = cast_emitter(emit)
    scale_b = views.transpose(b.scale) if val(b.scale).dim() else b.scale
    factors = (a.data, views.transpose(b.data), a.scale, scale_b)
    return emit(aten._scaled_mm.default, *factors, bias, None, dtype, fast_accum)


def settings_of(gemm: fx.Node) -> tuple[fx.Node | None, torch.dtype, bool]:
    """The last three arguments of the `scaled_mm` that made it."""
    if gemm.target is ops.block_scaled_mm:
        return None, arg(gemm, 4), False
    return arg(gemm, 4), arg(gemm, 6), arg(gemm, 7)


def _fusable_bias(node: fx.Node) -> fx.Node | None:
    if node.target is not aten.addmm.default or node.kwargs:
        return None
    bias = arg(node, 0)
    dense = shape(bias) == shape(node)[1:] and graphs.strides(bias) == (1,)
    aligned = graphs.is_aligned(symbolic.expression(val(bias).storage_offset()))
    return bias if dense and aligned and val(bias).dtype != torch.float32 else None


def cast_emitter(emit: Emitter) -> Emitter:
    """Selective checkpointing may save a GEMM's result, but that is no reason to save its casts."""
    if "recompute" in emit.meta:
        return emit.with_meta(recompute=CheckpointPolicy.PREFER_RECOMPUTE)
    return emit


def under_transposes(x: fx.Node) -> tuple[fx.Node, bool]:
    """The tensor that all of a site's GEMMs name, and whether `x` is its transpose."""
    rank, transposed = val(x).dim(), False
    while x.target in (aten.permute.default, aten.alias.default):
        if x.target is aten.permute.default:
            dims = [dim % rank for dim in arg(x, 1)]
            if dims[:-2] != [*range(rank - 2)]:
                break
            transposed ^= dims[-1] != rank - 1
        x = arg(x, 0)
    return x, transposed


def quantize_of(gemm: fx.Node, side: int) -> fx.Node:
    """What made an operand of a `scaled_mm`."""
    node = arg(gemm, side)
    while node.target in (aten.permute.default, operator.getitem):
        node = arg(node, 0)
    return node


def cast(
    gemm: Gemm,
    side: int,
    x: fx.Node,
    transpose: bool,
    recipe: Recipe,
    counted_rows: fx.Node | None = None,
) -> Cast:
    """One side of a GEMM: `x`, or its transpose, with the contraction along its rows."""
    emit = cast_emitter(Emitter(gemm.node))
    x, flipped = under_transposes(x)
    transpose ^= flipped
    dtype = recipe.gradient_dtype if side == gemm.gradient else E4M3
    settings = (dtype, recipe.power_of_two, transpose)
    if recipe.blocks:
        node = emit(ops.quantize, x, None, *settings, True, side == gemm.weight)
    else:
        per_slice = ops.PER_COLUMN if transpose else ops.PER_ROW
        mask = [emit.transpose(counted_rows) if flipped else counted_rows] if counted_rows else []
        amaxes = emit(ops.amax, x, *mask)
        amax = emit.item(amaxes, per_slice if recipe.per_slice else ops.PER_TENSOR)
        # The left operand may have any number of rows, but `_scaled_mm` must tell it from 1.
        unknown = symbolic.is_data_dependent(val(x).shape[transpose])
        for_cublas = side == 1 and not gemm.is_grouped
        pad_rows = unknown or (for_cublas and not graphs.is_aligned(shape(x)[transpose]))
        node = emit(ops.quantize, x, amax, *settings, pad_rows)
    node.meta[ROLE] = gemm.role
    node.meta[OPERAND] = {gemm.weight: "weight", gemm.gradient: "grad_output"}.get(side, "input")
    return Cast(emit.item(node, 0), emit.item(node, 1), recipe.blocks)
