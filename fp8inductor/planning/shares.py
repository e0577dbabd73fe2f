"""A site's share of its graph's work, by which it bears the CPU's time to call that graph."""

from collections import Counter
from collections.abc import Mapping, Sequence

from torch import nn

from .. import dynamo
from . import shards
from .provenance import Provenance
from .sites import Site

Copies = Mapping[nn.Module, int]
"""How many modules each one stands for, in a graph that leaves out repeated blocks."""


class Shares:
    """DTensor sites are counted apart: only their sizes are sure to be the same on every rank."""

    def __init__(self, sites: Sequence[Site], provenance: Provenance, copies: Copies) -> None:
        self._totals: Counter[bool] = Counter()
        for site in sites:
            if site.weight_position is not None:
                count = _count(site, provenance, copies) if copies else 1
                self._totals[shards.is_distributed(site)] += count * _products(site)

    def of(self, siblings: Sequence[Site]) -> float:
        total = sum(self._totals[kind] for kind in set(map(shards.is_distributed, siblings)))
        return sum(map(_products, siblings)) / total if total else 1


def _products(site: Site) -> int:
    return site.stack * site.tokens * site.in_features * site.out_features


def _count(site: Site, provenance: Provenance, copies: Copies) -> int:
    owners = filter(None, map(dynamo.owner_of, provenance.parameters(site.weight)))
    return max((copies.get(owner.module, 1) for owner in owners), default=1)
