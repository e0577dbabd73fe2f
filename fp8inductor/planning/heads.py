"""Recognises output heads and MoE routers in a graph. Their results are too sensitive for FP8."""

import torch
from torch import fx

from ..compat.dispatch import tensors_in
from ..core.recipes import Recipe
from ..model import roles
from ..model.roles import Finding, Role
from .logits import LOSS, Logits
from .provenance import Provenance, op_name, tensor_inputs, value_of
from .sites import Site

_FUSED = Finding(Role.HEAD, "it is fused with a loss")


class HeadSite(Site):
    """An output head that the option `head` asks for."""


class BackwardOnlySite(HeadSite):
    """An output head under ``head="backward"``."""

    def recipe(self, name: str) -> Recipe:
        return super().recipe(name).without_forward


class Heads:
    def __init__(self, provenance: Provenance, sites: list[Site]) -> None:
        self._provenance = provenance
        self._embeddings = {
            parameter
            for node in provenance.enclosing
            if op_name(node) in ("embedding", "embedding_bag")
            for operand in node.all_input_nodes
            for parameter in provenance.parameters(operand)
        }
        self._logits = Logits(provenance)
        self._parts = roles.parts_of_heads(x.name for x in sites if x.weight_position is not None)
        # A fused loss multiplies by its head's weight again, to get the input's gradient.
        self._fused = {
            parameter
            for site in sites
            if site.unsupported and self._logits.consumer(site.node, site.out_features) == LOSS
            for parameter in site.parameters(provenance)
        }

    def finding(self, site: Site) -> Finding | None:
        """Return why the graph shows the site to be a head or a router, whatever its own name."""
        parameters = site.parameters(self._provenance)
        if parameters & self._embeddings:
            return roles.TIED_HEAD
        if site.unsupported and (parameters & self._fused or self._is_in_a_loss(site.node)):
            return _FUSED
        consumer = self._logits.consumer(site.node, site.out_features)
        return consumer or (roles.PART_OF_A_HEAD if site.name in self._parts else None)

    def _is_in_a_loss(self, node: fx.Node) -> bool:
        """Whether the call takes one weight matrix and labels, and gives a loss or one per token.

        That is all that can be seen of a loss whose softmax is in a kernel of its own.
        """
        if "cross_entropy" in op_name(node):
            return True
        call = self._provenance.callers.get(node.graph)
        if call is None or op_name(call) != "autograd_function_apply":
            call = node
        inputs = {x: value_of(x) for x in tensor_inputs(call)}
        tensors = {x: value for x, value in inputs.items() if isinstance(value, torch.Tensor)}
        matrices = [x for x in tensors if self._provenance.parameters(x) and tensors[x].dim() > 1]
        labels = [x.dim() for x in tensors.values() if x.dtype in (torch.int32, torch.int64)]
        results = [x.dim() for x in tensors_in(value_of(call))]
        data = [
            value.dim()
            for x, value in tensors.items()
            if self._provenance.is_activation(x) and value.is_floating_point()
        ]
        if len(matrices) != 1 or not (labels and results and data):
            return False
        return results[0] < max(data) and results[0] <= max(labels)
