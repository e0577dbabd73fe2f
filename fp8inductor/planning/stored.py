"""Finds the weights that need no cast on each call, because they are cached or stored in FP8."""

from collections.abc import Iterator

import torch
from torch import fx, nn

from ..compat import distributed, sources
from ..core import devices
from ..core.formats import E4M3, Format
from ..core.options import Options
from ..core.recipes import RECIPES, GemmRole, Operand, Recipe
from ..storage.tensor import FrozenWeight
from .provenance import Provenance, shape_hint, tensor_inputs, value_of
from .sites import Site

NOT_PREPARED = "the backend alone. Use fp8inductor.prepare(model, options)"
_SHARDED = "weights that FSDP gathers for each call. For FSDP2, fp8_all_gather casts them once"
_COMPUTED = "weights that are computed from buffers or other tensors besides parameters"
_NESTED = "weights inside a nested_compile_region"


def why_not_cached(site: Site, provenance: Provenance, stamped: bool) -> str:
    """Return the case that keeps `cache_weights` from applying to this site, or ""."""
    inputs = set(_inputs(site.weight, provenance))
    if not stamped:
        return NOT_PREPARED
    if any(map(sources.is_fsdp_weight, inputs)):
        return _SHARDED
    if not inputs or not all(isinstance(value_of(x), nn.Parameter) for x in inputs):
        return _COMPUTED
    return _NESTED if "invoke_subgraph" in provenance.enclosing[site.node] else ""


def frozen_format(site: Site, provenance: Provenance) -> Format | None:
    """Return the format of the site's weight, if it is a `FrozenWeight` and nothing more."""
    if site.skip_reason:
        return None
    weight, *others = [value_of(x) for x in set(_inputs(site.weight, provenance))] or [None]
    is_frozen = isinstance(weight, FrozenWeight) and weight.in_fp8 and not others
    return weight.fp8_layout.format if is_frozen else None


def recipe_for(site: Site, held: Format, options: Options) -> str:
    """Return the recipe that multiplies by the bytes as they are, or "" for the user's own."""
    wanted = RECIPES[options.recipe].weight_format
    if site.is_grouped or wanted.is_mx or takes(wanted, held):
        return ""
    name = "blockwise" if held.is_blockwise else "rowwise"
    return "" if devices.why_not(site.device, options.target, RECIPES[name]) else name


def takes(wanted: Format, held: Format) -> bool:
    """Return whether a GEMM that wants one format can take bytes of another without a cast."""
    return wanted.block == held.block or (wanted.per_row and held.per_tensor)


def is_in_fp8(site: Site, provenance: Provenance, recipe: Recipe) -> bool:
    """Return whether the forward GEMM can take the stored weight: FP8, scaled at most by row."""
    tensors = [value_of(x) for x in set(_inputs(site.weight, provenance))]
    to = recipe.formats.get((GemmRole.FORWARD, Operand.WEIGHT))
    data = [x for x in tensors if x.dtype == E4M3]
    if to is None or to.is_blockwise or site.is_grouped or len(data) != 1 or len(tensors) > 2:
        return False
    max_scales = site.out_features if to.per_row else 1
    is_out_by_in = shape_hint(data[0]) == (site.out_features, site.in_features)
    return is_out_by_in and all(
        x is data[0] or shape_hint(x).numel() in (1, max_scales) for x in tensors
    )


def cached_bytes(site: Site, recipe: Recipe, in_fp8: bool) -> int:
    """Return the bytes of the site's cached FP8 weights on this rank, less scales and padding."""
    roles = {GemmRole.GRAD_INPUT} if in_fp8 else {GemmRole.FORWARD, GemmRole.GRAD_INPUT}
    layouts = roles & set(site.roles) & set(recipe.roles)
    return len(layouts) * shape_hint(distributed.local_tensor(value_of(site.weight))).numel()


def _inputs(weight: fx.Node, provenance: Provenance) -> Iterator[fx.Node]:
    """Yield the top-level graph's input tensors that `weight` derives from."""
    pending, seen = [weight], set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if node.op != "placeholder":
            pending += tensor_inputs(node)
        elif node.graph in provenance.callers:
            pending += [x for x, inner in provenance.same_value_as.items() if node in inner]
        elif isinstance(value_of(node), torch.Tensor):
            yield node
