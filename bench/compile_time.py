"""Times the first step, from empty caches, of a narrow Llama at several depths as one graph.

python -m bench.compile_time --out compile_time.json
"""

import argparse
import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import fx, nn

from fp8inductor import backend
from fp8inductor.compat import monkeypatches
from fp8inductor.inspection import measure
from fp8inductor.passes import runner

from . import block_steps, contenders, processes
from .models import LlamaBlock

_DIM, _TOKENS = 256, 128


class Job(NamedTuple):
    contender: str
    layers: int
    codegen: bool


@contextlib.contextmanager
def _timing_passes() -> Iterator[dict[str, float]]:
    """Yields a dict that fills with the seconds in each pass, and in planning."""
    seconds: dict[str, float] = defaultdict(float)
    last, decide = 0.0, backend.Compiler.decide

    def passed(name: str, matches: int | None, graph: fx.Graph) -> None:
        nonlocal last
        if matches is not None:
            seconds[name] += time.perf_counter() - last
        last = time.perf_counter()

    def timed_decide(*args: Any) -> Any:
        start = time.perf_counter()
        decisions = decide(*args)
        seconds["planning"] += time.perf_counter() - start
        return decisions

    with runner.observing(passed), mock.patch.object(backend.Compiler, "decide", timed_decide):
        yield seconds


def run_depth(job: Job) -> dict[str, Any]:
    with torch.device(measure.device()):
        layers = (LlamaBlock(_DIM, 3 * _DIM, 4, 2, _TOKENS) for _ in range(job.layers))
        model = nn.Sequential(*layers).bfloat16()
        x, grad = (torch.randn(1, _TOKENS, _DIM, dtype=torch.bfloat16) for _ in range(2))
    step = block_steps.training_step(contenders.compile_as(job.contender, model), x, grad)
    with contextlib.ExitStack() as stack:
        if not job.codegen:
            stack.enter_context(monkeypatches.stopping_before_codegen(_keep_runnable))
        passes = stack.enter_context(_timing_passes())
        seconds, sites = measure.first_step(step)
    return {
        "first_step_s": seconds,
        "passes_s": sum(passes.values()),
        "converted": sum(sites.values()),
        "by_pass_s": dict(passes),
    }


def _keep_runnable(module: fx.GraphModule, _: str) -> None:
    module.recompile()


def print_table(contender: str, depths: dict[int, dict[str, Any]]) -> None:
    """Growth is linear if each further layer costs the same at every depth."""
    print(f"\n{contender}\nlayers  first step  per further layer  our passes  per further layer")
    ordered = sorted(depths)
    for fewer, layers in zip([None, *ordered], ordered, strict=False):
        line = f"{layers:>6}"
        for key in ("first_step_s", "passes_s"):
            seconds = depths[layers][key]
            slope = f"{(seconds - depths[fewer][key]) / (layers - fewer):.3f} s" if fewer else "-"
            line += f"{seconds:>10.1f} s{slope:>19}"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", type=int, default=[4, 10, 20, 40])
    parser.add_argument(
        "--contenders", nargs="+", type=contenders.check, default=["rowwise+always"]
    )
    parser.add_argument("--no-codegen", action="store_true", help="stop after the graph passes")
    parser.add_argument("--at-once", type=int, default=max(processes.CORES // 4, 1))
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    codegen = not args.no_codegen
    jobs = [Job(name, layers, codegen) for name in args.contenders for layers in args.layers]
    results: dict[str, dict[int, Any]] = {name: {} for name in args.contenders}
    report = processes.machine() | {"codegen": codegen, "contenders": results, "errors": {}}
    for job, result, error in processes.run(run_depth, jobs, at_once=args.at_once, patience=1800):
        if error:
            report["errors"][f"{job.contender} at {job.layers} layers"] = error
        else:
            results[job.contender][job.layers] = result
        args.out.write_text(json.dumps(report))
    for contender, depths in results.items():
        print_table(contender, depths)
    processes.exit_if_any(report["errors"])


if __name__ == "__main__":
    main()
