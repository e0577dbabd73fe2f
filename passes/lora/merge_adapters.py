"""Merge the skinny GEMMs of siblings' LoRA adapters, so that they read large matrices once.

    (s * g) @ b             ->  s * (g @ b)
    x @ a1, x @ a2          ->  split(x @ cat(a1, a2))
    u1 @ a1 + u2 @ a2       ->  cat(u1, u2) @ cat(a1, a2)

They stay in high precision. `add_adapters` then adds them in the GEMMs of their base layers.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import fx

from ..ir import graphs, sums
from ..ir.casts import cast_emitter
from ..ir.context import Context
from ..ir.graphs import arg, aten, shape, val
from ..ir.skinny import K, M, N, scalar_factor, skinny_dim

_MAX_SIBLINGS = 4


def merge_adapters(graph: fx.Graph, context: Context) -> int:
    merged = sum(map(_scale_results, graphs.find(graph, aten.mul.Tensor)))
    for gemms in _groups(graph, (K,), sums.sum_of):
        merged += _merge_terms(gemms)
    for gemms in _groups(graph, (M, N), _large_operand):
        merged += _merge_readers(gemms)
    return merged


def _scale_results(scaled: fx.Node) -> bool:
    """Move a scalar factor after the skinny GEMMs, but not in fp16, where they might overflow."""
    factor, x = scalar_factor(scaled), arg(scaled, 0)
    if factor is None or not graphs.is_tensor(x) or val(x).dtype == torch.float16:
        return False
    if (val(x).dtype, graphs.strides(x)) != (val(scaled).dtype, graphs.strides(scaled)):
        return False
    views, readers = graphs.downstream(scaled, graphs.LAYOUT_OPS)
    for gemm in readers:
        dim = skinny_dim(gemm)
        if dim not in (M, N) or [side in views for side in gemm.args] != [dim == N, dim == M]:
            return False
    for gemm in readers:
        users = list(gemm.users)
        with gemm.graph.inserting_after(gemm):
            result = cast_emitter(graphs.Emitter(gemm))(aten.mul.Tensor, gemm, factor)
        for user in users:
            user.replace_input_with(gemm, result)
    graphs.replace(scaled, x)
    return bool(readers)


def _groups(
    graph: fx.Graph, dims: tuple[int, ...], relation: Callable[[fx.Node], Hashable | None]
) -> Iterator[list[fx.Node]]:
    """Group related GEMMs of equal rank only: a router beside one gate would lose its alignment."""
    groups: dict[Hashable, list[fx.Node]] = defaultdict(list)
    for gemm in sorted(graphs.find(graph, aten.mm.default)):
        if (dim := skinny_dim(gemm)) in dims and (related := relation(gemm)) is not None:
            shapes = (shape(arg(gemm, 0)), shape(gemm), val(gemm).dtype)
            groups[dim, related, shapes, graphs.partition_tags(gemm)].append(gemm)
    return (x for x in groups.values() if 1 < len(x) <= _MAX_SIBLINGS)


def _large_operand(gemm: fx.Node) -> Hashable:
    """Return a CSE key for the large operand, of which each adapter has its own views and casts."""
    x, steps = arg(gemm, int(skinny_dim(gemm) == M)), []
    while x.target in (*graphs.LAYOUT_OPS, graphs.CONVERT, aten.clone.default):
        if x.target is not aten.alias.default:
            order = repr(arg(x, 1)) if x.target is aten.permute.default else None
            steps.append((shape(x), val(x).dtype, order))
        x = arg(x, 0)
    return x, *steps


def _cat(emit: graphs.Emitter, gemms: list[fx.Node], side: int, dim: int) -> fx.Node:
    return cast_emitter(emit)(aten.cat.default, [arg(gemm, side) for gemm in gemms], dim)


def _merge_terms(gemms: list[fx.Node]) -> bool:
    if not graphs.sink_users(gemms):
        return False
    with graphs.emit_before(gemms[-1]) as emit:
        whole = emit(aten.mm.default, _cat(emit, gemms, 0, 1), _cat(emit, gemms, 1, 0))
    graphs.replace(gemms[-1], whole)
    for gemm in gemms[:-1]:
        sums.drop(sums.term(gemm))
    return True


def _merge_readers(gemms: list[fx.Node]) -> bool:
    if not graphs.sink_users(gemms):
        return False
    side = int(skinny_dim(gemms[0]) == N)
    rank = int(shape(gemms[0])[side])
    with graphs.emit_before(gemms[-1]) as emit:
        factors = list(gemms[-1].args)
        factors[side] = _cat(emit, gemms, side, side)
        whole, views = emit(aten.mm.default, *factors), cast_emitter(emit)
        starts = range(0, rank * len(gemms), rank)
        parts = [views(aten.slice.Tensor, whole, side, x, x + rank) for x in starts]
        for gemm, part in zip(gemms, parts, strict=True):
            can_be_strided = not side or _only_feeds_gemms(gemm)
            gemm.replace_all_uses_with(part if can_be_strided else views.contiguous(part))
    graphs.erase_unused(*gemms)
    for part in parts:
        for view in graphs.downstream(part, graphs.LAYOUT_OPS)[0][1:]:
            view.meta["val"] = graphs.fake_result(view)
    return True


def _only_feeds_gemms(gemm: fx.Node) -> bool:
    """Return whether only `mm`s read the result, through views that keep its rows whole."""
    views, readers = graphs.downstream(gemm, graphs.LAYOUT_OPS)
    reshapes = [x for x in views if x.target is not aten.permute.default]
    keeps_rows = all(shape(x)[-1:] == shape(arg(x, 0))[-1:] for x in reshapes[1:])
    is_plain = all(val(x).dim() == 2 or x in reshapes for x in views)
    return keeps_rows and is_plain and all(x.target is aten.mm.default for x in readers)
