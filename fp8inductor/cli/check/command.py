"""Run the checks that this machine supports, each under a timeout, and report them."""

import argparse
import faulthandler
import os
import platform
import traceback
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import NamedTuple

import torch
import torch.distributed as dist

from ...core import devices, options
from ...core.recipes import RECIPES
from ...inspection import measure
from ...reporting import tables
from .. import messages
from ..errors import Outcome, UsageError, first_line
from . import cluster, compare, machine

_GATHER_RECIPES = ("rowwise", "tensorwise")  # other recipes gather in these formats
_CPU_NOTE = "note: torch finds no GPU, so FP8 was emulated, and no GPU kernel was checked"
_PACKAGES = ("fp8inductor", "torch", "triton")
_STDERR = 2

Trial = Callable[[str, torch.device], str]


class Row(NamedTuple):
    check: str
    recipe: str
    result: str
    detail: str


def run(args: argparse.Namespace) -> Outcome:
    device = _device()
    heading = _describe(device)
    if problem := devices.why_no_fp8(device):
        return Outcome(heading, f"check failed: {problem}")
    if _is_rank_zero():
        messages.announce(heading)  # a time-out leaves no report
    rows = list(_rows(device, args.timeout))
    failed = [row for row in rows if row.result == "FAILED"]
    if not (failed or _is_rank_zero()):
        return Outcome("")
    grid = tables.Grid(list(Row._fields), list(map(list, rows)))
    notes = [_CPU_NOTE] * (device.type == "cpu")
    causes = "; ".join(f"{row.check}, {row.recipe}: {row.detail}" for row in failed)
    text = tables.as_text([heading, "", grid, *notes], args.width)
    return Outcome(text, causes and f"check failed: {causes}")


def _is_rank_zero() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _device() -> torch.device:
    if measure.device() == "cpu":
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise UsageError(f"each rank needs a GPU of its own, and this machine has {count}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _describe(device: torch.device) -> str:
    facts = ["CPU"]
    if device.type == "cuda":
        capability = "capability {}.{}".format(*torch.cuda.get_device_capability(device))
        facts = [torch.cuda.get_device_name(device), capability, f"CUDA {torch.version.cuda}"]
    if dist.is_torchelastic_launched():
        facts.append(f"rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']}")
    facts += [
        f"{x.name} {x.version}" for name in _PACKAGES for x in metadata.distributions(name=name)
    ]
    return ", ".join(
        [*dict.fromkeys(facts), f"Python {platform.python_version()}", platform.system()]
    )


def _rows(device: torch.device, seconds: int) -> Iterator[Row]:
    target = options.parse({})[0].target
    skip_reasons = {name: devices.why_not(device, target, x) for name, x in RECIPES.items()}
    recipes = [recipe for recipe in _GATHER_RECIPES if not skip_reasons[recipe]]

    def attempt(name: str, trial: Trial, recipe: str) -> Row:
        if _is_rank_zero():
            messages.announce(f"checking {name}, {recipe}")
        # On a timeout, print every thread's stack and exit with 1, even from inside a kernel.
        faulthandler.dump_traceback_later(seconds, exit=True, file=_STDERR)
        try:
            return Row(name, recipe, *_outcome(trial, recipe, device))
        finally:
            faulthandler.cancel_dump_traceback_later()

    rows = [
        Row("accuracy", recipe, "skipped", why)
        if why
        else attempt("accuracy", machine.accuracy, recipe)
        for recipe, why in skip_reasons.items()
    ]
    if why := devices.why_not(device, target, RECIPES["rowwise"], grouped=True):
        rows.append(Row("experts", "rowwise", "skipped", why))
    else:
        rows.append(attempt("experts", machine.experts, "rowwise"))
    if device.type == "cuda":
        rows.append(attempt("speed", machine.speed, recipes[0]))
    yield from rows
    # A rank that has failed leaves at once, and torchrun then stops the others.
    if not dist.is_torchelastic_launched() or any(row.result == "FAILED" for row in rows):
        return
    trials = [
        ("process group", cluster.join, "-"),
        *((name, trial, recipe) for name, trial in cluster.CHECKS.items() for recipe in recipes),
        ("all ranks", cluster.leave, "-"),
    ]
    for trial in trials:
        yield (row := attempt(*trial))
        if row.result == "FAILED":
            return


def _outcome(trial: Trial, recipe: str, device: torch.device) -> tuple[str, str]:
    try:
        torch.compiler.reset()
        torch.manual_seed(0)
        return "ok", trial(recipe, device)
    except compare.MismatchError as error:
        return "FAILED", str(error)
    except Exception as error:
        traceback.print_exc()
        cause = getattr(error, "inner_exception", error)  # torch wraps what a backend raises
        return "FAILED", f"{type(cause).__name__}: {first_line(cause)}"
