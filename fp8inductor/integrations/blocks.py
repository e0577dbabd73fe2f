"""Finds a model's repeated blocks and its linears."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from ..compat import dynamo, sources
from ..planning import linears

_LISTS = (nn.ModuleList, nn.ModuleDict)


def repeated(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost containers in which some class of block occurs twice."""
    if isinstance(module, (*_LISTS, nn.Sequential)):
        blocks = [member for member in _members(module) if _is_block(member)]
        if max(Counter(type(block).__name__ for block in blocks).values(), default=0) > 1:
            return list(dict.fromkeys(blocks))
    return list(dict.fromkeys(block for child in module.children() for block in repeated(child)))


def _members(container: nn.Module) -> Iterator[nn.Module]:
    """A list in a list is never called, so its members stand in for it."""
    for child in container.children():
        yield from _members(child) if isinstance(child, _LISTS) else [child]


def _is_block(module: nn.Module) -> bool:
    is_layer = is_linear(module) or (dynamo.is_stock(module) and not any(module.children()))
    return not is_layer and any(map(sources.may_be_a_matrix, module.parameters()))


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) or linears.weight_shape(module) is not None
