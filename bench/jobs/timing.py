"""Compiles and measures one job of `bench.jobs`, in a process of its own."""

import contextlib
import gc
import os
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch._dynamo.utils import counters

from fp8inductor.inspection import measure

from ..blocks.run import Results
from ..common import processes
from .specs import Spec
from .steps import WHOLE, Shared


class Job(NamedTuple):
    name: str
    spec: Spec
    contenders: list[str]
    rounds: int

    def suspect_file(self, cache: Path) -> Path:
        """Name the contender that is being set up, in case it crashes or hangs the process."""
        return cache / f"{self.name}.suspect"


class _ContenderError(Exception):
    """Carries the contender's name and a line for the report."""


@contextlib.contextmanager
def _blaming(contender: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _ContenderError(contender, processes.describe(error)) from error


@contextlib.contextmanager
def _setting_up(job: Job, contender: str) -> Iterator[None]:
    file = job.suspect_file(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]))
    file.write_text(contender)
    with _blaming(contender):
        yield
    file.unlink()


def _compile(spec: Spec, name: str) -> dict[str, bool]:
    """Fill dynamo's and Inductor's caches from the forward pass of a two-layer model, which takes
    little memory. Returns whether each of its sites was converted.

    A model that is compiled whole needs all its layers, and so is not run.
    """

    def forward() -> None:
        if name.startswith(WHOLE):
            with processes.compiling_only():
                next(Shared(spec).contender(name).losses())
            return
        for loss in Shared(spec.two_layers()).contender(name).losses():
            loss.detach_()  # frees its activations ahead of the next micro-batch

    sites: dict[str, bool] = {}
    # Other processes may have taken the memory. The first step then compiles what is missing.
    with contextlib.suppress(torch.OutOfMemoryError), processes.taking_turns():
        _, sites = measure.first_step(forward)
    gc.collect()
    torch.cuda.empty_cache()
    return sites


def precompile(job: Job) -> float:
    """Return the seconds that it took."""
    processes.share_cache()
    start = time.perf_counter()
    _compile(job.spec, *job.contenders)
    return time.perf_counter() - start


def run_job(job: Job) -> Generator[None, None, Results]:
    """Traces next to the other jobs, and then has the machine to itself.

    If a contender fails, only its error is returned: it may have left CUDA unusable.
    """
    processes.share_cache()
    start, sites = time.perf_counter(), {}
    try:
        for name in job.contenders:
            with _setting_up(job, name):
                sites[name] = _compile(job.spec, name)
        seconds, misses = time.perf_counter() - start, counters["inductor"]["fxgraph_cache_miss"]
        print(f"{job.name}: traced in {seconds:.0f} s, with {misses} cache misses", flush=True)
        yield
        return _measure(job, sites)
    except _ContenderError as failure:
        name, error = failure.args
        return {name: {"error": error}}


def _measure(job: Job, two_layer_sites: dict[str, dict[str, bool]]) -> Results:
    left_over = measure.allocated()
    shared = Shared(job.spec)
    shared.allocate_optimizer_state()
    results: Results = {}
    steps, own_bytes, unused = {}, {}, {}
    for name in job.contenders:
        before = measure.allocated()
        counters.clear()
        with _setting_up(job, name):
            contender = shared.contender(name)
            seconds, sites = measure.first_step(contender.step)
        for _ in range(len(shared.batches) // len(job.spec.micro_batches) - 1):
            contender.step()  # cuDNN plans for each new length
        is_whole = name.startswith(WHOLE)  # its sites are reported only by a call that compiles
        whole_sites = sum((sites or two_layer_sites[name]).values()) if is_whole else 0
        results[name] = {
            "fp8_sites": whole_sites + contender.fp8_sites(),
            "converted": sites or two_layer_sites[name],
            "cached_step_s": seconds,
            "late_compiles": counters["stats"]["unique_graphs"],
        }
        steps[name] = _blaming(name)(contender.step)
        own_bytes[name] = measure.allocated() - before
        unused[name] = left_over + shared.unused_bytes(contender)

    for name, row in measure.benchmark_interleaved(steps, job.rounds, own_bytes, unused).items():
        results[name] |= row | {"tokens_per_s": 1000 * job.spec.tokens / row["ms"]}
    return results
