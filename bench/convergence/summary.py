"""The statistics of `bench.convergence`, as a table and as a plot."""

import io
import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

import matplotlib
import mpmath
from matplotlib.figure import Figure

from ..blocks.chart import STYLE
from .arms import BASE, FP8_ARMS, SHORT, Setup

Runs = Mapping[str, Mapping[str, Any]]
"""By arm and then by seed."""


class Estimate(NamedTuple):
    mean: float
    margin: float | None
    """Half the width of the 95% t interval. One seed has none."""
    by_seed: Sequence[float]


Summary = dict[str, dict[str, Estimate]]


def estimate(values: Sequence[float]) -> Estimate:
    if not (freedom := len(values) - 1):
        return Estimate(values[0], None, values)

    def excess(t: Any) -> Any:
        """Return the mass of both tails of Student's distribution, over 5%."""
        x = freedom / (freedom + t * t)
        return mpmath.betainc(freedom / 2, 0.5, 0, x, regularized=True) - 0.05

    quantile = float(mpmath.findroot(excess, (1, 13), solver="bisect", tol=1e-9, verify=False))
    return Estimate(fmean(values), quantile * stdev(values) / math.sqrt(len(values)), values)


def _losses(runs: Runs, arm: str, key: str = "held_out") -> dict[str, float]:
    return {seed: fmean(run[key]) for seed, run in runs.get(arm, {}).items()}


def summarize(setup: Setup, runs: Runs, ms: Mapping[str, Mapping[str, float]]) -> Summary:
    """Compare each run with bf16's of the same seed.

    The line through bf16's two branches says in how many steps bf16 would reach an arm's loss. What
    the arm took beyond those are its extra steps.
    """
    base, short = _losses(runs, BASE), _losses(runs, SHORT)
    steps = setup.branch_steps
    slopes = {x: (short[x] - base[x]) / (steps - setup.steps_of(SHORT)) for x in base if x in short}
    summary = {}
    for arm in (BASE, SHORT, *FP8_ARMS):
        losses = _losses(runs, arm)
        if not (seeds := sorted(losses.keys() & base.keys())):
            continue
        row = {"loss": [losses[x] for x in seeds]}
        if arm != BASE:
            for name, key in (("gap_percent", "held_out"), ("own_gap_percent", "held_out_own")):
                ours, theirs = _losses(runs, arm, key), _losses(runs, BASE, key)
                row[name] = [100 * (ours[x] / theirs[x] - 1) for x in seeds]
        if arm in FP8_ARMS and all(slopes.get(x, 0) > 0 for x in seeds):
            row["extra_steps"] = extra = [(losses[x] - base[x]) / slopes[x] for x in seeds]
            for mode, times in ms.items():
                if arm in times:
                    speed = times[BASE] / times[arm]
                    row[f"{mode}_speed_at_equal_loss"] = [speed * (1 - x / steps) for x in extra]
        summary[arm] = {name: estimate(values) for name, values in row.items()}
    return summary


def as_text(summary: Summary, ms: Mapping[str, Mapping[str, float]]) -> str:
    lines = []
    for arm in (BASE, SHORT, *FP8_ARMS):
        cells = {
            f"{mode} step": f"{x[arm]:9.2f} ms, {x[BASE] / x[arm]:.3f}x"
            for mode, x in ms.items()
            if arm in x
        }
        for name, (mean, margin, values) in summary.get(arm, {}).items():
            interval = "" if margin is None else f" +- {margin:.4f}"
            cells[name] = f"{mean:9.4f}{interval}  ({', '.join(f'{x:.4f}' for x in values)})"
        if cells:
            lines += [arm, *(f"  {name.replace('_', ' '):<28}{x}" for name, x in cells.items())]
    return "\n".join(lines)


@matplotlib.rc_context(STYLE)
def draw(summary: Summary) -> str:
    gaps = {arm: row["gap_percent"] for arm, row in summary.items() if arm in FP8_ARMS}
    figure = Figure(figsize=(6, 0.6 + 0.4 * len(gaps)))
    axes = figure.subplots()
    for y, gap in enumerate(gaps.values()):
        axes.errorbar(gap.mean, y, xerr=gap.margin, fmt="|", color="C0", markersize=12)
        axes.plot(gap.by_seed, [y] * len(gap.by_seed), "x", color="C1")
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(gaps)), list(gaps))
    axes.set_ylim(len(gaps) - 0.4, -0.6)
    axes.locator_params("x", nbins=5)
    axes.set_xlabel("held-out loss, % above bf16: each seed, and the mean with its 95% interval")
    return _as_svg(figure)


@matplotlib.rc_context(STYLE)
def draw_curves(runs: Runs) -> str:
    """Plot each run's training loss above the first seed's bf16. Other seeds show the noise."""
    figure = Figure(figsize=(6, 3))
    axes, base = figure.subplots(), next(iter(runs[BASE].values()))["curve"]
    width = max(len(base) // 50, 1)
    starts = range(0, len(base), width)
    for color, arm in enumerate(x for x in (BASE, *FP8_ARMS) if x in runs):
        for at, run in enumerate(runs[arm].values()):
            parts = ((run["curve"][i : i + width], base[i : i + width]) for i in starts)
            gaps = [100 * (fmean(ours) / fmean(theirs) - 1) for ours, theirs in parts]
            axes.plot(starts, gaps, f"C{color}", label=None if at else arm)
    axes.set(xlabel="step of the branch", ylabel="training loss, % above bf16's first seed")
    axes.legend()
    return _as_svg(figure)


def _as_svg(figure: Figure) -> str:
    svg = io.StringIO()
    figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None})
    return svg.getvalue()
