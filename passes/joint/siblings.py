"""Runs the GEMMs of sites that share an input (q, k, v; gate, up) as one.

forward      x @ w1.T, x @ w2.T    ->  split(x @ concat(w1, w2).T)
grad-input   g1 @ w1 + g2 @ w2     ->  concat(g1, g2) @ concat(w1, w2)
grad-weight  g1.T @ x, g2.T @ x    ->  split(concat(g1, g2).T @ x)

Each sibling's values are rounded as they would be alone. That rules out operands with one scale for
the whole tensor, which the siblings would have to share.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ... import ops
from ...core.options import Options
from ...core.recipes import Role
from ..ir import dequantized, graphs
from ..ir.casts import in_blocks, join
from ..ir.graphs import Emitter, arg, aten, shape, val
from .rewrite import OPERAND, ROLE, Cast, cast_emitter, quantize_of, scaled_mm, settings_of

_VIEWS = (*graphs.RESHAPES, aten.permute.default)
_MAX_SIBLINGS = 4
_MAX_GEMMS_APART = 3
"""Merging distant GEMMs would keep the operands of the first alive until the last."""
_LARGE_RESULT = 4 * 132 * 128 * 128
"""Four waves of tiles on an H100. Weight gradients this large only get slower when merged, unless
they are scaled by block, for which cuBLAS picks the same kernel either way."""
_SMALLEST_WEIGHT, _WIDEST_GAP = 2.0**-100, 48
"""The least amax, and the largest difference in exponents, for which all scales stay normal."""


def merge_forward_gemms(graph: fx.Graph, options: Options) -> int:
    def worthwhile(gemms: Sequence[fx.Node]) -> bool:
        """A part that goes straight to an attention kernel has to be copied out first."""
        copied = sum(graphs.numel(gemm) for gemm in gemms if _feeds_attention(gemm))
        return 2 * copied <= sum(map(graphs.numel, gemms))

    return _merge_on_shared_operand(graph, Role.FORWARD, 0, worthwhile)


def merge_grad_weight_gemms(graph: fx.Graph, options: Options) -> int:
    def worthwhile(gemms: Sequence[fx.Node]) -> bool:
        return in_blocks(quantize_of(gemms[0], 0)) or min(map(graphs.numel, gemms)) < _LARGE_RESULT

    return _merge_on_shared_operand(graph, Role.GRAD_WEIGHT, 1, worthwhile)


def merge_grad_input_gemms(graph: fx.Graph, options: Options) -> int:
    groups = list(_groups(graph, Role.GRAD_INPUT, _sum_of))
    for gemms in groups:
        with graphs.emit_before(gemms[-1]) as emit:
            casts = [[quantize_of(gemm, side) for gemm in gemms] for side in range(2)]
            a, b = _join_contractions(cast_emitter(emit), *casts)
            graphs.replace(gemms[-1], _like(gemms[-1], emit, a, b, None))
        for gemm in gemms[:-1]:
            term = _term(gemm)
            (add,) = term.users
            graphs.replace(add, arg(add, 1 - add.args.index(term)))
    return len(groups)


def _groups(
    graph: fx.Graph, role: Role, relation: Callable[[fx.Node], Hashable | None]
) -> Iterator[list[fx.Node]]:
    open_groups: dict[Hashable, tuple[int, list[fx.Node]]] = {}
    groups: list[list[fx.Node]] = []
    for position, gemm in enumerate(
        node for node in [*graph.nodes] if node.target in ops.FP8_GEMMS
    ):
        if gemm.meta.get(ROLE) is not role or (related := relation(gemm)) is None:
            continue
        # A nested compile region comes here again after it is partitioned, and already merged.
        casts = [quantize_of(gemm, side) for side in range(2)]
        if any(cast.target is not ops.quantize for cast in casts):
            continue
        if any(map(_has_one_scale, casts)) or _would_spoil_gathered_weight(casts):
            continue
        formats = tuple((cast.meta[OPERAND], cast.args[2:]) for cast in casts)
        checkpointing = (gemm.meta.get("recompute"), gemm.meta.get("ac_graph_id"))
        bias, dtype, _ = settings_of(gemm)
        key = (related, formats, bias is None, dtype, checkpointing)
        last, group = open_groups.get(key, (position, []))
        if not group or position - last > _MAX_GEMMS_APART or len(group) == _MAX_SIBLINGS:
            groups.append(group := [])
        group.append(gemm)
        open_groups[key] = (position, group)
    return (group for group in groups if len(group) > 1)


def _has_one_scale(cast: fx.Node) -> bool:
    return not in_blocks(cast) and val(arg(cast, 1)).dim() == 0


def _would_spoil_gathered_weight(casts: Sequence[fx.Node]) -> bool:
    """Merging would copy a weight that came in FP8 for the forward GEMM, or round it again."""
    return any(
        cast.meta[OPERAND] == "weight"
        and not in_blocks(cast)
        and dequantized.match(arg(cast, 0)) is not None
        and (cast.meta[ROLE] is Role.FORWARD or not arg(cast, 3))
        for cast in casts
    )


def _term(gemm: fx.Node) -> fx.Node:
    """The GEMM's result as it enters a sum, reshaped or upcast."""
    while len(gemm.users) == 1 and next(iter(gemm.users)).target in (
        *graphs.RESHAPES,
        graphs.CONVERT,
    ):
        (gemm,) = gemm.users
    return gemm


