"""An eager run on fake tensors, which finds every linear and what each block of a stack does."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat import dispatch
from ..compat.dispatch import tensors_in
from ..reporting import names
from ..reporting.describe import grouped_flops
from ..reporting.graph_runs import Entry
from ..reporting.records import Unreached
from .eager import Watcher, WeightGemm


class _Linear(NamedTuple):
    site: str
    forward_flops: int
    flops: int


@dataclass
class BlockCall:
    """One call of a numbered member of a container, such as ``layers.3``."""

    name: str
    module: nn.Module
    inputs: Any
    output: Any = None
    ops: list[Hashable] = field(default_factory=list)
    multiplied: set[int] = field(default_factory=set)
    """The storages of those of its inputs that go straight into a GEMM with a weight."""


def metadata_of(x: Tensor) -> Hashable:
    return (x.shape, x.dtype, x.requires_grad, getattr(x, "placements", None))


class EagerTrace(Watcher):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.blocks: list[BlockCall] = []
        self._open: list[BlockCall] = []
        self._linears: dict[frozenset[str], list[_Linear]] = defaultdict(list)

    def on_enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        super().on_enter(module, args, kwargs)
        if self.module.rpartition(".")[2].isdigit() and any(module.children()):
            self._open.append(BlockCall(self.module, module, (args, kwargs)))
            self.blocks.append(self._open[-1])

    def on_exit(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        super().on_exit(module, args, kwargs, output)
        if self._open and self._open[-1].module is module:
            self._open.pop().output = output

    def on_op(self, op: Any, inputs: Any, result: Any, gemm: WeightGemm | None) -> None:
        step = (op, tuple(map(metadata_of, tensors_in(inputs))))
        for block in self._open:
            block.ops.append((names.moved(self.module, block.name, ""), step))
            if gemm:
                data = dispatch.storage_of(gemm.operands[1 - gemm.weight_side])
                block.multiplied |= {data} & {*map(dispatch.storage_of, tensors_in(block.inputs))}
        if gemm:
            a, b = gemm.operands
            flops = grouped_flops(a, b) if gemm.grouped else 2 * a.numel() * b.shape[-1]
            gemms = 1 + torch.is_grad_enabled() * (a.requires_grad + b.requires_grad)
            self._linears[gemm.weight_names].append(_Linear(gemm.site, flops, flops * gemms))

    def unreached(self, entries: Iterable[Entry]) -> tuple[Unreached, ...]:
        """The linears that did more work here than the sites with their weights account for."""
        by_weight: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            for weight in entry.weights:
                by_weight[weight].append(entry)
        missing: dict[str, int] = defaultdict(int)
        for weights, runs in self._linears.items():
            sites = {id(entry): entry for name in weights for entry in by_weight[name]}.values()
            if any(entry.site.shape is None for entry in sites):  # reached, as part of a larger op
                continue
            accounted = sum(entry.forward_flops for entry in sites)
            reached = {entry.site.name for entry in sites}
            for run in sorted(runs, key=lambda run: run.site not in reached):
                accounted -= run.forward_flops
                if accounted < 0:
                    missing[run.site] += run.flops
        return tuple(Unreached(*item) for item in missing.items())
