"""All that a pass may read besides its graph and Inductor's config. It is in the caches' key."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import fx

from ...core import devices, tags
from ...core.options import Options
from ...planning.marks import SitePlan
from .graphs import val


class Target(NamedTuple):
    gpu: devices.Gpu | None
    """The card whose speed to weigh. None on a CPU without the option `target`."""
    gemms: devices.Gemms


@dataclass(frozen=True)
class Context:
    options: Options
    targets: Mapping[torch.device, Target]
    sites: Mapping[str, SitePlan]
    """By tag."""
    on_gloo: bool
    """Whether ranks talk through gloo, which rejects the FP8 dtypes."""

    @classmethod
    def of(
        cls, options: Options, used: Iterable[torch.device], sites: Mapping[str, SitePlan]
    ) -> "Context":
        targets = {
            x: Target(devices.planning_target(x, options.target), devices.gemms(x, options.target))
            for x in sorted(used, key=str)
        }
        is_distributed = dist.is_available() and dist.is_initialized()
        return cls(options, targets, sites, is_distributed and dist.get_backend() == "gloo")

    def target(self, node: fx.Node) -> Target:
        return self.targets[val(node).device]

    def site(self, node: fx.Node) -> SitePlan:
        """Of a converted GEMM, or of a node that stands in for one."""
        return self.sites[node.meta["custom"][tags.MATMUL]]
