"""Print warnings and progress to stderr while a command runs."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

_LIBRARIES = ("torch", "torchao")


@contextlib.contextmanager
def suppress_torch_warnings() -> Iterator[None]:
    """Hide torch's tracing warnings, which the user cannot act on, unless TORCH_LOGS is set."""
    if os.environ.get("TORCH_LOGS"):
        yield
        return
    known = [name for name in logging.root.manager.loggerDict if name.startswith("torch.")]
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.filterwarnings("ignore", module=r"(torch|torchao|triton)(\.|$)")
        warnings.filterwarnings("ignore", "fp8inductor: on a CPU")  # the commands have a note
        show = warnings.showwarning

        def show_ours_in_one_line(message: Any, *args: Any, **kwargs: Any) -> None:
            if str(message).startswith("fp8inductor: "):
                print(str(message).replace(": ", ": warning: ", 1), file=sys.stderr)
            else:
                show(message, *args, **kwargs)

        warnings.showwarning = show_ours_in_one_line
        for logger in map(logging.getLogger, (*_LIBRARIES, *known)):
            if logger.name in _LIBRARIES or logger.level == logging.WARNING:
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.ERROR)
        yield


def announce(stage: str) -> None:
    """Print a line of progress. A spinner's thread would disturb the steps that are timed."""
    print(f"fp8inductor: {stage}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def spinner(first: str) -> Iterator[Callable[[str], None]]:
    with Console(stderr=True).status(first) as status:
        yield lambda stage: status.update(Text(stage))
