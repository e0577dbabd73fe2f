"""Trace an eager run on FakeTensors, to find every matmul and the ops of each repeated block."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat import dispatch, dynamo, schemas
from ..compat.dispatch import tensors_in
from ..model import names
from ..ops import GEMMS
from ..planning import opaque
from ..reporting.describe import grouped_flops
from ..reporting.graph_runs import Entry
from ..reporting.records import Unreached
from .eager import OpObserver, WeightGemm

_NEGLIGIBLE = 1e-3
"""The share of FLOPs below which weightless matmuls, such as RoPE's, are not listed."""


class Matmul(NamedTuple):
    site: str
    weights: frozenset[str]  # empty unless it multiplies an activation by a weight
    forward_flops: int
    gemms: int  # the forward GEMM, plus those of backward
    activation_elements: int  # input plus output
    weight_elements: int
    recomputed: bool
    grouped: bool


class Attention(NamedTuple):
    forward_flops: float
    has_backward: bool
    recomputed: bool


@dataclass
class BlockCall:
    """One call of a numbered member of a container, such as ``layers.3``."""

    name: str
    module: nn.Module
    inputs: Any
    output: Any = None
    ops: list[Hashable] = field(default_factory=list)
    gemm_inputs: set[int] = field(default_factory=set)
    """The storages of the block's inputs that feed a weight GEMM directly."""
    sites: set[str] = field(default_factory=set)
    """The FQNs of the block's matmuls. A shared module's FQN may be outside the block."""


def tensor_meta(x: Tensor) -> Hashable:
    return (x.shape, x.dtype, x.requires_grad, getattr(x, "placements", None))


