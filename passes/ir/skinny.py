"""Match skinny high-precision GEMMs, such as a LoRA adapter's. These are memory-bound."""

from torch import fx

from ...compat import symbolic
from .graphs import arg, aten, val

M, K, N = range(3)

_MAX_RANK = 128
_MIN_RATIO = 4


def skinny_dim(node: fx.Node) -> int | None:
    """Return the `mm`'s dimension (M, K or N) that is small, static and far below the others."""
    if node.target is not aten.mm.default or not val(node).is_floating_point():
        return None
    sizes = [*val(arg(node, 0)).shape, val(node).shape[1]]
    if any(map(symbolic.is_data_dependent, sizes)):
        return None
    hints = [*map(symbolic.hint, sizes)]
    rank, second, _ = sorted(hints)
    is_static = isinstance(sizes[dim := hints.index(rank)], int)
    return dim if is_static and 0 < rank <= min(_MAX_RANK, second // _MIN_RATIO) else None


def scalar_factor(node: fx.Node) -> float | None:
    """Return the Python scalar by which the node multiplies a tensor, or None."""
    is_scaling = node.target is aten.mul.Tensor and isinstance(arg(node, 1), int | float)
    return arg(node, 1) if is_scaling and val(node).is_floating_point() else None
