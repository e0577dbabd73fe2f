"""The records of a report. Their fields are public, in Python and in JSON: never remove one."""

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..model.roles import Role
from ..planning.sites import NO_WEIGHT
from .tables import Grid, as_text, fold, fold_groups

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SiteReport:
    name: str
    converted: bool
    reason: str
    source: str
    flops: int
    """The FLOPs of the forward GEMM and of the backward GEMMs that autograd will run."""
    fp8_flops: int = 0
    recipe: str | None = None
    speedup: float | None = None
    shape: tuple[int, int, int] | None = None
    """Tokens, input features and output features, over all ranks."""
    weight_shape: tuple[int, ...] | None = None
    """The weight's local shape on this rank."""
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
        total = _total_flops(self)
        return sum(site.fp8_flops for site in self.sites) / total if total else 0.0

    def to_json(self) -> str:
        summary = {"format_version": FORMAT_VERSION, "coverage": self.coverage}
        return json.dumps(summary | dataclasses.asdict(self), indent=2)

    def __str__(self) -> str:
        return as_text(parts(self))


def parts(report: Report) -> list[Grid | str]:
    return [site_grid(report), "", *summary(report)] if report.sites else [*summary(report)]


def _total_flops(report: Report) -> int:
    return sum(site.flops for site in report.sites) + sum(x.flops for x in report.unreached)


def site_grid(report: Report) -> Grid:
    """Return the table of sites, without the columns that are empty."""
    total = _total_flops(report) or 1
    adapters = [site for site in report.sites if _is_unconverted_lora(site)]
    sites = [site for site in report.sites if not _is_unconverted_lora(site)]
    rows = [
        _row(name, [sites[at] for at in members], total)
        for name, members in fold_groups([(site.name, _cells(site)) for site in sites])
    ]
    if adapters:
        rows.append(_row("*.lora_[AB].*", adapters, total))
    headings = ["site", "n", "FP8", "tokens x in x out", "shard", "FLOPs", "source", "reason"]
    used = [any(column) for column in zip(*rows, strict=True)]
    return Grid(
        list(itertools.compress(headings, used)),
        [list(itertools.compress(row, used)) for row in rows],
        optional=("source", "n", "tokens x in x out", "shard"),
    )


def _is_unconverted_lora(site: SiteReport) -> bool:
    """Return whether this is an unconverted LoRA matrix. PEFT puts two beside every linear."""
    return not site.converted and bool(re.search(r"\.lora_[AB]\.", site.name))


def _cells(site: SiteReport) -> tuple[str, ...]:
    shard = f"{site.placement} {shape_text(site.weight_shape)}" if site.placement else ""
    source, reason = os.path.basename(site.source), site.reason
    if reason.startswith(Role.HEAD.value) and not site.converted:  # a stored report has only text
        evidence, *notes = reason.split("; ")
        reason = "; ".join([f"{evidence}, so it is left alone. See the option `head`", *notes])
    return site.recipe or "no", shape_text(site.shape), shard, source, reason


def _row(name: str, sites: Sequence[SiteReport], total_flops: int) -> list[str]:
    columns = zip(*map(_cells, sites), strict=True)
    recipe, shape, shard, source, reason = (x[0] if len(set(x)) == 1 else "" for x in columns)
    share = f"{sum(site.flops for site in sites) / total_flops:.1%}"
    reason = reason or f"{sites[0].reason}, and other reasons that the JSON lists"
    return [name, str(len(sites)), recipe, shape, shard, share, source, reason]


def shape_text(shape: Sequence[int] | None) -> str:
    return "x".join(map(str, shape or ()))


def summary(report: Report) -> Iterator[str]:
    converted = sum(site.converted for site in report.sites)
    total = sum(site.reason != NO_WEIGHT for site in report.sites)  # such as attention's
    yield f"{converted} of {total} sites and {report.coverage:.1%} of matmul FLOPs in FP8"
    yield f"graph breaks: {len(report.graph_breaks)}"
    for found in report.graph_breaks:
        source = found.source.rpartition(f"site-packages{os.sep}")[2]
        yield f"  {source}: {found.reason}"
    yield f"linears that never reached the backend: {len(report.unreached)}"
    for name, _, _ in fold((linear.name, None) for linear in report.unreached):
        yield f"  {name or 'the model itself'}"
    for note in report.notes:
        yield f"note: {note}"
