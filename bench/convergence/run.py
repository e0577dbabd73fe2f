"""Measures how much held-out loss FP8 costs a Llama that is trained from scratch.

Runs that the folder already holds are skipped.

python -m bench.convergence --out DIR
"""

import argparse
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from ..common import processes
from . import data, summary, training
from .training import ARMS, BASE, TINY, Setup

_DAY = 24 * 3600


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--steps", type=int)
    parser.add_argument(
        "--source",
        nargs="+",
        type=Path,
        default=data.installed_source(),
        help="folders of Python files; default: this environment's",
    )
    parser.add_argument("--tiny", action="store_true", help="shrink the model, to try it on a CPU")
    parser.add_argument("--out", type=Path, required=True, help="a folder")
    return parser


def _check(report: dict[str, Any], settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if report.setdefault(name, value) != value:
            raise ValueError(f"the folder was made with {name}={report[name]}, not {value}")


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    setup = TINY if args.tiny else Setup()
    setup = setup if args.steps is None else setup._replace(steps=args.steps)
    if setup.steps < setup.evaluations:
        parser.error(f"--steps must be at least {setup.evaluations}")
    file, errors = args.out / "convergence.json", {}
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        report = json.loads(file.read_text()) if file.exists() else {}
        _check(report, setup._asdict())
        runs = report.setdefault("runs", {})
        if arms := [x for x in dict.fromkeys(args.arms) if x not in runs]:
            if not args.tiny and processes.machine()["card"] == "cpu":
                raise ValueError("this benchmark needs a CUDA GPU, except with --tiny")
            tokens = data.tokenize(args.source, setup.vocabulary, setup.tokens)
            _check(report, {"text": hashlib.sha256(tokens.numpy().tobytes()).hexdigest()})
    except (OSError, ValueError) as problem:
        parser.error(str(problem))
    if arms:
        train = functools.partial(training.train, setup, tokens)
        for arm, run, error in processes.run(train, arms, at_once=1, patience=_DAY):
            if error:
                errors[arm] = error
                continue
            runs[arm] = run | processes.machine()
            partial = file.with_suffix(".partial")
            partial.write_text(json.dumps(report))
            partial.replace(file)
    print(summary.as_text(runs), flush=True)
    if BASE in runs:
        (args.out / "convergence.svg").write_text(summary.draw(runs))
    processes.exit_if_any(errors)
