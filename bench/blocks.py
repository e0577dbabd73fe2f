"""Times a transformer block, forward and backward, under every contender in one process.

python -m bench.blocks --out blocks.json
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor, nn

from . import contenders, measure
from .models import BLOCKS


def _setup(block: str) -> tuple[nn.Module, Tensor, Tensor]:
    torch._dynamo.config.recompile_limit = 64
    # Inductor tunes its kernels on their first run. Never reuse a choice made on a busy card.
    torch._inductor.config.autotune_local_cache = False
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = BLOCKS[block].build().bfloat16()
        x, grad = (torch.randn(BLOCKS[block].input_shape, dtype=torch.bfloat16) for _ in range(2))
    return model, x.requires_grad_(), grad


def _step(compiled: nn.Module, x: Tensor, grad: Tensor) -> measure.Step:
    leaves = [x, *compiled.parameters()]
    return lambda: torch.autograd.grad(compiled(x), leaves, grad)


def _precompile(block: str, name: str) -> None:
    torch._inductor.config.compile_threads = 1
    model, x, grad = _setup(block)
    _step(contenders.compile_as(name, model), x, grad)()


def run_block(block: str, names: list[str], cold: bool, rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    model, x, grad = _setup(block)
    steps, results = {}, {}
    for name in names:
        compiled = contenders.compile_as(name, model)
        steps[name] = _step(compiled, x, grad)
        start = time.perf_counter()
        steps[name]()
        torch.cuda.synchronize()
        results[name] = {
            "first_step_s": time.perf_counter() - start if cold else None,
            "saved_mib": measure.saved_bytes(compiled, x) / 2**20,
        }
    for name, ms in measure.interleaved_ms(steps, rounds, repeats=10).items():
        results[name] |= {"ms": ms, "host_ms": measure.host_ms(steps[name])}
    for name, step in steps.items():
        results[name] |= measure.breakdown(step)
    return results


def _print(block: str, results: dict[str, Any]) -> None:
    columns = ["ms", "gemm_ms", "attention_ms", "other_ms", "host_ms", "launches", "saved_mib"]
    print(f"\n{block:<40}{'speed':>7}", *(f"{c:>12}" for c in [*columns, "first_step_s"]))
    reference = results.get("bf16", next(iter(results.values())))["ms"]
    for name, row in results.items():
        first_step = "-" if row["first_step_s"] is None else f"{row['first_step_s']:.1f}"
        cells = (f"{row[column]:>12.5g}" for column in columns)
        print(f"{name:<40}{reference / row['ms']:>6.3f}x", *cells, f"{first_step:>12}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--contenders", nargs="+", default=contenders.DEFAULT)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--jobs", type=int, help="compile ahead in this many processes, and time no first step"
    )
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
        if args.jobs:
            with multiprocessing.get_context("spawn").Pool(args.jobs, maxtasksperchild=1) as pool:
                jobs = [(block, name) for name in args.contenders for block in args.blocks]
                pool.starmap(_precompile, jobs, chunksize=1)
        report: dict[str, Any] = {
            "card": torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "triton": triton.__version__,
            "blocks": {},
        }
        for block in args.blocks:
            report["blocks"][block] = run_block(block, args.contenders, not args.jobs, args.rounds)
            args.out.write_text(json.dumps(report))
            _print(block, report["blocks"][block])


if __name__ == "__main__":
    main()