def _sum_of(gemm: fx.Node) -> Hashable | None:
    """The last add of the sum that is the only use of the GEMM."""
    node = term = _term(gemm)
    while len(node.users) == 1:
        (add,) = node.users
        if add.target is not aten.add.Tensor or add.kwargs or len(add.all_input_nodes) != 2:
            break
        if not all(
            graphs.is_tensor(x) and (shape(x), val(x).dtype) == (shape(term), val(term).dtype)
            for x in add.all_input_nodes
        ):
            break
        node = add
    return None if node is term else (node, shape(gemm))


def _feeds_attention(node: fx.Node) -> bool:
    _, readers = graphs.downstream(node, graphs.one_of(*_VIEWS))
    return any("attention" in str(user.target) for user in readers)


def _merge_on_shared_operand(
    graph: fx.Graph, role: Role, shared: int, worthwhile: Callable[[Sequence[fx.Node]], bool]
) -> int:
    dim = 1 - shared

    def relation(gemm: fx.Node) -> fx.Node | None:
        static = shape(gemm)[dim].is_number and graphs.is_aligned(shape(gemm)[dim])
        return quantize_of(gemm, shared) if static else None

    merged = 0
    for gemms in filter(worthwhile, _groups(graph, role, relation)):
        last = gemms[-1]
        delayed = graphs.dependents_before(gemms[:-1], last)
        if delayed is None or any(x in delayed for gemm in gemms for x in gemm.all_input_nodes):
            continue
        graphs.move_before(delayed, last.next)
        with graphs.emit_before(last) as emit:
            casts = [_cast_of(quantize_of(last, shared))] * 2
            casts[dim] = join(cast_emitter(emit), [quantize_of(gemm, dim) for gemm in gemms], 0)
            biases = [settings_of(gemm)[0] for gemm in gemms]
            bias = biases[0] and emit(aten.cat.default, biases)
            whole, start = _like(last, emit, casts[0], casts[1], bias), 0
            parts = []
            for gemm in gemms:
                end = start + int(shape(gemm)[dim])
                part = cast_emitter(emit)(aten.slice.Tensor, whole, dim, start, end)
                parts.append(part if dim == 0 else cast_emitter(emit).contiguous(part))
                start = end
        for gemm, part in zip(gemms, parts, strict=True):
            graphs.replace(gemm, part)
            _keep_broadcasts_unsaved(part)
        merged += 1
    return merged


def _keep_broadcasts_unsaved(node: fx.Node) -> None:
    """The partitioner would sooner save a broadcast of a copied part than the part itself.

    Offloading then gives it other strides than the backward graph was compiled for.
    """
    for view in graphs.downstream(node, graphs.one_of(*_VIEWS, aten.expand.default))[0]:
        if 0 in graphs.strides(view):
            view.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def _cast_of(quantize: fx.Node) -> Cast:
    results = {arg(user, 1): user for user in quantize.users}
    return Cast(results[0], results[1], in_blocks(quantize))


def _like(gemm: fx.Node, emit: Emitter, a: Cast, b: Cast, bias: fx.Node | None) -> fx.Node:
    result = scaled_mm(emit, a, b, bias, *settings_of(gemm)[1:])
    result.meta[ROLE] = gemm.meta[ROLE]
    return result


def _join_contractions(emit: Emitter, a: list[fx.Node], b: list[fx.Node]) -> tuple[Cast, Cast]:
    """Both operands of ``g1 @ w1 + g2 @ w2``, given each one's `quantize` nodes.

    The terms must share their scales, and a small weight would underflow beside a large one. So
    each weight is scaled up to the largest, and its gradient down by the same power of two. The
    terms keep their values, and only what is negligible in their sum can underflow.
    """
    if in_blocks(a[0]):
        return join(emit, a, 1), join(emit, b, 1)
    weight_is_first = a[0].meta[OPERAND] == "weight"
    again = emit.with_meta(recompute=CheckpointPolicy.MUST_RECOMPUTE)
    exponents = []
    for cast in a if weight_is_first else b:
        amaxes = arg(arg(cast, 1), 0)
        with emit.graph.inserting_after(amaxes):
            amax = Emitter(amaxes).item(amaxes, ops.PER_TENSOR)
        amax = again(aten.clamp_min.default, amax, _SMALLEST_WEIGHT)
        exponents.append(again(aten.round.default, again(aten.log2.default, amax)))
    largest = functools.reduce(functools.partial(again, aten.maximum.default), exponents)
    gaps = [again(aten.sub.Tensor, largest, exponent) for exponent in exponents]
    gaps = [again(aten.clamp_max.default, gap, _WIDEST_GAP) for gap in gaps]
    ups = [again(aten.exp2.default, gap) for gap in gaps]
    downs = [again(aten.exp2.default, again(aten.neg.default, gap)) for gap in gaps]
    factors = [*zip(ups, downs, strict=True)], [*zip(downs, ups, strict=True)]
    of_a, of_b = factors if weight_is_first else factors[::-1]
    return join(emit, a, 1, of_a), join(emit, b, 1, of_b)
