"""Times a transformer block, forward and backward, under every contender in one process.

python -m bench.blocks --out blocks.json
python -m bench.blocks --compile ahead --blocks llama-8b:ragged hf-llama-8b --out more.json
"""

import argparse
import contextlib
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._dynamo.utils import counters

from fp8inductor.inspection import measure

from ..common import processes
from ..common.models import DENSE, WHOLE_MODELS
from . import contenders, te, workloads
from .workloads import Workload

Results = dict[str, dict[str, Any]]

_COLUMNS = [
    "ms",
    "gemm_ms",
    "attention_ms",
    "other_ms",
    "host_ms",
    "launches",
    "saved_mib",
    "held_mib",
]


class Job(NamedTuple):
    workload: Workload
    contenders: list[str]
    rounds: int = 7
    cached: bool = False
    """Whether `precompile` has filled the cache."""


def precompile(job: Job) -> float:
    """Runs nothing, and so needs no memory for activations. Returns the seconds that it took."""
    processes.share_cache()
    start = time.perf_counter()
    step = workloads.build(job.workload)(*job.contenders).step
    with processes.compiling_only():
        step()
    return time.perf_counter() - start


def run_block(job: Job) -> Iterator[Results]:
    """Yield the stages that `processes.run` takes. A contender that fails gets only an `error`."""
    if job.cached:
        processes.share_cache()
    build = workloads.build(job.workload)
    steps = {}
    results: Results = {}
    for name in job.contenders:
        try:
            step, saved_bytes, held_bytes = build(name)
            counters.clear()
            with processes.taking_turns() if job.cached else contextlib.nullcontext():
                seconds, sites = measure.first_step(step)
            results[name] = {
                "cached_step_s" if job.cached else "first_step_s": seconds,
                "saved_mib": saved_bytes() / 2**20,
                "held_mib": held_bytes() / 2**20,
                "converted": sites,
                "cache_misses": counters["inductor"]["fxgraph_cache_miss"],
            }
            steps[name] = step
            print(f"{job.workload.name} {name}: first step in {seconds:.0f} s", flush=True)
        except Exception as error:
            results[name] = {"error": processes.describe(error)}
        torch.cuda.empty_cache()
    yield results

    is_whole = job.workload.model in WHOLE_MODELS
    for name, ms in measure.interleaved_ms(steps, job.rounds, 2 if is_whole else 10).items():
        results[name] |= {"ms": ms, "host_ms": measure.host_ms(steps[name], 3 if is_whole else 5)}
    torch.cuda.empty_cache()
    yield results

    measure.start_profiler()
    yield results

    for name, step in steps.items():
        results[name] |= measure.breakdown(step, 1 if is_whole else 3)
    torch.cuda.empty_cache()
    yield results


def speeds(results: Results) -> dict[str, float]:
    """Return each timed contender's speed over bf16, or without it over the first."""
    times = {name: row["ms"] for name, row in results.items() if "ms" in row}
    return {name: times.get("bf16", next(iter(times.values()))) / ms for name, ms in times.items()}


def print_table(block: str, results: Results) -> None:
    columns = [*_COLUMNS, "first_step_s"]
    print(f"\n{block:<40}{'speed':>7}", *(f"{column:>12}" for column in columns))
    for name, row in results.items():
        if "ms" not in row:
            print(f"{name:<40}{row.get('error', 'not timed')}")
            continue
        cells = (f"{row[column]:>12.4g}" if column in row else f"{'-':>12}" for column in columns)
        print(f"{name:<40}{speeds(results)[name]:>6.3f}x", *cells, flush=True)


def _jobs(args: argparse.Namespace) -> list[Job]:
    jobs = {}
    for text in args.blocks:
        name, _, own = text.partition("=")
        workload = Workload(name, args.tp, args.batch)
        workload.check()
        names = own.split(",") if own else workload.suitable(args.contenders)
        if name in jobs:
            raise ValueError(f"{name} is given twice")
        cached = args.compile == "ahead"
        jobs[name] = Job(workload, [*map(workload.check_contender, names)], args.rounds, cached)
    return list(jobs.values())


def _fill_cache(jobs: list[Job], cache: Path) -> None:
    """Compile side by side. A failure comes up again, and is recorded, when the block is timed."""
    parts = [job._replace(contenders=[name]) for job in jobs for name in job.contenders]
    parts = [job for job in parts if job.contenders[0] not in te.RECIPES]
    # The slowest start first.
    parts.sort(
        key=lambda x: (x.workload.model not in WHOLE_MODELS, "rowwise" not in x.contenders[0])
    )
    for job, seconds, error in processes.run(
        precompile, parts, gib=lambda job: job.workload.gib / 2, cache=cache
    ):
        ending = error or f"compiled in {seconds:.0f} s"
        print(f"{job.workload.name} {job.contenders[0]}: {ending}", flush=True)


def run_jobs(
    jobs: list[Job], report: dict[str, Any], out: Path, at_once: int, cache: Path | None
) -> None:
    """Add `blocks` and `errors` to the report, and write it whenever there is news."""
    report |= {"blocks": {job.workload.name: {} for job in jobs}, "errors": {}}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if any(job.cached for job in jobs):
            cache = cache or Path(scratch)
            cache.mkdir(parents=True, exist_ok=True)
            _fill_cache(jobs, cache)
        for job, results, error in processes.run(
            run_block, jobs, gib=lambda job: job.workload.gib, at_once=at_once, cache=cache
        ):
            report["blocks"][job.workload.name] = results or {}
            if error:
                report["errors"][job.workload.name] = error
            out.write_text(json.dumps(report))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--blocks",
        nargs="+",
        default=DENSE,
        metavar="BLOCK[:VARIANT][=CONTENDER,...]",
        help=f"blocks: {', '.join(workloads.MODELS)}; variants: {', '.join(workloads.VARIANTS)}",
    )
    parser.add_argument("--contenders", nargs="+", default=contenders.DEFAULT)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tp", type=int, default=1, help="time one of this many ranks")
    parser.add_argument("--batch", type=int, help="instead of the block's own")
    parser.add_argument(
        "--compile",
        choices=["alone", "together", "ahead"],
        default="alone",
        help="one block at a time; blocks side by side; or, with no cold first step to report, "
        "every contender of every block side by side into a shared cache",
    )
    parser.add_argument("--cache", type=Path, help="keep the cache of --compile ahead here")
    parser.add_argument("--out", type=Path, required=True)
    return parser


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    try:
        jobs = _jobs(args)
    except ValueError as problem:
        parser.error(str(problem))
    if args.cache and args.compile != "ahead":
        parser.error("--cache needs --compile ahead")
    report = processes.machine() | {"tp": args.tp, "batch": args.batch, "compile": args.compile}
    if report["card"] == "cpu" and not all(job.workload.model.endswith("tiny") for job in jobs):
        parser.error("this benchmark needs a CUDA GPU, except for the tiny blocks")

    run_jobs(jobs, report, args.out, 1 if args.compile == "alone" else processes.CORES, args.cache)
    for block, results in report["blocks"].items():
        print_table(block, results)
    processes.exit_if_any(report["errors"])
