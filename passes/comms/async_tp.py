"""Puts FP8 GEMMs right next to their collectives, where Inductor's async TP fuses the two.

    scaled_mm(move(all_gather(a)), b)      ->  move(scaled_mm(all_gather(a), b))
    reduce_scatter(move(scaled_mm(a, b)))  ->  reduce_scatter(scaled_mm(move(a), b))

`move` is how DTensor reorders rows around a collective. Async TP can look through it for a plain
matmul, but not for one with a scale per row.
"""

import torch.distributed as dist
from torch import fx

from ...compat import inductor
from ...core.options import Options
from ..ir import graphs, row_moves
from ..ir.graphs import ALL_GATHER, REDUCE_SCATTER, WAIT, arg, aten, shape, val
from ..joint.rewrite import ROLE


def _is_on() -> bool:
    return inductor.setting("_micro_pipeline_tp")


def can_fuse() -> bool:
    """Whether a gather has to carry the FP8 dtype itself, which gloo rejects."""
    return _is_on() and dist.get_backend() != dist.Backend.GLOO


def adjoin_collectives(graph: fx.Graph, options: Options) -> int:
    if not _is_on():
        return 0
    gemms = [node for node in graphs.find(graph, aten._scaled_mm.default) if ROLE in node.meta]
    gathers = sum(map(_adjoin_gather, gemms))
    return gathers + sum(map(_adjoin_scatter, graphs.find(graph, REDUCE_SCATTER)))


def _is_gathered(node: fx.Node) -> bool:
    node = arg(node, 0) if node.target is aten.view.dtype else node
    return node.target is WAIT and arg(node, 0).target is ALL_GATHER


def _like(gemm: fx.Node, emit: graphs.Emitter, a: fx.Node, scale: fx.Node) -> fx.Node:
    new = emit(aten._scaled_mm.default, a, arg(gemm, 1), scale, *gemm.args[3:])
    new.meta[ROLE] = gemm.meta[ROLE]
    return new


def _adjoin_gather(gemm: fx.Node) -> bool:
    a, scale = arg(gemm, 0), arg(gemm, 2)
    data = row_moves.source_of(a, _is_gathered)
    if val(scale).dim():
        scale = row_moves.source_of(scale, _is_gathered)
    if data is None or scale is None or not shape(gemm)[1].is_number:
        return False
    with graphs.emit_before(gemm) as emit:
        product = _like(gemm, emit, data, scale)
        # Async TP moves the GEMM up to the gather, and would leave a computed bias behind.
        product.update_arg(4, None)
        product = row_moves.replay(a, {data: product}, emit)
        if bias := arg(gemm, 4):
            product = emit(aten.add.Tensor, product, bias)
    graphs.replace(gemm, product)
    return True


def _adjoin_scatter(scatter: fx.Node) -> bool:
    x = arg(scatter, 0)
    gemm = row_moves.source_of(x, lambda node: node.target is aten._scaled_mm.default)
    if gemm is None or ROLE not in gemm.meta or val(gemm).dtype != val(x).dtype:
        return False
    a, scale = arg(gemm, 0), arg(gemm, 2)
    if len(gemm.users) != 1 or len(scatter.users) != 1 or not shape(a)[1].is_number:
        return False
    (wait,) = scatter.users
    with graphs.emit_before(scatter) as emit:
        rows = row_moves.replay(x, {gemm: a}, emit)
        a = emit.view(rows, [-1, emit.size(a, 1)])
        if val(scale).dim():
            scale = emit.view(row_moves.replay(x, {gemm: scale}, emit), [-1, 1])
        product = _like(gemm, graphs.Emitter(gemm), a, scale)
        result = emit(WAIT, emit(REDUCE_SCATTER, product, *scatter.args[1:]))
        # A symbolic size that is read from `x` would keep the old GEMM in the graph.
        inner = [emit.size(rows, dim) for dim in range(1, val(x).dim() - 1)]
        result = emit.view(result, [-1, *inner, emit.size(product, 1)])
    wait.replace_all_uses_with(result)
    wait.graph.erase_node(wait)
    scatter.graph.erase_node(scatter)
    graphs.erase_unused(x)
    return True


def trace_fused_collectives(graph: fx.Graph, options: Options) -> int:
    """Async TP leaves its nodes without the fake values that the passes after it read."""
    if not _is_on():
        return 0
    for node in graph.nodes:
        if node.op == "call_function" and "val" not in node.meta:
            node.meta["val"] = graphs.fake_result(node)
    return sum(getattr(node.target, "namespace", "") == "symm_mem" for node in graph.nodes)
