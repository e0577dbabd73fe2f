"""What reaches stderr while a command runs: our warnings and progress, and little of torch's."""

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
def without_torchs_warnings() -> Iterator[None]:
    """They concern torch's own tracing, and the user cannot act on them. TORCH_LOGS keeps them."""
    if os.environ.get("TORCH_LOGS"):
        yield
        return
    known = [name for name in logging.root.manager.loggerDict if name.startswith("torch.")]
    loggers = map(logging.getLogger, (*_LIBRARIES, *known))
    levels = {x: x.level for x in loggers if x.name in _LIBRARIES or x.level == logging.WARNING}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(torch|torchao|triton)(\.|$)")
        warnings.filterwarnings("ignore", "fp8inductor: on a CPU")  # the commands say it better
        show = warnings.showwarning

        def show_ours_in_one_line(message: Any, *args: Any, **kwargs: Any) -> None:
            if str(message).startswith("fp8inductor: "):
                print(str(message).replace(": ", ": warning: ", 1), file=sys.stderr)
            else:
                show(message, *args, **kwargs)

        warnings.showwarning = show_ours_in_one_line
        try:
            for logger in levels:
                logger.setLevel(logging.ERROR)
            yield
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)


def announce(stage: str) -> None:
    """Progress as lines. A spinner's thread would compete with steps that are being timed."""
    print(f"fp8inductor: {stage}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def spinner(first: str) -> Iterator[Callable[[str], None]]:
    with Console(stderr=True).status(first) as status:
        yield lambda stage: status.update(Text(stage))
