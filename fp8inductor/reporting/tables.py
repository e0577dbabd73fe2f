"""Tables of text, with repeated layers folded."""

import io
import itertools
import textwrap
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

K = TypeVar("K", bound=Hashable)

_UNLIMITED_WIDTH = 1000
_WRAPPED_WIDTH = 24
_GAP = 2


def fold(rows: Iterable[tuple[str, K]]) -> list[tuple[str, int, K]]:
    """Merge rows that differ only in layer indices into ``layers.[0-3,7].mlp``, with a count."""
    rows = list(rows)
    return [(name, len(members), rows[members[0]][1]) for name, members in fold_groups(rows)]


def fold_groups(rows: Sequence[tuple[str, Hashable]]) -> list[tuple[str, list[int]]]:
    """Return the name of each folded row, and the indices of the rows that it merges."""
    groups: dict[Hashable, dict[int, list[str]]] = defaultdict(dict)
    for position, (name, detail) in enumerate(rows):
        parts = name.split(".")
        # A trailing number is a Sequential's member, such as `mlp.0`, unless it is the only one.
        last = len(parts) - (sum(map(str.isdecimal, parts)) > 1)
        key = (*(None if p.isdecimal() and at < last else p for at, p in enumerate(parts)), detail)
        groups[key][position] = parts
    return [
        (".".join(map(_span, zip(*members.values(), strict=True))), list(members))
        for members in groups.values()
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
    optional: Sequence[str] = ()
    """The headings of the columns to drop in a narrow terminal, in the order of dropping."""


def _width(cells: Iterable[str]) -> int:
    return max(map(len, "\n".join(cells).split("\n")))


def _wrap_at_dots(name: str, width: int) -> str:
    lines = name.split(".")[:1]
    for part in name.split(".")[1:]:
        if len(lines[-1]) + len(part) >= width:
            lines.append("  ")
        lines[-1] += f".{part}"
    return "\n".join(lines)


def _fit(grid: Grid, width: int) -> Iterator[Grid | str]:
    """Fit a grid to `width`: drop optional columns first, then wrap headings, names and text."""
    columns = {column[0]: column for column in zip(grid.headings, *grid.rows, strict=True)}

    def needed() -> int:
        *widths, last = map(_width, columns.values())
        return sum(widths) + _GAP * len(widths) + min(last, _WRAPPED_WIDTH)

    dropped = []
    for heading in filter(columns.__contains__, grid.optional):
        if needed() > width:
            dropped.append(heading.partition("\n")[0])
            del columns[heading]
    if needed() > width:
        for key, (heading, *cells) in columns.items():
            room = _width([*cells, *heading.split()])
            columns[key] = (heading if "\n" in heading else textwrap.fill(heading, room), *cells)
    first, last = grid.headings[0], next(reversed(columns))
    room = max(_width(columns[first]) + width - needed(), _WRAPPED_WIDTH)
    columns[first] = tuple(_wrap_at_dots(cell, room) for cell in columns[first])
    if (room := width - needed()) >= 0 and _width(columns[last]) > _WRAPPED_WIDTH:
        columns[last] = tuple(textwrap.fill(cell, _WRAPPED_WIDTH + room) for cell in columns[last])
    headings, *rows = map(list, zip(*columns.values(), strict=True))
    yield Grid(headings, rows)
    if dropped:
        yield f"(a wider terminal or a pipe also shows: {', '.join(dropped)})"


def _renderable(part: Grid | str) -> RenderableType:
    """Convert a part for rich. Cells are Text, so that a name's brackets are not read as markup."""
    if isinstance(part, str):
        return Text(part)
    table = Table(box=None, show_edge=False, pad_edge=False, padding=(0, _GAP, 0, 0))
    for heading in part.headings:
        table.add_column(Text(heading), overflow="fold")
    for row in part.rows:
        table.add_row(*map(Text, row))
    return table


def as_text(parts: Iterable[Grid | str], width: int | None = None) -> str:
    """Render tables and lines. Without a `width`, none is wrapped, so that each can be grepped."""
    file = io.StringIO()
    console = Console(file=file, width=width or _UNLIMITED_WIDTH, color_system=None)
    for part in parts:
        for piece in _fit(part, width) if width and isinstance(part, Grid) else [part]:
            console.print(_renderable(piece), soft_wrap=isinstance(piece, str) and not width)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())
