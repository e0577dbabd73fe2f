"""Cast tokens before the all-to-all that takes them to their experts, if only FP8 GEMMs use them.

    all_to_all(x)  ->  all_to_all(data) * all_to_all(scales), where data, scales = quantize(x)

The same goes for the gradient that the combine's backward sends. The experts' own casts then find
each row's scale and bytes again, so a forward result is the one that a single GPU computes.

Every rank must decide alike, so all must run the same code. Therefore the number of rows that are
received has to be data-dependent: a rank that knew it might take a branch for having none.
"""

from dataclasses import replace

import torch
from torch import fx

from ... import ops
from ...compat import symbolic
from ...core.recipes import GemmRole, Operand
from ..ir import graphs, row_moves
from ..ir.casts import cast_emitter, consumer_casts, dequantize, quantize, unpad
from ..ir.context import Context
from ..ir.graphs import WAIT, arg, aten, val
from ..ir.nodes import Quantize

ALL_TO_ALL = torch.ops._c10d_functional.all_to_all_single.default

# Between the all-to-all and the GEMMs, rows are permuted by expert, padded and masked.
_PASS_THROUGH = (
    *(WAIT, *row_moves.MOVES, *graphs.LAYOUT_OPS),
    *(aten.index.Tensor, aten.index_put.default, aten.gather.default, aten.scatter.src),
    *(aten.constant_pad_nd.default, aten.slice_scatter.default, aten.where.self),
)


def dispatch_in_fp8(graph: fx.Graph, context: Context) -> int:
    fed = {x: _casts_fed_by(x, context) for x in graphs.find(graph, ALL_TO_ALL)}
    for all_to_all, casts in fed.items():
        if casts:
            _send_fp8(all_to_all, casts[0], context)
    return sum(map(bool, fed.values()))


def _passes_through(node: fx.Node) -> bool:
    """Return whether the node keeps the tokens' values. Indices sent along must stay exact."""
    converts = node.target in (graphs.CONVERT, aten.copy.default)
    return graphs.is_high_precision(node) if converts else node.target in _PASS_THROUGH


def _casts_fed_by(all_to_all: fx.Node, context: Context) -> list[Quantize]:
    """Return the casts of the received rows, or [] if others read them or ranks might disagree."""
    received = val(all_to_all)
    if not (graphs.is_high_precision(all_to_all) and received.dim() == 2):
        return []
    if not symbolic.is_data_dependent(received.shape[0]):
        return []
    if not all(user.target in (WAIT, aten.sym_size.int) for user in all_to_all.users):
        return []
    casts = consumer_casts(graphs.downstream(all_to_all, _passes_through)[1], context)
    # A GEMM in high precision would be missing on a rank whose experts are frozen.
    is_all_fp8 = all(len(context.site(x.node).recipe.roles) == len(GemmRole) for x in casts)
    return casts if is_all_fp8 and all(x.format.per_row for x in casts) else []


def _send_fp8(all_to_all: fx.Node, like: Quantize, context: Context) -> None:
    x, splits_and_group = arg(all_to_all, 0), all_to_all.args[1:]
    wire = context.site(like.node).recipe.wire
    if like.operand is Operand.GRAD_OUTPUT:  # casting it again then rounds nothing
        wire = replace(wire, power_of_two=True)
    with graphs.emit_before(all_to_all) as emit:
        local = cast_emitter(emit)
        amax = local.item(local(ops.amax, x), ops.PER_ROW)
        data, scale, _ = quantize(local, x, amax, wire, (GemmRole.FORWARD, Operand.INPUT))
        data = local(aten.view.dtype, unpad(local, data, x), torch.uint8)  # some backends lack FP8
        sent = [emit(ALL_TO_ALL, part, *splits_and_group) for part in (data, scale)]
    for wait in [user for user in all_to_all.users if user.target is WAIT]:
        with graphs.emit_before(wait) as emit:
            local = cast_emitter(emit)
            data, scale = (emit(WAIT, part) for part in sent)
            data = local(aten.view.dtype, data, wire.dtype)
            wait.replace_all_uses_with(dequantize(local, data, scale, val(wait).dtype))
        wait.graph.erase_node(wait)  # a collective has side effects, so nothing else would do this
    all_to_all.replace_all_uses_with(sent[0])  # what is left reads only its sizes
    all_to_all.graph.erase_node(all_to_all)
