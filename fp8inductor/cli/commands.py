"""Run a parsed command."""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..config import config_files
from ..core import devices, options
from ..core.diagnostics import Fp8DidNotRunError
from ..inspection import end_to_end, numerics, stages, steps
from ..inspection.explain import Explanation, FakeRun
from ..inspection.fakes import CannotInspectError
from ..passes import runner
from ..reporting import tables
from ..runtime.prepare import prepare
from . import bench, dump, explain_output, export, messages, models, numerics_output, sharding
from .check import command as check
from .errors import Outcome, UsageError, as_usage_error, file_access, first_line
from .folder import Folder

_NO_FLEX_BACKWARD = "FlexAttention does not support backward on CPU"


def check_options(args: argparse.Namespace) -> tuple[dict[str, Any], bool]:
    """Return the options of the flags and the config file, and whether they are strict."""
    with as_usage_error(ValueError):
        given = _with_config(args.config, args.options) if args.config else args.options
        parsed, patches = options.parse(given)
        runner.check(patches)
    return given, parsed.strict


def run(args: argparse.Namespace) -> Outcome:
    args.options, _ = check_options(args)
    command = {
        "explain": _explain,
        "dump": _dump,
        "numerics": _numerics,
        "bench": bench.run,
        "export": export.run,
        "check": check.run,
    }
    try:
        with messages.suppress_torch_warnings(), torch.set_grad_enabled(not args.inference):
            return command[args.command](args)
    except CannotInspectError as error:
        raise UsageError(first_line(error)) from None
    except Exception as error:
        cause = getattr(error, "inner_exception", error)  # torch wraps what a backend raises
        if isinstance(cause, NotImplementedError) and _NO_FLEX_BACKWARD in str(cause):
            raise UsageError(
                f"{_NO_FLEX_BACKWARD}, and `{args.command}` ran the model there. Use a GPU, a "
                "model that needs no gradients, or `fp8inductor explain`"
            ) from None
        if not isinstance(cause, Fp8DidNotRunError):
            raise
        return Outcome("", first_line(cause))


def _with_config(path: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """Merge a config file's options with the flags. Flags win, but `exclude` lists are joined."""
    with file_access(f"read {path}"):
        loaded, remarks = config_files.read(path)
    for remark in remarks:
        print(f"fp8inductor: warning: {remark}", file=sys.stderr)
    return loaded | flags | {"exclude": loaded.get("exclude", []) + flags.get("exclude", [])}


def _with_default_target(given: dict[str, Any]) -> dict[str, Any]:
    """Default `target` to this machine's GPU, which a trace on the CPU would not see."""
    gpu = torch.device("cuda", 0)
    if options.parse(given)[0].target or not torch.cuda.is_available() or devices.why_no_fp8(gpu):
        return given
    devices.warn_if_unlisted(gpu, None)
    here = devices.planning_target(gpu, None)
    return given | {"target": here and here.name}


@contextlib.contextmanager
def _plan(args: argparse.Namespace) -> Iterator[tuple[FakeRun, Explanation]]:
    given = _with_default_target(args.options)
    with sharding.fake_process_group(args.rank or 0, args.tp):
        example, notes = models.load(args, "meta")
        if args.tp:
            notes += sharding.shard(example.model, args.tp)
        fake_run = FakeRun(example, given)
        if args.prepare:
            report, entries = fake_run.explain_prepared(lambda model: prepare(model, given))
        else:
            report, entries = fake_run.explain()
            if args.checkpointing and report.unreached:
                notes.append("torch.compile leaves checkpointed layers out. Try --prepare")
        target = fake_run.options.target
        if target is None and fake_run.options.policy == "auto":
            notes.append("planned for a CPU, where speed is not weighed. Try --target h100")
        if target and not devices.TARGETS[target].is_measured:
            notes.append(f"the rates of target {target} are estimates from its data sheet")
        report = dataclasses.replace(report, notes=(*report.notes, *notes))
        yield fake_run, Explanation(report, entries)


def _explain(args: argparse.Namespace) -> Outcome:
    with _plan(args) as (fake_run, (report, entries)):
        # The estimate does not model communication.
        has_estimate = fake_run.options.target and (args.tp or 1) == 1
        estimate = fake_run.estimate(entries) if has_estimate else None
    if args.json:
        output = explain_output.as_json(report, estimate)
    else:
        output = tables.as_text(explain_output.parts(report, estimate), args.width)
    if args.min_coverage is not None and report.coverage < args.min_coverage:
        shares = f"{report.coverage:.2%} is below --min-coverage {args.min_coverage:.2%}"
        return Outcome(output, f"FP8's share of matmul FLOPs is too low: {shares}")
    return Outcome(output)


def _dump(args: argparse.Namespace) -> Outcome:
    folder = Folder(args.out)
    with _plan(args) as (fake_run, (report, _)):
        title = args.model + (f", rank {args.rank or 0} of {args.tp}" if args.tp else "")
        files = dump.files(title, report, stages.record(fake_run))
    folder.write(files)
    return Outcome(f"wrote {len(files)} files: open {args.out / dump.PAGE}")


def _numerics(args: argparse.Namespace) -> Outcome:
    torch.manual_seed(0)
    example, notes = models.load(args, "cpu", weights=True)
    steps.check_is_real(example)
    with messages.spinner("planning") as progress:
        try:
            comparison = end_to_end.compare(example, args.options, prepare, progress)
        except end_to_end.CannotCompileError as error:
            comparison = None
            notes.append(
                f"the whole model failed to compile, so is not compared ({first_line(error)})"
            )
        found = numerics.analyse(example, args.options, progress)
    found.notes.extend(notes)
    if args.json:
        return Outcome(numerics_output.as_json(comparison, found))
    return Outcome(tables.as_text(numerics_output.parts(comparison, found, args.all), args.width))
