"""The results of `bench.convergence`, as a table and as a plot."""

import io
from collections.abc import Mapping
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from ..blocks.chart import STYLE
from .training import BASE

Runs = Mapping[str, Mapping[str, Any]]
"""By arm."""


def gaps(runs: Runs, arm: str) -> list[float]:
    """Return by how many percent each held-out loss exceeds bf16's."""
    base = runs[BASE]["held_out"]
    return [100 * (loss / base[step] - 1) for step, loss in runs[arm]["held_out"].items()]


def as_text(runs: Runs) -> str:
    lines = []
    for arm, run in runs.items():
        *_, loss = run["held_out"].values()
        gap = f", {gaps(runs, arm)[-1]:+.3f}%" if BASE in runs else ""
        lines.append(
            f"{arm:<16}{loss:.4f}{gap}; in its own precision {run['in_own_precision']:.4f}"
        )
    return "\n".join(lines)


@matplotlib.rc_context(STYLE)
def draw(runs: Runs) -> str:
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for arm, run in runs.items():
        steps = [*map(int, run["held_out"])]
        left.plot(steps, [*run["held_out"].values()], label=arm)
        right.plot(steps, gaps(runs, arm))
    left.set(xlabel="step", ylabel="held-out loss")
    right.set(xlabel="step", ylabel="% above bf16")
    left.legend()
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()
