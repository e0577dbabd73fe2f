"""Times an output head and its loss alone, forward and backward, and measures their peak memory.

python -m bench.blocks.head --out head.json
"""

import argparse
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8inductor.inspection import measure

from ..common import processes

Loss = Callable[[Tensor, Tensor], Tensor]
Row = dict[str, Any]


class Case(NamedTuple):
    tokens: int
    width: int
    classes: int
    ignored: float
    """The share of the labels that is ignored."""


class HeadAndLoss(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.lm_head = nn.Linear(case.width, case.classes, bias=False)

    def forward(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.lm_head(hidden).float(), labels)


def _ours(head: str) -> Callable[[HeadAndLoss], Loss]:
    return lambda model: torch.compile(model, backend="fp8", options={"head": head})


def _liger(model: HeadAndLoss) -> Loss:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss()
    return lambda hidden, labels: loss(model.lm_head.weight, hidden, labels)


def _trl(model: HeadAndLoss) -> Loss:
    """Do what TRL's fused head does, without the entropy and the accuracy that SFT adds."""
    from trl.kernels import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE

    def loss(hidden: Tensor, labels: Tensor) -> Tensor:
        counts = labels != -100
        operands = (hidden[counts], model.lm_head.weight, None, labels[counts])
        settings = (1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("log_probs",))
        return -ChunkedLogProbFunction.apply(*operands, *settings)[0].mean()

    return loss


CONTENDERS: dict[str, Callable[[HeadAndLoss], Loss]] = {
    "bf16": torch.compile,
    "fp8": _ours("high"),
    "fp8+head=backward": _ours("backward"),
    "fp8+head=all": _ours("all"),
    "liger": _liger,
    "trl": _trl,
}


def _peak_gib(step: measure.Step) -> float | None:
    """Return the peak beyond the operands, which includes their gradients."""
    if measure.device() != "cuda":
        return None
    before = measure.allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def run_case(case: Case, names: list[str], rounds: int) -> dict[str, Row]:
    """Return a row for each contender. One that fails, or is not installed, has only `error`."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device(measure.device()):
        model = HeadAndLoss(case).bfloat16()
        hidden = torch.randn(case.tokens, case.width, dtype=torch.bfloat16, requires_grad=True)
        labels = torch.randint(case.classes, (case.tokens,))
    labels[: round(case.ignored * case.tokens)] = -100

    def step_of(loss: Loss) -> measure.Step:
        # Scaled, as under gradient accumulation: Liger skips a pass if the gradient is exactly 1.
        return lambda: torch.autograd.grad(loss(hidden, labels) / 4, [hidden, *model.parameters()])

    steps, rows = {}, dict[str, Row]()
    for name in names:
        try:
            step = step_of(loss := CONTENDERS[name](model))
            step()
            rows[name] = {"loss": loss(hidden, labels).item(), "peak_gib": _peak_gib(step)}
            steps[name] = step
        except Exception as error:
            rows[name] = {"error": processes.describe(error)}
    for name, ms in measure.interleaved_ms(steps, rounds, repeats=3).items():
        rows[name]["ms"] = ms
    return rows


def print_rows(case: Case, rows: dict[str, Row]) -> None:
    title = "{}x{}x{}, {:.0%} ignored".format(*case)
    print(f"\n{title:<34}{'ms':>9}{'peak GiB':>10}{'loss':>9}")
    for name, row in rows.items():
        if "error" in row:
            print(f"{name:<34}{row['error']}")
            continue
        peak = "-" if row["peak_gib"] is None else f"{row['peak_gib']:.2f}"
        print(f"{name:<34}{row['ms']:>9.2f}{peak:>10}{row['loss']:>9.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[16384])
    parser.add_argument("--widths", nargs="+", type=int, default=[2048])
    parser.add_argument("--classes", nargs="+", type=int, default=[128256, 248320])
    parser.add_argument("--ignored", nargs="+", type=float, default=[0, 0.5])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    report, errors = processes.machine() | {"cases": []}, dict[str, str]()
    for sizes in itertools.product(args.tokens, args.widths, args.classes, args.ignored):
        rows = run_case(case := Case(*sizes), args.contenders, args.rounds)
        report["cases"].append({**case._asdict(), "contenders": rows})
        errors |= {name: row["error"] for name, row in rows.items() if "error" in row}
        args.out.write_text(json.dumps(report))
        print_rows(case, rows)
    processes.exit_if_any(errors)


if __name__ == "__main__":
    main()
