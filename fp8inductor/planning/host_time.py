"""Divides the host overhead of calling a graph and launching its kernels among its sites.

The CPU runs ahead of the GPU, so a small site's launches can overlap the GEMMs of larger ones.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from torch import nn

from ..compat import sources
from . import shards
from .cost import HostShare
from .provenance import Provenance
from .sites import Site

RepeatCounts = Mapping[nn.Module, int]
"""The repeat count of each module, in a graph that omits repeated blocks."""


class HostTime:
    """Counts DTensor sites separately: only their sizes are sure to match on every rank."""

    def __init__(
        self, sites: Sequence[Site], provenance: Provenance, repeats: RepeatCounts
    ) -> None:
        self._multiply_adds: Counter[bool] = Counter()
        self._matmuls: Counter[bool] = Counter()
        for site in sites:
            if site.weight_position is not None:
                count = _repeat_count(site, provenance, repeats) if repeats else 1
                self._multiply_adds[shards.is_distributed(site)] += count * _multiply_adds(site)
                self._matmuls[shards.is_distributed(site)] += count * _matmuls(site)

    def share_of(self, siblings: Sequence[Site]) -> HostShare:
        kinds = set(map(shards.is_distributed, siblings))
        total = sum(self._multiply_adds[kind] for kind in kinds)
        flops_share = sum(map(_multiply_adds, siblings)) / total if total else 1
        matmuls_share = sum(map(_matmuls, siblings)) / sum(self._matmuls[kind] for kind in kinds)
        return HostShare(call=flops_share, launches=min(flops_share / matmuls_share, 1))


def _multiply_adds(site: Site) -> int:
    return site.stack * site.tokens * site.in_features * site.out_features


def _matmuls(site: Site) -> int:
    return 1 if site.is_grouped else max(site.stack, 1)


def _repeat_count(site: Site, provenance: Provenance, repeats: RepeatCounts) -> int:
    owners = filter(None, map(sources.owner_of, provenance.parameters(site.weight)))
    return max((repeats.get(owner.module, 1) for owner in owners), default=1)
