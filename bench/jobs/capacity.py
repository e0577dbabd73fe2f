"""Finds the longest sequence with which a job's training step fits the card.

The batch is one sequence, and nothing is checkpointed. The search starts where the peaks at two
short lengths point, and ends on a length that ran, next to one that ran out of memory.

python -m bench.jobs.capacity --out capacity.json
"""

import argparse
import functools
import gc
import json
import re
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.utils import counters

from fp8inductor.inspection import measure

from ..common import processes
from . import families
from . import steps as job_steps
from . import timing as job_timing
from .specs import JOBS, Spec

_JOBS = ("lora", "small", "long", "fp32")
_COMPILING_GIB = 8
_CPU_BYTES = 3 * 2**20
"""A CPU stands in for a card that has this much room for what is saved for backward."""


class Lengths(NamedTuple):
    short: tuple[int, int]
    """Long enough for `auto` to convert. Dynamo would tie them to any width that they equal."""
    unit: int


_LENGTHS, _TINY_LENGTHS = Lengths((5120, 7168), 512), Lengths((48, 96), 16)


def search(peak_at: Callable[[int], int | None], lengths: Lengths, room: int) -> dict[str, Any]:
    """`peak_at` runs a step, and gives its peak bytes, or None if they do not fit."""
    peaks = {length: peak_at(length) for length in lengths.short}
    (first, low), (second, high) = peaks.items()
    if low is None or high is None or high <= low:
        raise RuntimeError(f"cannot extrapolate from these peak bytes by length: {peaks}")
    per_token = (high - low) / (second - first)
    length = second + int((room - high) / per_token) // lengths.unit * lengths.unit
    while length not in peaks:
        peaks[length] = peak_at(length)
        length += lengths.unit if peaks[length] else -lengths.unit
    return {
        "longest": max(length for length, peak in peaks.items() if peak),
        "mib_per_token": per_token / 2**20,
        "room_gib": room / 2**30,
        "peak_gib": {length: peak and peak / 2**30 for length, peak in peaks.items()},
    }


def _step_on_card(step: measure.Step) -> int | None:
    torch.cuda.reset_peak_memory_stats()
    try:
        step()
        torch.cuda.synchronize()
    except Exception as error:
        # Triton, cuBLAS and cuDNN allocate too, and have errors of their own.
        if not re.search(r"out.of.memory|alloc(ation)?_failed", str(error), re.IGNORECASE):
            raise
        return None
    return torch.cuda.max_memory_allocated()


def _step_on_cpu(step: measure.Step) -> int | None:
    saved = {}

    def note(x: Tensor) -> Tensor:
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        step()
    return sum(saved.values()) if sum(saved.values()) <= _CPU_BYTES else None


def _peak(contender: job_steps.Contender, length: int) -> int | None:
    """Measure a step, again if it compiled: autotuning takes memory."""
    contender.batches = deque([families.of(contender.spec).batch(1, length)])
    for _ in range(2):
        contender.optimizer.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        graphs = counters["stats"]["unique_graphs"]
        peak = (_step_on_card if measure.device() == "cuda" else _step_on_cpu)(contender.step)
        if counters["stats"]["unique_graphs"] == graphs:
            break
    ending = f"{peak / 2**30:.3f} GiB" if peak else "out of memory"
    print(f"{contender.name}, {length} tokens: {ending}", flush=True)
    return peak


def _room(limit_gib: float | None) -> int:
    if measure.device() == "cpu":
        return _CPU_BYTES
    free, total = torch.cuda.mem_get_info()
    if limit_gib is None:
        return free + torch.cuda.memory_reserved()
    torch.cuda.set_per_process_memory_fraction(limit_gib * 2**30 / total)
    return int(limit_gib * 2**30)


def _one_graph_for_all_lengths() -> None:
    """Do what ``dynamic=True`` does, which `prepare` has no argument for."""
    torch._dynamo.config.assume_static_by_default = False
    torch._dynamo.config.specialize_float = True  # or a norm's epsilon would become an input


def _precompile(spec: Spec, name: str) -> float:
    _one_graph_for_all_lengths()
    return job_timing.precompile(job_timing.Job("capacity", spec, [name], rounds=0))


def _search_each(
    spec: Spec, lengths: Lengths, limit_gib: float | None, names: list[str]
) -> Iterator[dict[str, Any]]:
    """Search for every contender in one process, so that each has the same free memory."""
    _one_graph_for_all_lengths()
    processes.share_cache()
    shared = job_steps.Shared(spec)
    shared.allocate_optimizer_state()
    for name in names:
        counters.clear()
        try:
            contender = shared.contender(name)
            _, sites = measure.first_step(contender.step)
            row = search(functools.partial(_peak, contender), lengths, _room(limit_gib))
            row["fp8_sites"] = sum(sites.values()) + contender.torchao_linears
            row["cache_misses"] = counters["inductor"]["fxgraph_cache_miss"]
        except Exception as error:
            row = {"error": processes.describe(error)}
        yield {name: row}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=_JOBS, default="lora", help="of bench.jobs")
    parser.add_argument(
        "--contenders",
        nargs="+",
        default=["bf16", "fp8", "fp8+fp8_activations"],
        help="as in bench.jobs",
    )
    parser.add_argument(
        "--stages",
        nargs="+",
        choices=("compile", "search"),
        default=("compile", "search"),
        help="compiling fills --cache and may share the GPU, but searching needs it alone",
    )
    parser.add_argument("--limit-gib", type=float, help="act as a card with this much memory")
    parser.add_argument("--tiny", action="store_true", help="shrink the job, to try it on a CPU")
    parser.add_argument("--cache", type=Path, help="keep the compile cache here")
    parser.add_argument("--out", type=Path, required=True)
    return parser


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    try:
        names = [*map(job_steps.check, dict.fromkeys(args.contenders))]
    except ValueError as problem:
        parser.error(str(problem))
    spec, lengths = JOBS[args.job], _LENGTHS
    if args.tiny:
        spec, lengths = spec.tiny(), _TINY_LENGTHS
    spec = spec._replace(micro_batches=[(1, lengths.short[0])])
    rows: dict[str, Any] = {}
    report = processes.machine() | {"job": args.job, "tiny": args.tiny, "contenders": rows}
    if (report["card"] == "cpu") != args.tiny:
        parser.error("this benchmark needs either a CUDA GPU, or --tiny and no GPU")

    errors: dict[str, str] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        cache = args.cache or Path(scratch)
        cache.mkdir(parents=True, exist_ok=True)
        if "compile" in args.stages:
            for name, seconds, error in processes.run(
                functools.partial(_precompile, spec),
                names,
                gib=lambda _: _COMPILING_GIB,
                cache=cache,
            ):
                print(f"{name}: {error or f'compiled in {seconds:.0f} s'}", flush=True)
                errors |= {f"compiling {name}": error} if error else {}
        if "search" in args.stages:
            args.out.write_text(json.dumps(report))
            searching = functools.partial(_search_each, spec, lengths, args.limit_gib)
            for _, new, error in processes.run(searching, [names], cache=cache):
                rows |= {x: {"error": error} for x in names if x not in rows} if error else new
                args.out.write_text(json.dumps(report))
    for name, row in rows.items():
        print(f"{name:<24}", row.get("error") or f"{row['longest']} tokens")
    processes.exit_if_any(errors | {x: row["error"] for x, row in rows.items() if "error" in row})


if __name__ == "__main__":
    main()
