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
from ..core.diagnostics import fp8_did_not_run, log, should_log
from ..core.options import Options, parse
from ..core.recipes import RECIPES
from ..model.names import join, module_fqns
from ..model.rules import Rule
from ..model.structure import Structure
from .shards import Shard


def enable_fp8_all_gather(model: nn.Module, options: Mapping[str, Any] | None = None) -> None:
    """Make FSDP2 gather the weights of `model`'s linears in FP8.

    Call it after ``fully_shard`` and before the first forward pass, with the options that
    ``torch.compile`` is given. Heads, routers and excluded weights stay in high precision.
    """
    settings, _ = parse(options)
    if not isinstance(model, nn.Module):
        raise TypeError(f"fp8inductor: expected an nn.Module, not {type(model).__name__}")
    enable(model, settings)


def enable(model: nn.Module, settings: Options) -> None:
    recipe = RECIPES[settings.recipe]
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
    names = module_fqns(model)
    structure = Structure.of(model)
    rules = {x: Rule.of(n or "weight", settings, structure.finding(n)) for x, n in names.items()}
    reasons = {shard: _why_not(shard, rules, settings) for shard in shards}
    for shard in shards:
        device = torch.device(shard.parameter.device_mesh.device_type)  # type: ignore[attr-defined]
        problem = shard.skip_reason or devices.why_not(device, settings.target, recipe)
        if problem and not reasons[shard]:
            reasons[shard] = problem
            message = f"weights are gathered in high precision: {problem}"
            fp8_did_not_run(message, strict=settings.strict)
    if all(reasons.values()) and any(shard.group for shard in shards):
        message = "no weight is gathered in FP8. TORCH_LOGS=fp8inductor gives the reasons"
        fp8_did_not_run(message, strict=settings.strict)

    for shard, reason in reasons.items():
        wire = recipe.wire
        if wire.per_row and any(rules.get(x, Rule()).finding for x, _ in shard.owners):
            wire = replace(wire, power_of_two=True)  # see `Recipe.for_heads`
        shard.set_wire_format(None if reason else wire)
        if shard.parameter.dim() == 2 and should_log(logging.INFO):
            module, attribute = shard.owners[0]
            name = join(names.get(module, ""), attribute)
            log.info("weight=%s gathered=%s", name, f"no reason={reason}" if reason else "fp8")
    for module in model.modules():  # FSDP2's hooks break the graph, so a new one must start
        is_stock = isinstance(module, FSDPModule) and dynamo.is_stock(module)
        if is_stock and "forward" not in vars(module):
            module.forward = dynamo.in_own_frame(_forward, module)


def disable(model: nn.Module) -> None:
    """Make FSDP2 gather in high precision again, which it can only before its first gather."""
    shards = [shard for shard in Shard.all_in(model) if shard.in_fp8]
    if any(shard.was_gathered for shard in shards):
        raise RuntimeError(
            "fp8inductor: FSDP2 has already gathered this model's weights in FP8, and keeps those "
            "buffers. To change its options or leave FP8, load its checkpoint into a new model"
        )
    for shard in shards:
        shard.set_wire_format(None)
    for module in model.modules():
        if dynamo.is_in_own_frame(vars(module).get("forward"), _forward):
            del module.forward


def _forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(self).forward(self, *args, **kwargs)


def _why_not(shard: Shard, rules: Mapping[nn.Module, Rule], options: Options) -> str | None:
    """Apply the backend's rules, as far as that can be done without a graph."""
    if shard.group is None:
        return "a single rank holds it"
    if shard.parameter.dtype == torch.float64 or 0 in shard.parameter.shape:
        return "it is float64 or empty"
    for module, attribute in shard.owners:
        if not isinstance(module, nn.Linear) or attribute != "weight":
            return f"it belongs to a {type(module).__name__}"
        if reason := rules.get(module, Rule()).why_not(shard.parameter.shape, options):
            return reason
    return None
