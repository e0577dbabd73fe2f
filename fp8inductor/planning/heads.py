"""Recognises LM heads and MoE routers in a graph. Their outputs are too sensitive for FP8."""

import torch
from torch import fx

from ..compat.dispatch import tensors_in
from ..core.recipes import Recipe
from ..model import roles
from ..model.roles import Finding, Role
from .logits import LOSS, Logits
from .provenance import Provenance, op_name, tensor_inputs, tensor_values, value_of
from .sites import Site

_FUSED = Finding(Role.HEAD, "it is fused with a loss")


class HeadSite(Site):
    """An LM head that the option `head` converts."""


class BackwardOnlySite(HeadSite):
    """An LM head under ``head="backward"``."""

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
        self._head_parts = roles.parts_of_heads(
            x.name for x in sites if x.weight_position is not None
        )
        # A fused loss multiplies by its head's weight again, to get the input's gradient.
        self._fused_loss_weights = {
            parameter
            for site in sites
            if site.unsupported and self._logits.consumer(site.node, site.out_features) == LOSS
            for parameter in site.parameters(provenance)
        }

    def finding(self, site: Site) -> Finding | None:
        """Return the graph's evidence that the site is an LM head or a MoE router, or None."""
        parameters = site.parameters(self._provenance)
        if parameters & self._embeddings:
            return roles.TIED_HEAD
        if site.unsupported and (
            parameters & self._fused_loss_weights or self._is_fused_loss(site.node)
        ):
            return _FUSED
        consumer = self._logits.consumer(site.node, site.out_features)
        return consumer or (roles.PART_OF_A_HEAD if site.name in self._head_parts else None)

    def _is_fused_loss(self, node: fx.Node) -> bool:
        """Return whether the call maps activations, one weight and labels to a loss.

        That signature is all that the graph shows of a loss whose softmax is in a custom kernel.
        """
        if "cross_entropy" in op_name(node):
            return True
        call = self._provenance.callers.get(node.graph)
        if call is None or op_name(call) != "autograd_function_apply":
            call = node
        tensors = tensor_values(tensor_inputs(call))
        matrices = [x for x in tensors if self._provenance.parameters(x) and tensors[x].dim() > 1]
        labels = [x.dim() for x in tensors.values() if x.dtype in (torch.int32, torch.int64)]
        results = [x.dim() for x in tensors_in(value_of(call))]
        activations = [tensors[x] for x in filter(self._provenance.is_activation, tensors)]
        data = [x.dim() for x in activations if x.is_floating_point()]
        if len(matrices) != 1 or not (labels and results and data):
            return False
        return results[0] < max(data) and results[0] <= max(labels)