class EagerTrace(OpObserver):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.blocks: list[BlockCall] = []
        self._open: list[BlockCall] = []
        self.matmuls: list[Matmul] = []
        self.attention: list[Attention] = []
        self._unread = {
            aliases: x.numel()
            for x in model.parameters()
            if x.dim() > 1 and (aliases := self.source_weights(x))
        }
        self._matrices = dict(self._unread)
        self._is_inside_attention = self._module_has_grad = False

    def on_enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._module_has_grad = torch.is_grad_enabled()
        super().on_enter(module, args, kwargs)
        if self.module.rpartition(".")[2].isdigit() and any(module.children()):
            self._open.append(BlockCall(self.module, module, (args, kwargs)))
            self.blocks.append(self._open[-1])

    def on_exit(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        super().on_exit(module, args, kwargs, output)
        if self._open and self._open[-1].module is module:
            self._open.pop().output = output

    def on_op(self, op: Any, inputs: Any, result: Any, gemm: WeightGemm | None) -> None:
        step = (op, tuple(map(tensor_meta, tensors_in(inputs))))
        for block in self._open:
            block.ops.append((names.replace_prefix(self.module, block.name, ""), step))
            if gemm:
                data = dispatch.storage_of(gemm.operands[1 - gemm.weight_side])
                block.gemm_inputs |= {data} & {*map(dispatch.storage_of, tensors_in(block.inputs))}
        tensors, name = tensors_in(inputs), str(op)
        for x in tensors:
            self._unread.pop(self.source_weights(x) or frozenset(), None)
        if gemm:
            a, b = gemm.operands
            flops = grouped_flops(a, b) if gemm.grouped else 2 * a.numel() * b.shape[-1]
            weight, x = (b, a) if gemm.weight_side else (a, b)
            self._add_matmul(gemm.weight_names, flops, x, weight, result, gemm.grouped)
        elif getattr(op, "overloadpacket", None) in GEMMS:
            a, b = tensors[-2:]
            if not self._is_inside_attention:
                self._add_matmul(frozenset(), 2 * a.numel() * b.shape[-1], a, b, result)
            self._is_inside_attention = False
        elif "_safe_softmax" in name and self.matmuls and not self.matmuls[-1].weights:
            # With dropout, a CPU runs fused attention as two GEMMs around this op.
            scores, self._is_inside_attention = self.matmuls.pop(), True
            self._add_attention(2 * scores.forward_flops, scores.gemms > 1, False)
        elif name.startswith("aten._scaled_dot_product") or name == "flex_attention":
            q, k, v = tensors[:3]
            flops = 2 * q.shape[:-1].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1])
            self._add_attention(flops, _num_grads(q, k, v) > 0, _is_masked(op, inputs))
        elif op.namespace not in ("aten", "higher_order"):
            self._add_custom_op(tensors, result)

    def _add_matmul(
        self,
        weights: frozenset[str],
        flops: int,
        x: Tensor,
        w: Tensor,
        result: Any,
        grouped: bool = False,
    ) -> None:
        site = self.site_of(weights) if weights else self.module
        for block in self._open:
            block.sites.add(site)
        activations = x.numel() + sum(y.numel() for y in tensors_in(result)[:1])
        is_broadcast = w.dim() == 3 and w.stride(0) == 0
        sizes = (activations, w.shape[is_broadcast:].numel())
        gemms, recomputed = 1 + _num_grads(x, w), dynamo.has_saved_tensor_hooks()
        self.matmuls.append(Matmul(site, weights, flops, gemms, *sizes, recomputed, grouped))

    def _add_custom_op(self, tensors: list[Tensor], result: Any) -> None:
        """Record the matmuls inside a custom op, such as a fused loss, inferred from shapes."""
        weights = {found: x for x in tensors if (found := self.source_weights(x))}
        data = [x for x in tensors if self.source_weights(x) is None and x.is_floating_point()]
        for found, product in opaque.by_shape(weights, data, result).items():
            flops = 2 * math.prod(product)
            with torch.set_grad_enabled(self._module_has_grad):  # it is off within a custom op
                self._add_matmul(found, flops, data[0], weights[found], result)

    def _add_attention(self, flops: int, has_backward: bool, is_masked: bool) -> None:
        """Record attention. transformers passes FakeTensors a mask in place of `is_causal`."""
        is_causal = is_masked or getattr(self._stack[-1], "is_causal", False) is True
        recomputed = dynamo.has_saved_tensor_hooks()
        self.attention.append(Attention(flops / (1 + is_causal), has_backward, recomputed))

    def unused_modules(self) -> dict[str, int]:
        """Return the outermost modules whose weight matrices were never read, with their numel."""
        read = {name for aliases in self._matrices.keys() - self._unread.keys() for name in aliases}
        used = {parent for name in read for parent in _prefixes(name)}
        unused: dict[str, int] = defaultdict(int)
        for aliases, size in self._unread.items():
            unused[next(x for x in _prefixes(min(aliases)) if x not in used)] += size
        return unused

    def unreached(self, entries: Sequence[Entry]) -> tuple[Unreached, ...]:
        """Return the matmuls that ran more FLOPs eagerly than their compiled sites account for."""
        by_weight: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            for weight in entry.weights:
                by_weight[weight].append(entry)
        runs_of: dict[frozenset[str], list[Matmul]] = defaultdict(list)
        for matmul in self.matmuls:
            runs_of[matmul.weights].append(matmul)
        missing = self._unreached_weightless(runs_of.pop(frozenset(), []), entries)
        for weights, runs in runs_of.items():
            sites = {id(entry): entry for name in weights for entry in by_weight[name]}.values()
            if all(entry.site.shape for entry in sites):  # or it is reached, in a larger op
                missing.update(_unaccounted(runs, sites))
        return tuple(Unreached(*item) for item in missing.items())

    def _unreached_weightless(self, runs: list[Matmul], entries: Sequence[Entry]) -> Counter[str]:
        """Count unreached matmuls without a weight. `nn.MultiheadAttention`'s are attention."""
        fused = {name for x, name in self.names.items() if isinstance(x, nn.MultiheadAttention)}
        sites = [entry for entry in entries if entry.site.shape is None]
        missing = _unaccounted([run for run in runs if run.site not in fused], sites)
        total = sum(matmul.forward_flops * matmul.gemms for matmul in self.matmuls)
        return missing if missing.total() > _NEGLIGIBLE * total else Counter()


def _unaccounted(runs: Sequence[Matmul], sites: Collection[Entry]) -> Counter[str]:
    accounted = sum(entry.forward_flops for entry in sites)
    reached = {entry.site.name for entry in sites}
    missing: Counter[str] = Counter()
    for run in sorted(runs, key=lambda run: run.site not in reached):
        accounted -= run.forward_flops
        if accounted < 0:
            missing[run.site] += run.forward_flops * run.gemms
    return missing


def _num_grads(*operands: Tensor) -> int:
    return torch.is_grad_enabled() * sum(x.requires_grad for x in operands)


def _is_masked(op: Any, inputs: Sequence[Any]) -> bool:
    """Return whether attention skips about half of its scores, as assumed for any BlockMask."""
    if str(op) == "flex_attention":
        return tensors_in(inputs[4])[0].shape[-1] > 1
    return dict(zip(schemas.parameters(op), inputs, strict=False)).get("is_causal") is True


def _prefixes(name: str) -> Iterator[str]:
    """Yield ``a``, ``a.b`` and ``a.b.c`` for ``a.b.c``."""
    return itertools.accumulate(name.split("."), names.join)
