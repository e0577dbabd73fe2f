"""Times one decoding step through a stack of blocks, under CUDA graphs: bf16 against FP8.

The blocks' weights are many times the L2 cache, so a step takes as long as reading them does. It is
either captured whole, as servers do, or run under ``mode="reduce-overhead"``, which replays a graph
for each block from Python.
"""

import argparse
import copy
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fp8inductor
from fp8inductor.inspection import measure, steps

from .models import LlamaBlock

CONTENDERS: dict[str, dict[str, Any]] = {
    "bf16": steps.ALL_EXCLUDED,
    "fp8+cache_weights": {"cache_weights": True},
    "fp8+cache_weights+recipe=tensorwise": {"cache_weights": True, "recipe": "tensorwise"},
}
# The cost model cannot know of a capture that follows the compile.
_GRAPHS = {"captured": {"policy": "always"}, "reduce-overhead": {"mode": "reduce-overhead"}}
_SIZES = {"8b": (4096, 14336, 32, 8), "tiny": (64, 128, 2, 1)}


class _Stack(nn.Module):
    def __init__(self, size: str, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(LlamaBlock(*_SIZES[size], context=1) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


class _Step:
    def __init__(self, model: nn.Module, x: Tensor) -> None:
        self._model, self._x = model, x
        self._graph: torch.cuda.CUDAGraph | None = None

    def capture(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._result = self._model(self._x)

    def __call__(self) -> Tensor:
        if self._graph is None:
            torch.compiler.cudagraph_mark_step_begin()
            return self._model(self._x)
        self._graph.replay()
        return self._result


@torch.no_grad()
def run(size: str, layers: int, tokens: int, rounds: int, graphs: str) -> dict[str, dict[str, Any]]:
    torch.manual_seed(0)
    with torch.device(measure.device()):
        model = _Stack(size, layers).bfloat16().eval()
        x = torch.randn(tokens, 1, _SIZES[size][0], dtype=torch.bfloat16)
    expected = model(x).float()
    rows: dict[str, dict[str, Any]] = {}
    timed: dict[str, _Step] = {}
    for name, options in CONTENDERS.items():
        own = copy.deepcopy(model, {id(p): p for p in model.parameters()})
        step = timed[name] = _Step(fp8inductor.prepare(own, _GRAPHS[graphs] | options), x)
        _, sites = measure.first_step(step)
        for _ in range(3):
            step()
        if graphs == "captured" and x.is_cuda:
            step.capture()
        error = ((step().float() - expected).norm() / expected.norm()).item()
        rows[name] = {"fp8_sites": sum(sites.values()), "error": error}
    times = measure.interleaved_ms(timed, rounds, repeats=20 if x.is_cuda else 1)
    for name, step in timed.items():
        rows[name] |= {"ms": times[name], "speedup": times["bf16"] / times[name]}
        rows[name]["ms_by_kernel"] = measure.breakdown(step)["ms_by_kernel"]
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=_SIZES, default="8b")
    parser.add_argument("--graphs", choices=_GRAPHS, default="captured")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=16, help="one for each sequence")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, help="where to write JSON, with each kernel's time")
    args = parser.parse_args(argv)
    rows = run(args.size, args.layers, args.tokens, args.rounds, args.graphs)
    for name, row in rows.items():
        print(
            f"{name:36} {row['ms']:8.3f} ms {row['speedup']:5.2f}x "
            f"{row['fp8_sites']:3} FP8 sites, error {row['error']:.4f}"
        )
    if args.out:
        args.out.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
