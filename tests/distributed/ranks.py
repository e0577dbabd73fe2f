"""Runs a function on several ranks, each in a process of its own, within a time limit."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fp8inductor.compat import distributed, monkeypatches
from fp8inductor.passes import runner

# A fork does not survive CUDA's initialisation, which importing Inductor causes without this
# variable, and `preload` even with it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["fp8inductor.backend" if torch.cuda.is_available() else "tests.distributed.preload"]
)

codegen = True
"""False makes ranks run their final graphs as they are (see conftest.py)."""


def run(function, size, *args, device="cpu", fake_ranks=None, seconds=420):
    """The results of `function(device, *args)`, by rank. A deadlock raises TimeoutError.

    Ranks talk through NCCL on a GPU, and through gloo on a CPU. With `fake_ranks`, only those run,
    each alone on the fake process group.
    """
    with tempfile.TemporaryDirectory() as folder:
        ranks = range(size) if fake_ranks is None else fake_ranks
        job = (function, args, size, device, fake_ranks is not None, codegen, folder)
        processes = [_context.Process(target=_main, args=(rank, *job)) for rank in ranks]
        results = [Path(folder, f"{rank}.result") for rank in ranks]
        for process in processes:
            process.start()
        deadline = time.monotonic() + seconds
        try:
            while not all(map(Path.exists, results)):
                statuses = [process.exitcode for process in processes]
                failures = [file.read_text() for file in sorted(Path(folder).glob("*.error"))]
                assert statuses == [None] * len(processes), "\n".join([str(statuses), *failures])
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the ranks did not finish in {seconds} s")
                time.sleep(0.1)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
        return [torch.load(file, weights_only=False) for file in results]


def launch(size, *command, seconds=420):
    """Runs a command as torchrun would on `size` machines with one GPU each. Returns the runs."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_RUN_ID": "test"}

    def start(rank):
        variables = os.environ | shared | _environment(rank, size, "cuda")
        return subprocess.run(
            command, env=variables, capture_output=True, text=True, timeout=seconds
        )

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(start, range(size)))


def _environment(rank, size, device):
    cards = torch.cuda.device_count() if device == "cuda" else size
    variables = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % cards}
    if cards < size:
        # NCCL refuses two ranks on one card of one host, so each claims a host of its own.
        variables |= {
            "NCCL_HOSTID": f"rank{rank}",
            "NCCL_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": 1,
            "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": 1,
        }
    return {name: str(value) for name, value in variables.items()}


def _main(rank, function, args, size, device, fake, codegen, folder):
    try:
        runner.always_verify = True
        torch.set_num_threads(1)
        torch._inductor.config.compile_threads = 1
        torch._inductor.config.triton.autotune_pointwise = False
        torch._dynamo.config.recompile_limit = 64
        warnings.filterwarnings("ignore", "fp8inductor: on a CPU")
        _join(rank, size, device, fake, folder)
        torch.manual_seed(0)
        interpreted = monkeypatches.stop_before_codegen(lambda module, _: module.recompile())
        with contextlib.nullcontext() if codegen else interpreted:
            result = function(device, *args)
        torch.save(result, f"{folder}/{rank}.partial")
        os.rename(f"{folder}/{rank}.partial", f"{folder}/{rank}.result")
    except BaseException:
        Path(folder, f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    # A barrier is not enough: between hosts, NCCL sends from a thread, after the kernel has ended.
    multiprocessing.parent_process().join()
    os._exit(0)


def _join(rank, size, device, fake, folder):
    if fake:
        distributed.join_fake_process_group(rank, size)
        return
    os.environ.update(_environment(rank, size, device))
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)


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
