"""How time, kernels and memory are measured."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Step = Callable[[], object]

_CATEGORIES = {
    "attention": ("flash", "sdpa", "fmha"),
    "gemm": ("nvjet", "gemm", "cutlass", "splitk"),
}


def interleaved_ms(steps: Mapping[str, Step], rounds: int, repeats: int) -> dict[str, float]:
    """Median milliseconds per step. The card throttles under load, so contenders take turns."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    names = list(steps)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            steps[name]()
            start.record()
            for _ in range(repeats):
                steps[name]()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) / repeats)
    return {name: statistics.median(samples) for name, samples in times.items()}


def host_ms(step: Step) -> float:
    """How long the CPU takes to launch one step. A step cannot be faster than this."""
    samples = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        samples.append(1000 * (time.perf_counter() - start))
    return statistics.median(samples)


def breakdown(step: Step, repeats: int = 3) -> dict[str, Any]:
    """GPU time per step by kind of kernel, and every launch of the last step in order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
    kernels = sorted(
        (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA),
        key=lambda event: event.time_range.start,
    )
    totals: Counter[str] = Counter()
    for kernel in kernels:
        totals[_category(kernel.name)] += kernel.device_time / 1000 / repeats
    launches = len(kernels) // repeats
    return {
        **{f"{kind}_ms": totals[kind] for kind in (*_CATEGORIES, "other")},
        "launches": launches,
        "kernels_us": [[k.name[:80], round(k.device_time, 1)] for k in kernels[-launches:]],
    }


def _category(kernel: str) -> str:
    # Inductor names its kernels after the ops around them, attention and matmuls included.
    if not kernel.startswith("triton_"):
        for category, words in _CATEGORIES.items():
            if any(word in kernel.lower() for word in words):
                return category
    return "other"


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
