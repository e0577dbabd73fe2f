"""How time, kernels and memory are measured."""

import functools
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import fp8inductor

Step = Callable[[], object]

_CATEGORIES = {
    "attention": ("flash", "sdpa", "fmha"),
    "gemm": ("nvjet", "gemm", "cutlass", "splitk"),
}


@functools.cache
def device() -> str:
    """On a CPU the benchmarks run only to be tested."""
    return "cuda" if torch.cuda.device_count() else "cpu"


def synchronize() -> None:
    if device() == "cuda":
        torch.cuda.synchronize()


def reset_peak_memory() -> None:
    if device() == "cuda":
        torch.cuda.reset_peak_memory_stats()


def elapsed_ms(step: Step, repeats: int = 1) -> float:
    """Milliseconds per step, from when the device is done with earlier work."""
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
    """Its seconds, and whether each site was converted. Its memory is left to other processes."""
    with fp8inductor.capture() as reports:
        start = time.perf_counter()
        step()
        synchronize()
        seconds = time.perf_counter() - start
    torch.cuda.empty_cache()
    return seconds, {site.name: site.converted for report in reports for site in report.sites}


def interleaved_ms(steps: Mapping[str, Step], rounds: int, repeats: int) -> dict[str, float]:
    """Median milliseconds per step. The card throttles under load, so contenders take turns.

    Their order is shuffled, because each leaves the card and the CPU's caches in its own state.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(steps), len(steps)):
            steps[name]()
            times[name].append(elapsed_ms(steps[name], repeats))
    return {name: statistics.median(samples) for name, samples in times.items()}


def host_ms(step: Step, repeats: int = 5) -> float:
    """How long the CPU takes to launch one step. A step cannot be faster than this."""
    samples = []
    for _ in range(repeats):
        synchronize()
        start = time.perf_counter()
        step()
        samples.append(1000 * (time.perf_counter() - start))
    synchronize()
    return statistics.median(samples)


def _kernels(step: Step, repeats: int) -> list[tuple[str, float]]:
    """Names and microseconds, in order. On a CPU, the innermost ops stand in for kernels."""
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
    """It takes seconds to start and slows later launches, so it follows all other timing."""
    _kernels(lambda: torch.ones(1, device=device()), 1)


def breakdown(step: Step, repeats: int = 3) -> dict[str, Any]:
    """GPU time per step by kind and by kernel, and every launch of the last step in order."""
    kernels = _kernels(step, repeats)
    totals = dict.fromkeys((*_CATEGORIES, "other"), 0.0)
    by_name: dict[str, float] = defaultdict(float)
    for name, microseconds in kernels:
        by_name[name[:160]] += microseconds / 1000 / repeats
        totals[category(name)] += microseconds / 1000 / repeats
    launches = len(kernels) // repeats
    return {
        **{f"{kind}_ms": ms for kind, ms in totals.items()},
        "kernel_ms": sum(totals.values()),
        "launches": launches,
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


def training_step(model: nn.Module, x: Tensor, grad: Tensor) -> Step:
    """Forward and backward, with no gradient accumulated."""
    leaves = [x.requires_grad_(), *model.parameters()]
    return lambda: torch.autograd.grad(model(x), leaves, grad)


def saved_bytes(model: nn.Module, x: Tensor) -> int:
    """The memory that one forward pass keeps alive for backward, without the model's own."""
    storages = {}

    def pack(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x)
    tensors = (getattr(t, "_local_tensor", t) for t in (*model.parameters(), *model.buffers()))
    own = {t.untyped_storage().data_ptr() for t in tensors}
    return sum(size for address, size in storages.items() if address not in own)
