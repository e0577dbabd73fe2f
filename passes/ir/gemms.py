"""Finds the GEMMs of converted sites in a joint or inference graph, and what each one computes."""

from typing import NamedTuple

import torch
from torch import fx

from ...core import tags
from ...core.options import Options
from ...core.recipes import RECIPES, Role
from ...planning.probe import GEMMS
from . import graphs
from .graphs import aten, val


class Gemm(NamedTuple):
    node: fx.Node
    role: Role
    weight: int | None
    """Which operand is the weight."""
    gradient: int | None
    """Which operand is grad_output."""

    @property
    def is_grouped(self) -> bool:
        return self.node.target is aten._grouped_mm.default


def operands(node: fx.Node) -> list[fx.Node]:
    """The two factors, without addmm's bias or the ends of groups."""
    tensors = [x for x in node.args if isinstance(x, fx.Node) and _is_tensor(x)]
    return tensors[:2] if node.target is aten._grouped_mm.default else tensors[-2:]


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(val(node), torch.Tensor | list | tuple)


def _is_gemm(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in (*GEMMS, aten._grouped_mm)


def find_gemms(graph: fx.Graph, options: Options) -> list[Gemm]:
    """The GEMMs that the recipe runs in FP8.

    A forward GEMM has a tagged weight for an operand. A backward GEMM has a forward one's autograd
    sequence number: with the weight for an operand it is grad-input, and otherwise grad-weight.
    """
    weights: dict[fx.Node, str] = {}
    gradients: set[fx.Node] = set()
    forward: dict[tuple[str, int | None], str | None] = {}
    found = []
    for node in graph.nodes:
        inputs = [x for x in node.all_input_nodes if _is_tensor(x)]
        backward = _is_backward(node)
        is_tangent = node.op == "placeholder" and node.name.startswith("tangents")
        if is_tangent or any(x in gradients for x in inputs):
            gradients.add(node)
        matmul, weight = tags.get(node.meta, tags.MATMUL), tags.get(node.meta, tags.WEIGHT)
        if weight and node.target is aten.alias.default and not backward:
            weights[node] = weight
        elif matmul is None:
            continue
        elif not _is_gemm(node):
            if inputs and len({weights.get(x) for x in inputs}) == 1 and inputs[0] in weights:
                weights[node] = weights[inputs[0]]
        else:
            a, b = operands(node)
            side = None if (a in weights) == (b in weights) else int(b in weights)
            key = (matmul, node.meta.get("seq_nr"))
            if not backward:
                forward.setdefault(key, None if side is None else weights[(a, b)[side]])
                if side is not None:
                    found.append(Gemm(node, Role.FORWARD, side, None))
            elif forward.get(key) and side is not None:
                found.append(Gemm(node, Role.GRAD_INPUT, side, 1 - side))
            elif forward.get(key):
                found.append(Gemm(node, Role.GRAD_WEIGHT, None, int(b in gradients)))
    _check_none_lost(found, weights, gradients)
    roles = RECIPES[options.recipe].roles
    return [
        gemm
        for gemm in found
        if gemm.role in roles and not any(_is_empty(x) for x in operands(gemm.node))
    ]


def _is_empty(node: fx.Node) -> bool:
    """A rank's shard can be empty although the site is not."""
    return any(isinstance(size, int) and size == 0 for size in val(node).shape)


def _check_none_lost(
    found: list[Gemm], weights: dict[fx.Node, str], gradients: set[fx.Node]
) -> None:
    """Follows each site's operands, which no other site reads, without relying on tags."""
    gemms = {gemm.node for gemm in found}

    def passes_on(node: fx.Node) -> bool:
        inputs = [x for x in node.all_input_nodes if _is_tensor(x)]
        return node in weights or (len(inputs) == 1 and _is_tensor(node) and _is_backward(node))

    def check(site: str, operand: fx.Node, is_weight: bool) -> None:
        for reader in () if _is_empty(operand) else graphs.downstream(operand, passes_on)[1]:
            is_product = reader in gradients if _is_backward(reader) else is_weight
            if is_product and _is_lost(reader, gemms):
                raise RuntimeError(
                    f"fp8inductor: {site.rpartition('#')[0]} was planned for FP8, but a "
                    f"{'backward' if _is_backward(reader) else 'forward'} GEMM of it, "
                    f"{reader.target}, cannot be rewritten. Add it to `exclude`, and report this"
                )

    for node, site in weights.items():
        if tags.get(node.meta, tags.WEIGHT):
            check(site, node, is_weight=True)
    for gemm in found:
        if gemm.role is Role.FORWARD and gemm.weight is not None:
            factors = operands(gemm.node)
            check(weights[factors[gemm.weight]], factors[1 - gemm.weight], is_weight=False)


def _is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def _is_lost(reader: fx.Node, gemms: set[fx.Node]) -> bool:
    if reader in gemms or getattr(reader.target, "namespace", "") == "fp8inductor":
        return False
    return graphs.is_tensor(reader) and not _is_empty(reader)
