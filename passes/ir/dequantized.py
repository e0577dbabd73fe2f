"""Match an all-gathered or stored FP8 value, which appears as ``data * scale`` or as an upcast."""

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
    """The nodes that compute the high-precision value from `data` and `scale`."""

    @property
    def per_row(self) -> bool:
        return self.scale is not None and any(size != 1 for size in graphs.shape(self.scale))


def match(matrix: fx.Node) -> Dequantized | None:
    """Return the FP8 matrix that `matrix` dequantizes, if it has at most one scale for each row."""
    shape = graphs.shape(matrix)
    node, steps = _source(matrix)
    if _is_fp8(node):
        return Dequantized(node, None, steps) if graphs.shape(node) == shape else None
    if node.target is not aten.mul.Tensor or len(node.all_input_nodes) != 2:
        return None
    for upcast, scale in (node.all_input_nodes, node.all_input_nodes[::-1]):
        if not (graphs.is_tensor(upcast) and graphs.is_tensor(scale)):
            continue
        data, upcast_steps = _source(upcast)
        is_whole = graphs.shape(data) == graphs.shape(upcast) == shape
        if _is_fp8(data) and is_whole and graphs.shape(scale) in ((), (1,), (1, 1), (shape[0], 1)):
            return Dequantized(data, scale, [*steps, node, *upcast_steps])
    return None


def _source(node: fx.Node) -> tuple[fx.Node, list[fx.Node]]:
    """Return the node under any conversions, clones and reshapes, and the nodes skipped."""
    steps = []
    while node.target in _SAME_MATRIX and val(node).is_floating_point() and not _is_fp8(node):
        steps.append(node)
        node = arg(node, 0)
    return node, steps


def _is_fp8(node: fx.Node) -> bool:
    return val(node).dtype in (E4M3, E5M2)
