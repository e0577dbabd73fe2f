"""Replaces a head's cross-entropy by a fused op, in the dynamo graph.

    cross_entropy(tanh(linear(x, w) / 30) * 30, y)  ->  summed_loss([x, w], y) / count(y)

This cannot be a pass on the joint graph: the op computes gradients during the forward pass.
The head's own nodes stay, for whatever reads their shapes, and the compiler drops them.
"""

from typing import Any

import torch
from torch import fx

from ..core.formats import FAST_ACCUM_MAX_K
from ..core.options import Options
from ..loss import ops  # noqa: F401  It defines them.
from ..loss.settings import Settings
from .fused_loss import FusedLoss, Linear, early_readers
from .plan import Decision
from .provenance import value_of


def rewrite(module: fx.GraphModule, decision: Decision, options: Options) -> None:
    found, graph = decision.fused_loss, module.graph
    assert found is not None
    early, tracer = early_readers(found), fx.proxy.GraphAppendingTracer(graph)
    settings = _settings(found, decision, options)
    with graph.inserting_before(found.loss):
        loss, outputs = _emit(found, settings, tracer)
    for node in early:
        found.loss.prepend(node)
    for node, name in found.extras.items():
        source = node.all_input_nodes[0]
        with graph.inserting_before(node):
            shape: Any = fx.Proxy(source, tracer).size()
            extra = outputs[1 + settings.extras.index(name)].reshape(shape[:-1])
            keeps_dim = node.args[2] if len(node.args) > 2 else node.kwargs.get("keepdim")
            extra = extra.unsqueeze(-1) if keeps_dim else extra
        _replace(node, extra)
    _replace(found.loss, loss)
    module.recompile()


def _replace(old: fx.Node, result: Any) -> None:
    with old.graph.inserting_before(old):
        new = result.to(value_of(old).dtype, copy=True).node
    new.meta["example_value"] = value_of(old)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def _settings(found: FusedLoss, decision: Decision, options: Options) -> Settings:
    site, named = decision.site, found.arguments
    is_short = site.in_features <= FAST_ACCUM_MAX_K
    settings = Settings(
        str(value_of(found.head.node).dtype).removeprefix("torch."),
        found.path.steps,
        named["ignore_index"],
        float(named["label_smoothing"]),
        tuple(sorted(set(found.extras.values()))),
        fast_accum=is_short if options.fast_accum is None else options.fast_accum,
        target=options.target,
    )
    return settings.with_recipe(site.recipe(options.recipe)) if decision.converted else settings


def _emit(found: FusedLoss, settings: Settings, tracer: Any) -> tuple[Any, Any]:
    """Return proxies for the loss and for the op's outputs."""

    def proxy(node: fx.Node | None) -> Any:
        return node and fx.Proxy(node, tracer)

    def operands_of(linear: Linear) -> list[Any]:
        x, weight = map(proxy, linear.operands[:2])
        width = x.size(-1)
        for node in found.path.slices:
            shape = proxy(node.all_input_nodes[0]).size()[:-1] + (width,)  # noqa: RUF005
            x = x.reshape(shape)[fx.map_arg(node.args[1], proxy)]
        return [x.reshape(-1, width), weight if linear.is_out_by_in else weight.t()]

    head, adapter, named = found.head, found.path.adapter, found.arguments
    operands, sources = operands_of(head), head.operands[:2]
    if adapter:
        x, weight = operands_of(adapter)
        operands += [x * found.path.adapter_scale, weight]
        sources += adapter.operands
    operands += map(proxy, head.operands[2:])
    sources += head.operands[2:]
    target, class_weight = proxy(named["target"]), proxy(named["weight"])
    labels, reduction = target.reshape(-1), named["reduction"]
    inputs = (operands, labels, class_weight, settings.encode())

    # `Settings.gain` cannot allow for class weights, whose size is unknown.
    may_overflow = settings.gain != 1 and class_weight is not None
    if reduction == "none" or found.extras or may_overflow:
        outputs = torch.ops.fp8inductor.token_losses.default(*inputs)
        loss = outputs[0].reshape(target.size()) if reduction == "none" else outputs[0].sum()
    else:
        is_trained = value_of(found.loss).requires_grad
        needs_grad = [is_trained and value_of(x).requires_grad for x in sources]
        outputs = torch.ops.fp8inductor.summed_loss.default(*inputs, needs_grad)
        loss = outputs[0]
    if reduction == "mean":
        counts = labels != settings.ignore_index
        if class_weight is not None:
            counts = counts * class_weight[labels * counts].float()
        loss = loss / counts.sum()
    return loss, outputs
