"""Cast an activation or a gradient before its all-gather, if only FP8 GEMMs use the result.

    all_gather(x)  ->  all_gather(data) * all_gather(scales), where data, scales = quantize(x)

Siblings that gather the same value share one gather. `reuse_fp8` then hands the GEMMs the gathered
bytes. A row's scale is computed on the rank that owns it. A tensorwise scale takes all amaxes.

Every rank must decide alike here, so nothing depends on the size of a weight's shard.
The plan says for which sites that holds.
"""

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import fx

from ... import ops
from ...compat import inductor, symbolic
from ...core.formats import Format
from ...core.recipes import GemmRole, Operand
from ...kernels.indexing import divides
from ..ir import graphs, row_moves
from ..ir.casts import cast_emitter, consumer_casts, dequantize, quantize, unpad, use_pow2_scales
from ..ir.context import Context
from ..ir.cse import eliminate_duplicates
from ..ir.graphs import ALL_GATHER, WAIT, Emitter, arg, aten, shape, val
from ..ir.nodes import Quantize

_PASS_THROUGH = (WAIT, graphs.CONVERT, aten.permute.default, *row_moves.MOVES)
_TRANSPARENT = (graphs.CONVERT, aten.clone.default, aten.constant_pad_nd.default, *graphs.RESHAPES)


def gather_in_fp8(graph: fx.Graph, context: Context) -> int:
    gathers = [x for x in sorted(graphs.find(graph, ALL_GATHER)) if _casts_fed_by(x, context)]
    chain = {node for gather in gathers for node in graphs.downstream(gather, _PASS_THROUGH)[0]}

    def phase(node: fx.Node) -> Hashable | None:
        return graphs.partition_tags(node) if node in chain else None

    duplicates = eliminate_duplicates(graph, phase, _TRANSPARENT) if gathers else []
    gathers = [gather for gather in gathers if gather not in duplicates]
    for gather in gathers:
        _send_fp8(gather, context)
    return len(gathers)


def _casts_fed_by(gather: fx.Node, context: Context) -> list[Quantize]:
    """Return the casts of the gathered values, or [] if anything else reads them."""
    if val(gather).dim() < 2 or not shape(gather)[-1].is_number or len(gather.users) != 1:
        return []
    casts = consumer_casts(graphs.downstream(gather, _PASS_THROUGH)[1], context)
    return casts if len({cast.format.dtype for cast in casts}) == 1 else []


def _comm_format(wait: fx.Node, casts: list[Quantize], context: Context) -> Format:
    """Return the format to all-gather in.

    A row's scale is exact only if a GEMM that wants such scales takes the rows as they come. A
    gradient, or rows that are joined along the contraction, are cast again. With powers of two on
    both sides, that rounds nothing.
    """
    wire = replace(context.site(casts[0].node).recipe.wire, dtype=casts[0].format.dtype)
    is_taken = any(
        row_moves.source_of(cast.x, lambda node: node is wait)
        for cast in casts
        if not (cast.format.power_of_two or cast.transpose)
    )
    return replace(wire, power_of_two=True) if wire.per_row and not is_taken else wire


def _send_fp8(gather: fx.Node, context: Context) -> None:
    (wait,) = gather.users
    casts = _casts_fed_by(gather, context)
    wire = _comm_format(wait, casts, context)
    if wire.power_of_two:
        for cast in casts:
            use_pow2_scales(cast)
    with graphs.emit_before(gather) as emit:
        data, scale = _cast_and_gather(emit, gather, wire, context)
    datas, scales = {wait: data}, {wait: scale}

    # Dequantising last keeps the copies in between small, and next to the casts that absorb it.
    for x in sorted({cast.x for cast in casts}):
        if row_moves.source_of(x, lambda node: node is wait):
            rows = row_moves.replay(x, datas)
            row_scales = row_moves.replay(x, scales) if wire.per_row else scale
            with graphs.emit_before(x) as emit:
                new = dequantize(cast_emitter(emit), rows, row_scales, val(x).dtype)
            x.replace_all_uses_with(new)
    for node in reversed(graphs.downstream(wait, _PASS_THROUGH)[0][1:]):
        if not node.users:
            node.graph.erase_node(node)
    if wait.users:
        with graphs.emit_before(wait) as emit:
            wait.replace_all_uses_with(dequantize(cast_emitter(emit), data, scale, val(wait).dtype))
    # A collective has side effects, so nothing else would remove these two.
    wait.graph.erase_node(wait)
    gather.graph.erase_node(gather)


def _scales_are_aligned(rows: int | torch.SymInt) -> bool:
    """Return whether each rank's fp32 scales are 16-byte aligned, for async TP's cuBLAS calls."""
    if divides(4, symbolic.expression(rows)):
        return True
    return symbolic.can_guard(rows) and bool(rows % 4 == 0)


def _cast_and_gather(
    emit: Emitter, gather: fx.Node, wire: Format, context: Context
) -> tuple[fx.Node, fx.Node]:
    """Return the gathered FP8 data, shaped as the gather's result, and broadcastable scales."""
    shard, local = arg(gather, 0), cast_emitter(emit)
    *leading, width = local.sizes(shard)

    def gathered(x: fx.Node) -> fx.Node:
        return emit(WAIT, emit(ALL_GATHER, x, *gather.args[1:]))

    matrix = local.view(shard, [-1, width])
    amax = local.item(local(ops.amax, matrix), ops.amax_for(wire))
    if wire.per_tensor:  # an all-reduce would do, but gloo's maximum can drop a NaN
        amax = local(aten.amax.default, gathered(local.view(amax, [1])), [0])
    data, scale, _ = quantize(local, matrix, amax, wire, (GemmRole.FORWARD, Operand.INPUT))
    data = unpad(local, data, matrix)

    if wire.per_row:
        scale = local.view(gathered(scale), [-1, *leading[1:], 1])
    is_async = inductor.setting("_micro_pipeline_tp") and context.symmetric_groups
    if is_async and (wire.per_tensor or _scales_are_aligned(val(data).shape[0])):
        data = gathered(data)  # async TP fuses only a gather of raw FP8
    else:  # some backends lack FP8
        data = local(aten.view.dtype, data, torch.uint8)
        if is_async:  # it would give a matrix of bytes to the GEMM, but leaves a vector alone
            data = local.view(gathered(local.view(data, [-1])), [-1, width])
        else:
            data = gathered(data)
        data = local(aten.view.dtype, data, wire.dtype)
    return local.view(data, [-1, *leading[1:], width]), scale
