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
from typing import Any

import torch
import triton
from torch import Tensor, nn

from . import contenders, measure
from .models import BLOCKS

_NOW = contextlib.nullcontext()


def _setup(block: str) -> tuple[nn.Module, Tensor, Tensor]:
    torch._dynamo.config.recompile_limit = 64
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = BLOCKS[block].build().bfloat16()
        x, grad = (torch.randn(BLOCKS[block].input_shape, dtype=torch.bfloat16) for _ in range(2))
    return model, x.requires_grad_(), grad


def _step(compiled: nn.Module, x: Tensor, grad: Tensor) -> measure.Step:
    leaves = [x, *compiled.parameters()]
    return lambda: torch.autograd.grad(compiled(x), leaves, grad)


def run_block(
    block: str, names: list[str], rounds: int, turn: contextlib.AbstractContextManager[Any] = _NOW
) -> dict[str, Any]:
    """Needs a process of its own. With `turn`, blocks can compile together and be timed apart."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
        model, x, grad = _setup(block)
        steps, results = {}, {}
        for name in names:
            compiled = contenders.compile_as(name, model)
            steps[name] = _step(compiled, x, grad)
            start = time.perf_counter()
            steps[name]()
            torch.cuda.synchronize()
            results[name] = {
                "first_step_s": time.perf_counter() - start,
                "saved_mib": measure.saved_bytes(compiled, x) / 2**20,
            }
            print(f"{block}: {name} compiled in {results[name]['first_step_s']:.0f} s", flush=True)
        with turn:
            for name, ms in measure.interleaved_ms(steps, rounds, repeats=10).items():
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
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--contenders", nargs="+", default=contenders.DEFAULT)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    report: dict[str, Any] = {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "blocks": {},
    }
    for block in args.blocks:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results = process.submit(run_block, block, args.contenders, args.rounds).result()
        report["blocks"][block] = results
        args.out.write_text(json.dumps(report))
        print_table(block, results)


if __name__ == "__main__":
    main()
