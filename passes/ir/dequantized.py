"""Values that arrive in FP8, from an all-gather, appear in the graph as ``data * scale``."""

from typing import NamedTuple

import torch
from torch import fx

from ...core.formats import E4M3, E5M2
from . import graphs
from .graphs import arg, aten, val

_SAME_MATRIX = (graphs.CONVERT, aten.alias.default, aten.clone.default, *graphs.RESHAPES)


class Dequantized(NamedTuple):
    data: fx.Node
    scale: fx.Node
    steps: list[fx.Node]
    """All that lies between those two and the value."""


def match(matrix: fx.Node) -> Dequantized | None:
    """The FP8 matrix, with one scale or one per row, that `matrix` holds the values of."""
    node, steps = matrix, []
    while node.target in _SAME_MATRIX:
        steps.append(node)
        node = arg(node, 0)
    if node.target is not aten.mul.Tensor or len(node.all_input_nodes) != 2:
        return None
    wide, scale = node.all_input_nodes
    if wide.target is not graphs.CONVERT or val(data := arg(wide, 0)).dtype not in (E4M3, E5M2):
        return None
    if not isinstance(val(scale), torch.Tensor) or val(scale).dtype != torch.float32:
        return None
    shape = graphs.shape(matrix)
    if graphs.shape(data) != shape or graphs.shape(scale) not in ((), (shape[0], 1)):
        return None
    return Dequantized(data, scale, [*steps, node, wide])
