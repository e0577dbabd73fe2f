"""Chooses the weights that FSDP2 gathers in FP8."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from ..compat import dynamo
from ..core import devices
from ..core.diagnostics import fp8_did_not_run, log, logs
from ..core.options import Options, parse
from ..core.recipes import RECIPES
from ..fsdp.shards import Shard
from ..planning import plan, rules
from ..reporting.names import join, of_modules


def enable_fp8_all_gather(model: nn.Module, options: Mapping[str, Any] | None = None) -> None:
    """Make FSDP2 gather the weights of `model`'s linears in FP8.

    Call it after ``fully_shard`` and before the first forward pass, with the options that
    ``torch.compile`` is given. Heads, routers and excluded weights travel in high precision.
    """
    settings, _ = parse(options)
    recipe = RECIPES[settings.recipe]
    if not isinstance(model, nn.Module):
        raise TypeError(f"fp8inductor: expected an nn.Module, not {type(model).__name__}")
    shards = list(Shard.all_in(model))
    if not shards:
        raise ValueError(
            "fp8inductor: no parameter of this model is managed by FSDP2. "
            "Call enable_fp8_all_gather after fully_shard"
        )
    if any(shard.was_gathered for shard in shards):
        raise RuntimeError(
            "fp8inductor: FSDP2 has already gathered this model's weights. "
            "Call enable_fp8_all_gather before the first forward pass"
        )
    names = of_modules(model)
    vocabularies = {m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)}
    reasons = {shard: _why_not(shard, names, vocabularies, settings) for shard in shards}
    for shard in shards:
        device = torch.device(shard.parameter.device_mesh.device_type)  # type: ignore[attr-defined]
        problem = shard.obstacle or devices.why_not(device, settings.target, recipe)
        if problem and not reasons[shard]:
            reasons[shard] = problem
            message = f"weights are gathered in high precision: {problem}"
            fp8_did_not_run(message, strict=settings.strict)
    if all(reasons.values()) and any(shard.group for shard in shards):
        message = "no weight is gathered in FP8. TORCH_LOGS=fp8inductor gives the reasons"
        fp8_did_not_run(message, strict=settings.strict)

    for shard, reason in reasons.items():
        wire = recipe.wire
        if wire.per_row and any(_why_head(x, names, vocabularies) for x, _ in shard.owners):
            wire = replace(wire, power_of_two=True)  # see `Recipe.for_heads`
        shard.gather_in(None if reason else wire)
        if shard.parameter.dim() == 2 and logs(logging.INFO):
            module, attribute = shard.owners[0]
            name = join(names.get(module, ""), attribute)
            log.info("weight=%s gathered=%s", name, f"no reason={reason}" if reason else "fp8")
    for module in model.modules():  # FSDP2's hooks break the graph, so a new one must start
        is_stock = isinstance(module, FSDPModule) and dynamo.is_stock(module)
        if is_stock and "forward" not in vars(module):
            module.forward = dynamo.in_own_frame(_forward, module)


def _forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(self).forward(self, *args, **kwargs)


def _why_not(
    shard: Shard, names: Mapping[nn.Module, str], vocabularies: set[int], options: Options
) -> str | None:
    """The backend's rules, as far as they can be applied without a graph."""
    if shard.group is None:
        return "a single rank holds it"
    for module, attribute in shard.owners:
        if not isinstance(module, nn.Linear) or attribute != "weight":
            return f"it belongs to a {type(module).__name__}"
        excluded, included, _ = rules.by_name(names.get(module) or attribute, options)
        if excluded:
            return f"excluded by {excluded!r}"
        if shard.parameter.dtype == torch.float64 or 0 in shard.parameter.shape:
            return "it is float64 or empty"
        if included:
            continue
        if head := _why_head(module, names, vocabularies):
            return head
        if options.policy == "auto" and min(shard.parameter.shape) < plan.MIN_WEIGHT:
            return f"it is smaller than {plan.MIN_WEIGHT} by {plan.MIN_WEIGHT}"
    return None


def _why_head(
    module: nn.Module, names: Mapping[nn.Module, str], vocabularies: set[int]
) -> str | None:
    """Or a router."""
    name = names.get(module, "")
    if head := rules.by_name(name, Options()).head:
        return head
    if getattr(module, "out_features", None) in vocabularies and name.count(".") == 0:
        return "output head: it is as wide as an embedding is long"
    if name.endswith(".gate") and f"{name.removesuffix('gate')}experts" in names.values():
        return "router: it is the gate of some experts"
    return None
