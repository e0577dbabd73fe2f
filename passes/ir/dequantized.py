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


def match_blocks(matrix: fx.Node, block: tuple[int, int]) -> Dequantized | None:
    """Return the FP8 matrix, padded to whole blocks, and the block scales that `matrix` is of."""
    node, steps = _source(matrix)
    while node.target is aten.slice.Tensor and arg(node, 2) == 0 and len(node.args) < 5:
        inner, more = _source(arg(node, 0))
        node, steps = inner, [*steps, node, *more]
    if node.target is not aten.mul.Tensor or len(node.all_input_nodes) != 2:
        return None
    upcast, scales = node.all_input_nodes
    if not (graphs.is_tensor(upcast) and scales.target in graphs.RESHAPES):
        return None
    blocks, _ = _source(upcast)
    if not (_is_fp8(blocks) and blocks.target in graphs.RESHAPES and val(blocks).dim() == 4):
        return None
    data, scale = arg(blocks, 0), arg(scales, 0)
    rows, cols = (-(-size // side) for size, side in zip(val(matrix).shape, block, strict=True))
    shapes = [graphs.shape(x) for x in (data, scale, blocks, scales)]
    padded, tiled = (rows * block[0], cols * block[1]), (rows, block[0], cols, block[1])
    # Between the slices, a reshape would move values.
    is_cropped = all(val(x).dim() == 2 for x in steps if x.target is aten.slice.Tensor)
    widths = {graphs.shape(x)[-1] for x in steps if val(x).dim() == 2}
    if not (is_cropped and widths <= {padded[1], graphs.shape(matrix)[1]}):
        return None
    is_match = shapes == [padded, (rows, cols), tiled, (rows, 1, cols, 1)]
    return Dequantized(data, scale, steps) if is_match else None


def _source(node: fx.Node) -> tuple[fx.Node, list[fx.Node]]:
    """Return the node under any conversions, clones and reshapes, and the nodes skipped."""
    steps = []
    while node.target in _SAME_MATRIX and val(node).is_floating_point() and not _is_fp8(node):
        steps.append(node)
        node = arg(node, 0)
    return node, steps


def _is_fp8(node: fx.Node) -> bool:
    return val(node).dtype in (E4M3, E5M2)
