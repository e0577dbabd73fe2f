"""Find where a run's first NaN or infinity comes from."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from ..compat.dispatch import tensors_in, tree_leaves


class Origin(NamedTuple):
    value: str  # "nan" or "inf"
    phase: str  # "input", "parameter", "forward" or "backward"
    name: str
    op: str | None = None

    def __str__(self) -> str:
        if self.op is None:
            return f"{self.value} in {self.phase} {self.name}"
        return f"{self.value} from {self.op} in the {self.phase} of {self.name or 'the model'}"


def kinds(values: Iterable[Any]) -> set[str]:
    """Return which of "nan", "inf" and "-inf" occur in these tensors and numbers."""
    found = set()
    for x in values:
        if isinstance(x, Tensor):
            if not x.is_floating_point() or x.is_sparse or x.dtype.itemsize == 1 or not x.numel():
                continue
            extremes = [bound.item() for bound in x.detach().aminmax()]
        else:
            extremes = [x] if isinstance(x, float) else []
        found |= {str(bound) for bound in extremes if not math.isfinite(bound)}
    return found


def find_first(phase: str, tensors: Iterable[tuple[str, Tensor]]) -> Origin | None:
    """Return the first tensor that is not finite. An input's -inf is assumed to be a mask."""
    harmless = {"-inf"} if phase == "input" else set()
    for name, tensor in tensors:
        if found := kinds([tensor]) - harmless:
            return Origin(_worst(found), phase, name)
    return None


def produced_by(op: Any, inputs: Any, result: Any) -> str | None:
    """Return "nan" or "inf" if the op produced one. Propagating a mask's -inf does not count."""
    if getattr(op, "is_view", False) or "empty" in str(op):  # may show uninitialised memory
        return None
    found = kinds(tensors_in(result))
    if found == {"-inf"}:
        found -= kinds(tree_leaves(inputs))
    return _worst(found) if found else None


def _worst(found: set[str]) -> str:
    return "nan" if "nan" in found else "inf"
