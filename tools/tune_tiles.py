"""Times every kernel of the benchmark blocks under many tilings: the evidence for `tiling.choose`.

python -m tools.tune_tiles --out tiles.json
"""

import argparse
import itertools
import json
import multiprocessing
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton

from bench.common.models import BLOCKS, DENSE
from fp8inductor.kernels import codegen, launch, tiling
from fp8inductor.kernels.indexing import AXES
from fp8inductor.kernels.program import Program
from fp8inductor.kernels.tiling import Tiling

from .tracing import concrete, random_inputs, trace

Case = tuple[Program, list[torch.Tensor]]
"""A program and meta tensors in the layout of its inputs."""


def cases_of(block: str, variant: str) -> list[Case]:
    """`variant` is a recipe and the options to switch on, as in ``rowwise+fp8_activations``."""
    recipe, *switches = variant.split("+")
    options: dict[str, Any] = {"recipe": recipe} | dict.fromkeys(switches, True)
    kernels = trace(*BLOCKS[block], policy="always", target="h100", **options).kernels()
    return [
        (
            concrete(program),
            [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
                for x in inputs
            ],
        )
        for program, inputs in kernels
    ]


def candidates(program: Program, inputs: list[torch.Tensor]) -> list[Tiling]:
    chosen = tiling.choose(program, program.shape[1], [x.dtype for x in inputs], inputs[0].device)
    if program.needs_whole_rows:
        shapes = {
            (max(warps * 32 * per_thread // chosen.cols, 1), chosen.cols, warps)
            for warps, per_thread in itertools.product((4, 8, 16, 32), (8, 16, 32))
            if chosen.cols <= warps * 32 * per_thread <= max(chosen.cols, 4096)
        }
        others = [
            Tiling(rows, cols, blocks, warps, stages)
            for (rows, cols, warps), blocks, stages in itertools.product(
                shapes, (132, 264, 396, 528, 1056), (1, 3)
            )
            if 8 * 132 <= blocks * warps <= 32 * 132
        ]
    elif chosen.slabs:
        choices = itertools.product((2, 4, 8), (4, 8), (2, 4))
        others = [chosen._replace(warps=w, vector=v, slabs=s) for w, v, s in choices]
    elif program.blocked:
        sides = dict(program.block_sides)
        heights, widths = ((sides[axis],) if axis in sides else (32, 64, 128) for axis in AXES)
        vectors = (0, 4, 8) if program.transposes else (0,)
        tilings = itertools.product(heights, widths, (4, 8, 16), vectors)
        others = [Tiling(r, c, warps=w, vector=v) for r, c, w, v in tilings]
    elif program.transposes:
        sizes = [(64, 64, 4), (64, 128, 4), (128, 64, 4), (32, 128, 4), (64, 64, 8)]
        sizes += [(64, 128, 8), (128, 64, 8), (128, 128, 8), (32, 64, 4)]
        others = [Tiling(r, c, warps=w, vector=v) for r, c, w in sizes for v in (4, 8)]
        others.append(chosen._replace(vector=0))
        others += [tiles._replace(column_major=True) for tiles in others]
    else:
        sizes = [(8, 256, 4), (16, 128, 4), (4, 512, 4), (2, 1024, 4), (16, 256, 4)]
        reduces = any(value.op == "amax" for value in program.values)
        walks = [(528, 3), (1056, 3), (1056, 1)] if reduces else [(0, 1)]
        others = [
            Tiling(rows, cols, blocks * cols // program.shape[1], warps, stages)
            for (rows, cols, warps), (blocks, stages) in itertools.product(sizes, walks)
        ]
    others = [tiles for tiles in others if tiles.rows >= 4 * tiles.lanes * max(tiles.slabs, 1)]
    return list(dict.fromkeys([chosen, *sorted(others)]))


def _compile(case: Case, tiles: Tiling) -> bool:
    """Fill Triton's cache. False if the tiling needs more shared memory than there is."""
    inputs = [torch.zeros_like(x, device="cuda") for x in case[1]]
    try:
        launch.prepare(case[0], inputs, tiles)[0]()
    except triton.OutOfResources:
        return False
    return True


def _microseconds(start: Callable[[], object]) -> float:
    return 1000 * triton.testing.do_bench(start, warmup=1, rep=4, return_mode="median")


def _measure(case: Case, tilings: list[Tiling]) -> dict[str, Any]:
    program, inputs = case[0], random_inputs(*case, "cuda")
    times = {t: _microseconds(launch.prepare(program, inputs, t)[0]) for t in tilings}
    moved = sum(x.nbytes for x in [*inputs, *launch.run(program, inputs)])
    source = torch.empty(moved // 8, device="cuda").normal_()
    copy = _microseconds(source.clone)
    name = codegen.generate(program, tilings[0], [x.stride() for x in inputs]).name
    best = sorted(times, key=times.__getitem__)[:4]
    print(
        f"{name} {program.shape} {len(program.values)} values, {moved / 1e6:.0f} MB:",
        f"copy {copy:.0f} us, chosen {times[tilings[0]]:.0f}, best",
        *(f"{times[tiles]:.0f} {tuple(tiles)}" for tiles in best),
        flush=True,
    )
    return {
        "kernel": name,
        "shape": program.shape,
        "values": len(program.values),
        "bytes": moved,
        "copy_us": copy,
        "us": [*times.items()],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=DENSE)
    parser.add_argument("--recipes", nargs="+", default=["rowwise"])
    parser.add_argument("--min-elements", type=int, default=2**24)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool() as pool:
        traced = pool.starmap(cases_of, itertools.product(args.blocks, args.recipes))
        cases = {
            program: (program, inputs)
            for program, inputs in itertools.chain(*traced)
            if program.shape[0] * program.shape[1] >= args.min_elements
        }
        jobs = [(case, tiles) for case in cases.values() for tiles in candidates(*case)]
        usable = list(itertools.compress(jobs, pool.starmap(_compile, jobs, chunksize=2)))
    results = []
    for case in cases.values():
        results.append(_measure(case, [tiles for other, tiles in usable if other is case]))
        args.out.write_text(json.dumps({"card": torch.cuda.get_device_name(), "kernels": results}))


if __name__ == "__main__":
    main()
