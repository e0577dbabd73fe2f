"""Put FP8 GEMMs right next to their collectives, where Inductor's async TP fuses the two.

    scaled_mm(move(all_gather(a)), b)      ->  move(scaled_mm(all_gather(a), b))
    reduce_scatter(move(scaled_mm(a, b)))  ->  reduce_scatter(scaled_mm(move(a), b))

`move` is how DTensor reorders rows around a collective. Async TP can look through it for a plain
matmul, but not for one with a scale per row.
"""

from collections.abc import Mapping
from typing import Any

from torch import fx

from ...compat import inductor
from ...core.diagnostics import warn_once
from ..ir import graphs, row_moves
from ..ir.context import Context
from ..ir.graphs import ALL_GATHER, REDUCE_SCATTER, WAIT, arg, aten, shape, val
from ..ir.nodes import ScaledMm


def warn_of_missing_steps(patches: Mapping[str, Any], context: Context) -> None:
    """Warn if async TP cannot fuse, because Inductor leaves collectives unfused silently."""
    if not inductor.setting("_micro_pipeline_tp", patches):
        return
    if not context.symmetric_groups:
        warn_once(
            "async TP is on, but fuses nothing, because no process group has symmetric memory. "
            "Call enable_symm_mem_for_group(tp_mesh.get_group().group_name) before the first step"
        )
    elif not context.options.fp8_all_gather:
        warn_once(
            "async TP cannot fuse a high-precision all-gather with an FP8 GEMM. "
            "Set the option fp8_all_gather=True"
        )


def adjoin_collectives(graph: fx.Graph, context: Context) -> int:
    if not inductor.setting("_micro_pipeline_tp"):
        return 0
    gathers = sum(map(_adjoin_gather, ScaledMm.ours(graph)))
    return gathers + sum(map(_adjoin_scatter, graphs.find(graph, REDUCE_SCATTER)))


def _is_gathered(node: fx.Node) -> bool:
    node = arg(node, 0) if node.target is aten.view.dtype else node
    return node.target is WAIT and arg(node, 0).target is ALL_GATHER


def _adjoin_gather(gemm: ScaledMm) -> bool:
    a, scale = gemm.a, gemm.scale_a
    data = row_moves.source_of(a, _is_gathered)
    if val(scale).dim():
        scale = row_moves.source_of(scale, _is_gathered)
    if data is None or scale is None or not shape(gemm.node)[1].is_number:
        return False
    with graphs.emit_before(gemm.node) as emit:
        # Async TP moves the GEMM up to the gather, and would leave a computed bias behind.
        product = gemm.with_operands(emit, data, scale, bias=None)
        product = row_moves.replay(a, {data: product}, emit)
        if bias := gemm.bias:
            product = emit(aten.add.Tensor, product, bias)
    graphs.replace(gemm.node, product)
    return True


def _adjoin_scatter(scatter: fx.Node) -> bool:
    x = arg(scatter, 0)
    gemm = row_moves.source_of(x, lambda node: node.target is aten._scaled_mm.default)
    if gemm is None or not ScaledMm(gemm).role or val(gemm).dtype != val(x).dtype:
        return False
    a, scale = ScaledMm(gemm).a, ScaledMm(gemm).scale_a
    if len(gemm.users) != 1 or len(scatter.users) != 1 or not shape(a)[1].is_number:
        return False
    (wait,) = scatter.users
    with graphs.emit_before(scatter) as emit:
        rows = row_moves.replay(x, {gemm: a}, emit)
        a = emit.view(rows, [-1, emit.size(a, 1)])
        if val(scale).dim():
            scale = emit.view(row_moves.replay(x, {gemm: scale}, emit), [-1, 1])
        product = ScaledMm(gemm).with_operands(graphs.Emitter(gemm), a, scale)
        result = emit(WAIT, emit(REDUCE_SCATTER, product, *scatter.args[1:]))
        # A symbolic size that is read from `x` would keep the old GEMM in the graph.
        inner = [emit.size(rows, dim) for dim in range(1, val(x).dim() - 1)]
        result = emit.view(result, [-1, *inner, emit.size(product, 1)])
    wait.replace_all_uses_with(result)
    wait.graph.erase_node(wait)
    scatter.graph.erase_node(scatter)
    graphs.erase_unused(x)
    return True


def trace_fused_collectives(graph: fx.Graph, context: Context) -> int:
    """Add the fake values that async TP leaves off its nodes (torch 2.11 to 2.13)."""
    if not inductor.setting("_micro_pipeline_tp"):
        return 0
    for node in graph.nodes:
        if node.op == "call_function" and "val" not in node.meta:
            node.meta["val"] = graphs.fake_result(node)
    return sum(getattr(node.target, "namespace", "") == "symm_mem" for node in graph.nodes)
