"""Build casts, and the scaled GEMMs that take them."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ... import ops
from ...compat import symbolic
from ...core.formats import ALIGNMENT, FAST_ACCUM_MAX_K, Format
from ...core.recipes import GemmRole, Operand
from ...kernels.indexing import Size, divides
from . import graphs
from .context import Context
from .graphs import Emitter, arg, aten, shape, val
from .nodes import Gemm, Quantize, ScaledMm

_CACHE_LINE = 128
_SHORT_ROW = 512
"""Below this, padding to a cache line would add more work than it saves."""


class Cast(NamedTuple):
    data: fx.Node
    scale: fx.Node
    format: Format


def cast_emitter(emit: Emitter) -> Emitter:
    """Return an emitter for casts: selective checkpointing may save a GEMM, but not its casts."""
    if "recompute" in emit.meta:
        return emit.with_meta(recompute=CheckpointPolicy.PREFER_RECOMPUTE)
    return emit


def strip_transposes(x: fx.Node) -> tuple[fx.Node, bool]:
    """Return the tensor under `x`'s transposes and aliases, and whether `x` is its transpose."""
    rank, transposed = val(x).dim(), False
    while x.target in (aten.permute.default, aten.alias.default):
        if x.target is aten.permute.default:
            dims = [dim % rank for dim in arg(x, 1)]
            if dims[:-2] != [*range(rank - 2)]:
                break
            transposed ^= dims[-1] != rank - 1
        x = arg(x, 0)
    return x, transposed


def quantize(
    emit: Emitter,
    x: fx.Node,
    amax: fx.Node | None,
    to: Format,
    use: tuple[GemmRole, Operand],
    transpose: bool = False,
    pad_rows: bool = False,
    group_ids: fx.Node | None = None,
) -> Cast:
    cast = Quantize(emit(ops.quantize, x, amax, to.encode(), transpose, pad_rows, group_ids))
    cast.role, cast.operand = use
    return Cast(emit.item(cast.node, 0), emit.item(cast.node, 1), to)


def operand_format(gemm: Gemm, side: int, contraction: Size, context: Context) -> Format:
    to = context.site(gemm.node).recipe.formats[gemm.role, gemm.operand(side)]
    return to if to.is_blockwise else replace(to, row_alignment=_row_alignment(gemm, contraction))


def cast_operand(gemm: Gemm, side: int, x: fx.Node, transpose: bool, context: Context) -> Cast:
    """Cast one operand of a dense GEMM to K-major FP8: `x`, or its transpose."""
    emit, use = cast_emitter(Emitter(gemm.node)), (gemm.role, gemm.operand(side))
    x, flipped = strip_transposes(x)
    transpose ^= flipped
    to = operand_format(gemm, side, shape(x)[not transpose], context)
    if to.is_blockwise:
        return quantize(emit, x, None, to, use, transpose, pad_rows=True)
    amax = emit.item(emit(ops.amax, x), ops.amax_for(to, transpose))
    # The left operand may have any number of rows, but `_scaled_mm` must tell it from 1.
    unknown = symbolic.is_data_dependent(val(x).shape[transpose])
    pad_rows = unknown or (side == 1 and not graphs.is_aligned(shape(x)[transpose]))
    return quantize(emit, x, amax, to, use, transpose, pad_rows)


def _row_alignment(gemm: Gemm, length: Size) -> int:
    """Return the multiple to which the contraction is padded.

    GEMMs need 16 bytes, but they and the casts are slow on odd multiples, and fastest on cache
    lines. Features are padded that far only if they are no multiple of 32, because an operand that
    arrives in FP8 cannot be reused once it must be padded.
    """
    if length.is_number and length < _SHORT_ROW:
        return ALIGNMENT
    if gemm.role is GemmRole.GRAD_WEIGHT:
        return ALIGNMENT if divides(_CACHE_LINE, length) else _CACHE_LINE
    is_slow = length.is_number and not divides(2 * ALIGNMENT, length) and not gemm.is_grouped
    return _CACHE_LINE if is_slow else ALIGNMENT


def consumer_casts(readers: Sequence[fx.Node], context: Context) -> list[Quantize]:
    """Return the casts among a collective's `readers`, or [] if it cannot send FP8 for them."""
    casts = [Quantize(x) for x in readers if x.target not in (ops.amax, aten.sym_size.int)]
    if not all(Quantize.of(x.node) and context.site(x.node).fp8_collectives for x in casts):
        return []
    return [] if any(x.operand is Operand.WEIGHT for x in casts) else casts


