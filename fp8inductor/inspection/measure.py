"""Measure time, kernels and memory, for `fp8inductor bench` and for the benchmarks."""

import functools
import gc
import random
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ..cuda_graphs import scratch, tally
from ..reporting.capture import capture

Step = Callable[[], object]
Progress = Callable[[str], None]

_CATEGORIES = {
    "attention": ("flash", "sdpa", "fmha"),
    "gemm": ("nvjet", "gemm", "cutlass", "splitk"),
}
_LONG_STEP_MS = 300
_MAX_WARM_UP = 40
PARTS = ("fp8_gemms", "other_gemms", "attention", "casts", "other")
# cuBLAS's kernel names spell e4m3 as q and e5m2 as r.
_FP8_GEMM = re.compile(r"fp8|e4m3|e5m2|nvjet_(sm\d+_)?[qr]{2}", re.IGNORECASE)


@functools.cache
def device() -> str:
    """Return "cuda", or "cpu", on which the benchmarks run only to be tested."""
    return "cuda" if torch.cuda.device_count() else "cpu"


def synchronize() -> None:
    if device() == "cuda":
        torch.cuda.synchronize()


def allocated() -> int:
    gc.collect()
    return torch.cuda.memory_allocated()


def allocate_state(optimizer: torch.optim.Optimizer) -> None:
    """Allocate the optimizer's state now, so that it is not charged to the first run to step."""
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()


def elapsed_ms(step: Step, repeats: int = 1) -> float:
    """Return milliseconds per step, from when the device has finished earlier work."""
    if device() == "cpu":
        begun = time.perf_counter()
        for _ in range(repeats):
            step()
        return 1000 * (time.perf_counter() - begun) / repeats
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def first_step(step: Step) -> tuple[float, dict[str, bool]]:
    """Return a first step's seconds and which sites were converted, and empty the CUDA cache."""
    with capture() as reports:
        start = time.perf_counter()
        step()
        synchronize()
        seconds = time.perf_counter() - start
    torch.cuda.empty_cache()
    return seconds, {site.name: site.converted for report in reports for site in report.sites}


def _device_allocations() -> int:
    return torch.cuda.memory_stats().get("num_device_alloc", 0)


def interleaved_ms(
    steps: Mapping[str, Step], rounds: int, repeats: int, progress: Progress = lambda _: None
) -> dict[str, float]:
    """Return each step's median ms. The GPU throttles under load, so the steps are interleaved.

    Their order is shuffled, because each leaves the GPU and the CPU's caches in its own state. A
    warmup step comes first in each turn, unless all steps are so long that it makes no difference.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    order = random.Random(0)
    for done in range(rounds):
        progress(f"timing, round {done + 1} of {rounds}")
        are_long = done > 0 and all(samples[-1] > _LONG_STEP_MS for samples in times.values())
        for name in order.sample(list(steps), len(steps)):
            if are_long:
                before = _device_allocations()
                ms = elapsed_ms(steps[name], repeats)
            else:
                steps[name]()
            # A step that had to cudaMalloc counts as a warmup after all.
            if not are_long or _device_allocations() != before:
                ms = elapsed_ms(steps[name], repeats)
            times[name].append(ms)
    return {name: statistics.median(samples) for name, samples in times.items()}


def settle(steps: Iterable[Step]) -> None:
    """Run each step until it has stopped capturing CUDA graphs."""
    owed = dict.fromkeys(steps, 1 if device() == "cuda" else 0)
    for _ in range(_MAX_WARM_UP):
        for step in [x for x in owed if owed[x]]:
            before = tally.lessons
            step()
            owed[step] = owed[step] - 1 if tally.lessons == before else 2


def host_ms(step: Step, repeats: int = 5) -> float:
    """Return the CPU time to launch one step, which is a lower bound on the step's time."""
    samples = []
    for _ in range(repeats):
        synchronize()
        start = time.perf_counter()
        step()
        samples.append(1000 * (time.perf_counter() - start))
    synchronize()
    return statistics.median(samples)


def _kernels(step: Step, repeats: int) -> list[tuple[str, float]]:
    """Return each kernel's name and microseconds, in order. On a CPU, leaf ops are the kernels."""
    kind = device().upper()
    activities = [getattr(torch.profiler.ProfilerActivity, kind)]
    with torch.profiler.profile(activities=activities) as profile:
        for _ in range(repeats):
            step()
        synchronize()
    return [
        (event.name, event.time_range.elapsed_us())
        for event in sorted(profile.events(), key=lambda event: event.time_range.start)
        if event.device_type.name == kind and not (event.is_user_annotation or event.cpu_children)
    ]


def start_profiler() -> None:
    """Warm the profiler up. It takes seconds and slows later launches, so time everything first."""
    _kernels(lambda: torch.ones(1, device=device()), 1)


def breakdown(step: Step, repeats: int = 3) -> dict[str, Any]:
    """Return GPU time per step by category and by kernel, and the last step's launches in order."""
    kernels = _kernels(step, repeats)
    totals = dict.fromkeys((*_CATEGORIES, "other"), 0.0)
    by_name: dict[str, float] = defaultdict(float)
    by_part = dict.fromkeys(PARTS, 0.0)
    for name, microseconds in kernels:
        by_name[name[:160]] += microseconds / 1000 / repeats
        totals[category(name)] += microseconds / 1000 / repeats
        by_part[part(name)] += microseconds / 1000 / repeats
    launches = len(kernels) // repeats
    return {
        **{f"{kind}_ms": ms for kind, ms in totals.items()},
        "kernel_ms": sum(totals.values()),
        "launches": launches,
        "ms_by_part": by_part,
        "ms_by_kernel": dict(sorted(by_name.items(), key=lambda item: -item[1])),
        "kernels_us": [[name[:80], round(us, 1)] for name, us in kernels[-launches:]],
    }


def category(kernel: str) -> str:
    # Inductor names its kernels after the ops around them, attention and matmuls included.
    if not kernel.startswith("triton_"):
        for kind, words in _CATEGORIES.items():
            if any(word in kernel.lower() for word in words):
                return kind
    return "other"


def part(kernel: str) -> str:
    """Return the kernel's entry of `PARTS`, which separate FP8 kernels from their category."""
    kind = category(kernel)
    if kind == "gemm":
        return "fp8_gemms" if _FP8_GEMM.search(kernel) else "other_gemms"
    return "casts" if kernel.startswith("fp8_") else kind


def benchmark_interleaved(
    steps: Mapping[str, Step],
    rounds: int,
    own_bytes: Mapping[str, int],
    unused_bytes: Mapping[str, int],
    progress: Progress = lambda _: None,
) -> dict[str, dict[str, Any]]:
    """Return the time, peak memory and profile of whole training steps, run interleaved.

    A peak excludes the bytes that only the other runs hold, and a run's `unused_bytes`.
    """
    progress("warming up")
    settle(steps.values())
    times = interleaved_ms(steps, rounds, 1, progress)
    progress("profiling")
    start_profiler()
    results = {}
    for name, step in steps.items():
        if device() == "cuda":
            torch.cuda.reset_peak_memory_stats()
        replays = tally.replays
        profile = breakdown(step, 1)
        pool = scratch.pool_bytes() if tally.replays > replays else 0
        others = unused_bytes[name] + sum(own_bytes.values()) - own_bytes[name]
        peak_gib = (torch.cuda.max_memory_allocated() + pool - others) / 2**30
        del profile["kernels_us"]  # a whole step has thousands of launches
        results[name] = {"ms": times[name], "peak_gib": peak_gib, **profile}
    return results
