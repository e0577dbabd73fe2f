"""Reports as tables, with repeated layers folded."""

import dataclasses
import io
import itertools
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from .records import Report, SiteReport

K = TypeVar("K", bound=Hashable)

_UNLIMITED_WIDTH = 1000


def fold(rows: Iterable[tuple[str, K]]) -> list[tuple[str, int, K]]:
    """Join rows that differ only in their layers' numbers: ``layers.[0-3,7].mlp``, with a count."""
    groups: dict[Hashable, list[list[str]]] = defaultdict(list)
    details: dict[Hashable, K] = {}
    for name, detail in rows:
        parts = name.split(".")
        # A trailing number is a Sequential's member, such as `mlp.0`, unless it is the only one.
        last = len(parts) - (sum(map(str.isdecimal, parts)) > 1)
        key = (*(None if p.isdecimal() and at < last else p for at, p in enumerate(parts)), detail)
        groups[key].append(parts)
        details[key] = detail
    return [
        (".".join(map(_span, zip(*members, strict=True))), len(members), details[key])
        for key, members in groups.items()
    ]


def _span(parts: Sequence[str]) -> str:
    if len(set(parts)) == 1:
        return parts[0]
    numbers = sorted(set(map(int, parts)))
    grouped = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in grouped]
    return f"[{','.join(f'{run[0]}-{run[-1]}' if run[1:] else str(run[0]) for run in runs)}]"


class Grid(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


def site_grid(report: Report) -> Grid:
    """Columns that are empty throughout are left out."""
    total = sum(site.flops for site in report.sites) + sum(x.flops for x in report.unreached)
    rows = []
    for name, count, site in fold((s.name, _nameless(s)) for s in report.sites):
        shard = f"{site.placement} {_sizes(site.weight_shape)}" if site.placement else ""
        rows.append(
            [
                name,
                str(count),
                site.recipe or "no",
                _sizes(site.shape),
                shard,
                f"{count * site.flops / (total or 1):.1%}",
                os.path.basename(site.source),
                site.reason,
            ]
        )
    headings = ["site", "n", "FP8", "tokens x in x out", "shard", "FLOPs", "source", "reason"]
    used = [any(column) for column in zip(*rows, strict=True)]
    return Grid(
        list(itertools.compress(headings, used)),
        [list(itertools.compress(row, used)) for row in rows],
    )


def _nameless(site: SiteReport) -> SiteReport:
    return dataclasses.replace(site, name="")


def _sizes(shape: Sequence[int] | None) -> str:
    return "x".join(map(str, shape or ()))


def summary(report: Report) -> Iterator[str]:
    converted = sum(site.converted for site in report.sites)
    yield (
        f"{converted} of {len(report.sites)} sites and {report.coverage:.1%} of matmul FLOPs in FP8"
    )
    yield f"graph breaks: {len(report.graph_breaks)}"
    for found in report.graph_breaks:
        yield f"  {found.source}: {found.reason}"
    yield f"linears that never reached the backend: {len(report.unreached)}"
    for name, _, _ in fold((linear.name, None) for linear in report.unreached):
        yield f"  {name}"
    for note in report.notes:
        yield f"note: {note}"


def of_report(report: Report) -> list[Grid | str]:
    return [site_grid(report), "", *summary(report)] if report.sites else [*summary(report)]


def _renderable(part: Grid | str) -> RenderableType:
    """Cells are Text, so that brackets in a name are not read as rich's markup."""
    if isinstance(part, str):
        return Text(part)
    table = Table(box=None, show_edge=False, pad_edge=False, padding=(0, 2, 0, 0))
    for heading in part.headings:
        table.add_column(Text(heading), overflow="fold")
    for row in part.rows:
        table.add_row(*map(Text, row))
    return table


def as_text(parts: Iterable[Grid | str]) -> str:
    """No line is wrapped, so that each can be grepped."""
    file = io.StringIO()
    console = Console(file=file, width=_UNLIMITED_WIDTH, color_system=None)
    for part in parts:
        console.print(_renderable(part), soft_wrap=isinstance(part, str))
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())
