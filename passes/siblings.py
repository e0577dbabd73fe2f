"""Runs the GEMMs of sites that share an input (q, k, v; gate, up) as one.

forward      x @ w1.T, x @ w2.T    ->  split(x @ concat(w1, w2).T)
grad-input   g1 @ w1 + g2 @ w2     ->  concat(g1, g2) @ concat(w1, w2)
grad-weight  g1.T @ x, g2.T @ x    ->  split(concat(g1, g2).T @ x)
"""

from collections.abc import Callable, Hashable, Iterator, Sequence

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from .. import ops
from ..options import Options
from ..recipes import Role
from . import dequantized, graphs
from .graphs import Emitter, arg, aten, shape, val
from .joining import in_blocks, join
from .rewrite import OPERAND, ROLE, Cast, cast_emitter, quantize_of, scaled_mm, settings_of

_MAX_SIBLINGS = 4
_MAX_GEMMS_APART = 3
"""Merging distant GEMMs would keep the operands of the first alive until the last."""
_LARGE_RESULT = 4 * 132 * 128 * 128
"""Four waves of tiles on an H100. Weight gradients this large only get slower when merged, unless
they are scaled by block, for which cuBLAS picks the same kernel either way."""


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
            a, b = (_concat(emit, gemms, side, dim=1) for side in range(2))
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
        if _would_spoil_gathered_weight(casts):
            continue
        formats = tuple(cast.args[2:] for cast in casts)
        checkpointing = (gemm.meta.get("recompute"), gemm.meta.get("ac_graph_id"))
        bias, dtype, _ = settings_of(gemm)
        key = (related, formats, bias is None, dtype, checkpointing)
        last, group = open_groups.get(key, (position, []))
        if not group or position - last > _MAX_GEMMS_APART or len(group) == _MAX_SIBLINGS:
            groups.append(group := [])
        group.append(gemm)
        open_groups[key] = (position, group)
    return (group for group in groups if len(group) > 1)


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
        if any(
            (shape(x), val(x).dtype) != (shape(term), val(term).dtype) for x in add.all_input_nodes
        ):
            break
        node = add
    return None if node is term else (node, shape(gemm))


def _feeds_attention(node: fx.Node) -> bool:
    return any(
        _feeds_attention(user)
        if user.target in (*graphs.RESHAPES, aten.permute.default)
        else "attention" in str(user.target)
        for user in node.users
    )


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
            casts[dim] = _concat(emit, gemms, dim, dim=0)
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
    for user in node.users:
        if user.target in (*graphs.RESHAPES, aten.permute.default, aten.expand.default):
            if 0 in graphs.strides(user):
                user.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            _keep_broadcasts_unsaved(user)


def _cast_of(quantize: fx.Node) -> Cast:
    results = {arg(user, 1): user for user in quantize.users}
    return Cast(results[0], results[1], in_blocks(quantize))


def _like(gemm: fx.Node, emit: Emitter, a: Cast, b: Cast, bias: fx.Node | None) -> fx.Node:
    result = scaled_mm(emit, a, b, bias, *settings_of(gemm)[1:])
    result.meta[ROLE] = gemm.meta[ROLE]
    return result


def _concat(emit: Emitter, gemms: Sequence[fx.Node], side: int, dim: int) -> Cast:
    """One operand of all the GEMMs, joined along the contraction (dim 1) or across it (dim 0)."""
    return join(cast_emitter(emit), [quantize_of(gemm, side) for gemm in gemms], dim)
