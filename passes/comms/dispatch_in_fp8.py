"""Casts tokens before the all-to-all that takes them to their experts, if only FP8 GEMMs use them.

    all_to_all(x)  ->  all_to_all(data) * all_to_all(scales), where data, scales = quantize(x)

The same goes for the gradient that the combine's backward sends. The experts' own casts then find
each row's scale and bytes again, so a forward result is the one that a single GPU computes.

Every rank must come to the same answer, which takes that all run the same code. So the number of
rows received has to be data-dependent: a rank that knew it might take a branch for having none.
"""

from dataclasses import replace

import torch
from torch import fx

from ... import ops
from ...compat import symbolic
from ...core.recipes import GemmRole, Operand
from ..ir import graphs, row_moves
from ..ir.casts import cast_emitter, dequantize, quantize
from ..ir.context import Context
from ..ir.graphs import WAIT, arg, aten, shape, val
from ..ir.nodes import Quantize

ALL_TO_ALL = torch.ops._c10d_functional.all_to_all_single.default

# Between the wire and the GEMMs, rows are sorted by expert, padded and masked.
_PASSES_ON = (
    *(WAIT, *row_moves.MOVES, *graphs.RESHAPES, aten.permute.default),
    *(aten.index.Tensor, aten.index_put.default, aten.gather.default, aten.scatter.src),
    *(aten.constant_pad_nd.default, aten.slice_scatter.default, aten.where.self),
)


def dispatch_in_fp8(graph: fx.Graph, context: Context) -> int:
    fed = {x: _casts_fed_by(x, context) for x in graphs.find(graph, ALL_TO_ALL)}
    for exchange, casts in fed.items():
        if casts:
            _send_fp8(exchange, casts[0], context)
    return sum(map(bool, fed.values()))


def _is_wide(x: torch.Tensor) -> bool:
    return x.is_floating_point() and x.itemsize > 1


def _passes_on(node: fx.Node) -> bool:
    """Indices that travel beside the tokens must arrive as they were."""
    converts = node.target in (graphs.CONVERT, aten.copy.default)
    return _is_wide(val(node)) if converts else node.target in _PASSES_ON


def _casts_fed_by(exchange: fx.Node, context: Context) -> list[Quantize]:
    """Empty if anything else needs what is received, or if ranks might disagree."""
    received = val(exchange)
    if not (_is_wide(received) and received.dim() == 2):
        return []
    if not symbolic.is_data_dependent(received.shape[0]):
        return []
    if not all(user.target in (WAIT, aten.sym_size.int) for user in exchange.users):
        return []
    _, readers = graphs.downstream(exchange, _passes_on)
    casts = [Quantize(x) for x in readers if x.target not in (ops.amax, aten.sym_size.int)]
    for cast in casts:
        if not Quantize.of(cast.node) or not context.site(cast.node).fp8_collectives:
            return []
        if cast.operand is Operand.WEIGHT or not cast.format.per_row:
            return []
        # A GEMM in high precision would be missing on a rank whose experts are frozen.
        if len(context.site(cast.node).recipe.roles) < len(GemmRole):
            return []
    return casts


def _send_fp8(exchange: fx.Node, like: Quantize, context: Context) -> None:
    x, splits_and_group = arg(exchange, 0), exchange.args[1:]
    wire = context.site(like.node).recipe.wire
    if like.operand is Operand.GRAD_OUTPUT:  # casting it again then rounds nothing
        wire = replace(wire, power_of_two=True)
    with graphs.emit_before(exchange) as emit:
        local = cast_emitter(emit)
        amax = local.item(local(ops.amax, x), ops.PER_ROW)
        data, scale, _ = quantize(local, x, amax, wire, (GemmRole.FORWARD, Operand.INPUT))
        if shape(data) != shape(x):
            data = local.contiguous(local.leading(data, 1, x))
        data = local(aten.view.dtype, data, torch.uint8)  # not every backend knows the FP8 dtypes
        sent = [emit(ALL_TO_ALL, part, *splits_and_group) for part in (data, scale)]
    for wait in [user for user in exchange.users if user.target is WAIT]:
        with graphs.emit_before(wait) as emit:
            local = cast_emitter(emit)
            data, scale = (emit(WAIT, part) for part in sent)
            data = local(aten.view.dtype, data, wire.dtype)
            wait.replace_all_uses_with(dequantize(local, data, scale, val(wait).dtype))
        wait.graph.erase_node(wait)  # a collective has side effects, so nothing else would do this
    exchange.replace_all_uses_with(sent[0])  # what is left reads only its sizes
    exchange.graph.erase_node(exchange)
