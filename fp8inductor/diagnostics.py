"""What the backend tells its user: the ``TORCH_LOGS=fp8inductor`` log, and warnings."""

import logging
import warnings

log = logging.getLogger("fp8inductor")

_said: set[str] = set()


def warn_once(message: str) -> None:
    # Python's own once-per-location filter does not help: dynamo resets it on every compile.
    if message not in _said:
        _said.add(message)
        warnings.warn(f"fp8inductor: {message}", stacklevel=2)


def fp8_did_not_run(message: str, *, strict: bool) -> None:
    if strict:
        raise RuntimeError(f"fp8inductor: {message} (an error because strict=True)")
    warn_once(message)


def forget_warnings() -> None:
    _said.clear()
