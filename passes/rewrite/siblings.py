"""Fuse the GEMMs of sites that share an input (q, k, v; gate, up) horizontally.

forward  x @ w1.T, x @ w2.T    ->  split(x @ concat(w1, w2).T)
dgrad    g1 @ w1 + g2 @ w2     ->  concat(g1, g2) @ concat(w1, w2)
wgrad    g1.T @ x, g2.T @ x    ->  split(concat(g1, g2).T @ x)

Each sibling's values are rounded as they would be alone. That rules out tensorwise operands, whose
scale the siblings would have to share.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ... import ops
from ...core.recipes import GemmRole, Operand
from ..ir import dequantized, graphs, sums
from ..ir.casts import Cast, cast_emitter, join, scaled_mm
from ..ir.context import Context
from ..ir.graphs import Emitter, aten, shape
from ..ir.nodes import Quantize, ScaledMm

_MAX_SIBLINGS = 4
_MAX_GEMMS_APART = 3
"""Merging distant GEMMs would keep the operands of the first alive until the last."""
_LARGE_RESULT = 4 * 132 * 128 * 128
"""Four waves of tiles on an H100. Weight gradients this large only get slower when merged, unless
they are scaled by block, for which cuBLAS picks the same kernel either way."""
_MIN_WEIGHT_AMAX, _MAX_EXPONENT_GAP = 2.0**-100, 48
"""The least amax, and the largest difference in exponents, for which all scales stay normal."""


def merge_forward_gemms(graph: fx.Graph, context: Context) -> int:
    def worthwhile(gemms: Sequence[fx.Node]) -> bool:
        # A part that goes straight to an attention kernel has to be made contiguous first.
        copied = sum(graphs.numel(gemm) for gemm in gemms if _feeds_attention(gemm))
        return 2 * copied <= sum(map(graphs.numel, gemms))

    return _merge_on_shared_operand(graph, GemmRole.FORWARD, 0, worthwhile)


def merge_grad_weight_gemms(graph: fx.Graph, context: Context) -> int:
    def worthwhile(gemms: Sequence[fx.Node]) -> bool:
        return ScaledMm(gemms[0]).is_blockwise or min(map(graphs.numel, gemms)) < _LARGE_RESULT

    return _merge_on_shared_operand(graph, GemmRole.GRAD_WEIGHT, 1, worthwhile)


def merge_grad_input_gemms(graph: fx.Graph, context: Context) -> int:
    groups = list(_groups(graph, GemmRole.GRAD_INPUT, sums.sum_of))
    for gemms in groups:
        with graphs.emit_before(gemms[-1]) as emit:
            a, b = _join_contractions(cast_emitter(emit), _casts(gemms, 0), _casts(gemms, 1))
            graphs.replace(gemms[-1], _mm_like(ScaledMm(gemms[-1]), emit, a, b, None))
        for gemm in gemms[:-1]:
            sums.drop(sums.term(gemm))
    return len(groups)


def _groups(
    graph: fx.Graph, role: GemmRole, relation: Callable[[fx.Node], Hashable | None]
) -> Iterator[list[fx.Node]]:
    open_groups: dict[Hashable, tuple[int, list[fx.Node]]] = {}
    groups: list[list[fx.Node]] = []
    for position, node in enumerate([x for x in graph.nodes if x.target in ops.FP8_GEMMS]):
        gemm = ScaledMm.of(node)
        # A nested compile region is passed through twice, and its casts are then already joined.
        if not gemm or gemm.role is not role or not (casts := gemm.casts):
            continue
        if any(_needs_its_own_scale(cast) or _is_in_fp8(cast) for cast in casts):
            continue
        if (related := relation(node)) is None:
            continue
        formats = tuple((cast.operand, cast.settings) for cast in casts)
        checkpointing = (node.meta.get("recompute"), node.meta.get("ac_graph_id"))
        key = (related, formats, gemm.bias is None, gemm.out_dtype, checkpointing)
        last, group = open_groups.get(key, (position, []))
        if not group or position - last > _MAX_GEMMS_APART or len(group) == _MAX_SIBLINGS:
            groups.append(group := [])
        group.append(node)
        open_groups[key] = (position, group)
    return (group for group in groups if len(group) > 1)


def _casts(gemms: Sequence[fx.Node], side: int) -> list[Quantize]:
    return [ScaledMm(gemm).casts[side] for gemm in gemms]


def _needs_its_own_scale(cast: Quantize) -> bool:
    """Return whether the scale cannot be shared: along K, only power-of-two row scales can."""
    to = cast.format
    return to.per_tensor or (
        to.per_row and cast.role is GemmRole.GRAD_INPUT and not to.power_of_two
    )


def _is_in_fp8(cast: Quantize) -> bool:
    """Return whether a GEMM could reuse the weight's FP8 data, which merging would requantize."""
    if cast.operand is not Operand.WEIGHT:
        return False
    if cast.format.is_blockwise:
        return dequantized.match_blocks(cast.x, cast.format.block) is not None
    is_reusable = cast.role is GemmRole.FORWARD or not cast.transpose
    return is_reusable and dequantized.match(cast.x) is not None


