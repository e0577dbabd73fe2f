"""The opening of `numerics`: the whole model's figures, and what they mean in plain words."""

import math
from collections.abc import Iterator
from typing import Any

from ..inspection.end_to_end import Change, EndToEnd
from ..inspection.numerics import Numerics
from ..reporting.tables import Grid

_FIGURES = {
    "output_error": ("output error", "{:.2%}"),
    "loss_change": ("change in loss", "{:+.4g}"),
    "kl": ("KL, in nats", "{:.3g}"),
    "top1_changed": ("top choices that change", "{:.1%}"),
    "gradient_cosine": ("gradients' cosine", "{:.4f}"),
}
# Rules of thumb: the most that each grade allows. One FP8 GEMM is about 4% off.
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


def parts(whole: EndToEnd, found: Numerics) -> Iterator[Grid | str]:
    loss = "" if whole.loss is None else f", in which its loss is {whole.loss:.4g}"
    yield f"The whole model, against its own precision{loss}:"
    rows = []
    for field, (title, form) in _FIGURES.items():
        values = [getattr(change, field) for change in (whole.fp8, whole.bf16)]
        if None not in values:
            rows.append([title, *map(form.format, values)])
    yield Grid(["", f"{whole.fp8_sites} sites in FP8", "compiled in bf16"], rows)
    yield ""
    yield f"verdict: {verdict(whole, found)}"


def document(whole: EndToEnd, found: Numerics) -> dict[str, Any]:
    return whole.fp8._asdict() | {
        "bf16": whole.bf16._asdict(),
        "loss": whole.loss,
        "fp8_sites": whole.fp8_sites,
        "verdict": verdict(whole, found),
    }
