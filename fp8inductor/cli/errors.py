"""A command's outcome, and the usage errors that are reported in one line."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple


class Outcome(NamedTuple):
    output: str
    failure: str = ""


class UsageError(Exception):
    """The command's arguments are invalid. An error in the model's own code is not one."""


@contextlib.contextmanager
def file_access(action: str) -> Iterator[None]:
    """Re-raise an OSError as the usage error "cannot `action`", with the reason."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot {action}: {error.strerror}") from None


@contextlib.contextmanager
def as_usage_error(kind: type[Exception], prefix: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise UsageError(prefix + first_line(error)) from None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].removeprefix("fp8inductor: ")