def _feeds_attention(node: fx.Node) -> bool:
    _, readers = graphs.downstream(node, graphs.LAYOUT_OPS)
    return any("attention" in str(user.target) for user in readers)


def _merge_on_shared_operand(
    graph: fx.Graph, role: GemmRole, shared: int, worthwhile: Callable[[Sequence[fx.Node]], bool]
) -> int:
    dim = 1 - shared

    def relation(gemm: fx.Node) -> Quantize | None:
        static = shape(gemm)[dim].is_number and graphs.is_aligned(shape(gemm)[dim])
        return ScaledMm(gemm).casts[shared] if static else None

    merged = 0
    for gemms in filter(worthwhile, _groups(graph, role, relation)):
        last = gemms[-1]
        if not graphs.sink_users(gemms):
            continue
        with graphs.emit_before(last) as emit:
            common = ScaledMm(last).casts[shared]
            casts = [Cast(common.results[0], common.results[1], common.format)] * 2
            casts[dim] = join(cast_emitter(emit), _casts(gemms, dim), 0)
            biases = [ScaledMm(gemm).bias for gemm in gemms]
            bias = biases[0] and emit(aten.cat.default, biases)
            whole, start = _mm_like(ScaledMm(last), emit, casts[0], casts[1], bias), 0
            parts = []
            for gemm in gemms:
                end = start + int(shape(gemm)[dim])
                part = cast_emitter(emit)(aten.slice.Tensor, whole, dim, start, end)
                parts.append(part if dim == 0 else cast_emitter(emit).contiguous(part))
                start = end
        for gemm, part in zip(gemms, parts, strict=True):
            graphs.replace(gemm, part)
            _recompute_broadcasts(part)
        merged += 1
    return merged


def _recompute_broadcasts(node: fx.Node) -> None:
    """Recompute broadcasts of a cloned part, which the partitioner would save in its place.

    Offloading would then restore them with other strides than backward was compiled for.
    """
    for view in graphs.downstream(node, (*graphs.LAYOUT_OPS, aten.expand.default))[0]:
        if 0 in graphs.strides(view):
            view.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def _mm_like(gemm: ScaledMm, emit: Emitter, a: Cast, b: Cast, bias: fx.Node | None) -> fx.Node:
    return scaled_mm(emit, gemm.role, a, b, bias, gemm.out_dtype, gemm.fast_accum)


def _join_contractions(emit: Emitter, a: list[Quantize], b: list[Quantize]) -> tuple[Cast, Cast]:
    """Return both operands of ``g1 @ w1 + g2 @ w2``, given their parts' casts.

    The terms must share their scales, and a small weight would underflow beside a large one. So
    each weight is scaled up to the largest, and its gradient down by the same power of two. The
    terms keep their values, and only what is negligible in their sum can underflow.
    """
    if a[0].format.is_blockwise:
        return join(emit, a, 1), join(emit, b, 1)
    weight_is_first = a[0].operand is Operand.WEIGHT
    recomputed = emit.with_meta(recompute=CheckpointPolicy.MUST_RECOMPUTE)
    exponents = []
    for cast in a if weight_is_first else b:
        assert cast.amaxes is not None
        amaxes = cast.amaxes.node
        with emit.graph.inserting_after(amaxes):
            amax = Emitter(amaxes).item(amaxes, ops.PER_TENSOR)
        amax = recomputed(aten.clamp_min.default, amax, _MIN_WEIGHT_AMAX)
        exponents.append(recomputed(aten.round.default, recomputed(aten.log2.default, amax)))
    largest = functools.reduce(functools.partial(recomputed, aten.maximum.default), exponents)
    gaps = [recomputed(aten.sub.Tensor, largest, exponent) for exponent in exponents]
    gaps = [recomputed(aten.clamp_max.default, gap, _MAX_EXPONENT_GAP) for gap in gaps]
    ups = [recomputed(aten.exp2.default, gap) for gap in gaps]
    downs = [recomputed(aten.exp2.default, recomputed(aten.neg.default, gap)) for gap in gaps]
    factors = [*zip(ups, downs, strict=True)], [*zip(downs, ups, strict=True)]
    of_a, of_b = factors if weight_is_first else factors[::-1]
    return join(emit, a, 1, of_a), join(emit, b, 1, of_b)
