"""Trains a Llama-style model on the bytes of a text, in bf16 and then in FP8, and compares them."""

import argparse
import logging
import math
import re
import statistics
import sysconfig
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from fp8inductor.core.recipes import RECIPES

from .common.models import ByteLlama


class Setup(NamedTuple):
    layers: int
    dim: int
    hidden: int
    heads: int
    context: int
    batch: int
    steps: int
    learning_rate: float
    held_out_batches: int = 8


SETUPS = {
    "cuda": Setup(4, 2048, 8192, heads=16, context=512, batch=64, steps=200, learning_rate=4e-4),
    "cpu": Setup(2, 128, 384, heads=4, context=64, batch=16, steps=300, learning_rate=3e-3),
}
_UNTIMED_STEPS = 3


class Outcome(NamedTuple):
    train_loss: float
    held_out_loss: float
    tokens_per_second: float
    curve: list[float]


def read_text(path: Path | None) -> bytes:
    if path is not None:
        return path.read_bytes()
    library = Path(sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "dist-packages", "test", "encodings"}
    files = (f for f in library.rglob("*.py") if not skipped & {*f.relative_to(library).parts})
    return b"".join(file.read_bytes() for file in sorted(files))


def batches(text: Tensor, setup: Setup, count: int) -> list[Tensor]:
    """Yield windows in a fixed random order, none twice until all have been seen."""
    windows = text.unfold(0, setup.context + 1, setup.context)
    generator = torch.Generator().manual_seed(0)
    epochs = math.ceil(count * setup.batch / len(windows))
    order = torch.cat([torch.randperm(len(windows), generator=generator) for _ in range(epochs)])
    return list(windows[order[: count * setup.batch]].split(setup.batch))


def train(
    name: str, text: Tensor, setup: Setup, options: dict[str, Any] | None, seed: int = 0
) -> Outcome:
    """Without `options`, in bf16. The seed sets the initial weights."""
    torch.manual_seed(seed)
    with torch.device(text.device):
        model = ByteLlama(setup.layers, setup.dim, setup.hidden, setup.heads, setup.context)
    compiled = torch.compile(model, backend="fp8" if options else "inductor", options=options)
    optimizer = torch.optim.AdamW(
        model.parameters(), setup.learning_rate, betas=(0.9, 0.95), fused=True
    )
    warm_up = max(setup.steps // 5, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: min((i + 1) / warm_up, (setup.steps - i) / (setup.steps - warm_up))
    )

    def loss_on(batch: Tensor) -> Tensor:
        with torch.autocast(text.device.type, torch.bfloat16):
            logits = compiled(batch[:, :-1].long())
            return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten().long())

    split = len(text) * 9 // 10
    losses, start = [], 0.0
    progress = tqdm(batches(text[:split], setup, setup.steps), desc=name, postfix="compiling")
    for step, batch in enumerate(progress, start=1):
        loss = loss_on(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
        if step % 10 == 0 or step in (_UNTIMED_STEPS, setup.steps):
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)  # waits for the GPU
        if step == _UNTIMED_STEPS:
            start = time.perf_counter()
    speed = (
        (setup.steps - _UNTIMED_STEPS) * setup.batch * setup.context / (time.perf_counter() - start)
    )
    # Gradients stay enabled, so that the training graph is reused rather than a new one compiled.
    held_out = [loss_on(x).item() for x in batches(text[split:], setup, setup.held_out_batches)]
    curve = torch.stack(losses).tolist()
    return Outcome(statistics.mean(curve[-20:]), statistics.mean(held_out), speed, curve)


class _SiteLog(logging.Handler):
    """Reads the lines that TORCH_LOGS=fp8inductor would print."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[str, tuple[str, str]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if line := re.match(r"site=(\S+) converted=(\w+) .* reason=(.*)", record.getMessage()):
            self.sites[line[1]] = ("FP8" if line[2] == "yes" else "bf16", line[3])


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/train", description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's standard library")
    parser.add_argument("--recipe", choices=RECIPES, default="rowwise")
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    setup = SETUPS[device]
    if args.steps is not None:
        setup = setup._replace(steps=args.steps)
    if setup.steps <= _UNTIMED_STEPS:
        parser.error(f"--steps must be over {_UNTIMED_STEPS}")
    try:
        data = read_text(args.text)
    except OSError as problem:
        parser.error(f"cannot read {args.text}: {problem.strerror}")
    if len(data) < (needed := 10 * (setup.context + 1)):
        parser.error(f"the text has {len(data)} bytes, and training needs at least {needed}")

    card = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"{setup.layers} layers of width {setup.dim} on {card}, {len(data):,} bytes of text")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
    log, logger = _SiteLog(), logging.getLogger("fp8inductor")
    logger.addHandler(log)
    logger.setLevel(logging.INFO)
    outcomes = {"bf16": train("bf16", text, setup, None)}
    outcomes["FP8"] = train("FP8", text, setup, {"recipe": args.recipe})

    print(f"\nWhat was converted ({args.recipe}):")
    folded = Counter((re.sub(r"\.\d+\.", ".*.", name), *row) for name, row in log.sites.items())
    for (name, precision, reason), count in folded.items():
        print(f"  {name:<20} x{count}  {precision:<5} {reason}")
    print(f"\n{'':<6}{'train loss':>12}{'held-out loss':>15}{'tokens/s':>12}{'speed':>8}")
    for name, (train_loss, held_out, speed, _) in outcomes.items():
        ratio = speed / outcomes["bf16"].tokens_per_second
        print(f"{name:<6}{train_loss:>12.4f}{held_out:>15.4f}{speed:>12,.0f}{ratio:>7.2f}x")


if __name__ == "__main__":
    main()
