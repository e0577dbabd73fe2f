"""Finds the GEMMs behind one dynamo node by running it on meta tensors.

Torch's own decompositions thus handle einsum, tensordot, broadcasting and ``nn.MultiheadAttention``
uniformly, and no guard is added.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..compat.dispatch import tensors_in, tree_flatten, tree_leaves, tree_unflatten
from ..ops import GEMMS
from .meta_tensors import SourceTracker, meta_like
from .provenance import value_of


class Operand(NamedTuple):
    sources: frozenset[int]
    """The node's arguments that the operand derives from, as indices into `arguments`."""
    width: int
    """The size of the dimension that is not contracted: M or N."""
    stacked: bool
    """True if each batch element has its own matrix, rather than a broadcast one."""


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
        metas = [meta_like(value_of(leaf)) for leaf in leaves]
        args, kwargs = tree_unflatten(metas, structure)
        kwargs = {key: value for key, value in kwargs.items() if key != "out_dtype"}
        function = node.target if callable(node.target) else getattr(Tensor, node.target)
        with _Recorder(metas) as recorder:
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
