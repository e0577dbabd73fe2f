"""The command `bench`: puts MODEL on this machine's device, and has its steps timed."""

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
from ..runtime.prepare import prepare
from . import messages, models, timings
from .errors import UsageError

_ROUNDS = 5


def contenders(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """The backend's options for each row."""
    found = {"bf16": args.options | steps.ALL_EXCLUDED, "fp8": args.options}
    for name, texts in args.compare:
        found[name] = args.options | {key: _value(key, text) for key, text in texts.items()}
    return found


def run(args: argparse.Namespace, contenders: Mapping[str, Mapping[str, Any]]) -> timings.Timings:
    torch.manual_seed(0)
    device = measure.device()
    try:
        example, notes = models.load(args, device)
        steps.check_is_real(example)
        example = _moved(example, device)
    except torch.OutOfMemoryError:
        raise UsageError(f"{args.model} does not fit on the GPU. Try --layers") from None
    structure = Structure.of(example.model)
    return timings.Timings(
        device="cpu" if device == "cpu" else torch.cuda.get_device_name(),
        tokens=_tokens(example),
        rows=timing.run(example, contenders, prepare, _ROUNDS, messages.announce),
        options=options.parse(args.options)[0],
        has_head=any(roles.is_head(structure.finding(x)) for x in structure.modules),
        notes=[*notes, timings.ON_A_CPU] if device == "cpu" else notes,
    )


def _value(option: str, text: str) -> Any:
    default = getattr(options.Options(), option, None)
    if isinstance(default, tuple):
        return text.split(",")
    return text if isinstance(default, str) else options.BOOLEANS.get(text.lower(), text)


def _moved(example: Example, device: str) -> Example:
    def moved(x: torch.Tensor) -> torch.Tensor:
        return x.detach().to(device).requires_grad_(x.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, moved, (example.args, example.kwargs))
    return Example(example.model.to(device), args, kwargs)


def _tokens(example: Example) -> int | None:
    """The size of the first input, if it holds ids, or its rows, if it is a batch of vectors."""
    ids = example.kwargs.get("input_ids", example.kwargs.get("labels"))
    for x in tensors_in([example.args, ids, example.kwargs])[:1]:
        if not x.is_floating_point():
            return x.numel()
        if x.dim() in (2, 3):
            return x.shape[:-1].numel()
    return None
