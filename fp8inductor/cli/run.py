"""`fp8inductor run`: run a script in this process, so that signals and its exit status are its own.

Nothing here imports torch: the script may have to set variables first.
"""

import argparse
import importlib.util
import multiprocessing
import os
import runpy
import sys
import tempfile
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
        importlib.util.find_spec(target.partition(".")[0]) if args.module else Path(target).exists()
    ):
        raise UsageError(f"cannot find the {'module' if args.module else 'script'} {target}")
    options, strict = _check_in_child(args)
    sys.argv = list(args.script)
    with tempfile.TemporaryDirectory(prefix="fp8inductor-run-") as folder:
        bootstrap.export_settings(options, Path(folder))
        bootstrap.activate()
        try:
            if args.module:
                runpy.run_module(target, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(target, run_name="__main__")
        except SystemExit as ending:
            if ending.code not in (None, 0):
                raise
        finally:
            has_run = _summarize(len(os.listdir(folder)), strict)
    return int(strict and not has_run)


def _check_in_child(args: argparse.Namespace) -> tuple[dict[str, Any], bool]:
    """Return the options, and `strict`. Checking them imports torch, so another process does."""
    if not (args.options or args.config or any(x.startswith("FP8INDUCTOR_") for x in os.environ)):
        return {}, False
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_check, args).result()


def _check(args: argparse.Namespace) -> tuple[dict[str, Any], bool]:
    from . import commands

    return commands.check_options(args)


def _summarize(processes: int, strict: bool) -> bool:
    """Print the summary on the first rank, and return whether any process ran a graph in FP8."""
    lines = bootstrap.summary()
    if not processes:
        lines = [_NOTHING_RAN]
    elif not lines:
        lines = [f"FP8 ran in {processes} process{'es' * (processes > 1)}"]
    if os.environ.get("RANK", "0") == "0" or (strict and not processes):
        print(*(f"fp8inductor: {line}" for line in lines), sep="\n", file=sys.stderr)
    return bool(processes)
