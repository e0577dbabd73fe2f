"""Trains one model in bf16 and under each recipe, never on the same text twice.

The runs share the GPU, so that they compile side by side. Their speeds therefore do not compare.
"""

import argparse
import functools
import hashlib
import json
import sysconfig
from collections.abc import Mapping
from pathlib import Path

import matplotlib
import torch
from matplotlib.figure import Figure

import fp8inductor
from fp8inductor.inspection import measure

from . import processes
from .train import SETUPS, Outcome, Setup, train

# The GPU's model has 103M parameters. With a context of 512 its loss has one sudden drop, where
# the runs part. The short context avoids that.
_SETUPS = {
    "cuda": Setup(8, 1024, 2816, 8, 64, 256, steps=1000, learning_rate=4e-4, held_out_batches=64),
    "cpu": SETUPS["cpu"]._replace(steps=1000, held_out_batches=64),
}
_RUNS = ("bf16", "rowwise", "blockwise", "tensorwise", "bf16:1", "bf16:2")
_SMOOTHING = 20
_GIB = 9
_DAY = 24 * 3600


def installed_source(size: int) -> bytes:
    """Distinct Python files of this environment, shuffled, up to `size` bytes."""
    roots = {sysconfig.get_path(name) for name in ("stdlib", "purelib")}
    texts = {file.read_bytes() for root in roots for file in Path(root).rglob("*.py")}
    return b"".join(sorted(texts, key=lambda text: hashlib.sha256(text).digest()))[:size]


def run(data: bytes, setup: Setup, name: str) -> Outcome:
    processes.compile_serially()
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(measure.device())
    recipe, _, seed = name.partition(":")
    options = None if recipe == "bf16" else {"recipe": recipe, "policy": "always", "strict": True}
    with fp8inductor.capture() as reports:
        outcome = train(name, text, setup, options, int(seed or 0))
    if options and [x.name for x in reports[0].sites if not x.converted] != ["lm_head"]:
        raise RuntimeError(f"not every block linear was converted:\n{reports[0]}")
    return outcome


def draw(outcomes: Mapping[str, Outcome], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    loss, gap = figure.subplots(1, 2)
    curves = {
        name: torch.tensor(outcome.curve).unfold(0, _SMOOTHING, 1).mean(1)
        for name, outcome in outcomes.items()
    }
    first = next(iter(curves))
    for name, curve in curves.items():
        steps = range(_SMOOTHING, _SMOOTHING + len(curve))
        loss.plot(steps, curve, label=name)
        gap.plot(steps, 100 * (curve / curves[first] - 1))
    loss.set(xlabel="step", ylabel=f"training loss, mean of {_SMOOTHING} steps")
    gap.set(xlabel="step", ylabel=f"% above {first}")
    loss.legend()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=_RUNS, help="bf16 or a recipe, then :SEED")
    parser.add_argument("--text", type=Path, help="default: this environment's Python source")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--context", type=int, help="a batch keeps its number of tokens")
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--out", type=Path, required=True, help="a folder for results and curves")
    args = parser.parse_args()
    if args.steps < _SMOOTHING:
        parser.error(f"--steps must be at least {_SMOOTHING}")
    setup = _SETUPS[measure.device()]._replace(steps=args.steps)
    context, tokens = args.context or setup.context, setup.batch * setup.context
    if not 0 < context <= tokens:
        parser.error(f"--context must be from 1 to {tokens}")
    rate = args.learning_rate or setup.learning_rate
    setup = setup._replace(context=context, batch=tokens // context, learning_rate=rate)
    needed = (setup.steps + 1) * setup.batch * setup.context * 10 // 9  # a tenth is held out
    data = args.text.read_bytes() if args.text else installed_source(needed)
    if len(data) < needed:
        parser.error(f"the text has {len(data):,} bytes, and not repeating it takes {needed:,}")
    args.out.mkdir(parents=True, exist_ok=True)
    done: dict[str, Outcome] = {}
    errors = {}
    for name, outcome, error in processes.run(
        functools.partial(run, data, setup), args.runs, gib=lambda _: _GIB, patience=_DAY
    ):
        if error:
            errors[name] = error
            continue
        done[name] = outcome
        done = {key: done[key] for key in args.runs if key in done}
        runs = {key: x._asdict() for key, x in done.items()}
        results = {"device": processes.machine()["card"], "setup": setup._asdict(), "runs": runs}
        (args.out / "convergence.json").write_text(json.dumps(results))
        draw(done, args.out / "convergence.svg")
    losses = {name: outcome.held_out_loss for name, outcome in done.items()}
    for name, loss in losses.items():
        print(f"{name:<12} held-out loss {loss:.4f} {loss / next(iter(losses.values())) - 1:+.2%}")
    processes.exit_if_any(errors)


if __name__ == "__main__":
    main()
