"""Checks `policy="auto"` against bf16 and `policy="always"`, on an MLP of many sizes.

python -m bench.blocks.sweep --out sweep.json
"""

import argparse
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fp8inductor.inspection import measure

from ..common import processes
from ..common.models import Mlp
from . import contenders
from . import steps as block_steps

Row = dict[str, Any]

LIMITS = {"over_bf16": 1 / 1.03, "over_best": 0.95}
"""The least speed that `auto` should have."""

_ROUND_MS = 2
_MIN_ROUNDS = 6


class Cell(NamedTuple):
    tokens: int
    width: int

    @property
    def gib(self) -> float:
        """Roughly: the activations, and the weights with their casts and gradients."""
        return (38 * self.tokens * self.width + 48 * self.width**2) / 2**30


class Job(NamedTuple):
    cells: list[Cell]
    recipe: str
    seconds: float


def _compile(cell: Cell, recipe: str) -> tuple[dict[str, measure.Step], Row]:
    torch.manual_seed(0)
    with torch.device(measure.device()):
        model = Mlp(cell.width).bfloat16()
        x, grad = (torch.randn(cell, dtype=torch.bfloat16) for _ in range(2))
    names = {"bf16": "bf16", "always": f"{recipe}+always", "auto": recipe}
    steps = {
        key: block_steps.training_step(contenders.compile_as(name, model), x, grad)
        for key, name in names.items()
    }
    sites = {key: measure.first_step(step)[1] for key, step in steps.items()}
    converted = [site for site, is_converted in sites["auto"].items() if is_converted]
    return steps, {**cell._asdict(), "converted": converted}


def _time(steps: dict[str, measure.Step], seconds: float) -> Row:
    """Time the steps. The host's speed drifts, so small cells get many short rounds."""
    once = sum(measure.interleaved_ms(steps, rounds=1, repeats=1).values())
    repeats = max(round(_ROUND_MS * len(steps) / once), 1)
    rounds = max(round(1000 * seconds / (once * (repeats + 1))), _MIN_ROUNDS)
    ms = measure.interleaved_ms(steps, rounds, repeats)
    row: Row = {"rounds": rounds, **ratios(ms)}
    for name, step in steps.items():
        step()  # dynamo looks first at the graph that it ran last
        row[name] = {"ms": ms[name], "host_ms": measure.host_ms(step, min(rounds // 2, 15))}
    return row


def ratios(ms: dict[str, float]) -> dict[str, float]:
    best = min(ms["bf16"], ms["always"])
    return {"over_bf16": ms["bf16"] / ms["auto"], "over_best": best / ms["auto"]}


def run_cells(job: Job) -> Iterator[dict[Cell, Row]]:
    """Yield the stages that `processes.run` takes."""
    processes.compile_serially()
    steps, rows = {}, {}
    for cell in job.cells:
        try:
            steps[cell], rows[cell] = _compile(cell, job.recipe)
        except Exception as error:
            rows[cell] = {**cell._asdict(), "error": processes.describe(error)}
    yield rows

    for cell in steps:
        rows[cell] |= _time(steps[cell], job.seconds)
    torch.cuda.empty_cache()
    yield rows

    measure.start_profiler()
    yield rows

    for cell in steps:
        for name, step in steps[cell].items():
            rows[cell][name] |= measure.breakdown(step, repeats=2)
    torch.cuda.empty_cache()
    yield rows


def print_table(rows: list[Row]) -> None:
    names = ("bf16", "always", "auto")
    headings = (f"{f'{name}: ms kernels host n':>29}" for name in names)
    print("tokens width  /bf16  /best", *headings, " converted")
    for row in rows:
        cells = (
            f"{x['ms']:>9.3f}{x.get('kernel_ms', 0):>9.3f}{x['host_ms']:>7.3f}"
            f"{x.get('launches', 0):>4}"
            for x in (row[name] for name in names)
        )
        speeds = (f"{row[key]:>6.3f}" for key in LIMITS)
        print(f"{row['tokens']:>6}{row['width']:>6}", *speeds, *cells, "", *row["converted"])
    for key, limit in LIMITS.items():
        worst = sorted(rows, key=lambda row: row[key])
        misses = sum(row[key] < limit for row in rows)
        cells = (f"{x[key]:.3f} at {x['tokens']}x{x['width']}" for x in worst[: max(misses, 3)])
        print(f"{key}: {misses} of {len(rows)} below {limit:.3f}. Worst: {', '.join(cells)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tokens, widths = [1, 32, 256, 1024, 4096, 32768], [256, 1024, 2048, 4096, 8192]
    parser.add_argument("--tokens", nargs="+", type=int, default=tokens)
    parser.add_argument("--widths", nargs="+", type=int, default=widths)
    parser.add_argument("--recipe", type=contenders.check, default="rowwise")
    parser.add_argument("--seconds", type=float, default=0.5, help="to time each cell for")
    parser.add_argument("--cache", type=Path, help="keep the compilers' cache here")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    cells = [*itertools.starmap(Cell, itertools.product(args.tokens, args.widths))]
    count = min(processes.CORES, len(cells))
    jobs = [Job(cells[first::count], args.recipe, args.seconds) for first in range(count)]
    report = processes.machine() | {"recipe": args.recipe, "cells": [], "errors": {}}
    rows: dict[Cell, Row] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for job, found, error in processes.run(
            run_cells,
            jobs,
            gib=lambda job: sum(cell.gib for cell in job.cells),
            cache=args.cache or Path(scratch),
        ):
            rows |= found or {}
            for cell in job.cells:
                if problem := rows.get(cell, {}).get("error", error):
                    report["errors"][f"{cell.tokens}x{cell.width}"] = problem
            report["cells"] = [rows[cell] for cell in sorted(rows)]
            args.out.write_text(json.dumps(report))
    print_table([row for row in report["cells"] if "auto" in row])
    processes.exit_if_any(report["errors"])


if __name__ == "__main__":
    main()
