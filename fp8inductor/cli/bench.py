"""The `bench` command: move MODEL to this machine's device, and time its steps."""

import argparse
from collections.abc import Mapping
from typing import Any

import torch

from ..compat.dispatch import tensors_in, tree_map_only
from ..core import options
from ..inspection import measure, steps, timing
from ..inspection.explain import Example
from ..model import roles
from ..model.structure import Structure
from ..passes import runner
from ..reporting import tables
from ..runtime.prepare import prepare
from . import bench_output, messages, models
from .bench_output import CPU_NOTE, Timings
from .errors import Outcome, UsageError, as_usage_error

_ROUNDS = 5


def run(args: argparse.Namespace) -> Outcome:
    bf16 = args.options | steps.ALL_EXCLUDED
    runs = {"bf16": bf16 | {"fast_attention": False}, "fp8": args.options, timing.MASKS_ALONE: bf16}
    with as_usage_error(ValueError):
        for name, texts in args.compare:
            runs[name] = args.options | {key: _parse_value(key, x) for key, x in texts.items()}
        for given in runs.values():
            runner.check(options.parse(given)[1])
    timings = _time(args, runs)
    has_run = any("error" not in row for row in timings.rows.values())
    failure = "" if has_run else "every run was out of memory"
    if args.json:
        return Outcome(bench_output.as_json(timings), failure)
    return Outcome(tables.as_text(bench_output.parts(timings), args.width), failure)


def _time(args: argparse.Namespace, runs: Mapping[str, Mapping[str, Any]]) -> Timings:
    torch.manual_seed(0)
    device = measure.device()
    try:
        example, notes = models.load(args, device)
        steps.check_is_real(example)
        example = _to_device(example, device)
    except torch.OutOfMemoryError:
        raise UsageError(f"{args.model} does not fit on the GPU. Try --layers") from None
    structure = Structure.of(example.model)
    rows = timing.run(example, runs, prepare, _ROUNDS, messages.announce)
    notes += rows["fp8"].get("notes", [])
    return Timings(
        device="cpu" if device == "cpu" else torch.cuda.get_device_name(),
        tokens=_num_tokens(example),
        rows=rows,
        options=options.parse(args.options)[0],
        has_head=any(roles.is_head(structure.finding(x)) for x in structure.modules),
        notes=[*notes, CPU_NOTE] if device == "cpu" else notes,
    )


def _parse_value(option: str, text: str) -> Any:
    default = getattr(options.Options(), option, None)
    if isinstance(default, tuple):
        return text.split(",")
    return text if isinstance(default, str) else options.BOOLEANS.get(text.lower(), text)


def _to_device(example: Example, device: str) -> Example:
    def move(x: torch.Tensor) -> torch.Tensor:
        return x.detach().to(device).requires_grad_(x.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, move, (example.args, example.kwargs))
    return Example(example.model.to(device), args, kwargs)


def _num_tokens(example: Example) -> int | None:
    """Return a step's token count: the first input's size if it holds ids, or else its rows."""
    ids = example.kwargs.get("input_ids", example.kwargs.get("labels"))
    for x in tensors_in([example.args, ids, example.kwargs])[:1]:
        if not x.is_floating_point():
            return x.numel()
        if x.dim() in (2, 3):
            return x.shape[:-1].numel()
    return None
