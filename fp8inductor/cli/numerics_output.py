"""Format the output of `numerics`: the whole model's error, a verdict, and the worst sites."""

import json
import math
import statistics
from collections.abc import Iterator
from typing import Any

from ..core.recipes import RECIPES
from ..inspection import rounding
from ..inspection.end_to_end import Change, EndToEnd
from ..inspection.numerics import HARMFUL_SQNR, Numerics, SiteErrors
from ..reporting.tables import Grid

FORMAT_VERSION = 1
_MAX_SITES_SHOWN = 10
_METRICS = {
    "output_error": ("output error", "{:.2%}"),
    "loss_change": ("change in loss", "{:+.4g}"),
    "kl": ("KL, in nats", "{:.3g}"),
    "top1_changed": ("top choices that change", "{:.1%}"),
    "gradient_cosine": ("gradients' cosine", "{:.4f}"),
}
# Rules of thumb: the limits of each grade. One FP8 GEMM is about 4% off.
_LIMITS = {
    "close": {"output_error": 0.1, "kl": 0.01, "gradient_cosine": 0.99},
    "noticeable": {"output_error": 0.3, "kl": 0.1, "gradient_cosine": 0.9},
}
_SENTENCES = {
    "close": "FP8 stays close to the model's own precision.",
    "noticeable": (
        "FP8 changes this model noticeably. Compare the loss of a short run with bf16's before "
        "you rely on it."
    ),
    "far": "FP8 changes this model a lot. Do not rely on it without comparing runs with bf16's.",
}


def parts(whole: EndToEnd | None, found: Numerics, every_site: bool) -> Iterator[Grid | str]:
    if whole:
        yield from _end_to_end_parts(whole, found)
        yield ""
    if found.sites:
        yield (
            f"Sites under {found.recipe}: first those with a row or column under "
            f"{HARMFUL_SQNR:.0f} dB, and the most unusual spread (largest / median) first."
        )
        headings = ["site", "FP8", "worst\nSQNR", "spread", "of"]
        headings += [f"{operand}\nSQNR under sat" for operand in rounding.OPERANDS]
        shown = found.sites if every_site else found.sites[:_MAX_SITES_SHOWN]
        yield Grid(headings, [_row(site, found.recipe) for site in shown], headings[:-4:-1])
        if rest := len(found.sites) - len(shown):
            yield f"and {rest} more, which --all shows"
        yield ""
        yield "Recipes, over the sites in FP8. Each result's SQNR is the median / the lowest."
        results = list(rounding.RESULTS.values())
        rows = [
            [
                recipe,
                str(len(x["harmed"])),
                *(_median_and_lowest(x["results"].get(name)) for name in results),
            ]
            for recipe, x in _compare_recipes(found).items()
        ]
        yield Grid(["recipe", f"sites under {HARMFUL_SQNR:.0f} dB", *results], rows)
    else:
        yield "The model ran no matmul with a weight."
    yield ""
    yield f"first non-finite value: {found.first_non_finite or 'none'}"
    yield f"proposed: exclude={json.dumps(found.exclude)}"
    for note in found.notes:
        yield f"note: {note}"


def _grade(change: Change) -> str:
    def is_within(name: str, limit: float) -> bool:
        value = getattr(change, name)
        return value is None or (value >= limit if name == "gradient_cosine" else value <= limit)

    grades = (x for x, limits in _LIMITS.items() if all(map(is_within, limits, limits.values())))
    return next(grades, "far")


def _is_finite(change: Change) -> bool:
    return all(x is None or math.isfinite(x) for x in change)


def verdict(whole: EndToEnd, found: Numerics) -> str:
    if not whole.fp8_sites:
        return "Nothing ran in FP8, so this says nothing about it. `explain --prepare` says why."
    if all(x is None for x in whole.fp8):
        return "The model returns no floating-point tensor that could be compared."
    if not _is_finite(whole.bf16):
        return "The results are not finite even without FP8."
    grade = _grade(whole.fp8)
    is_finite = _is_finite(whole.fp8)
    sentences = [_SENTENCES[grade] if is_finite else "FP8 makes the results non-finite."]
    if grade != "close" and _grade(whole.bf16) == grade:
        sentences.append("But bf16 alone changes it on the same scale.")
    if harmed := sum(site.is_harmed(found.recipe) for site in found.sites):
        sentences.append(f"Outliers harm {harmed} of its sites: try the proposed `exclude`.")
    elif grade != "close":
        sentences.append("No one site is to blame: the rounding of all of them adds up.")
    return " ".join(sentences)


def _end_to_end_parts(whole: EndToEnd, found: Numerics) -> Iterator[Grid | str]:
    loss = "" if whole.loss is None else f", in which its loss is {whole.loss:.4g}"
    yield f"The whole model, against its own precision{loss}:"
    rows = []
    for field, (title, form) in _METRICS.items():
        values = [getattr(change, field) for change in (whole.fp8, whole.bf16)]
        if None not in values:
            rows.append([title, *map(form.format, values)])
    yield Grid(["", f"{whole.fp8_sites} sites in FP8", "compiled in bf16"], rows)
    yield ""
    yield f"verdict: {verdict(whole, found)}"


def _end_to_end_json(whole: EndToEnd, found: Numerics) -> dict[str, Any]:
    return whole.fp8._asdict() | {
        "bf16": whole.bf16._asdict(),
        "loss": whole.loss,
        "fp8_sites": whole.fp8_sites,
        "verdict": verdict(whole, found),
    }


def _row(site: SiteErrors, recipe: str) -> list[str]:
    casts = site.errors[recipe].casts
    worst = site.worst_sqnr(recipe)
    _, culprit = site.outlier(recipe)
    cells = [
        f"{x.sqnr:4.1f} {x.underflow:5.1%} {x.saturation:.2%}" if (x := casts.get(name)) else "-"
        for name in rounding.OPERANDS
    ]
    converted = "yes" if site.converted else "no"
    return [site.name, converted, f"{worst:.1f}", f"{casts[culprit].spread:,.0f}", culprit, *cells]


def _median_and_lowest(figures: dict[str, float] | None) -> str:
    return f"{figures['median']:.1f} / {figures['lowest']:.1f}" if figures else "-"


def _compare_recipes(found: Numerics) -> dict[str, Any]:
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
        "end_to_end": whole and _end_to_end_json(whole, found),
        "sites": sites,
        "recipes": _compare_recipes(found),
        "first_non_finite": found.first_non_finite and found.first_non_finite._asdict(),
        "exclude": found.exclude,
        "notes": found.notes,
    }
    # JSON has no NaN and no infinity.
    return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=2)
