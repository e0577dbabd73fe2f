"""Casts an activation or a gradient before its all-gather, if only FP8 GEMMs use the result.

    all_gather(x)  ->  all_gather(data) * all_gather(scales), where data, scales = quantize(x)

Siblings that gather the same value share one gather. `reuse_fp8` then hands the GEMMs the gathered
bytes. A row's scale is found where the row lives; one scale for all takes every rank's amax.

Every rank must come to the same answer here, so nothing depends on the size of a weight's shard.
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
from ..ir.casts import cast_emitter, dequantize, keep_mantissas, quantize
from ..ir.context import Context
from ..ir.cse import eliminate_repeats
from ..ir.graphs import ALL_GATHER, WAIT, Emitter, arg, aten, shape, val
from ..ir.nodes import Quantize

_PASSES_ON = (WAIT, graphs.CONVERT, aten.permute.default, *row_moves.MOVES)
_PREPARES = (graphs.CONVERT, aten.clone.default, aten.constant_pad_nd.default, *graphs.RESHAPES)


def gather_in_fp8(graph: fx.Graph, context: Context) -> int:
    gathers = [x for x in sorted(graphs.find(graph, ALL_GATHER)) if _casts_fed_by(x, context)]
    carriers = {node for gather in gathers for node in _downstream(gather)}

    def phase(node: fx.Node) -> Hashable | None:
        keys = ("partitioner_tag", "recompute", "ac_graph_id")
        return tuple(map(node.meta.get, keys)) if node in carriers else None

    repeats = eliminate_repeats(graph, phase, _PREPARES) if gathers else []
    gathers = [gather for gather in gathers if gather not in repeats]
    for gather in gathers:
        _send_fp8(gather, context)
    return len(gathers)


def _downstream(gather: fx.Node) -> list[fx.Node]:
    """The gather, and the nodes that only pass its result on."""
    return graphs.downstream(gather, graphs.one_of(*_PASSES_ON))[0]


def _casts_fed_by(gather: fx.Node, context: Context) -> list[Quantize]:
    """Empty if anything else needs the gathered values."""
    if val(gather).dim() < 2 or not shape(gather)[-1].is_number or len(gather.users) != 1:
        return []
    _, readers = graphs.downstream(gather, graphs.one_of(*_PASSES_ON))
    casts = [Quantize(x) for x in readers if x.target not in (ops.amax, aten.sym_size.int)]
    for cast in casts:
        if not Quantize.of(cast.node) or not context.site(cast.node).fp8_collectives:
            return []
        if cast.operand is Operand.WEIGHT or cast.format.dtype != casts[0].format.dtype:
            return []
    return casts


def _wire(wait: fx.Node, casts: list[Quantize], context: Context) -> Format:
    """A row's scale is exact only if a GEMM that wants such scales takes the rows as they come.

    A gradient, or rows that are joined along the contraction, are cast again. With powers of two
    on both sides, that rounds nothing.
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
    wire = _wire(wait, casts, context)
    if wire.power_of_two:
        for cast in casts:
            keep_mantissas(cast)
    with graphs.emit_before(gather) as emit:
        data, scale = _cast_and_gather(emit, gather, wire, context)
    datas, scales = {wait: data}, {wait: scale}

    # Dequantising last keeps the copies in between small, and next to the casts that absorb it.
    for x in sorted({cast.x for cast in casts}):
        if row_moves.source_of(x, lambda node: node is wait):
            moved = (
                row_moves.replay(x, datas),
                row_moves.replay(x, scales) if wire.per_row else scale,
            )
            with graphs.emit_before(x) as emit:
                new = dequantize(cast_emitter(emit), *moved, val(x).dtype)
            x.replace_all_uses_with(new)
    for node in reversed(_downstream(wait)[1:]):
        if not node.users:
            node.graph.erase_node(node)
    if wait.users:
        with graphs.emit_before(wait) as emit:
            wait.replace_all_uses_with(dequantize(cast_emitter(emit), data, scale, val(wait).dtype))
    # A collective has side effects, so nothing else would remove these two.
    wait.graph.erase_node(wait)
    gather.graph.erase_node(gather)


def _scales_are_aligned(rows: int | torch.SymInt) -> bool:
    """Async TP gives cuBLAS each rank's slice of the fp32 scales, which must start at 16 bytes."""
    if divides(4, symbolic.expression(rows)):
        return True
    return symbolic.can_guard(rows) and bool(rows % 4 == 0)


def _cast_and_gather(
    emit: Emitter, gather: fx.Node, wire: Format, context: Context
) -> tuple[fx.Node, fx.Node]:
    """The gathered data, in the shape of the gather's result, and scales that broadcast to it."""
    shard, local = arg(gather, 0), cast_emitter(emit)
    *leading, width = (local.size(shard, dim) for dim in range(val(shard).dim()))

    def gathered(x: fx.Node) -> fx.Node:
        return emit(WAIT, emit(ALL_GATHER, x, *gather.args[1:]))

    matrix = local.view(shard, [-1, width])
    amax = local.item(local(ops.amax, matrix), ops.amax_for(wire))
    if wire.per_tensor:  # an all-reduce would do, but gloo's maximum can drop a NaN
        amax = local(aten.amax.default, gathered(local.view(amax, [1])), [0])
    data, scale, _ = quantize(local, matrix, amax, wire, (GemmRole.FORWARD, Operand.INPUT))
    if shape(data) != shape(matrix):
        data = local.contiguous(local.leading(data, 1, matrix))

    if wire.per_row:
        scale = local.view(gathered(scale), [-1, *leading[1:], 1])
    is_async = inductor.setting("_micro_pipeline_tp") and context.symmetric_groups
    if is_async and (wire.per_tensor or _scales_are_aligned(val(data).shape[0])):
        data = gathered(data)  # async TP fuses only a gather of raw FP8
    else:  # not every backend knows the FP8 dtypes
        data = local(aten.view.dtype, data, torch.uint8)
        if is_async:  # it would give a matrix of bytes to the GEMM, but leaves a vector alone
            data = local.view(gathered(local.view(data, [-1])), [-1, width])
        else:
            data = gathered(data)
        data = local(aten.view.dtype, data, wire.dtype)
    return local.view(data, [-1, *leading[1:], width]), scale
