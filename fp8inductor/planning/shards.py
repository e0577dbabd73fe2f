"""What one rank holds of a site, worked out from global shapes so that all ranks agree."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..compat import distributed, symbolic
from ..core.formats import Format
from ..distributed.gathered import GatheredWeight
from .provenance import Provenance, op_name, value_of
from .sites import Site

DISPATCHED_TOKENS = 4096
"""For each expert. It stands in for what a rank receives, however many experts that rank holds."""


def _splits(tensor: Any) -> Iterator[tuple[int, int, int]]:
    """For each sharded placement of a DTensor: mesh dimension, tensor dimension, shard count."""
    for axis, placement in enumerate(getattr(tensor, "placements", ())):
        if hasattr(placement, "dim"):
            yield axis, placement.dim, tensor.device_mesh.size(axis)


def is_distributed(site: Site) -> bool:
    return hasattr(value_of(site.weight), "placements")


def with_dispatch(sites: list[Site], provenance: Provenance) -> list[Site]:
    """Marks the experts that an all-to-all may feed. No local size has a say in their plan."""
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
    """Whether some rank holds nothing of the weight, and so traces another graph than the rest."""
    weight = value_of(site.weight)
    smallest = [symbolic.hint(size) for size in weight.shape]
    for _, dim, parts in _splits(weight):
        smallest[dim] -= (parts - 1) * -(-smallest[dim] // parts)
    return min(smallest) <= 0


def cuts_blocks(site: Site, of: Format) -> bool:
    """Whether the edge of some shard of the weight lies within a block of the whole weight."""
    weight = value_of(site.weight)
    sizes = [symbolic.hint(size) for size in weight.shape]
    for _, dim, parts in _splits(weight):
        sizes[dim] = -(-sizes[dim] // parts)
        if parts > 1 and dim >= weight.dim() - 2 and sizes[dim] % of.block[1]:
            return True
    return False


def largest_shard(site: Site) -> Site:
    """The site with the sizes of its largest shard."""
    if site.is_dispatched:
        return replace(site, tokens=DISPATCHED_TOKENS, stack=1)
    weight = value_of(site.weight)
    rank = weight.dim()
    has_rows_out = op_name(site.node) == "linear" or site.weight_position == 0
    has_rows_out = site.function.has_rows_out if site.function else has_rows_out
    sizes = {
        name: getattr(site, name) for name in ("tokens", "in_features", "out_features", "stack")
    }
    taken = set()
    for axis, dim, parts in _splits(weight):
        is_out = dim == (rank - 2 if has_rows_out else rank - 1)
        name = "stack" if dim < rank - 2 else "out_features" if is_out else "in_features"
        sizes[name] = -(-sizes[name] // parts)
        taken.add(axis)
    x = value_of(site.input)
    for axis, dim, parts in _splits(x):
        if axis not in taken and dim < x.dim() - 1:
            sizes["tokens"] = -(-sizes["tokens"] // parts)
    return replace(site, **sizes)
