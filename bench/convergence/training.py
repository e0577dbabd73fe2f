"""What the processes of `bench.convergence` do: train trunks, train branches, and time steps."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8inductor.inspection import measure

from ..common import processes
from .arms import BASE, Llama, Setup, compiled, random_windows

TRUNK = "trunk"
_ROUNDS, _REPEATS = 5, 4


class Folder(NamedTuple):
    path: Path

    @property
    def report(self) -> Path:
        return self.path / "convergence.json"

    @property
    def tokens(self) -> Path:
        return self.path / "tokens.pt"

    @property
    def cache(self) -> Path:
        return self.path / "cache"

    def trunk(self, seed: int) -> Path:
        return self.path / f"trunk{seed}.pt"


class Job(NamedTuple):
    arm: str
    """An arm's name, or `TRUNK`."""
    seeds: Sequence[int]


def save(value: Any, path: Path) -> None:
    """Save atomically, so that a run that is cut off leaves no half of a file."""
    partial = path.with_suffix(".partial")
    torch.save(value, partial)
    partial.replace(path)


class Trainer:
    def __init__(self, arm: str, setup: Setup) -> None:
        processes.share_cache()
        # Kernels that were tuned on a busy card must not be the ones that are timed.
        torch._inductor.config.autotune_local_cache = False
        self.plain = Llama(setup)
        self.model = compiled(arm, self.plain, setup)
        self.reset_optimizer()

    def reset_optimizer(self) -> None:
        self.optimizer = torch.optim.AdamW(self.plain.parameters(), betas=(0.9, 0.95), fused=True)

    def gradients(self, windows: Tensor) -> Tensor:
        """Return the loss."""
        self.optimizer.zero_grad()
        loss = self.model(windows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.plain.parameters(), 1.0)
        return loss.detach()

    def step(self, windows: Tensor, rate: float) -> Tensor:
        loss = self.gradients(windows)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        return loss

    def train(self, batches: Tensor, rates: Sequence[float]) -> list[float]:
        """One step for each rate. Returns their losses, and only then waits for the GPU."""
        losses = torch.stack([self.step(batches[i], rate) for i, rate in enumerate(rates)])
        if not losses.isfinite().all():
            raise FloatingPointError("the loss is not finite")
        return losses.tolist()

    def held_out(self, batches: Tensor) -> dict[str, list[float]]:
        """Each batch's loss in eager bf16, and in the arm's own precision."""
        # Gradients stay enabled, so that the training graph is reused.
        own = torch.stack([self.model(x).detach() for x in batches])
        with torch.no_grad():
            in_bf16 = torch.stack([self.plain(x) for x in batches])
        return {"held_out": in_bf16.tolist(), "held_out_own": own.tolist()}


def split(tokens: Tensor, setup: Setup, seed: int) -> tuple[Tensor, ...]:
    """Return the held-out batches, which all seeds share, and this seed's training batches."""
    windows = tokens.unfold(0, setup.context + 1, setup.context).long()
    held_out = setup.held_out_batches * setup.batch
    order = torch.randperm(len(windows) - held_out, generator=torch.Generator().manual_seed(seed))
    windows = torch.cat([windows[:held_out], windows[held_out:][order]]).to(measure.device())
    counts = [setup.held_out_batches, setup.trunk_steps, setup.branch_steps]
    return windows.unflatten(0, (-1, setup.batch)).split(counts)


def _trunks(setup: Setup, folder: Folder, seeds: Sequence[int]) -> None:
    trainer, tokens = Trainer(BASE, setup), torch.load(folder.tokens)
    for seed in seeds:
        trainer.plain.load_state_dict(Llama(setup, seed).state_dict())
        trainer.reset_optimizer()
        _, batches, _ = split(tokens, setup, seed)
        curve = trainer.train(batches, setup.rates(None)) if setup.trunk_steps else []
        state = {"model": trainer.plain.state_dict(), "optimizer": trainer.optimizer.state_dict()}
        save(state | {"curve": curve}, folder.trunk(seed))
        if curve:
            print(f"seed {seed} {TRUNK}: last training loss {curve[-1]:.4f}", flush=True)


def _branches(setup: Setup, folder: Folder, job: Job) -> Iterator[tuple[int, Any] | None]:
    """Compiles while the trunks train, and then trains next to the other arms, a seed at a time."""
    trainer, tokens = Trainer(job.arm, setup), torch.load(folder.tokens)
    torch.cuda.empty_cache()
    yield None
    for seed in job.seeds:
        yield None  # it needs no stage with the machine to itself
        state = torch.load(folder.trunk(seed), measure.device(), mmap=True)
        trainer.plain.load_state_dict(state.pop("model"))
        trainer.optimizer.load_state_dict(state.pop("optimizer"))
        held_out, _, batches = split(tokens, setup, seed)
        run = {"curve": trainer.train(batches, setup.rates(job.arm)), **trainer.held_out(held_out)}
        yield seed, run | ({"trunk_curve": state["curve"]} if job.arm == BASE else {})


def train(setup: Setup, folder: Folder, job: Job) -> Any:
    """For `processes.run`, with the trunks as its first job."""
    if job.arm == TRUNK:
        return _trunks(setup, folder, job.seeds)
    return _branches(setup, folder, job)


def precompile(setup: Setup, arm: str) -> None:
    Trainer(arm, setup)


def _graphed(trainer: Trainer, windows: Tensor, stream: torch.cuda.Stream) -> measure.Step:
    """Return the step with all but the optimiser's few launches in one CUDA graph."""
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        trainer.gradients(windows)
    trainer.optimizer.zero_grad()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        trainer.gradients(windows)

    def step() -> None:
        graph.replay()
        trainer.optimizer.step()

    return step


def time_steps(setup: Setup, arms: Sequence[str]) -> Iterator[dict[str, dict[str, float]]]:
    """Yield each arm's milliseconds: as it trains, and then also without waiting for the CPU."""
    trainers = {arm: Trainer(arm, setup) for arm in arms}
    windows = random_windows(setup)
    rate = setup.learning_rate / setup.warm_up_steps
    steps = {arm: functools.partial(x.step, windows, rate) for arm, x in trainers.items()}
    times = {"plain": measure.interleaved_ms(steps, _ROUNDS, _REPEATS)}
    yield times
    if measure.device() == "cuda":
        stream = torch.cuda.Stream()
        graphed = {arm: _graphed(x, windows, stream) for arm, x in trainers.items()}
        yield times | {"graphed": measure.interleaved_ms(graphed, _ROUNDS, _REPEATS)}
