"""`fp8inductor run`: run a script in this process, so that signals and its exit status are its own.

Nothing here imports torch: the script may have to set variables first.
"""

import argparse
import atexit
import builtins
import importlib.util
import logging
import multiprocessing
import os
import runpy
import shutil
import sys
import tempfile
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from ..launch import bootstrap
from .errors import UsageError

_NOTHING_RAN = (
    "nothing ran in FP8. The script trained no model whose matmuls could be converted: see the "
    "warnings above, or set TORCH_LOGS=fp8inductor"
)


def run(args: argparse.Namespace) -> int:
    if not args.script:
        raise UsageError("run needs a script, or -m and a module (see fp8inductor run --help)")
    target = args.script[0]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if args.module else str(Path(target).resolve().parent)
    if not (
        importlib.util.find_spec(target.partition(".")[0])
        if args.module
        else Path(target).is_file()
    ):
        raise UsageError(f"cannot find the {'module' if args.module else 'script'} {target}")
    options, strict = _check_in_child(args)
    sys.argv = list(args.script)
    folder = Path(tempfile.mkdtemp(prefix="fp8inductor-run-"))
    bootstrap.export_settings(options, folder)
    bootstrap.activate()
    ending = _Ending(folder, strict)
    atexit.register(ending)  # it runs after the script's threads and handlers
    try:
        _run_as_main(target, args.module)
    except SystemExit as exit:
        if exit.code not in (None, 0):
            raise
    ending.has_succeeded = True
    return 0


def _run_as_main(target: str, is_module: bool) -> None:
    """Run it as Python does. `runpy.run_path` would take ``__main__`` away before a thread or an
    exit handler has pickled its classes.
    """
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if is_module:
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
    else:
        main.__file__ = os.path.abspath(target)
        exec(compile(Path(target).read_bytes(), main.__file__, "exec"), vars(main))


class _Ending:
    """Prints the summary on the first rank, and fails under `strict` if nothing ran in FP8."""

    def __init__(self, folder: Path, strict: bool) -> None:
        self._folder, self._strict, self._process = folder, strict, os.getpid()
        self.has_succeeded = False

    def __call__(self) -> None:
        if os.getpid() != self._process:  # a fork
            return
        processes = len(os.listdir(self._folder))
        shutil.rmtree(self._folder, ignore_errors=True)
        lines = bootstrap.summary() or [f"FP8 ran in {processes} process{'es' * (processes > 1)}"]
        has_failed = self._strict and not processes
        if os.environ.get("RANK", "0") == "0" or has_failed:
            for line in lines if processes else [_NOTHING_RAN]:
                print(f"fp8inductor: {line}", file=sys.stderr, flush=True)
        if has_failed and self.has_succeeded:
            sys.stdout.flush()
            logging.shutdown()
            os._exit(1)  # an exit handler has no other way to set the status


def _check_in_child(args: argparse.Namespace) -> tuple[dict[str, Any], bool]:
    """Return the options, and `strict`. Checking them imports torch, so another process does."""
    if not (args.options or args.config or any(x.startswith("FP8INDUCTOR_") for x in os.environ)):
        return {}, False
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_check, args).result()


def _check(args: argparse.Namespace) -> tuple[dict[str, Any], bool]:
    from . import commands

    return commands.check_options(args)
