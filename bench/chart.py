"""Draws the speeds in reports of `bench.blocks` as an SVG bar chart.

python -m bench.chart blocks.json --out blocks.svg
"""

import argparse
import itertools
import json
from collections.abc import Mapping
from html import escape
from pathlib import Path

from .blocks import speeds

_COLOURS = ["#0b5cad", "#6fb1e8", "#d9822b", "#f2c48d", "#b8bcc2", "#3d9970", "#8e6bbf"]
_BAR, _GAP, _MARGIN = 24, 22, 40
_TOP, _BASE = 70, 250
_LETTER = 6.5
"""About the width of one, to leave room for text."""


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.0f}" height="{height:.0f}"'
    return f'<rect x="{x:.0f}" y="{y:.0f}" {size} fill="{colour}"/>'


def draw(title: str, groups: Mapping[str, Mapping[str, float]]) -> str:
    """`groups` holds speeds over bf16, by block and then by contender."""
    names = dict.fromkeys(name for bars in groups.values() for name in bars)
    colours = dict(zip(names, itertools.cycle(_COLOURS)))
    unit = (_BASE - _TOP) / max(1, *(max(bars.values()) for bars in groups.values()))
    start = ' text-anchor="start"'
    parts = [_text(_MARGIN, 18, title, f'{start} font-size="14"')]
    legend_end = x = float(_MARGIN)
    for name, colour in colours.items():
        parts += [_box(legend_end, 30, 10, 10, colour), _text(legend_end + 14, 39, name, start)]
        legend_end += 28 + _LETTER * len(name)
    for block, bars in groups.items():
        lines = block.split(":")
        width = max(_BAR * len(bars), _LETTER * max(map(len, lines)))
        for place, (name, speed) in enumerate(bars.items()):
            left, height = x + width / 2 + _BAR * (place - len(bars) / 2), round(unit * speed)
            parts.append(_box(left + 1, _BASE - height, _BAR - 2, height, colours[name]))
            parts.append(
                _text(left + _BAR / 2, _BASE - height - 4, f"{speed:.2f}", ' font-size="10"')
            )
        parts += [_text(x + width / 2, _BASE + 16 + 14 * i, line) for i, line in enumerate(lines)]
        x += width + _GAP
    level = _BASE - round(unit)
    parts.append(
        f'<path d="M{_MARGIN - 4} {level}H{x - _GAP + 4:.0f}" stroke="#333" opacity=".5"/>'
    )
    parts.append(_text(_MARGIN / 2, level + 4, "bf16"))
    width, height = round(max(x, legend_end, 2 * _MARGIN + 7.5 * len(title))), _BASE + 52
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="12" text-anchor="middle" fill="#222">'
    )
    return "\n".join([opening, _box(0, 0, width, height, "#fff"), *parts, "</svg>\n"])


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
