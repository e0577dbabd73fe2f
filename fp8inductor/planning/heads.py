"""Recognises output heads and MoE routers, whose results are too sensitive for FP8."""

import re
from collections.abc import Iterable

import torch
from torch import fx

from ..compat.dispatch import tensors_in
from ..core.recipes import Recipe
from .logits import LOSS, Logits
from .provenance import Provenance, op_name, tensor_inputs, value_of
from .sites import Site

TIED = "output head: its weight is tied to an embedding"
_FUSED = "output head: it is fused with a loss"
PART = "output head: by the name of the module around it"
_HEAD_NAMES = {"lm_head", "embed_out", "output_layer", "classifier", "head", "score"}
_HEAD_PATHS = ("predictions.decoder", "lm_head.decoder")


class HeadSite(Site):
    """An output head that the option `head` asks for."""


class BackwardOnlySite(HeadSite):
    """An output head under ``head="backward"``."""

    def recipe(self, name: str) -> Recipe:
        return super().recipe(name).without_forward


def is_output_head(reason: str | None) -> bool:
    """As opposed to a router."""
    return bool(reason and reason.startswith("output head"))


def reason_by_name(name: str) -> str | None:
    if "router" in name.split("."):
        return "router: by its name"
    # `output` is the head of Meta's Llama, but deeper in a model it names ordinary layers.
    if name.rpartition(".")[2] in _HEAD_NAMES or name == "output" or name.endswith(_HEAD_PATHS):
        return "output head: by its name"
    return None


def parts_of_heads(names: Iterable[str]) -> set[str]:
    """Return those linears that are a head's LoRA adapters, or the last in a head of several."""
    adapters, last = set(), {}
    for name in filter(None, names):
        layer = re.sub(r"\.lora_[AB]\.[^.]+$", "", name)
        if layer != name and is_output_head(reason_by_name(layer)):
            adapters.add(name)
        elif head := re.match(rf"(.*\.)?({'|'.join(_HEAD_NAMES)})\.", name):
            last[head[0]] = name
    return adapters.union(last.values())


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
        self._parts = parts_of_heads(x.name for x in sites if x.weight_position is not None)
        # A fused loss multiplies by its head's weight again, to get the input's gradient.
        self._fused = {
            parameter
            for site in sites
            if site.unsupported and self._logits.consumer(site.node, site.out_features) == LOSS
            for parameter in site.parameters(provenance)
        }

    def reason(self, site: Site) -> str | None:
        """Why the graph shows the site to be a head or a router, whatever its own name."""
        parameters = site.parameters(self._provenance)
        if parameters & self._embeddings:
            return TIED
        if site.unsupported and (parameters & self._fused or self._is_in_a_loss(site.node)):
            return _FUSED
        consumer = self._logits.consumer(site.node, site.out_features)
        return consumer or (PART if site.name in self._parts else None)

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
