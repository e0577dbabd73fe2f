"""The entry point: reserve stdout for the result, and report usage errors in one line."""

import contextlib
import gc
import os
import shutil
import sys
from collections.abc import Iterator

from . import arguments
from .errors import UsageError


def main(argv: list[str] | None = None) -> int:
    try:
        args = arguments.parse(argv)
        if args.command == "run":
            from . import run

            return run.run(args)
        args.width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        # The profiler logs each start and stop, and reads this when torch is imported.
        os.environ.setdefault("KINETO_LOG_LEVEL", "5")
        with _stdout_to_stderr(), contextlib.ExitStack() as stack:
            # Imports and tracing make millions of lasting objects, which the GC scans for seconds.
            stack.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(100_000)
            from . import commands

            outcome = commands.run(args)
    except UsageError as error:
        print(f"fp8inductor: error: {error}", file=sys.stderr)
        return 2
    try:
        if outcome.output:
            print(outcome.output, flush=True)
    except BrokenPipeError:  # as under `| head`. Python would flush again, and complain, at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if outcome.failure:
        print(f"fp8inductor: {outcome.failure}", file=sys.stderr)
    return int(bool(outcome.failure))


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirect whatever the model prints, from Python or from C."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
