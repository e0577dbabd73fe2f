"""Format the output of `bench`, as tables or JSON, with advice on what to try next."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..core.options import Options
from ..inspection.timing import Row
from ..reporting.tables import Grid

FORMAT_VERSION = 1

_PARTS = {
    "fp8_gemms": "FP8 GEMMs",
    "other_gemms": "other GEMMs",
    "attention": "attention",
    "casts": "casts",
    "other": "all else",
    "waiting": "waiting for the host",
}
_LARGE_SHARE = 0.15
"""A share of a step. Throttling alone makes a timed step up to a tenth longer than its profile."""
CPU_NOTE = "this ran on a CPU, where FP8 is emulated, so the times say nothing about a GPU"


class Timings(NamedTuple):
    device: str  # the GPU's name, or "cpu"
    tokens: int | None
    rows: Mapping[str, Row]  # by run, with "bf16" and "fp8" first
    options: Options  # those of the "fp8" run
    has_head: bool
    notes: list[str]


def _runs(timings: Timings) -> list[dict[str, Any]]:
    runs: list[dict[str, Any]] = []
    baseline = timings.rows["bf16"].get("ms")
    for name, row in timings.rows.items():
        if "error" in row:
            runs.append({"name": name, "seconds": None, "error": row["error"]})
            continue
        ms = row["ms"]
        profile = row["ms_by_part"] | {"waiting": max(ms - row["kernel_ms"], 0)}
        runs.append(
            {
                "name": name,
                "seconds": ms / 1000,
                "error": None,
                "speedup": baseline and baseline / ms,
                "tokens_per_second": timings.tokens and 1000 * timings.tokens / ms,
                "peak_bytes": None if timings.device == "cpu" else round(row["peak_gib"] * 2**30),
                "first_step_seconds": row["first_step_s"],
                "fp8_sites": sum(row["converted"].values()),
                "profile_seconds": {part: profile[part] / 1000 for part in _PARTS},
            }
        )
    return runs


def advice(timings: Timings) -> Iterator[str]:
    _, fp8, *_ = runs = _runs(timings)
    if any(run["error"] for run in runs):
        yield "less memory: a lower --layers, --batch-size or --seq-len, or --checkpointing"
    if fp8["error"] or timings.device == "cpu":
        return
    if not timings.rows["fp8"]["kernel_ms"]:
        yield "KINETO_LOG_LEVEL=0, to see why torch's profiler recorded no kernel"
        return
    share = {part: seconds / fp8["seconds"] for part, seconds in fp8["profile_seconds"].items()}
    if not fp8["fp8_sites"]:
        yield "a larger batch, as nothing ran in FP8. `fp8inductor explain --prepare` says why"
    if share["waiting"] > _LARGE_SHARE:
        is_off = timings.options.cuda_graphs == "never"
        remedy = "CUDA graphs (--cuda-graphs auto)" if is_off else "a larger batch"
        yield f"{remedy}, as the GPU waits for the host during {share['waiting']:.0%} of the step"
    if share["casts"] > _LARGE_SHARE:
        yield (
            f"a larger batch, as casts take {share['casts']:.0%} of the step, "
            "and those of the weights cost the same at any size"
        )
    if share["casts"] > _LARGE_SHARE / 3 and not timings.options.cache_weights:
        yield (
            f"--compare cache_weights, as casts take {share['casts']:.0%} of the step. It spares "
            "those of frozen weights, and of all but the first micro-batch if you accumulate"
        )
    is_head_left = timings.has_head and timings.options.head == "high" and fp8["fp8_sites"]
    if is_head_left and share["other_gemms"] > _LARGE_SHARE / 2:
        yield (
            f"--compare head=backward, as {share['other_gemms']:.0%} of the step is GEMMs in "
            "16 bits, the output head's among them"
        )


def parts(timings: Timings) -> Iterator[Grid | str]:
    def cell(value: float | None, form: str, unit: float = 1) -> str:
        return "-" if value is None else form.format(value / unit)

    runs = _runs(timings)
    headings = ["run", "step", "speed", "tokens/s", "peak memory", "first step", "FP8 sites"]
    rows = [
        [run["name"], run["error"], *"-----"]
        if run["error"]
        else [
            run["name"],
            cell(run["seconds"], "{:.1f} ms", 1e-3),
            cell(run["speedup"], "{:.2f}x"),
            cell(run["tokens_per_second"], "{:,.0f}"),
            cell(run["peak_bytes"], "{:.1f} GiB", 2**30),
            cell(run["first_step_seconds"], "{:.1f} s"),
            str(run["fp8_sites"]),
        ]
        for run in runs
    ]
    yield Grid(headings, rows)
    rows = [
        [run["name"], *(cell(x, "{:.1f}", 1e-3) for x in run["profile_seconds"].values())]
        for run in runs
        if not run["error"]
    ]
    if rows:
        yield ""
        yield Grid(["ms in", *_PARTS.values()], rows)
    yield ""
    yield f"device: {timings.device}"
    yield from (f"note: {note}" for note in timings.notes)
    yield from (f"try: {step}" for step in advice(timings))


def as_json(timings: Timings) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        "device": timings.device,
        "tokens": timings.tokens,
        "runs": _runs(timings),
        "advice": list(advice(timings)),
        "notes": timings.notes,
    }
    return json.dumps(document, indent=2)
