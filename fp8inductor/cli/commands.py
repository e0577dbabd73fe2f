"""What each command does."""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.text import Text

from ..core import devices, options
from ..core.diagnostics import Fp8DidNotRunError
from ..inspection import numerics, stages
from ..inspection.explain import FakeRun
from ..inspection.fakes import CannotInspectError
from ..integrations import config_files
from ..passes import runner
from ..reporting import tables
from ..reporting.records import Report
from . import dump, export, models, ranking, sharding
from .errors import UsageError, file_access, first_line
from .folder import Folder


class Outcome(NamedTuple):
    output: str
    failure: str = ""


def run(args: argparse.Namespace) -> Outcome:
    try:
        if args.config:
            args.options = _with_config(args.config, args.options)
        settings, patches = options.parse(args.options)
        runner.check(patches)
    except ValueError as error:
        raise UsageError(first_line(error)) from None
    # Models are traced on the CPU, so a GPU that is here is planned for by name.
    gpu = torch.device("cuda", 0)
    if settings.target is None and torch.cuda.is_available() and not devices.why_no_fp8(gpu):
        here = devices.planning_target(gpu, None)
        args.options["target"] = here and here.name
    commands = {"explain": _explain, "dump": _dump, "numerics": _numerics, "export": _export}
    try:
        return commands[args.command](args)
    except CannotInspectError as error:
        raise UsageError(first_line(error)) from None
    except Fp8DidNotRunError as error:
        return Outcome("", first_line(error))


def _with_config(path: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """Flags win, except that `--exclude` cannot switch on what the file switches off."""
    with file_access(f"read {path}"):
        loaded, remarks = config_files.read(path)
    for remark in remarks:
        print(f"fp8inductor: warning: {remark}", file=sys.stderr)
    return loaded | flags | {"exclude": loaded.get("exclude", []) + flags.get("exclude", [])}


@contextlib.contextmanager
def _explained(args: argparse.Namespace) -> Iterator[tuple[FakeRun, Report]]:
    with sharding.as_one_rank(args.rank or 0, args.tp):
        example, notes = models.load(args, weights=False)
        if args.tp:
            notes += sharding.shard(example.model, args.tp)
        fake_run = FakeRun(example, args.options)
        report = fake_run.explain().report
        if fake_run.options.target is None and fake_run.options.policy == "auto":
            notes.append("planned for a CPU, where speed is not weighed. Try --target h100")
        yield fake_run, dataclasses.replace(report, notes=(*report.notes, *notes))


def _explain(args: argparse.Namespace) -> Outcome:
    with _explained(args) as (_, report):
        output = report.to_json() if args.json else str(report)
    if args.min_coverage is not None and report.coverage < args.min_coverage:
        shares = f"{report.coverage:.2%} is below --min-coverage {args.min_coverage:.2%}"
        return Outcome(output, f"FP8's share of matmul FLOPs is too low: {shares}")
    return Outcome(output)


def _dump(args: argparse.Namespace) -> Outcome:
    folder = Folder(args.out)
    with _explained(args) as (fake_run, report):
        title = args.model + (f", rank {args.rank or 0} of {args.tp}" if args.tp else "")
        files = dump.files(title, report, stages.record(fake_run))
    folder.write(files)
    return Outcome(f"wrote {len(files)} files: open {args.out / dump.PAGE}")


def _export(args: argparse.Namespace) -> Outcome:
    return Outcome(export.run(args))


def _numerics(args: argparse.Namespace) -> Outcome:
    torch.manual_seed(0)
    example, notes = models.load(args, weights=True)
    with Console(stderr=True).status("planning") as status:
        found = numerics.analyse(example, args.options, lambda step: status.update(Text(step)))
    found.notes.extend(notes)
    return Outcome(ranking.as_json(found) if args.json else tables.as_text(ranking.parts(found)))
