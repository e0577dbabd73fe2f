"""High-precision GEMMs with one thin dimension, such as a LoRA adapter's. Memory bounds them."""

from torch import fx

from ...compat import symbolic
from .graphs import arg, aten, val

M, K, N = range(3)

_MAX_RANK = 128
_MIN_RATIO = 4


def thin_dimension(node: fx.Node) -> int | None:
    """Which dimension of an `mm` is short, static, and several times shorter than the other two."""
    if node.target is not aten.mm.default or not val(node).is_floating_point():
        return None
    sizes = [*val(arg(node, 0)).shape, val(node).shape[1]]
    if any(map(symbolic.is_data_dependent, sizes)):
        return None
    hints = [*map(symbolic.hint, sizes)]
    rank, second, _ = sorted(hints)
    is_static = isinstance(sizes[dim := hints.index(rank)], int)
    return dim if is_static and 0 < rank <= min(_MAX_RANK, second // _MIN_RATIO) else None


def factor_of(node: fx.Node) -> float | None:
    """The number by which the node multiplies a tensor."""
    is_scaling = node.target is aten.mul.Tensor and isinstance(arg(node, 1), int | float)
    return arg(node, 1) if is_scaling and val(node).is_floating_point() else None
