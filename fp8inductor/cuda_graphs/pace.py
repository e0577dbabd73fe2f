"""Finds out whether a model's steps wait for the host."""

from collections import deque
from typing import Any

import torch

from . import tally

_WINDOW = 64
"""In calls of a graph. The first so many, which allocate and tune, do not count."""
_CLOSE_SHARE = 1 / 3
_AFTER_A_WAIT = 2
"""After any wait for the GPU, so many calls find it close however long their kernels take."""


class Pace:
    def __init__(self, is_waiting: bool) -> None:
        self.is_waiting = is_waiting
        """Once true it stays so, as the replays remove the evidence."""
        self._calls, self._was_close = 0, deque[bool](maxlen=_WINDOW)
        self._last_start: Any = None
        self._streak = 0

    def is_close(self) -> bool:
        """Return whether the GPU has reached the last graph that asked, ahead of its launches.

        It then runs dry between short kernels, even if it is busy just now.
        """
        is_close = self._last_start is None or self._last_start.query()
        self._last_start = torch.cuda.current_stream().record_event()
        return is_close

    def observe(self) -> None:
        self._calls += 1
        tally.lessons += self._calls <= 2 * _WINDOW
        self._streak = self._streak + 1 if self.is_close() else 0
        self._was_close.append(self._streak > _AFTER_A_WAIT)
        if self._calls >= 2 * _WINDOW and sum(self._was_close) >= _CLOSE_SHARE * _WINDOW:
            self.is_waiting = True
