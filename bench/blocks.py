"""Times a transformer block, forward and backward, under every contender in one process.

python -m bench.blocks --out blocks.json
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor, nn

from . import contenders, measure, parallel
from .models import BLOCKS, DENSE

_NOW = contextlib.nullcontext()


class Job(NamedTuple):
    block: str
    contenders: list[str]
    rounds: int = 7
    tp: int = 1
    batch: int | None = None


def _setup(job: Job) -> tuple[nn.Module, Tensor, Tensor]:
    torch._dynamo.config.recompile_limit = 64
    torch.manual_seed(0)
    batch, sequence, dim = BLOCKS[job.block].input_shape
    with torch.device("cuda"):
        model = BLOCKS[job.block].build().bfloat16()
        shape = (job.batch or batch, sequence // job.tp, dim)
        x, grad = (torch.randn(shape, dtype=torch.bfloat16) for _ in range(2))
    return model, x.requires_grad_(), grad


def _step(compiled: nn.Module, x: Tensor, grad: Tensor) -> measure.Step:
    leaves = [x, *compiled.parameters()]
    return lambda: torch.autograd.grad(compiled(x), leaves, grad)


def run_block(job: Job, turn: contextlib.AbstractContextManager[Any] = _NOW) -> dict[str, Any]:
    """Needs a process of its own. With `turn`, blocks can compile together and be timed apart."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
        model, x, grad = _setup(job)
        mesh = parallel.fake_mesh(job.tp, "cuda") if job.tp > 1 else None
        steps, results = {}, {}
        for name in job.contenders:
            compiled = contenders.compile_as(name, model, mesh)
            steps[name] = _step(compiled, x, grad)
            start = time.perf_counter()
            steps[name]()
            torch.cuda.synchronize()
            results[name] = {
                "first_step_s": time.perf_counter() - start,
                "saved_mib": measure.saved_bytes(compiled, x) / 2**20,
            }
            print(f"{name} compiled in {results[name]['first_step_s']:.0f} s", flush=True)
        with turn:
            for name, ms in measure.interleaved_ms(steps, job.rounds, repeats=10).items():
                results[name] |= {"ms": ms, "host_ms": measure.host_ms(steps[name])}
            for name, step in steps.items():
                results[name] |= measure.breakdown(step)
    return results


def print_table(block: str, results: dict[str, Any]) -> None:
    columns = ["ms", "gemm_ms", "attention_ms", "other_ms", "host_ms", "launches", "saved_mib"]
    columns.append("first_step_s")
    print(f"\n{block:<40}{'speed':>7}", *(f"{column:>12}" for column in columns))
    reference = results.get("bf16", next(iter(results.values())))["ms"]
    for name, row in results.items():
        cells = (f"{row[column]:>12.4g}" for column in columns)
        print(f"{name:<40}{reference / row['ms']:>6.3f}x", *cells, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=DENSE)
    parser.add_argument("--contenders", nargs="+", default=contenders.DEFAULT)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tp", type=int, default=1, help="time one of this many ranks")
    parser.add_argument("--batch", type=int, help="instead of the block's own")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    if args.tp > 1 and not all(block.startswith("llama") for block in args.blocks):
        parser.error("--tp needs Llama blocks")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    report: dict[str, Any] = {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "tp": args.tp,
        "batch": args.batch,
        "blocks": {},
    }
    for block in args.blocks:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            job = Job(block, args.contenders, args.rounds, args.tp, args.batch)
            results = process.submit(run_block, job).result()
        report["blocks"][block] = results
        args.out.write_text(json.dumps(report))
        print_table(block, results)


if __name__ == "__main__":
    main()
