"""Draws the speeds in reports of `bench.blocks` as an SVG bar chart.

python -m bench.blocks.chart blocks.json --out blocks.svg
"""

import argparse
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from .run import speeds

STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "",  # the ids are otherwise random
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@matplotlib.rc_context(STYLE)
def draw(title: str, groups: Mapping[str, Mapping[str, float]]) -> str:
    """`groups` holds speeds over bf16, by block and then by contender."""
    names = list(dict.fromkeys(name for bars in groups.values() for name in bars))
    figure = Figure(figsize=(max(6, 0.4 * len(groups) * (len(names) + 1)), 3))
    axes, width, handles = figure.subplots(), 1 / (len(names) + 1), {}
    for x, bars in enumerate(groups.values()):
        for place, (name, speed) in enumerate(bars.items()):
            centre = x + width * (place - (len(bars) - 1) / 2)
            handles[name] = axes.bar(centre, speed, 0.92 * width, color=f"C{names.index(name)}")
            axes.bar_label(handles[name], fmt="%.2f", fontsize=8)
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set_xticks(range(len(groups)), [block.replace(":", "\n") for block in groups])
    axes.set_yticks([1], ["bf16"])
    axes.set_title(title)
    axes.legend(handles.values(), names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    svg = io.StringIO()
    figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path)
    parser.add_argument("--blocks", nargs="+", help="draw only these")
    parser.add_argument("--contenders", nargs="+", help="draw only these")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    reports = [json.loads(path.read_text()) for path in args.reports]
    groups = {}
    for block, results in (item for report in reports for item in report["blocks"].items()):
        # Where torchao has to pad, it is still the same contender.
        found = {name.removesuffix("+pad_inner_dim"): x for name, x in speeds(results).items()}
        bars = {x: found[x] for x in args.contenders or found if x in found and x != "bf16"}
        if bars and "bf16" in found and block in (args.blocks or [block]):
            groups[block] = bars
    if not groups:
        parser.error("no block has times for both bf16 and another contender")
    cards = ", ".join(dict.fromkeys(report["card"] for report in reports))
    args.out.write_text(draw(f"Speed over compiled bf16 on {cards}", groups))


if __name__ == "__main__":
    main()