def unpad(emit: Emitter, data: fx.Node, like: fx.Node) -> fx.Node:
    """Drop the columns with which the cast of `like` padded `data`."""
    return data if shape(data) == shape(like) else emit.contiguous(emit.narrow_like(data, 1, like))


def dequantize(emit: Emitter, data: fx.Node, scale: fx.Node, dtype: torch.dtype) -> fx.Node:
    return emit.convert(emit(aten.mul.Tensor, emit.convert(data, torch.float32), scale), dtype)


def uses_fast_accum(role: GemmRole, a: Cast, context: Context) -> bool:
    """Return whether a GEMM with this left operand never promotes its partial sums."""
    if role is not GemmRole.FORWARD:
        return False
    if (asked := context.options.fast_accum) is not None:
        return asked
    k = shape(a.data)[1]
    return bool(k.is_number and k <= FAST_ACCUM_MAX_K)


def scaled_mm(
    emit: Emitter,
    role: GemmRole,
    a: Cast,
    b: Cast,
    bias: fx.Node | None,
    dtype: torch.dtype,
    fast_accum: bool,
) -> fx.Node:
    """Emit ``a @ b.T``. The arguments are positional, as Inductor's async TP reads them."""
    if a.format.is_blockwise:  # each block's product is promoted to be scaled, so none is fast
        formats = (a.format.encode(), b.format.encode())
        node = emit(ops.block_scaled_mm, a.data, b.data, a.scale, b.scale, *formats, dtype)
    else:
        views = cast_emitter(emit)
        scale_b = views.transpose(b.scale) if b.format.per_row else b.scale
        factors = (a.data, views.transpose(b.data), a.scale, scale_b)
        node = emit(aten._scaled_mm.default, *factors, bias, None, dtype, fast_accum)
    ScaledMm(node).role = role
    return node


def recast(emit: Emitter, like: Quantize, x: fx.Node, amax: fx.Node | None) -> Quantize:
    """Emit a cast of other inputs, with the format, layout and tags of `like`."""
    node = emit(ops.quantize, x, amax, *like.settings, like.group_ids)
    node.meta = like.node.meta | {"val": val(node)}
    return Quantize(node)


def use_pow2_scales(cast: Quantize) -> None:
    """Round scales to powers of two, which recast FP8 exactly if it had such scales, or none."""
    cast.node.update_arg(2, replace(cast.format, power_of_two=True).encode())


def join(
    emit: Emitter,
    casts: Sequence[Quantize],
    dim: int,
    factors: Sequence[tuple[fx.Node, fx.Node]] = (),
) -> Cast:
    """Concatenate the casts' results along the contraction (dim 1) or across it (dim 0).

    That is free, because each cast writes its own slice. Parts that end up under one scale are cast
    with the largest of their amaxes. With `factors`, a power of two and its inverse for each part,
    they are cast as if multiplied by those, and the scale is the first part's.
    """
    to, amaxes = casts[0].format, [cast.amax for cast in casts]
    one_scale = to.per_tensor or (to.per_row and dim == 1)
    if one_scale:
        recomputed = emit.with_meta(recompute=CheckpointPolicy.MUST_RECOMPUTE)
        for part, (factor, _) in enumerate(factors):
            amaxes[part] = recomputed(aten.mul.Tensor, amaxes[part], factor)
        largest = functools.reduce(functools.partial(recomputed, aten.maximum.default), amaxes)
        amaxes = [largest] * len(casts)
        for part, (_, inverse) in enumerate(factors):
            amaxes[part] = recomputed(aten.mul.Tensor, largest, inverse)
    data: list[fx.Node] = []
    scales: list[fx.Node] = []
    for old, amax in zip(casts, amaxes, strict=True):
        new = recast(emit, old, old.x, amax).node
        data.append(emit.item(new, 0))
        if not (one_scale and scales):
            scales.append(emit.item(new, 1))
    joined = emit(ops.concat, data, dim)
    if one_scale:
        return Cast(joined, scales[0], to)
    is_next_dim = to.transposed_scales or casts[0].group_ids
    return Cast(joined, emit(ops.concat, scales, 1 - dim if is_next_dim else dim), to)
