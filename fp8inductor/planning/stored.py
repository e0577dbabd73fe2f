"""Which weights need no cast on each call: those that are cached, frozen or stored in FP8."""

import math
from collections.abc import Iterator

import torch
from torch import fx, nn

from ..compat import distributed, sources, symbolic
from ..core.formats import E4M3
from ..core.recipes import GemmRole, Operand, Recipe
from .provenance import Provenance, tensor_inputs, value_of
from .sites import Site

NOT_PREPARED = "the backend alone. Use fp8inductor.prepare(model, options)"
_SHARDED = "weights that FSDP gathers for each call. For FSDP2, fp8_all_gather casts them once"
_COMPUTED = "weights that are computed from buffers or other tensors besides parameters"
_NESTED = "weights inside a nested_compile_region"


def why_not_cached(site: Site, provenance: Provenance, stamped: bool) -> str:
    """What `cache_weights` does not apply to, if this site is such a case."""
    inputs = set(_inputs(site.weight, provenance))
    if not stamped:
        return NOT_PREPARED
    if any(map(sources.is_fsdp_weight, inputs)):
        return _SHARDED
    if not inputs or not all(isinstance(value_of(x), nn.Parameter) for x in inputs):
        return _COMPUTED
    return _NESTED if "invoke_subgraph" in provenance.enclosing[site.node] else ""


def is_in_fp8(site: Site, provenance: Provenance, recipe: Recipe) -> bool:
    """Whether the forward GEMM can take the weight as it is stored: with at most a scale by row."""
    tensors = [value_of(x) for x in set(_inputs(site.weight, provenance))]
    to = recipe.formats.get((GemmRole.FORWARD, Operand.WEIGHT))
    data = [x for x in tensors if x.dtype == E4M3]
    if to is None or to.in_blocks or site.is_grouped or len(data) != 1 or len(tensors) > 2:
        return False
    most = site.out_features if to.per_row else 1
    is_upright = _sizes(data[0]) == [site.out_features, site.in_features]
    return is_upright and all(x is data[0] or math.prod(_sizes(x)) in (1, most) for x in tensors)


def copy_bytes(site: Site, recipe: Recipe, in_fp8: bool) -> int:
    """Of the layouts that its GEMMs take, on this rank, without their scales and padding."""
    roles = {GemmRole.GRAD_INPUT} if in_fp8 else {GemmRole.FORWARD, GemmRole.GRAD_INPUT}
    layouts = roles & set(site.roles) & set(recipe.roles)
    return len(layouts) * math.prod(_sizes(distributed.local_tensor(value_of(site.weight))))


def _sizes(x: torch.Tensor) -> list[int]:
    return [*map(symbolic.hint, x.shape)]


def _inputs(weight: fx.Node, provenance: Provenance) -> Iterator[fx.Node]:
    """The tensors among the whole graph's inputs that a value is computed from."""
    pending, seen = [weight], set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if node.op != "placeholder":
            pending += tensor_inputs(node)
        elif node.graph in provenance.callers:
            pending += [x for x, inner in provenance.continues_as.items() if node in inner]
        elif isinstance(value_of(node), torch.Tensor):
            yield node
