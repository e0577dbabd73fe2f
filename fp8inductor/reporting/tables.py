"""Tables of text, with repeated layers folded."""

import io
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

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
