"""All that a pass may read besides its graph and Inductor's config. It is in the caches' key."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import fx

from ...compat import distributed
from ...core import devices, tags
from ...core.options import Options
from ...planning.marks import SitePlan
from .graphs import val


class Target(NamedTuple):
    gpu: devices.Gpu | None
    """The GPU that the cost model assumes. None on a CPU without the option `target`."""
    gemms: devices.Gemms


@dataclass(frozen=True)
class Context:
    options: Options
    targets: Mapping[torch.device, Target]
    sites: Mapping[str, SitePlan]
    """By tag."""
    symmetric_groups: tuple[str, ...]
    """Async TP fuses only these process groups' collectives. Inductor's own key lacks them."""
    is_replayed: bool = False
    """Whether CUDA graphs are expected to hide the launches."""

    @classmethod
    def of(
        cls,
        options: Options,
        used: Iterable[torch.device],
        sites: Mapping[str, SitePlan],
        is_replayed: bool = False,
    ) -> "Context":
        targets = {
            x: Target(devices.planning_target(x, options.target), devices.gemms(x, options.target))
            for x in sorted(used, key=str)
        }
        return cls(options, targets, sites, distributed.symmetric_groups(), is_replayed)

    def target(self, node: fx.Node) -> Target:
        return self.targets[val(node).device]

    def site(self, node: fx.Node) -> SitePlan:
        """Return the plan of a converted GEMM, or of a node that replaces one."""
        return self.sites[node.meta["custom"][tags.MATMUL]]
