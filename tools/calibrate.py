"""Measures the fields of `devices.Gpu` on the card at hand, and prints its entry.

python -m tools.calibrate
"""

import argparse
import functools
import math
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from bench.blocks import contenders
from bench.blocks import steps as block_steps
from bench.common import processes
from bench.common.models import Mlp
from fp8inductor.core.formats import E4M3
from fp8inductor.inspection import measure

_LARGE = {"cuda": (8192, 4096, 14336), "cpu": (64, 64, 64)}
"""M, K and N: the up projection of Llama 8B."""
_TINY = 128
"""At this size the GPU waits for the host."""


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=measure.device())


def _fp8_gemm(m: int, n: int, fast_accum: bool = True) -> Callable[[Tensor, Tensor], Tensor]:
    """With a scale for each row, except on a CPU, which has only one for each tensor."""
    shapes: list[tuple[int, ...]] = [(m, 1), (1, n)] if measure.device() == "cuda" else [(), ()]
    scale_a, scale_b = (torch.ones(shape, device=measure.device()) for shape in shapes)
    return lambda a, b: torch._scaled_mm(
        a, b.t(), scale_a, scale_b, out_dtype=torch.bfloat16, use_fast_accum=fast_accum
    )


def _rates() -> Iterator[dict[str, float]]:
    m, k, n = _LARGE[measure.device()]
    a, b, source, tiny = _random(m, k), _random(n, k), _random(2 * m, n), _random(_TINY)
    a8, b8, copy = a.to(E4M3), b.to(E4M3), torch.empty_like(source)
    steps: dict[str, measure.Step] = {
        "bf16": lambda: a @ b.t(),
        "fast": functools.partial(_fp8_gemm(m, n), a8, b8),
        "promoted": functools.partial(_fp8_gemm(m, n, fast_accum=False), a8, b8),
        "copy": lambda: copy.copy_(source),
    }
    yield {}

    def queued_ms() -> float:
        """Behind long GEMMs, all the launches are made before the first of their kernels runs."""
        for _ in range(10):
            steps["bf16"]()
        return measure.elapsed_ms(tiny.neg_, repeats=200)

    ms = measure.interleaved_ms(steps, rounds=12, repeats=20)
    flops = {name: 2000 * m * k * n / ms[name] for name in ("bf16", "fast", "promoted")}
    yield {
        "bf16_flops": flops["bf16"],
        "fp8_flops": statistics.harmonic_mean([flops["fast"], flops["promoted"]]),
        "bandwidth": 2000 * source.nbytes / ms["copy"],
        "kernel_seconds": statistics.median(queued_ms() for _ in range(5)) / 1000,
        "fp8_flops, fast accumulation": flops["fast"],
        "fp8_flops, promoted accumulation": flops["promoted"],
    }


def _compiled(function: Callable[..., object], *inputs: Tensor) -> measure.Step:
    return functools.partial(torch.compile(function, dynamic=False), *inputs)


def _bf16_gemms(size: int) -> measure.Step:
    def chain(x: Tensor, weights: Tensor) -> Tensor:
        for weight in weights.unbind():
            x = x @ weight
        return x

    return _compiled(chain, _random(_TINY, _TINY), _random(8 * size, _TINY, _TINY) / _TINY**0.5)


def _fp8_gemms(size: int) -> measure.Step:
    gemm = _fp8_gemm(_TINY, _TINY)
    inputs = _random(_TINY, _TINY).to(E4M3), _random(8 * size, _TINY, _TINY).to(E4M3)
    return _compiled(lambda x, weights: [gemm(x, weight) for weight in weights.unbind()], *inputs)


def _triton_kernels(size: int) -> measure.Step:
    def chain(x: Tensor) -> Tensor:
        for link in range(8 * size):
            x = x.softmax(link % 2)  # reductions along different axes cannot fuse
        return x

    return _compiled(chain, _random(_TINY // 2, _TINY // 4))


def _fp8_training(size: int) -> measure.Step:
    model = nn.Sequential(*(Mlp(_TINY) for _ in range(size))).to(measure.device(), torch.bfloat16)
    compiled = contenders.compile_as("rowwise+always", model)
    return block_steps.training_step(compiled, _random(_TINY, _TINY), _random(_TINY, _TINY))


_LAUNCHES = {
    "launch_seconds": _fp8_training,
    "launch_seconds, bf16 GEMM": _bf16_gemms,
    "launch_seconds, FP8 GEMM": _fp8_gemms,
    "launch_seconds, Triton": _triton_kernels,
}


def _launch_seconds(name: str) -> Iterator[dict[str, float]]:
    """Return the slope between a short step and a long one, and the constant of every step."""
    steps = {"short": _LAUNCHES[name](1), "long": _LAUNCHES[name](3)}
    for step in steps.values():
        step()
    yield {}
    ms = measure.interleaved_ms(steps, rounds=40, repeats=4)
    yield {}
    measure.start_profiler()
    yield {}
    short, long = (measure.breakdown(step)["launches"] for step in steps.values())
    slope = (ms["long"] - ms["short"]) / 1000 / (long - short) if long > short else math.nan
    yield {name: slope, name.replace("launch", "step"): ms["short"] / 1000 - short * slope}


def _run(job: str) -> Iterator[dict[str, float]]:
    processes.compile_serially()
    return _rates() if job == "rates" else _launch_seconds(job)


def entry(name: str, capability: tuple[int, int], found: dict[str, float]) -> str:
    return (
        f'Gpu("{name}", {capability}, bf16_flops={found["bf16_flops"] / 1e12:.0f}e12, '
        f"fp8_flops={found['fp8_flops'] / 1e12:.0f}e12, "
        f"bandwidth={found['bandwidth'] / 1e12:.2f}e12, "
        f"kernel_seconds={found['kernel_seconds'] * 1e6:.1f}e-6, "
        f"launch_seconds={found['launch_seconds'] * 1e6:.1f}e-6, "
        f"step_seconds={found['step_seconds'] * 1e3:.2f}e-3)"
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    found: dict[str, float] = {}
    errors = {}
    for job, result, error in processes.run(_run, [*_LAUNCHES, "rates"]):
        found |= result or {}
        if error:
            errors[job] = error
    card = processes.machine()["card"]
    print(card, *(f"{name:<34}{value:.3g}" for name, value in sorted(found.items())), sep="\n")
    if not errors.keys() & {"rates", "launch_seconds"}:
        name = card.lower().removeprefix("nvidia ").removeprefix("geforce ").replace("rtx ", "rtx")
        print(entry(name.split()[0], torch.cuda.get_device_capability(), found))
    processes.exit_if_any(errors)


if __name__ == "__main__":
    main()
