"""What the backend tells its user: the ``TORCH_LOGS=fp8inductor`` log, and warnings."""

import logging
import sys
import warnings
import weakref
from collections.abc import Hashable

import torch.distributed as dist

log = logging.getLogger("fp8inductor")
if log.level == logging.NOTSET:  # a trainer's logging.basicConfig(level=INFO) does not ask for it
    log.setLevel(logging.WARNING)
if log.handlers:  # TORCH_LOGS added one, and the root logger's would print each line again
    log.propagate = False

_warned: set[str] = set()

converted_by_auto = weakref.WeakKeyDictionary[object, set[Hashable]]()
"""For each module or compiled function, the sites that policy "auto" has converted in it."""


class Fp8DidNotRunError(RuntimeError):
    """Raised instead of a warning under ``strict``."""


def should_log(level: int) -> bool:
    """Return whether to log at this level. All ranks plan the same, so only rank 0 logs."""
    distributed = dist.is_available() and dist.is_initialized()
    return log.isEnabledFor(level) and not (distributed and dist.get_rank())


def warn_once(message: str) -> None:
    # Python's once-per-location filter does not help: each compile resets it (pytorch#128430).
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"fp8inductor: {message}", stacklevel=2)


def say_once(message: str) -> None:
    """Write a line that is no warning to rank 0's stderr."""
    if message not in _warned and should_log(logging.WARNING):
        _warned.add(message)
        print(f"fp8inductor: {message}", file=sys.stderr, flush=True)


def fp8_did_not_run(message: str, *, strict: bool) -> None:
    if strict:
        raise Fp8DidNotRunError(f"fp8inductor: {message} (an error because strict=True)")
    warn_once(message)


def forget_warnings() -> None:
    _warned.clear()
    converted_by_auto.clear()
