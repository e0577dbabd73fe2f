"""Finds the GEMMs behind one dynamo node by running it on meta tensors.

That treats einsum, tensordot, broadcasting and ``nn.MultiheadAttention`` alike, with torch's own
rules, and adds no guard.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..compat.dispatch import tensors_in, tree_flatten, tree_leaves, tree_unflatten
from ..ops import GEMMS
from .provenance import value_of
from .stand_ins import SourceTracker, stand_in


class Operand(NamedTuple):
    sources: frozenset[int]
    """The node's arguments that it is computed from, as positions in `arguments`."""
    width: int
    """Its size in the dimension that is not contracted: M or N."""
    stacked: bool
    """Whether it is a different matrix for each member of the batch."""


class GemmShape(NamedTuple):
    batch: int
    k: int
    operands: tuple[Operand, Operand]


def arguments(node: fx.Node) -> list[Any]:
    return tree_leaves((node.args, node.kwargs))


def tensor_arguments(node: fx.Node) -> list[Tensor]:
    return [x for x in map(value_of, arguments(node)) if isinstance(x, Tensor)]


def replace_argument(node: fx.Node, position: int, new: fx.Node) -> None:
    leaves, structure = tree_flatten((node.args, node.kwargs))
    leaves[position] = new
    node.args, node.kwargs = tree_unflatten(leaves, structure)


def gemms(node: fx.Node) -> list[GemmShape]:
    leaves, structure = tree_flatten((node.args, node.kwargs))
    with torch.inference_mode(False), torch.no_grad():
        stand_ins = [stand_in(value_of(leaf), meta=True) for leaf in leaves]
        args, kwargs = tree_unflatten(stand_ins, structure)
        kwargs = {key: value for key, value in kwargs.items() if key != "out_dtype"}
        function = node.target if callable(node.target) else getattr(Tensor, node.target)
        with _Recorder(stand_ins) as recorder:
            function(*args, **kwargs)
    return recorder.gemms


class _Recorder(SourceTracker[int]):
    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__(enumerate(inputs))
        self.gemms: list[GemmShape] = []

    def on_op(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if op.overloadpacket in GEMMS:
            a, b = tensors_in(args)[-2:]
            operands = (self._operand(a, -2), self._operand(b, -1))
            self.gemms.append(GemmShape(a.shape[0] if a.dim() == 3 else 1, a.shape[-1], operands))

    def _operand(self, x: Tensor, dim: int) -> Operand:
        stacked = x.dim() == 3 and x.shape[0] > 1 and x.stride(0) != 0
        return Operand(self.sources(x), x.shape[dim], stacked)
