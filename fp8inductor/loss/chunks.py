"""Splits the tokens into chunks, and leaves out those whose label is ignored."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.program import aligned, block_count
from .settings import Settings

ROWS = 2048
"""The tokens of a chunk. In a batch of over `MAX_ROUNDINGS` such chunks, it has twice as many.

Each chunk reads and writes the weight's whole gradient, which a shorter GEMM cannot hide. Chunks
of other sizes leave part of the GPU idle in the GEMM of the hidden states' gradient.
"""
MAX_ROUNDINGS = 4
"""A bf16 weight's gradient is accumulated in bf16 over so many chunks, and over more in fp32."""
_TILE = 128
_FP8_SIZES = 8
"""The cast kernels are compiled for each number of rows, so chunks come in so many sizes."""


class Chunks:
    """Iterates over tensors of token indices. The index ``len(labels)`` pads a chunk."""

    def __init__(self, settings: Settings, labels: Tensor) -> None:
        tokens = len(labels)
        limit = ROWS if tokens <= MAX_ROUNDINGS * ROWS else 2 * ROWS
        coarse = max(limit // _FP8_SIZES, 16)
        self._multiple = coarse if settings.formats else min(coarse, _TILE)
        self._rows = int(aligned(min(tokens, limit), self._multiple))
        self.most = int(block_count(tokens, self._rows))
        """The number of chunks if no label is ignored."""
        # The shapes in a CUDA graph cannot depend on the labels.
        if settings.extras or (labels.is_cuda and torch.cuda.is_current_stream_capturing()):
            self._count: Callable[[], int] = lambda: tokens
            order = torch.arange(tokens, device=labels.device)
        else:
            ignored = labels == settings.ignore_index
            self._count = _start_reading(tokens - ignored.sum())
            order = ignored.to(torch.int32).argsort(stable=True)
        self._order = F.pad(order, (0, self._rows), value=tokens)

    def __iter__(self) -> Iterator[Tensor]:
        """Yield at least one chunk. The first of several runs while the host waits for the count.

        A chunk may end in ignored tokens.
        """
        start = 0 if self.most == 1 else self._rows
        if start:
            yield self._order[:start]
        end = int(aligned(max(self._count(), 1), self._multiple))
        for at in range(start, end, self._rows):
            yield self._order[at : min(at + self._rows, end)]


def _start_reading(number: Tensor) -> Callable[[], int]:
    """Return a function that waits for the number, but not for the work that was queued since."""
    if not number.is_cuda:
        return lambda: int(number)
    on_host = number.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(number.device).record_event()

    def read() -> int:
        copied.synchronize()
        return int(on_host)

    return read
