"""Match and replay the views, slices and cats with which DTensor reorders rows at a collective.

Such a chain can be applied to anything with the same rows: FP8 data, scales or a GEMM's result.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ...compat import symbolic
from . import graphs
from .graphs import arg, aten, val

_VIEWS = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
MOVES = (*_VIEWS, *graphs.SLICES, aten.alias.default, aten.clone.default, aten.cat.default)


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    values = val(node) if isinstance(val(node), list | tuple) else [val(node)]
    return [x for x in values if isinstance(x, torch.Tensor)]


def _moved(node: fx.Node) -> list[fx.Node]:
    return [x for x in node.all_input_nodes if _tensors(x)]


def _permutes_rows(node: fx.Node) -> bool:
    return node.target is aten.permute.default and arg(node, 1)[-1] in (-1, val(node).dim() - 1)


def source_of(node: fx.Node, is_source: Callable[[fx.Node], bool]) -> fx.Node | None:
    """Return the one source whose rows alone make up `node`, perhaps in another dtype, or None."""
    width, sources = val(node).shape[-1:], set()
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        if not all(symbolic.same_shape(x.shape[-1:], width) for x in _tensors(node)):
            return None
        if is_source(node):
            sources.add(node)
        elif node.target in (*MOVES, graphs.CONVERT) or _permutes_rows(node):
            pending += [x for x in _moved(node) if x not in seen]
            seen.update(pending)
        else:
            return None
    return sources.pop() if len(sources) == 1 else None


def replay(
    node: fx.Node, done: dict[fx.Node, fx.Node], emit: graphs.Emitter | None = None
) -> fx.Node:
    """Replay the chain that ends in `node` on the replacement that `done` holds for its source.

    Each new node goes next to the one that it mirrors, unless `emit` is given.
    """
    steps, pending = set(), [node]
    while pending:
        if (step := pending.pop()) not in done and step not in steps:
            steps.add(step)
            pending += _moved(_split_under(step) or step)
    for step in sorted(steps):
        with contextlib.nullcontext(emit) if emit else graphs.emit_before(step) as here:
            done[step] = _mirror(here, step, done)
    return done[node]


def _mirror(emit: graphs.Emitter, node: fx.Node, done: dict[fx.Node, fx.Node]) -> fx.Node:
    split = _split_under(node)
    args: list[Any] = list(fx.map_arg((split or node).args, lambda x: done.get(x, x)))
    if split:
        return _rejoin(emit, args[0], len(val(split)), _dim(split, 2), _dim(node, 1))
    if node.target in (graphs.CONVERT, aten.alias.default):
        return args[0]
    if node.target in _VIEWS:
        return emit.view(args[0], [*arg(node, 1)[:-1], emit.size(args[0], -1)])
    return emit(node.target, *args, **node.kwargs)  # type: ignore[arg-type]


def _dim(node: fx.Node, position: int) -> int:
    return (arg(node, position) if len(node.args) > position else 0) % _tensors(node)[0].dim()


def _split_under(node: fx.Node) -> fx.Node | None:
    """Return the even split whose parts `node` concatenates, in order and along another dim."""
    if node.target is not aten.cat.default or any(
        part.target is not operator.getitem for part in arg(node, 0)
    ):
        return None
    parts = arg(node, 0)
    split = arg(parts[0], 0)
    in_order = [part.args for part in parts] == [(split, i) for i in range(len(val(split)))]
    even = len(set(map(graphs.shape, parts))) == 1
    return split if in_order and even and _dim(split, 2) != _dim(node, 1) else None


def _rejoin(emit: graphs.Emitter, x: fx.Node, parts: int, split_dim: int, cat_dim: int) -> fx.Node:
    """Emit ``cat(x.chunk(parts, split_dim), cat_dim)`` as a permute, which kernels can fuse."""
    sizes = emit.sizes(x)
    chunks = emit.view(x, [*sizes[:split_dim], parts, -1, *sizes[split_dim + 1 :]])
    order = [dim for dim in range(len(sizes) + 1) if dim != split_dim]
    order.insert(cat_dim, split_dim)
    sizes[split_dim], sizes[cat_dim] = emit.size(chunks, split_dim + 1), -1
    return emit.view(emit.contiguous(emit(aten.permute.default, chunks, order)), sizes)
