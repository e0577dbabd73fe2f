"""What a report holds. The fields are public, in Python and in JSON: add some, but remove none."""

import dataclasses
import json
from dataclasses import dataclass

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SiteReport:
    name: str
    converted: bool
    reason: str
    source: str
    flops: int
    """Of the forward GEMM and of the backward GEMMs that autograd will run."""
    fp8_flops: int = 0
    recipe: str | None = None
    speedup: float | None = None
    shape: tuple[int, int, int] | None = None
    """Tokens, input features and output features, over all ranks."""
    weight_shape: tuple[int, ...] | None = None
    """On this rank."""
    placement: str | None = None


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    source: str


@dataclass(frozen=True)
class Unreached:
    """A linear that is in no graph that the backend was given."""

    name: str
    flops: int


@dataclass(frozen=True)
class Report:
    """What the backend does with one call of a model."""

    sites: tuple[SiteReport, ...]
    graph_breaks: tuple[GraphBreak, ...] = ()
    unreached: tuple[Unreached, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def coverage(self) -> float:
        """The share of matmul FLOPs that run in FP8, from 0 to 1."""
        total = sum(site.flops for site in self.sites) + sum(x.flops for x in self.unreached)
        return sum(site.fp8_flops for site in self.sites) / total if total else 0.0

    def to_json(self) -> str:
        summary = {"format_version": FORMAT_VERSION, "coverage": self.coverage}
        return json.dumps(summary | dataclasses.asdict(self), indent=2)

    def __str__(self) -> str:
        from . import tables

        return tables.as_text(tables.of_report(self))
