"""Find the GEMMs of converted sites, and label each as forward, dgrad or wgrad.

A forward GEMM has a tagged weight as a factor. A backward GEMM has a forward one's autograd
`seq_nr`: it is dgrad if the weight is a factor, and otherwise wgrad.
"""

import torch
from torch import fx

from ...core import tags
from ...core.recipes import GemmRole
from ..ir import graphs
from ..ir.context import Context
from ..ir.graphs import aten, val
from ..ir.nodes import Gemm


def label_gemms(graph: fx.Graph, context: Context) -> int:
    weights: dict[fx.Node, str] = {}
    gradients: set[fx.Node] = set()
    forward: dict[tuple[str, int | None], bool] = {}
    found: dict[Gemm, tuple[GemmRole, int | None, int | None]] = {}
    for node in graph.nodes:
        inputs, backward = _tensor_inputs(node), _is_backward(node)
        is_tangent = node.op == "placeholder" and node.name.startswith("tangents")
        if is_tangent or any(x in gradients for x in inputs):
            gradients.add(node)
        matmul, weight = tags.get(node.meta, tags.MATMUL), tags.get(node.meta, tags.WEIGHT)
        if weight and node.target is aten.alias.default and not backward:
            weights[node] = weight
        elif matmul is None:
            continue
        elif not Gemm.matches(node):
            if inputs and len({weights.get(x) for x in inputs}) == 1 and inputs[0] in weights:
                weights[node] = weights[inputs[0]]
        else:
            gemm, key = Gemm(node), (matmul, node.meta.get("seq_nr"))
            a, b = gemm.factors
            side = None if (a in weights) == (b in weights) else int(b in weights)
            if not backward:
                forward.setdefault(key, side is not None)
                if side is not None:
                    found[gemm] = (GemmRole.FORWARD, side, None)
            # A forward GEMM is gone if its result was replaced, and only its gradient is used.
            elif not forward.get(key, all(tag != matmul for tag, _ in forward)):
                continue
            elif side is not None:
                found[gemm] = (GemmRole.GRAD_INPUT, side, 1 - side)
            else:
                found[gemm] = (GemmRole.GRAD_WEIGHT, None, int(b in gradients))

    # Only a site's own GEMMs read its factors, which shows a GEMM that has lost its tag.
    factors = {x: site for x, site in weights.items() if tags.get(x.meta, tags.WEIGHT)}
    for gemm, (role, side, _) in found.items():
        if role is GemmRole.FORWARD and side is not None:
            factors[gemm.factors[1 - side]] = weights[gemm.factors[side]]
    for factor, site in factors.items():
        for product in _products_of(factor, weights, gradients):
            if Gemm(product) not in found:
                raise RuntimeError(
                    f"fp8inductor: {context.sites[site].label} was planned for FP8, but a "
                    f"{'backward' if _is_backward(product) else 'forward'} GEMM of it, "
                    f"{product.target}, cannot be rewritten. Add it to `exclude`, and report this"
                )

    for gemm, label in found.items():
        is_empty = any(map(_is_empty, gemm.factors))
        if label[0] in context.site(gemm.node).recipe.roles and not is_empty:
            gemm.label(*label)
    return len(Gemm.all(graph))


def _products_of(
    factor: fx.Node, weights: dict[fx.Node, str], gradients: set[fx.Node]
) -> list[fx.Node]:
    """Return the ops that multiply `factor` by a gradient or, if it is a weight, by data."""

    def passes_on(node: fx.Node) -> bool:
        is_copy = len(_tensor_inputs(node)) == 1 and _holds_tensors(node) and _is_backward(node)
        return node in weights or is_copy

    return [
        reader
        for reader in graphs.downstream(factor, passes_on)[1]
        if (reader in gradients if _is_backward(reader) else factor in weights)
        and graphs.is_tensor(reader)
        and not (_is_empty(factor) or _is_empty(reader))
        # A nested compile region is passed through twice, and is already rewritten the second time.
        and getattr(reader.target, "namespace", "") != "fp8inductor"
    ]


def _holds_tensors(node: fx.Node) -> bool:
    return isinstance(val(node), torch.Tensor | list | tuple)


def _tensor_inputs(node: fx.Node) -> list[fx.Node]:
    return list(filter(_holds_tensors, node.all_input_nodes))


def _is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def _is_empty(node: fx.Node) -> bool:
    """Return whether a size is 0. A rank's shard can be empty although the site is not."""
    return any(isinstance(size, int) and size == 0 for size in val(node).shape)
