"""Runs a function on several ranks, each in a process of its own, within a time limit."""

import contextlib
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from bench.parallel import override_collective
from fp8inductor.compat import distributed, monkeypatches
from fp8inductor.passes import runner

# A fork does not survive CUDA's initialisation, which importing Inductor may cause.
_context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
multiprocessing.set_forkserver_preload(["tests.distributed.preload"])

codegen = True
"""False makes ranks run their final graphs as they are (see conftest.py)."""


def run(function, size, *args, device="cpu", fake_ranks=None, seconds=420):
    """The results of `function(device, *args)`, by rank. A deadlock raises TimeoutError.

    Ranks talk through NCCL if each can have a GPU, and otherwise through gloo. With `fake_ranks`,
    only those run, each alone on the fake process group.
    """
    with tempfile.TemporaryDirectory() as folder:
        ranks = range(size) if fake_ranks is None else fake_ranks
        job = (function, args, size, device, fake_ranks is not None, codegen, folder)
        processes = [_context.Process(target=_main, args=(rank, *job)) for rank in ranks]
        for process in processes:
            process.start()
        deadline = time.monotonic() + seconds
        try:
            while any(p.is_alive() for p in processes) and not any(p.exitcode for p in processes):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the ranks did not finish in {seconds} s")
                time.sleep(0.1)
            failures = [file.read_text() for file in sorted(Path(folder).glob("*.error"))]
            assert [p.exitcode for p in processes] == [0] * len(processes), "\n".join(failures)
        finally:
            for process in processes:
                process.kill()
        return [torch.load(f"{folder}/{rank}.result", weights_only=False) for rank in ranks]


def _main(rank, function, args, size, device, fake, codegen, folder):
    try:
        runner.always_verify = True
        torch.set_num_threads(1)
        torch._inductor.config.compile_threads = 1
        torch._dynamo.config.recompile_limit = 64
        warnings.filterwarnings("ignore", "fp8inductor: on a CPU")
        _join(rank, size, device, fake, folder)
        torch.manual_seed(0)
        interpreted = monkeypatches.stopping_before_codegen(lambda module, _: module.recompile())
        with contextlib.nullcontext() if codegen else interpreted:
            result = function(device, *args)
        torch.save(result, f"{folder}/{rank}.result")
        dist.barrier()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def _join(rank, size, device, fake, folder):
    if fake:
        distributed.join_fake_process_group(rank, size)
        return
    backend = "gloo"
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if torch.cuda.device_count() >= size:
            backend = "nccl"
        else:
            override_collective("all_gather_into_tensor", _plain_all_gather, device)
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)


def _plain_all_gather(x, size, group):
    """The functional all-gather crashes on gloo with CUDA tensors. `recorded_calls` skips this."""
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)
    result = x.new_empty((size * len(x), *x.shape[1:]))
    dist.distributed_c10d.all_gather_into_tensor(result, x.contiguous(), group)
    return result


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


@contextlib.contextmanager
def recorded_collectives():
    """Yields a list that fills with (name, dtype, shape) of each functional collective's input."""
    sent = []
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        yield sent
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        namespace, _, name = event.name().partition("::")
        if namespace == "_c10d_functional" and name.startswith(("all_", "reduce_")):
            sent.append((name, event.dtypes()[0], tuple(event.shapes()[0])))


@contextlib.contextmanager
def recorded_calls(*names):
    """Yields a list that fills with the bytes that each call of these `dist` functions fills."""
    sizes = []

    def recording(function):
        def call(*args, **kwargs):
            sizes.append((args or list(kwargs.values()))[0].nbytes)
            return function(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(mock.patch.object(dist, name, recording(getattr(dist, name))))
        yield sizes


def recorded_weight_gathers():
    newer = hasattr(dist, "all_gather_single")
    return recorded_calls("all_gather_single" if newer else "all_gather_into_tensor")
