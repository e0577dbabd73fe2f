"""Spreads the CPU's work for a graph over its sites, because the CPU runs ahead of the GPU."""

from collections import Counter
from collections.abc import Mapping, Sequence

from torch import nn

from ..compat import sources
from . import shards
from .cost import HostShare
from .provenance import Provenance
from .sites import Site

Copies = Mapping[nn.Module, int]
"""How many modules each one stands for, in a graph that leaves out repeated blocks."""


class HostTime:
    """DTensor sites are counted apart: only their sizes are sure to be the same on every rank."""

    def __init__(self, sites: Sequence[Site], provenance: Provenance, copies: Copies) -> None:
        self._products: Counter[bool] = Counter()
        self._matmuls: Counter[bool] = Counter()
        for site in sites:
            if site.weight_position is not None:
                count = _count(site, provenance, copies) if copies else 1
                self._products[shards.is_distributed(site)] += count * _products(site)
                self._matmuls[shards.is_distributed(site)] += count * _matmuls(site)

    def of(self, siblings: Sequence[Site]) -> HostShare:
        kinds = set(map(shards.is_distributed, siblings))
        products = sum(self._products[kind] for kind in kinds)
        of_flops = sum(map(_products, siblings)) / products if products else 1
        of_matmuls = sum(map(_matmuls, siblings)) / sum(self._matmuls[kind] for kind in kinds)
        return HostShare(call=of_flops, launches=min(of_flops / of_matmuls, 1))


def _products(site: Site) -> int:
    return site.stack * site.tokens * site.in_features * site.out_features


def _matmuls(site: Site) -> int:
    return 1 if site.is_grouped else max(site.stack, 1)


def _count(site: Site, provenance: Provenance, copies: Copies) -> int:
    owners = filter(None, map(sources.owner_of, provenance.parameters(site.weight)))
    return max((copies.get(owner.module, 1) for owner in owners), default=1)
