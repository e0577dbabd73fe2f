"""Values that arrive in FP8, from an all-gather or as a stored weight, appear in the graph as
``data * scale``, or as `data` alone, widened.
"""

from typing import NamedTuple

from torch import fx

from ...core.formats import E4M3, E5M2
from . import graphs
from .graphs import arg, aten, val

_SAME_MATRIX = (graphs.CONVERT, aten.alias.default, aten.clone.default, *graphs.RESHAPES)


class Dequantized(NamedTuple):
    data: fx.Node
    scale: fx.Node | None
    steps: list[fx.Node]
    """All that lies between those two and the value."""

    @property
    def per_row(self) -> bool:
        return self.scale is not None and any(size != 1 for size in graphs.shape(self.scale))


def match(matrix: fx.Node) -> Dequantized | None:
    """The FP8 matrix, with at most one scale for each row, that `matrix` holds the values of."""
    shape = graphs.shape(matrix)
    node, steps = _source(matrix)
    if _is_fp8(node):
        return Dequantized(node, None, steps) if graphs.shape(node) == shape else None
    if node.target is not aten.mul.Tensor or len(node.all_input_nodes) != 2:
        return None
    for wide, scale in (node.all_input_nodes, node.all_input_nodes[::-1]):
        if not (graphs.is_tensor(wide) and graphs.is_tensor(scale)):
            continue
        data, widening = _source(wide)
        is_whole = graphs.shape(data) == graphs.shape(wide) == shape
        if _is_fp8(data) and is_whole and graphs.shape(scale) in ((), (1,), (1, 1), (shape[0], 1)):
            return Dequantized(data, scale, [*steps, node, *widening])
    return None


def _source(node: fx.Node) -> tuple[fx.Node, list[fx.Node]]:
    """Where the node's values come from unchanged, and the steps from there."""
    steps = []
    while node.target in _SAME_MATRIX and val(node).is_floating_point() and not _is_fp8(node):
        steps.append(node)
        node = arg(node, 0)
    return node, steps


def _is_fp8(node: fx.Node) -> bool:
    return val(node).dtype in (E4M3, E5M2)
