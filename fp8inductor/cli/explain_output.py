"""Format the output of `explain`: the report, and the estimated speedup of a whole step."""

import json

from ..inspection.estimate import Estimate
from ..reporting import records
from ..reporting.tables import Grid

_PARTS = {
    "converted_gemms": "GEMMs that run in FP8",
    "other_gemms": "other GEMMs",
    "attention": "attention",
    "pointwise": "pointwise ops",
    "optimizer": "AdamW",
}


def _shares(estimate: Estimate) -> dict[str, float]:
    return {part: getattr(estimate, part) / (estimate.bf16_seconds or 1) for part in _PARTS}


def parts(report: records.Report, estimate: Estimate | None) -> list[Grid | str]:
    if estimate is None:
        return records.parts(report)
    percent = {_PARTS[part]: round(100 * x) for part, x in _shares(estimate).items()}
    shares = ", ".join(f"{x}% {title}" for title, x in percent.items() if x)
    return [
        *records.parts(report),
        "",
        f"estimated speed of the whole step: {estimate.speedup:.2f}x bf16's",
        f"bf16's {1000 * estimate.bf16_seconds:.1f} ms would be {shares}",
    ]


def as_json(report: records.Report, estimate: Estimate | None) -> str:
    figures = estimate and {
        "speedup": estimate.speedup,
        "bf16_seconds": estimate.bf16_seconds,
        "shares": _shares(estimate),
    }
    return json.dumps(json.loads(report.to_json()) | {"estimate": figures}, indent=2)
