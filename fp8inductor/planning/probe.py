"""Finds the GEMMs behind one dynamo node by running it on meta tensors.

That treats einsum, tensordot, broadcasting and ``nn.MultiheadAttention`` alike, with torch's own
rules, and adds no guard.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..compat import symbolic
from ..compat.dispatch import TorchDispatchMode, tree_flatten, tree_leaves, tree_unflatten
from ..ops import GEMMS
from .provenance import value_of


class Operand(NamedTuple):
    sources: frozenset[int]
    """The node's arguments that it is computed from, as positions in `arguments`."""
    width: int
    """Its size across the contraction."""
    stacked: bool
    """Whether it is a different matrix for each member of the batch."""


class GemmShape(NamedTuple):
    batch: int
    k: int
    operands: tuple[Operand, Operand]


def arguments(node: fx.Node) -> list[Any]:
    return tree_leaves((node.args, node.kwargs))


def replace_argument(node: fx.Node, position: int, new: fx.Node) -> None:
    leaves, structure = tree_flatten((node.args, node.kwargs))
    leaves[position] = new
    node.args, node.kwargs = tree_unflatten(leaves, structure)


def gemms(node: fx.Node) -> list[GemmShape]:
    leaves, structure = tree_flatten((node.args, node.kwargs))
    with torch.inference_mode(False), torch.no_grad():
        stand_ins = [_stand_in(value_of(leaf)) for leaf in leaves]
        args, kwargs = tree_unflatten(stand_ins, structure)
        kwargs = {key: value for key, value in kwargs.items() if key != "out_dtype"}
        function = node.target if callable(node.target) else getattr(Tensor, node.target)
        with _Recorder(stand_ins) as recorder:
            function(*args, **kwargs)
    return recorder.gemms


def _stand_in(value: Any) -> Any:
    if isinstance(value, Tensor):
        shape, strides = ([*map(symbolic.hint, sizes)] for sizes in (value.shape, value.stride()))
        dtype = torch.bool if value.dtype == torch.bool else torch.float32
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    if isinstance(value, torch.SymInt):
        return symbolic.hint(value)
    return 0.5 if isinstance(value, torch.SymFloat) else value


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.gemms: list[GemmShape] = []
        self.sources = {x: frozenset([i]) for i, x in enumerate(inputs) if isinstance(x, Tensor)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.core not in func.tags and func.overloadpacket not in GEMMS:
            with self:
                result = func.decompose(*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        if func.overloadpacket in GEMMS:
            a, b = tensors[-2:]
            operands = (self._operand(a, -2), self._operand(b, -1))
            self.gemms.append(GemmShape(a.shape[0] if a.dim() == 3 else 1, a.shape[-1], operands))
        sources = frozenset[int]().union(*(self.sources.get(x, ()) for x in tensors))
        self.sources.update((x, sources) for x in tree_leaves(result) if isinstance(x, Tensor))
        return result

    def _operand(self, x: Tensor, dim: int) -> Operand:
        stacked = x.dim() == 3 and x.shape[0] > 1 and x.stride(0) != 0
        return Operand(self.sources.get(x, frozenset()), x.shape[dim], stacked)
