"""Runs jobs in processes of their own: side by side to compile, and one at a time to be timed.

A job is a function that returns its result, or a generator that yields its results so far. A
generator's stages alternate. Up to the first yield it runs next to the other jobs, up to the second
it has the machine to itself, and so on. A generator may also return its last result.

Processes are forked, so that they need not import torch. With PYTORCH_NVML_BASED_CUDA_CHECK=1 they
are forked from the caller, which saves a fork server's imports too.
"""

import contextlib
import functools
import inspect
import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from filelock import FileLock
from torch._inductor.output_code import CompiledFxGraph

from fp8inductor.inspection import measure

CORES = len(os.sched_getaffinity(0))
_CONTEXT_GIB = 0.7
"""What a process takes of the GPU before it has any tensor."""


class Outcome(NamedTuple):
    job: Any
    result: Any
    """The last that the job gave, if any. It is kept if the job then fails."""
    error: str | None = None


def describe(error: BaseException) -> str:
    """Print the traceback, and return a line for the report."""
    traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


def _run_stages(stages: Generator[Any, None, Any], pipe: Connection) -> Any:
    try:
        while True:
            pipe.send(("waiting", next(stages)))
            pipe.recv()
    except StopIteration as end:
        return end.value


def _serve(function: Callable[[Any], Any], job: Any, pipe: Connection, cache: str) -> None:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    torch._dynamo.config.recompile_limit = 256
    try:
        result = function(job)
        if inspect.isgenerator(result):
            result = _run_stages(result, pipe)
        pipe.send(("done", result))
    except Exception as error:
        pipe.send(("failed", describe(error)))


class _Worker:
    def __init__(self, method: str, function: Callable[[Any], Any], job: Any, cache: str) -> None:
        context: Any = multiprocessing.get_context(method)
        self.outcome, self.state = Outcome(job, None), "busy"
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(function, job, theirs, cache))
        self.process.start()
        theirs.close()

    def resume(self) -> None:
        self.state = "busy"
        with contextlib.suppress(OSError):  # if it has died, `receive` says so
            self.pipe.send(None)

    def receive(self, patience: float) -> Iterator[Outcome]:
        """Wait for the end of the stage. Yield the outcome if there is news."""
        try:
            message = self.pipe.recv() if self.pipe.poll(patience) else None
        except (EOFError, OSError):
            self.process.join(1)
            message = ("failed", f"its process ended with code {self.process.exitcode}")
        self.state, news = message or ("failed", "it took too long")
        if news is not None:
            field = "error" if self.state == "failed" else "result"
            self.outcome = self.outcome._replace(**{field: news})
            yield self.outcome
        if self.state != "waiting":
            self.process.join(5 if message else 0)
            self.stop()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def _inspect_machine(_: None) -> tuple[str, float]:
    if measure.device() == "cpu":
        return "cpu", float("inf")
    return torch.cuda.get_device_name(), torch.cuda.mem_get_info()[0] / 2**30


@functools.cache
def _probe() -> tuple[str, str, float]:
    """How to start a process that can use the GPU, the card's name, and its free GiB."""
    # Without this variable, importing Inductor starts CUDA, which a forked process cannot use.
    variable = "PYTORCH_NVML_BASED_CUDA_CHECK"
    forking = "fork" if os.environ.get(variable) == "1" else "forkserver"
    os.environ[variable] = "1"
    multiprocessing.set_forkserver_preload(["fp8inductor.backend"])
    for method in (forking, "spawn"):
        with tempfile.TemporaryDirectory() as cache:
            (outcome,) = _Worker(method, _inspect_machine, None, cache).receive(patience=120)
        if outcome.error is None:
            return method, *outcome.result
        print(f"a process started by {method} cannot use the GPU: {outcome.error}", flush=True)
    raise RuntimeError("no process can use the GPU")


def machine() -> dict[str, Any]:
    """Return the header of every report. Without a GPU, the card is "cpu"."""
    return {"card": _probe()[1], "torch": torch.__version__, "triton": triton.__version__}


def compile_serially() -> None:
    """For jobs that fill the cores themselves: each of Inductor's pools imports torch anew."""
    torch._inductor.config.compile_threads = 1


def share_cache() -> None:
    """Backward then compiles along with forward. That is part of the cache's key."""
    torch._functorch.config.force_non_lazy_backward_lowering = True
    compile_serially()


class _CompiledError(Exception):
    pass


@contextlib.contextmanager
def compiling_only() -> Iterator[None]:
    """End its body ahead of the first compiled kernel, so no activations take memory."""
    stopping = mock.patch.object(CompiledFxGraph, "__call__", side_effect=_CompiledError)
    with stopping, contextlib.suppress(_CompiledError):
        yield


def taking_turns() -> Any:
    """Make jobs that share a cache run their compiled graphs one at a time.

    Inductor tunes a kernel when it first runs, and would choose badly on a busy card.
    """
    call = CompiledFxGraph.__call__
    turn = FileLock(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], "turn.lock"))

    def run_alone(graph: CompiledFxGraph, inputs: Any) -> Any:
        with turn:  # it is reentrant, as a graph's op may run another graph
            outputs = call(graph, inputs)
            measure.synchronize()
        return outputs

    return mock.patch.object(CompiledFxGraph, "__call__", run_alone)


def run(
    function: Callable[[Any], Any],
    jobs: Sequence[Any],
    *,
    gib: Callable[[Any], float] = lambda job: 0,
    at_once: int = CORES,
    cache: Path | None = None,
    patience: float = 300,
) -> Iterator[Outcome]:
    """Yield a job's outcome whenever it changes. A failure ends only the job that it is in.

    Jobs start as soon as the GPU has their `gib` of memory free. Without a `cache` to share, each
    starts from an empty one. Jobs are given up after `patience` seconds in which none reports.
    """
    method, _, free_gib = _probe()
    pending = list(jobs)
    workers: list[_Worker] = []

    def those(*states: str) -> list[_Worker]:
        return [worker for worker in workers if worker.state in states]

    def fits(job: Any) -> bool:
        together = [job, *(worker.outcome.job for worker in those("busy", "waiting"))]
        needed = sum(gib(each) + _CONTEXT_GIB for each in together)
        return len(together) == 1 or (len(together) <= at_once and needed <= free_gib)

    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        while pending or those("busy", "waiting"):
            for job in list(pending):
                if fits(job):
                    pending.remove(job)
                    folder = str(cache.resolve()) if cache else tempfile.mkdtemp(dir=scratch)
                    workers.append(_Worker(method, function, job, folder))
                    stack.callback(workers[-1].stop)
            if busy := those("busy"):
                ready = wait([worker.pipe for worker in busy], patience)
                for worker in busy:
                    if worker.pipe in ready or not ready:
                        yield from worker.receive(0)
                continue
            for worker in those("waiting"):
                worker.resume()
                yield from worker.receive(patience)
            for worker in those("waiting"):
                worker.resume()


def exit_if_any(errors: Mapping[str, str]) -> None:
    if errors:
        raise SystemExit("\n".join(f"{job} failed: {error}" for job, error in errors.items()))
