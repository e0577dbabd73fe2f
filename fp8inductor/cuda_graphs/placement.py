"""Spares a replay its large copies, if its tensors lie where they lay in an earlier call.

In a steady loop, torch's allocator hands out the same large blocks in each step. So a call is
recorded again for each set of addresses that returns. This holds on to no memory.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from .recording import Recording

_MIN_BYTES = 32 << 20
"""Copying less takes about as long as a launch."""
_MAX_PLACEMENTS = 4
_CALLS_PER_CAPTURE = 256
"""Bounds the time spent on captures if addresses return only by chance."""


class Placements:
    """The recordings of one call: `anywhere`, which copies, and those for fixed addresses."""

    def __init__(self, anywhere: Recording) -> None:
        self.anywhere = anywhere
        large = anywhere.large if sum(anywhere.large.values()) >= _MIN_BYTES else {}
        self._large = [*large]
        self._placed: dict[Any, Recording] = {}
        """The least recently used comes first."""
        self._missed = deque[Any](maxlen=_MAX_PLACEMENTS)
        self._credit = _MAX_PLACEMENTS * _CALLS_PER_CAPTURE
        self._misses = 0

    @property
    def keeps_copying(self) -> bool:
        """Whether the large tensors have lain elsewhere in each of many calls."""
        return self._misses > 4 * _MAX_PLACEMENTS

    def choose(
        self, values: Sequence[Any], capture: Callable[[Recording, Sequence[Any]], Recording | None]
    ) -> Recording:
        if not self._large:
            return self.anywhere
        key = tuple([values[at].data_ptr() for at in self._large])
        self._credit = min(self._credit + 1, _MAX_PLACEMENTS * _CALLS_PER_CAPTURE)
        found = self._placed.pop(key, None)
        if found is None and key in self._missed and self._credit >= _CALLS_PER_CAPTURE:
            self._credit -= _CALLS_PER_CAPTURE
            found = capture(self.anywhere, values)
        self._misses = 0 if found else self._misses + 1
        if found is None:
            self._missed.append(key)
            return self.anywhere
        self._placed[key] = found
        if len(self._placed) > _MAX_PLACEMENTS:
            del self._placed[next(iter(self._placed))]
        return found
