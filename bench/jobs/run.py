"""Times whole training steps of Hugging Face and timm models under bf16, torchao and `prepare`.

python -m bench.jobs --out jobs.json
python -m bench.jobs --jobs small ragged --contenders bf16 fp8 fp8+head=all --out jobs.json
python -m bench.jobs --jobs vit small=whole-bf16,whole-fp8 --out jobs.json
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..blocks.run import Results
from ..common import processes
from . import steps as job_steps
from .specs import JOBS, OPTIONAL_JOBS, resized
from .timing import Job, precompile, run_job

_TWO_LAYERS_GIB = 5
"""About what a two-layer model holds while it compiles."""

_COLUMNS = {
    "ms": ".1f",
    "tokens_per_s": ",.0f",
    "speed": ".3f",
    "peak_gib": ".1f",
    "fp8_sites": "d",
    "gemm_ms": ".1f",
    "attention_ms": ".1f",
    "other_ms": ".1f",
    "launches": "d",
}


def _fill_cache(jobs: list[Job], cache: Path) -> None:
    """Compile side by side. A failure comes up again, and is recorded, when the job is timed."""
    parts = [job._replace(contenders=[name]) for job in jobs for name in job.contenders]
    # The slowest start first: whole models, blocks with a second graph, and then the FP8 ones.
    parts.sort(
        key=lambda x: (
            not x.contenders[0].startswith(job_steps.WHOLE),
            not (x.spec.is_ragged or x.spec.lora_rank),
            "bf16" in x.contenders,
        )
    )
    for job, seconds, error in processes.run(
        precompile, parts, gib=lambda _: _TWO_LAYERS_GIB, cache=cache
    ):
        ending = error or f"compiled in {seconds:.0f} s"
        print(f"{job.name} {job.contenders[0]}: {ending}", flush=True)


def run_jobs(jobs: list[Job], cache: Path) -> Iterator[tuple[str, Results]]:
    """Yield each job's new rows. A job in which a contender fails runs again without it."""
    while jobs:
        # `full` needs nearly the whole card, so it waits until the other processes have ended.
        current, jobs = sorted(jobs, key=lambda job: job.name == "full"), []
        for job, rows, error in processes.run(
            run_job, current, gib=lambda _: _TWO_LAYERS_GIB, cache=cache
        ):
            suspect = job.suspect_file(cache)
            if error:
                names = [suspect.read_text()] if suspect.exists() else job.contenders
                rows = {name: {"error": error} for name in names}
            suspect.unlink(missing_ok=True)
            if base := rows.get("bf16", rows.get("whole-bf16", {})).get("ms"):
                for row in rows.values():
                    row["speed"] = base / row["ms"]
            yield job.name, rows
            if rest := [name for name in job.contenders if name not in rows]:
                jobs.append(job._replace(contenders=rest))


def print_table(job: str, results: Results) -> None:
    print(f"\n{job:<24}", *(f"{column:>12}" for column in _COLUMNS))
    for name, row in results.items():
        cells = (f"{format(row[x], form) if x in row else '-':>12}" for x, form in _COLUMNS.items())
        print(f"{name:<24}", row.get("error") or " ".join(cells), flush=True)


def _jobs(args: argparse.Namespace) -> list[Job]:
    jobs, specs = {}, JOBS | OPTIONAL_JOBS
    for text in dict.fromkeys(args.jobs):
        name, _, own = text.partition("=")
        job, _, size = name.partition(":")
        if job not in specs:
            raise ValueError(f"no such job: {job}. Choose from {list(specs)}")
        if name in jobs:
            raise ValueError(f"{name} is given twice")
        spec = resized(specs[job], size) if size else specs[job]
        spec = spec.tiny() if args.tiny else spec
        names = [*map(job_steps.check, own.split(",") if own else args.contenders)]
        for contender in names:
            job_steps.check_fits(contender, spec)
        if spec.ranks > 1 and "fp8" in names and not own:
            names.append("fp8+fp8_all_gather")
        if spec.has_mask and "bf16" in names and not own:
            names.append(job_steps.FLEX)
        jobs[name] = Job(name, spec, list(dict.fromkeys(names)), args.rounds)
    return list(jobs.values())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--jobs",
        nargs="+",
        default=list(JOBS),
        metavar="JOB[:2x768][=CONTENDER,...]",
        help=f"of {', '.join(JOBS | OPTIONAL_JOBS)}",
    )
    parser.add_argument(
        "--contenders",
        nargs="+",
        default=["bf16", "torchao", "fp8"],
        help="bf16, bf16-flex, torchao, te-delayed, te-current, te-blockwise, whole-bf16, or fp8 "
        "and whole-fp8, which take options as in fp8+strict+head=all",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="shrink the jobs, to try them on a CPU")
    parser.add_argument("--cache", type=Path, help="keep the compile cache here")
    parser.add_argument("--out", type=Path, required=True)
    return parser


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    try:
        jobs = _jobs(args)
    except ValueError as problem:
        parser.error(str(problem))
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    results: dict[str, Results] = {job.name: {} for job in jobs}
    report = processes.machine() | {"rounds": args.rounds, "tiny": args.tiny, "jobs": results}
    if report["card"] == "cpu" and not args.tiny:
        parser.error("this benchmark needs a CUDA GPU, except with --tiny")

    args.out.write_text(json.dumps(report))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        cache = args.cache or Path(scratch)
        cache.mkdir(parents=True, exist_ok=True)
        _fill_cache(jobs, cache)
        for name, rows in run_jobs(jobs, cache):
            results[name] |= rows
            args.out.write_text(json.dumps(report))
            print_table(name, results[name])
    rows = {f"{job} {name}": row for job in results for name, row in results[job].items()}
    processes.exit_if_any({name: row["error"] for name, row in rows.items() if "error" in row})
