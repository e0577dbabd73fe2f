"""Finds out whether a model's steps wait for the host."""

from collections import deque

import torch

_WINDOW = 64
"""In calls of a graph. The first so many, which allocate and tune, do not count."""
_IDLE_SHARE = 1 / 3


class Pace:
    def __init__(self, is_waiting: bool) -> None:
        self.is_waiting = is_waiting
        """Once true it stays so, as the replays remove the evidence."""
        self._calls, self._was_idle = 0, deque[bool](maxlen=_WINDOW)

    def observe(self) -> None:
        """Call it ahead of a graph's first launch. A busy GPU still has the last graph's work."""
        self._calls += 1
        self._was_idle.append(torch.cuda.current_stream().query())
        if self._calls >= 2 * _WINDOW and sum(self._was_idle) >= _IDLE_SHARE * _WINDOW:
            self.is_waiting = True
