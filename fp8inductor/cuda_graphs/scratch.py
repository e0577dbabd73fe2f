"""What all CUDA graphs of a device share: a memory pool, and the table of their copies.

Nothing in the pool outlives a replay, so graphs may be replayed in any order.
"""

import contextlib
import gc
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat import cuda

MAX_COPIES = 2048
"""Their rows of the table take 48 KiB. CUDA uploads up to 64 KiB without waiting for the GPU."""


class Scratch:
    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.RLock()
        self.table = torch.zeros(MAX_COPIES, 3, dtype=torch.int64, device=device)
        self.pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self.copy(range(1))  # a capture cannot compile
        with self.capturing(()) as self._first:  # a pool ends with its last graph
            self.copy(range(1))

    def copy(self, rows: range) -> None:
        from ..kernels import table_copy

        table_copy.run(self.table, rows)

    def upload(self, rows: Tensor) -> None:
        self.table[: len(rows)].copy_(rows, non_blocking=True)

    @contextlib.contextmanager
    def capturing(self, generators: Sequence[torch.Generator]) -> Iterator[Any]:
        """Unlike ``torch.cuda.graph``, this neither waits for the GPU nor empties its cache."""
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        for generator in generators:
            graph.register_generator_state(generator)
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # freeing another CUDA graph would end the capture
                gc.disable()
                stack.callback(gc.enable)
            # Starting a capture resets the tensors from which replays read their random seeds.
            self._stream.wait_stream(main)
            stack.callback(main.wait_stream, self._stream)
            stack.enter_context(torch.cuda.stream(self._stream))
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            stack.callback(cuda.end_capture, graph, self.pool, generators)
            yield graph


_by_device: weakref.WeakValueDictionary[torch.device, Scratch] = weakref.WeakValueDictionary()


def pool_bytes() -> int:
    """Return what the pools reserve. torch does not count it as allocated."""
    pools = {x.pool for x in _by_device.values()}
    segments = torch.cuda.memory_snapshot() if pools else ()
    return sum(x["total_size"] for x in segments if x["segment_pool_id"] in pools)


def of(device: torch.device) -> Scratch:
    return _by_device.get(device) or _by_device.setdefault(device, Scratch(device))
