"""Finds out whether a model's steps wait for the host."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from ..compat import inductor
from ..core.options import Options

_WINDOW = 64
"""In calls of a graph. The first so many, which allocate and tune, do not count."""
_IDLE_SHARE = 1 / 3


class Pace:
    def __init__(self, is_waiting: bool) -> None:
        self.is_waiting = is_waiting
        """Once true it stays so, as the replays remove the evidence."""
        self._calls, self._was_idle = 0, deque[bool](maxlen=_WINDOW)

    @classmethod
    def of(cls, options: Options, patches: Mapping[str, Any]) -> "Pace | None":
        """Return None if nothing is to be replayed, or if Inductor's own CUDA graphs are on."""
        if options.cuda_graphs == "never" or inductor.setting("triton.cudagraphs", patches):
            return None
        return cls(is_waiting=options.cuda_graphs == "always")

    def observe(self) -> None:
        """Call it ahead of a graph's first launch. A busy GPU still has the last graph's work."""
        self._calls += 1
        self._was_idle.append(torch.cuda.current_stream().query())
        if self._calls >= 2 * _WINDOW and sum(self._was_idle) >= _IDLE_SHARE * _WINDOW:
            self.is_waiting = True
