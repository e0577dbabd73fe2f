"""Recognises output heads and MoE routers, whose results are too sensitive for FP8."""

from torch import fx

from .provenance import Provenance, op_name, tensor_inputs
from .sites import Site

TIED = "output head: its weight is tied to an embedding"
_HEAD_NAMES = {"lm_head", "embed_out", "output_layer", "classifier", "head", "score"}
_HEAD_PATHS = ("predictions.decoder", "lm_head.decoder")
_CONSUMERS = {
    "cross_entropy": "output head: it feeds a cross-entropy",
    "cross_entropy_loss": "output head: it feeds a cross-entropy",
    "nll_loss": "output head: it feeds a cross-entropy",
    "topk": "router: it feeds a top-k",
}
# What logits pass through on their way: reshaping, casts, temperature, soft caps, softmax and TP.
_KEEPS_LOGITS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute"),
    *("t", "getitem", "contiguous", "clone", "chunk", "split", "narrow", "detach"),
    *("to", "float", "type", "type_as", "mul", "div", "truediv", "add", "sub", "tanh"),
    *("softmax", "log_softmax", "sigmoid"),
    *("redistribute", "prim_redistribute", "to_local", "prim_to_local", "full_tensor"),
}


def reason_by_name(name: str) -> str | None:
    # `output` is the head of Meta's Llama, but deeper in a model it names ordinary layers.
    if name.rpartition(".")[2] in _HEAD_NAMES or name == "output" or name.endswith(_HEAD_PATHS):
        return "output head: by its name"
    return "router: by its name" if "router" in name.split(".") else None


class Heads:
    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self._embeddings = {
            parameter
            for node in provenance.enclosing
            if op_name(node) in ("embedding", "embedding_bag")
            for operand in node.all_input_nodes
            for parameter in provenance.parameters(operand)
        }

    def reason(self, site: Site) -> str | None:
        """What the graph shows, whatever the site is called."""
        if self._provenance.parameters(site.weight) & self._embeddings:
            return TIED
        return self._consumer(site.node)

    def _consumer(self, start: fx.Node) -> str | None:
        logits, pending = {start}, [start]
        while pending:
            node = pending.pop()
            following = list(self._provenance.continues_as.get(node, ()))
            for user in node.users:
                if op_name(user) in _CONSUMERS and tensor_inputs(user)[:1] == [node]:
                    return _CONSUMERS[op_name(user)]
                if op_name(user) in _KEEPS_LOGITS and not any(
                    self._provenance.is_activation(x)
                    for x in tensor_inputs(user)
                    if x not in logits
                ):
                    following.append(user)
            pending += [user for user in following if user not in logits]
            logits.update(following)
        return None
