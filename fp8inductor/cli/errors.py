"""How a command ends: with its outcome, or with a mistake that is answered in one line."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple


class Outcome(NamedTuple):
    output: str
    failure: str = ""


class UsageError(Exception):
    """The command was given something it cannot use. An error in the model's code is not one."""


@contextlib.contextmanager
def file_access(action: str) -> Iterator[None]:
    """Turns an OSError into "cannot `action`", with the reason."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot {action}: {error.strerror}") from None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].removeprefix("fp8inductor: ")
