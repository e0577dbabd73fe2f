"""The result of `numerics`, as tables and as JSON."""

import json
import math
import statistics
from collections.abc import Iterator
from typing import Any

from ..core.recipes import RECIPES
from ..inspection import rounding
from ..inspection.end_to_end import EndToEnd
from ..inspection.numerics import HARMFUL_SQNR, Measured, Numerics
from ..reporting.tables import Grid
from . import verdict

FORMAT_VERSION = 1
_WORST = 10


def parts(whole: EndToEnd | None, found: Numerics, every_site: bool) -> Iterator[Grid | str]:
    if whole:
        yield from verdict.parts(whole, found)
        yield ""
    if found.sites:
        yield (
            f"Sites under {found.recipe}: first those with a row or column under "
            f"{HARMFUL_SQNR:.0f} dB, and the most unusual spread (largest / median) first."
        )
        headings = ["site", "FP8", "worst\nSQNR", "spread", "of"]
        headings += [f"{operand}\nSQNR under sat" for operand in rounding.OPERANDS]
        shown = found.sites if every_site else found.sites[:_WORST]
        yield Grid(headings, [_row(site, found.recipe) for site in shown], headings[:-4:-1])
        if rest := len(found.sites) - len(shown):
            yield f"and {rest} more, which --all shows"
        yield ""
        yield "Recipes, over the sites in FP8. Each result's SQNR is the median / the lowest."
        results = list(rounding.RESULTS.values())
        rows = [
            [recipe, str(len(x["harmed"])), *(_pair(x["results"].get(name)) for name in results)]
            for recipe, x in _comparison(found).items()
        ]
        yield Grid(["recipe", f"sites under {HARMFUL_SQNR:.0f} dB", *results], rows)
    else:
        yield "The model ran no matmul with a weight."
    yield ""
    yield f"first non-finite value: {found.first_non_finite or 'none'}"
    yield f"proposed: exclude={json.dumps(found.exclude)}"
    for note in found.notes:
        yield f"note: {note}"


def _row(site: Measured, recipe: str) -> list[str]:
    casts = site.errors[recipe].casts
    worst = site.worst_sqnr(recipe)
    _, culprit = site.outlier(recipe)
    cells = [
        f"{x.sqnr:4.1f} {x.underflow:5.1%} {x.saturation:.2%}" if (x := casts.get(name)) else "-"
        for name in rounding.OPERANDS
    ]
    converted = "yes" if site.converted else "no"
    return [site.name, converted, f"{worst:.1f}", f"{casts[culprit].spread:,.0f}", culprit, *cells]


def _pair(figures: dict[str, float] | None) -> str:
    return f"{figures['median']:.1f} / {figures['lowest']:.1f}" if figures else "-"


def _comparison(found: Numerics) -> dict[str, Any]:
    converted = [site for site in found.sites if site.converted]
    comparison = {}
    for recipe in RECIPES:
        results = {}
        for name in rounding.RESULTS.values():
            sqnrs = [site.errors[recipe].results.get(name, math.nan) for site in converted]
            if sqnrs := [x for x in sqnrs if not math.isnan(x)]:
                results[name] = {"median": statistics.median(sqnrs), "lowest": min(sqnrs)}
        harmed = [site.name for site in converted if site.is_harmed(recipe)]
        comparison[recipe] = {"harmed": harmed, "results": results}
    return comparison


def as_json(whole: EndToEnd | None, found: Numerics) -> str:
    def figures(errors: rounding.Errors) -> dict[str, Any]:
        casts = {name: cast._asdict() for name, cast in errors.casts.items()}
        return casts | {"results": errors.results}

    sites = [
        {
            "name": site.name,
            "converted": site.converted,
            "worst_sqnr": site.worst_sqnr(found.recipe),
            "recipes": {recipe: figures(errors) for recipe, errors in site.errors.items()},
        }
        for site in found.sites
    ]
    document = {
        "format_version": FORMAT_VERSION,
        "recipe": found.recipe,
        "end_to_end": whole and verdict.document(whole, found),
        "sites": sites,
        "recipes": _comparison(found),
        "first_non_finite": found.first_non_finite and found.first_non_finite._asdict(),
        "exclude": found.exclude,
        "notes": found.notes,
    }
    # JSON has no NaN and no infinity.
    return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=2)
