"""Casts an activation or a gradient before its all-gather, if only FP8 GEMMs use the result.

    all_gather(x)  ->  all_gather(data) * all_gather(scales), where data, scales = quantize(x)

Siblings that gather the same value share one gather. `reuse_fp8` then hands the GEMMs the gathered
bytes. A row's scale is found where the row lives; one scale for all takes every rank's amax.

Every rank must come to the same answer here, so nothing depends on the size of a weight's shard.
The plan tags the sites for which that holds.
"""

from collections.abc import Hashable

import torch
from torch import fx

from ... import ops
from ...core import tags
from ...core.options import Options
from ...core.recipes import RECIPES, Recipe, Role
from ..ir import graphs, row_moves
from ..ir.dequantized import dequantize
from ..ir.graphs import ALL_GATHER, WAIT, Emitter, arg, aten, shape, val
from ..joint.rewrite import OPERAND, ROLE, cast_emitter
from . import async_tp

_PASSES_ON = (WAIT, graphs.CONVERT, aten.permute.default, *row_moves.MOVES)
_PREPARES = (graphs.CONVERT, aten.clone.default, aten.constant_pad_nd.default, *graphs.RESHAPES)


def gather_in_fp8(graph: fx.Graph, options: Options) -> int:
    gathers = [node for node in sorted(graphs.find(graph, ALL_GATHER)) if _casts_fed_by(node)]
    gathers = _share(gathers)
    for gather in gathers:
        _send_fp8(gather, RECIPES[options.recipe])
    return len(gathers)


def _downstream(gather: fx.Node) -> list[fx.Node]:
    """The gather, and the nodes that only pass its result on."""
    return graphs.downstream(gather, graphs.one_of(*_PASSES_ON))[0]


def _casts_fed_by(gather: fx.Node) -> list[fx.Node]:
    """Empty if anything else needs the gathered values."""
    if val(gather).dim() < 2 or not shape(gather)[-1].is_number or len(gather.users) != 1:
        return []
    _, readers = graphs.downstream(gather, graphs.one_of(*_PASSES_ON))
    casts = [x for x in readers if x.target not in (ops.amax, aten.sym_size.int)]
    for cast in casts:
        if cast.target is not ops.quantize or tags.get(cast.meta, tags.SAME_ON_ALL_RANKS) is None:
            return []
        if cast.meta[OPERAND] == "weight" or arg(cast, 2) != arg(casts[0], 2):
            return []
    return casts


def _share(gathers: list[fx.Node]) -> list[fx.Node]:
    """Remove repeated gathers, and what repeats behind them. Returns those that are left."""
    same = graphs.SameValues(_PREPARES)
    for node in gathers[0].graph.nodes if gathers else ():
        same.learn(node)
    first: dict[Hashable, fx.Node] = {}
    repeats = []
    for node in sorted({node for gather in gathers for node in _downstream(gather)}):
        phase = [node.meta.get(key) for key in ("partitioner_tag", "recompute", "ac_graph_id")]
        inputs = fx.map_arg(node.args, same.first if node.target is ALL_GATHER else lambda x: x)
        earlier = first.setdefault((node.target, repr(inputs), *phase), node)
        if earlier is not node:
            node.replace_all_uses_with(earlier)
            repeats.append(node)
    for node in reversed(repeats):
        node.graph.erase_node(node)
    return [gather for gather in gathers if gather not in repeats]


def _send_fp8(gather: fx.Node, recipe: Recipe) -> None:
    (wait,) = gather.users
    casts = _casts_fed_by(gather)
    with graphs.emit_before(gather) as emit:
        data, scale = _cast_and_gather(emit, gather, arg(casts[0], 2), recipe)
    datas, scales = {wait: data}, {wait: scale}

    # Dequantising last keeps the copies in between small, and next to the casts that absorb it.
    for x in sorted({arg(cast, 0) for cast in casts}):
        if row_moves.source_of(x, lambda node: node is wait):
            moved = (
                row_moves.replay(x, datas),
                row_moves.replay(x, scales) if recipe.per_slice else scale,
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


def _cast_and_gather(
    emit: Emitter, gather: fx.Node, dtype: torch.dtype, recipe: Recipe
) -> tuple[fx.Node, fx.Node]:
    """The gathered data, in the shape of the gather's result, and scales that broadcast to it."""
    shard, local = arg(gather, 0), cast_emitter(emit)
    *leading, width = (local.size(shard, dim) for dim in range(val(shard).dim()))

    def gathered(x: fx.Node) -> fx.Node:
        return emit(WAIT, emit(ALL_GATHER, x, *gather.args[1:]))

    matrix = local.view(shard, [-1, width])
    amax = local.item(local(ops.amax, matrix), ops.PER_ROW if recipe.per_slice else ops.PER_TENSOR)
    if not recipe.per_slice:  # an all-reduce would do, but gloo's maximum can drop a NaN
        amax = local(aten.amax.default, gathered(local.view(amax, [1])), [0])
    cast = local(ops.quantize, matrix, amax, dtype, recipe.power_of_two, False, False)
    cast.meta |= {ROLE: Role.FORWARD, OPERAND: "input"}
    data, scale = local.item(cast, 0), local.item(cast, 1)
    if shape(data) != shape(matrix):
        data = local.contiguous(local.leading(data, 1, matrix))

    if recipe.per_slice:
        scale = local.view(gathered(scale), [-1, *leading[1:], 1])
    if async_tp.can_fuse():
        data = gathered(data)
    else:  # not every backend knows the FP8 dtypes
        data = local(aten.view.dtype, gathered(local(aten.view.dtype, data, torch.uint8)), dtype)
    return local.view(data, [-1, *leading[1:], width]), scale
