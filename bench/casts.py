"""Times each standalone cast kernel, as a fraction of the bandwidth of a copy.

python -m bench.casts --out casts.json
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8inductor import ops
from fp8inductor.core.recipes import RECIPES, GemmRole, Operand
from fp8inductor.inspection import measure
from fp8inductor.kernels import casts, launch, tiling
from fp8inductor.kernels.program import Program

from . import processes


def _programs(x: Tensor) -> Iterator[tuple[str, Program, list[Tensor]]]:
    yield "amax", casts.amax(x.shape), [x]
    of_rows, of_columns, of_all = ops.amax(x)
    for layout, transpose in (("row-major", False), ("transposed", True)):
        for scale, amax, to in (
            ("per row", of_columns if transpose else of_rows, RECIPES["rowwise"].weight_format),
            ("per tensor", of_all, RECIPES["tensorwise"].weight_format),
            ("1x128 blocks", None, RECIPES["blockwise"].formats[GemmRole.FORWARD, Operand.INPUT]),
            ("128x128 blocks", None, RECIPES["blockwise"].weight_format),
        ):
            program = casts.quantize(x.shape, to, transpose, pad_rows=False)
            yield f"{layout}, {scale}", program, [x] if amax is None else [x, amax]


def _alone(program: Program, inputs: Sequence[Tensor]) -> measure.Step:
    """The kernel without the allocation and zeroing of its outputs."""
    x = inputs[0]
    if not x.is_cuda:
        return lambda: ops.run(program, inputs)
    tiles = tiling.choose(program, x.shape[1], [each.dtype for each in inputs], x.device)
    return launch.prepare(program, inputs, tiles)[0]


def run_casts(shape: Sequence[int]) -> dict[str, dict[str, Any]]:
    x = torch.randn(shape, dtype=torch.bfloat16, device=measure.device())
    copy = torch.empty_like(x)
    steps: dict[str, measure.Step] = {"copy": lambda: copy.copy_(x)}
    moved = {"copy": 2 * x.nbytes}
    for name, program, inputs in _programs(x):
        moved[name] = sum(each.nbytes for each in [*inputs, *ops.run(program, inputs)])
        steps[name] = _alone(program, inputs)
    times = measure.interleaved_ms(steps, rounds=9, repeats=10)
    rates = {name: 1000 * moved[name] / ms for name, ms in times.items()}
    return {
        name: {
            "us": 1000 * times[name],
            "bytes": moved[name],
            "bandwidth": rate,
            "of_copy": rate / rates["copy"],
        }
        for name, rate in rates.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape",
        nargs=2,
        type=int,
        default=[32768, 8192],
        help="large enough to dwarf the L2 cache, and for a kernel to outlast its launch",
    )
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    ((_, kernels, error),) = processes.run(run_casts, [args.shape])
    if error:
        raise SystemExit(error)
    args.out.write_text(json.dumps(processes.machine() | {"shape": args.shape, "kernels": kernels}))
    for name, row in kernels.items():
        rate = row["bandwidth"] / 1e12
        print(f"{name:<24}{row['us']:>8.0f} us{rate:>7.2f} TB/s{row['of_copy']:>7.1%} of a copy")


if __name__ == "__main__":
    main()
