"""Measures how much loss FP8 costs, and how much speed is left at equal loss.

Each seed trains a trunk in bf16. Every arm then branches from it, on the same batches. Runs that
the folder already holds are skipped. Training may share the GPU, but timing needs it alone.

python -m bench.convergence --out DIR
python -m bench.convergence --stages time --out DIR
"""

import argparse
import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ..common import processes
from . import data as convergence_data
from . import summary as convergence_summary
from . import training as convergence_runs
from .arms import BASE, FP8_ARMS, SHORT, TINY, Setup
from .training import TRUNK, Folder, Job

_STAGES = ("train", "time")
_GIB = 8
_DAY = 24 * 3600


class Experiment:
    """The results in a folder, which are written whenever they change."""

    def __init__(self, setup: Setup, folder: Folder) -> None:
        self.setup, self.folder = setup, folder
        self.errors: dict[str, str] = {}
        self.report: dict[str, Any] = {"setup": setup._asdict(), "runs": {}, "ms": {}}
        if folder.report.exists():
            self.report = json.loads(folder.report.read_text())
        theirs = self.report.get("setup", {})
        for name, value in setup._asdict().items():
            if theirs.get(name) != value:
                raise ValueError(
                    f"{folder.path} was made with {name}={theirs.get(name)}, not {value}. "
                    "Use its settings, or another folder"
                )
        folder.path.mkdir(parents=True, exist_ok=True)

    def write(self) -> convergence_summary.Summary:
        summary = convergence_summary.summarize(self.setup, self.report["runs"], self.report["ms"])
        self.report["summary"] = {
            arm: {name: x._asdict() for name, x in row.items()} for arm, row in summary.items()
        }
        partial = self.folder.report.with_suffix(".partial")
        partial.write_text(json.dumps(self.report))
        partial.replace(self.folder.report)
        return summary

    def prepare_text(self, source: Sequence[Path]) -> None:
        is_cached = self.folder.tokens.exists()
        if is_cached:
            tokens = torch.load(self.folder.tokens)
        else:
            tokens = convergence_data.tokenize(source, self.setup.vocabulary, self.setup.tokens)
        digest = hashlib.sha256(tokens.numpy().tobytes()).hexdigest()
        if self.report.setdefault("text", digest) != digest:
            raise ValueError(f"{self.folder.path} was made with another text. Use another folder")
        self.write()
        if not is_cached:
            convergence_runs.save(tokens, self.folder.tokens)

    def jobs(self, arms: Sequence[str], seeds: int) -> list[Job]:
        """Return what is left to train. A trunk that is trained again rounds differently, so the
        branches of a lost one are trained again too.
        """
        runs = self.report["runs"]

        def left(arm: str) -> list[int]:
            return [seed for seed in range(seeds) if str(seed) not in runs.get(arm, {})]

        unfinished = sorted({seed for arm in arms for seed in left(arm)})
        trunks = [seed for seed in unfinished if not self.folder.trunk(seed).exists()]
        for by_seed in runs.values():
            for seed in trunks:
                by_seed.pop(str(seed), None)
        jobs = [Job(TRUNK, trunks), *(Job(arm, left(arm)) for arm in arms)]
        return [job for job in jobs if job.seeds]

    def train(self, jobs: Sequence[Job]) -> None:
        self.write()
        function = functools.partial(convergence_runs.train, self.setup, self.folder)
        for job, result, error in processes.run(
            function, jobs, gib=lambda _: _GIB, cache=self.folder.cache, patience=_DAY
        ):
            if error:
                self.errors[job.arm] = error
                continue
            seed, run = result
            self.report["runs"].setdefault(job.arm, {})[str(seed)] = run | processes.machine()
            self.write()
            print(f"seed {seed} {job.arm}: held-out loss {fmean(run['held_out']):.4f}", flush=True)

    def time(self, arms: Sequence[str]) -> None:
        cache = self.folder.cache
        if not cache.exists():  # a failure comes up again below
            function = functools.partial(convergence_runs.precompile, self.setup)
            list(processes.run(function, arms, gib=lambda _: _GIB, cache=cache))
        timing = functools.partial(convergence_runs.time_steps, self.setup)
        for _, times, error in processes.run(timing, [arms], cache=cache, patience=_DAY):
            if error:
                self.errors["timing"] = error
            else:
                self.report |= {"ms": times, "timed_on": processes.machine()}
                self.write()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="*", choices=_STAGES, default=_STAGES)
    parser.add_argument("--arms", nargs="+", choices=FP8_ARMS, default=FP8_ARMS, help="beside bf16")
    parser.add_argument("--seeds", type=int, default=3, help="how many; more can be added later")
    parser.add_argument("--trunk-steps", type=int, help="0 trains every arm from scratch")
    parser.add_argument("--branch-steps", type=int)
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument(
        "--source",
        nargs="+",
        type=Path,
        default=convergence_data.installed_source(),
        help="folders of Python files, read once for each --out; default: this environment's",
    )
    parser.add_argument("--tiny", action="store_true", help="shrink the model, to try it on a CPU")
    parser.add_argument("--out", type=Path, required=True, help="for results and checkpoints")
    return parser


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    setup = TINY if args.tiny else Setup()
    setup = setup._replace(
        **{k: v for k, v in vars(args).items() if k in Setup._fields and v is not None}
    )
    if not (min(args.seeds, setup.trunk_steps + 1, setup.steps_of(SHORT), setup.learning_rate) > 0):
        parser.error("seeds, steps and the rate must be positive, and a branch at least 2 steps")
    if args.stages and not args.tiny and processes.machine()["card"] == "cpu":
        parser.error("this benchmark needs a CUDA GPU, except with --tiny")
    arms = list(dict.fromkeys(args.arms))
    try:
        experiment = Experiment(setup, Folder(args.out))
        jobs = experiment.jobs([BASE, SHORT, *arms], args.seeds) if "train" in args.stages else []
        if jobs:
            experiment.prepare_text(args.source)
    except (OSError, ValueError) as problem:
        parser.error(str(problem))
    if jobs:
        experiment.train(jobs)
    if "time" in args.stages:
        experiment.time([BASE, *(arm for arm in arms if arm not in experiment.errors)])
    summary = experiment.write()
    print(convergence_summary.as_text(summary, experiment.report["ms"]), flush=True)
    if summary.keys() & FP8_ARMS:
        (args.out / "convergence.svg").write_text(convergence_summary.draw(summary))
        curves = convergence_summary.draw_curves(experiment.report["runs"])
        (args.out / "curves.svg").write_text(curves)
    processes.exit_if_any(experiment.errors)
