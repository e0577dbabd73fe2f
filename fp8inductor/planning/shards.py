"""Computes a site's per-rank sizes from global shapes, so that all ranks agree."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..compat import distributed, symbolic
from ..core.formats import Format
from ..distributed.gathered import GatheredWeight
from .provenance import Provenance, op_name, shape_hint, value_of
from .sites import Site

DISPATCHED_TOKENS = 4096
"""The tokens that each expert is assumed to receive, however many experts its rank holds."""


def _sharded_dims(tensor: Any) -> Iterator[tuple[int, int, int]]:
    """Yield (mesh dim, tensor dim, shard count) for each sharded placement of a DTensor."""
    for axis, placement in enumerate(getattr(tensor, "placements", ())):
        if hasattr(placement, "dim"):
            yield axis, placement.dim, tensor.device_mesh.size(axis)


def is_distributed(site: Site) -> bool:
    return hasattr(value_of(site.weight), "placements")


def flag_dispatched(sites: list[Site], provenance: Provenance) -> list[Site]:
    """Flag the experts that an all-to-all may feed, so that no local size affects their plan."""
    if not any(op_name(node) == "all_to_all_single" for node in provenance.enclosing):
        return sites

    def is_dispatched(site: Site) -> bool:
        sizes = value_of(site.input).shape if site.is_grouped and site.input else ()
        return any(map(symbolic.is_data_dependent, sizes))

    return [replace(site, is_dispatched=is_dispatched(site)) for site in sites]


def gathered_in_fp8(site: Site, provenance: Provenance) -> GatheredWeight | None:
    values = map(value_of, provenance.parameters(site.weight))
    local = map(distributed.local_tensor, values)
    return next((value for value in local if isinstance(value, GatheredWeight)), None)


def has_empty_shard(site: Site) -> bool:
    """Return whether some rank's weight shard is empty, so that it traces a different graph."""
    weight = value_of(site.weight)
    smallest = list(shape_hint(weight))
    for _, dim, parts in _sharded_dims(weight):
        smallest[dim] -= (parts - 1) * -(-smallest[dim] // parts)
    return min(smallest) <= 0


def cuts_blocks(site: Site, of: Format) -> bool:
    """Return whether a shard boundary falls inside a scaling block of the full weight."""
    weight = value_of(site.weight)
    sizes = list(shape_hint(weight))
    for _, dim, parts in _sharded_dims(weight):
        sizes[dim] = -(-sizes[dim] // parts)
        if parts > 1 and dim >= weight.dim() - 2 and sizes[dim] % of.block[1]:
            return True
    return False


def largest_shard(site: Site) -> Site:
    """Return the site with the sizes of its largest shard."""
    if site.is_dispatched:
        return replace(site, tokens=DISPATCHED_TOKENS, stack=1)
    weight = value_of(site.weight)
    rank = weight.dim()
    is_out_by_in = op_name(site.node) == "linear" or site.weight_position == 0
    is_out_by_in = site.function.is_out_by_in if site.function else is_out_by_in
    sizes = {x: getattr(site, x) for x in ("tokens", "in_features", "out_features", "stack")}
    taken = set()
    for axis, dim, parts in _sharded_dims(weight):
        is_out = dim == (rank - 2 if is_out_by_in else rank - 1)
        name = "stack" if dim < rank - 2 else "out_features" if is_out else "in_features"
        sizes[name] = -(-sizes[name] // parts)
        taken.add(axis)
    x = value_of(site.input)
    for axis, dim, parts in _sharded_dims(x):
        if axis not in taken and dim < x.dim() - 1:
            sizes["tokens"] = -(-sizes["tokens"] // parts)
    return replace(site, **sizes)
