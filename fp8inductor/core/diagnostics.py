"""What the backend tells its user: the ``TORCH_LOGS=fp8inductor`` log, and warnings."""

import logging
import warnings
import weakref
from collections.abc import Hashable

import torch.distributed as dist

log = logging.getLogger("fp8inductor")
if log.level == logging.NOTSET:  # a trainer's logging.basicConfig(level=INFO) does not ask for it
    log.setLevel(logging.WARNING)
if log.handlers:  # TORCH_LOGS added one, and the root logger's would print each line again
    log.propagate = False

_said: set[str] = set()

converted_by_auto = weakref.WeakKeyDictionary[object, set[Hashable]]()
"""For each module or compiled function, the sites that policy "auto" has converted in it."""


class Fp8DidNotRunError(RuntimeError):
    """Takes the place of a warning under ``strict``."""


def logs(level: int) -> bool:
    """Whether to log at this level. All ranks decide alike, so only the first one speaks."""
    distributed = dist.is_available() and dist.is_initialized()
    return log.isEnabledFor(level) and not (distributed and dist.get_rank())


def warn_once(message: str) -> None:
    # Python's own once-per-location filter does not help: dynamo resets it on every compile.
    if message not in _said:
        _said.add(message)
        warnings.warn(f"fp8inductor: {message}", stacklevel=2)


def fp8_did_not_run(message: str, *, strict: bool) -> None:
    if strict:
        raise Fp8DidNotRunError(f"fp8inductor: {message} (an error because strict=True)")
    warn_once(message)


def forget_warnings() -> None:
    _said.clear()
    converted_by_auto.clear()
