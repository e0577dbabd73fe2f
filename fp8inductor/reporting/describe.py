"""Turns the decisions for one graph into records that hold no node and no tensor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from ..compat import distributed, sources, symbolic
from ..core.options import Options
from ..planning import probe
from ..planning.plan import Decision
from ..planning.provenance import (
    Provenance,
    dotted_name,
    op_name,
    shape_hint,
    tensor_values,
    value_of,
)
from ..planning.sites import Site
from .records import SiteReport


class PlannedSite(NamedTuple):
    site: SiteReport
    """The report, with its name relative to the frame that dynamo compiled."""
    weights: dict[int, str]
    """The names of the parameters behind the weight, by graph input index."""
    forward_flops: int
    tokens: sympy.Expr
    symbols: dict[int, sympy.Expr]
    """The graph's dynamic sizes, by graph input index."""
    gain: float | None = None
    """A converted site's predicted speedup, whatever converted it. Only `explain` sets it."""
    cached_bytes: int = 0

    def resized_for(self, inputs: Sequence[Any] | Mapping[int, Any]) -> "PlannedSite":
        """Return the site with its tokens and FLOPs at the dynamic sizes of one run's inputs."""
        if self.tokens.is_number or not (shape := self.site.shape) or not shape[0]:
            return self
        sizes = {symbol: inputs[at] for at, symbol in self.symbols.items()}
        tokens = self.tokens.subs(sizes)
        if not tokens.is_number:  # it depends on data
            return self
        flops, fp8_flops, forward_flops = (
            x // shape[0] * int(tokens)
            for x in (self.site.flops, self.site.fp8_flops, self.forward_flops)
        )
        site = replace(self.site, flops=flops, fp8_flops=fp8_flops, shape=(int(tokens), *shape[1:]))
        return self._replace(site=site, forward_flops=forward_flops)


def describe(
    module: fx.GraphModule, decisions: Sequence[Decision], options: Options
) -> list[PlannedSite]:
    provenance = Provenance(module)
    positions = {node: at for at, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    symbols = {
        at: symbolic.expression(value_of(node))
        for node, at in positions.items()
        if isinstance(value_of(node), torch.SymInt)
    }
    described = []
    for decision in decisions:
        site = decision.site
        weights = {
            positions[parameter]: dotted_name(sources.source_of(parameter))
            for parameter in site.parameters(provenance)
        }
        flops = _forward_flops(site) or _flops_by_shape(site, provenance)
        tokens = symbolic.expression(site.symbolic_tokens if site.tokens * site.in_features else 0)
        record = _record(decision, options, flops)
        cached = decision.cached_bytes
        described.append(PlannedSite(record, weights, flops, tokens, symbols, cached_bytes=cached))
    return described


def _record(decision: Decision, options: Options, forward_flops: int) -> SiteReport:
    site, converted = decision.site, decision.converted
    common = (site.label, converted, decision.reason, site.source_line)
    if site.weight_position is None:
        gradients = min(sum(x.requires_grad for x in probe.tensor_arguments(site.node)), 2)
        return SiteReport(*common, forward_flops * (1 + gradients if site.requires_grad else 1))
    weight = value_of(site.weight)
    recipe = site.recipe(options.recipe)
    in_fp8 = set(site.roles) & set(recipe.roles) if converted else ()
    return SiteReport(
        *common,
        flops=forward_flops * len(site.roles),
        fp8_flops=forward_flops * len(in_fp8),
        recipe=recipe.name if converted else None,
        speedup=decision.speedup,
        shape=(site.tokens, site.in_features, site.out_features),
        weight_shape=tuple(shape_hint(distributed.local_tensor(weight))),
        placement=",".join(map(_placement, getattr(weight, "placements", ()))) or None,
    )


def _placement(placement: object) -> str:
    dim = getattr(placement, "dim", None)
    return type(placement).__name__.lstrip("_") + ("" if dim is None else f"({dim})")


def grouped_flops(a: torch.Tensor, b: torch.Tensor) -> int:
    """Return the FLOPs of a grouped GEMM, which do not depend on its offsets."""
    sizes = (*b.shape, a.shape[-2]) if a.dim() > b.dim() else (*a.shape, b.shape[-1])
    return 2 * math.prod(map(symbolic.hint, sizes))


def _flops_by_shape(site: Site, provenance: Provenance) -> int:
    """Estimate an opaque op's FLOPs, as for a fused loss: each token meets each weight once."""
    tensors = tensor_values(site.node.all_input_nodes)
    shapes = {node: shape_hint(x) for node, x in tensors.items() if x.is_floating_point()}
    data = [shape for node, shape in shapes.items() if provenance.is_activation(node)]
    weights = [shape for node, shape in shapes.items() if provenance.parameters(node) and shape[1:]]
    if not (site.unsupported and data):
        return 0
    return 2 * math.prod(data[0][:-1]) * sum(map(math.prod, weights))


def _forward_flops(site: Site) -> int:
    if site.opaque_weight or site.function:
        return 2 * site.tokens * site.in_features * site.out_features
    if "grouped_mm" in op_name(site.node):
        return grouped_flops(*probe.tensor_arguments(site.node)[:2])
    try:
        gemms = probe.gemms(site.node)
    except Exception:
        # The planner probes only what it may convert. The rest need not run on meta tensors.
        if not site.skip_reason:
            raise
        return 0
    return sum(
        2 * gemm.batch * gemm.k * gemm.operands[0].width * gemm.operands[1].width
        for gemm in gemms
        if site.weight_position is None
        or any(x.sources == {site.weight_position} for x in gemm.operands)
    )
