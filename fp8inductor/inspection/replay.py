"""Replay one run of a dynamo graph eagerly, and measure the casts of its converted sites.

The graph is a function of its inputs alone, so a replay on copies of them has no effect on the job.
It runs in high precision: one site's error does not reach the next.
"""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ..compat import dispatch, distributed
from ..core.formats import Format
from ..core.recipes import FACTORS, GemmRole, Operand, Recipe
from ..distributed.gathered import dequantize
from ..planning.provenance import value_of
from ..reporting.runs import Graph
from . import nonfinite, rounding
from .eager import OpObserver, WeightGemm


class Findings(NamedTuple):
    casts: list[tuple[str, str, float, float]]
    """Each cast's site, operand, worst SQNR and underflow."""
    non_finite: list[tuple[str, str]]
    """The sites with a non-finite tensor, and which one, in the order in which they ran."""


def is_finite(x: Tensor) -> bool:
    """Return whether this rank's values are finite. A -inf is taken for a mask."""
    return nonfinite.kinds([distributed.local_tensor(x.detach())]) <= {"-inf"}


class Replay:
    """Holds a run's inputs. Weights are not copied, so FSDP2 must have them gathered for `run`."""

    def __init__(self, graph: Graph, names: Sequence[str], inputs: Sequence[Any]) -> None:
        assert graph.module is not None
        self._module = graph.module
        self._sites = {
            at: (name, recipe)
            for planned, name, recipe in zip(graph.sites, names, graph.recipes, strict=True)
            for at in planned.weights
            if recipe
        }
        placeholders = graph.module.graph.find_nodes(op="placeholder")
        examples = map(value_of, placeholders)
        self.is_safe = not any(map(_is_advanced_index, placeholders))
        """False if the graph has advanced an index, which a replay could take out of bounds."""
        self._inputs = [_snapshot(x, example) for x, example in zip(inputs, examples, strict=True)]
        self._device = max(dispatch.tensors_in(inputs), key=Tensor.dim).device
        kind = self._device.type
        self._autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))

    @property
    def communicates(self) -> bool:
        """True if all ranks must replay it together."""
        tensors = dispatch.tensors_in(self._inputs)
        is_sharded = any(distributed.local_tensor(x) is not x for x in tensors)
        return is_sharded or any("c10d" in getattr(x, "code", "") for x in self._module.modules())

    def run(self, gradients: Mapping[int, Tensor]) -> Findings:
        """Run forward, and then backward from these gradients of the outputs, by their index."""
        inputs, activations, weights = [], list[Tensor](), list[Tensor]()
        observer = _CastObserver(dict(self._sites.values()))
        for at, x in enumerate(self._inputs):
            if isinstance(x, Tensor):
                is_weight = isinstance(x, nn.Parameter) or at in self._sites
                leaf = dequantize(x.detach()).requires_grad_(x.requires_grad and bool(gradients))
                (weights if is_weight else activations).append(leaf)
                if is_weight:
                    observer.add_weight(leaf, self._sites[at][:1] if at in self._sites else ())
                with torch.enable_grad():
                    x = leaf if is_weight else leaf.clone()  # a leaf cannot be mutated
            inputs.append(x)
        # Without the weights' gradients, backward has half the GEMMs.
        leaves = [x for x in activations if x.requires_grad]
        leaves = leaves or [x for x in weights if x.requires_grad]
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                torch.random.fork_rng([self._device] * (self._device.type == "cuda"))
            )
            stack.enter_context(torch.set_grad_enabled(bool(gradients)))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            # An enclosing checkpoint would count what this saves.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _identity))
            with torch.autocast(*self._autocast, cache_enabled=False), observer:
                outputs = self._module(*inputs)
                observer.hook_last_gemm()
            if given := {at: x for at, x in gradients.items() if outputs[at].requires_grad}:
                results = [outputs[at] for at in given]
                torch.autograd.grad(results, leaves, [*given.values()], allow_unused=True)
        return observer.findings()


def _is_advanced_index(placeholder: fx.Node) -> bool:
    """Return whether it is an integer that is changed and also read, unlike BatchNorm's count."""
    x, users = value_of(placeholder), placeholder.users
    is_changed = isinstance(x, Tensor) and x._version and not x.is_floating_point()
    return bool(is_changed) and (len(users) > 1 or any(user.users for user in users))


def _identity(x: Tensor) -> Tensor:
    return x


def _snapshot(x: Any, example: Any) -> Any:
    """Copy an activation, which the job may overwrite, and a parameter that the graph mutates."""
    if not isinstance(x, Tensor) or (isinstance(x, nn.Parameter) and not example._version):
        return x
    copy = x.detach().clone().requires_grad_(x.requires_grad)
    return nn.Parameter(copy, x.requires_grad) if isinstance(x, nn.Parameter) else copy


class _CastObserver(OpObserver):
    def __init__(self, recipes: Mapping[str, Recipe]) -> None:
        super().__init__(nn.Module())
        self._recipes = recipes
        self._maxima: list[tuple[str, str, Tensor]] = []
        self._errors: list[tuple[str, str, Tensor]] = []
        self._last: tuple[Any, Any, dict[Any, Tensor]] = None, None, {}
        """The last matrix measured, which is kept so that its address is not used again."""
        self._unhooked: tuple[Tensor, WeightGemm] | None = None

    def site_of(self, weights: frozenset[str]) -> str:
        return min(weights)

    def on_op(self, op: Any, inputs: Any, result: Any, gemm: WeightGemm | None) -> None:
        self.hook_last_gemm()
        if gemm:
            side = gemm.weight_side
            self._check(gemm, "weight", gemm.operands[side])
            self._measure(gemm, Operand.INPUT, "input", gemm.operands[1 - side])
            self._check(gemm, "output", result)
            self._unhooked = (result, gemm)

    def hook_last_gemm(self) -> None:
        """Hook the previous GEMM's backward: a result has no `grad_fn` until its op returns."""
        (result, gemm), self._unhooked = self._unhooked or (None, None), None
        if result is not None and gemm and result.requires_grad:
            lean = gemm._replace(operands=(gemm.operands[0].detach(), gemm.operands[1].detach()))
            result.register_hook(
                functools.partial(self._measure, lean, Operand.GRAD_OUTPUT, "gradient")
            )

    def _check(self, gemm: WeightGemm, label: str, x: Tensor) -> Tensor:
        """Return the part of `x` that counts."""
        x = _own_rows(distributed.local_tensor(x.detach()), gemm, label)
        if x.is_floating_point() and x.numel():  # a -inf is taken for a mask
            self._maxima.append((gemm.site, label, x.max().float()))
        return x

    def _measure(self, gemm: WeightGemm, operand: Operand, label: str, x: Tensor | None) -> None:
        if x is None:
            return
        x = self._check(gemm, label, x)
        x = (x if gemm.weight_side else x.mT).flatten(0, -2)
        recipe = self._recipes[gemm.site]
        for role in recipe.roles if x.numel() else ():
            by_column = role is GemmRole.GRAD_WEIGHT
            # Each expert has column scales of its own, which a sample of rows cannot show.
            if operand in FACTORS[role] and not (by_column and gemm.grouped):
                error = self._error(x, -2 if by_column else -1, recipe.formats[role, operand])
                self._errors.append((gemm.site, label, error))

    def _error(self, x: Tensor, dim: int, to: Format) -> Tensor:
        """Siblings, which run one after another, share their input's."""
        key = x.data_ptr(), x.shape, x.stride(), x._version
        if key != self._last[0]:
            self._last = key, x, {}
        if (dim, to) not in (known := self._last[2]):
            known[dim, to] = rounding.sampled_error(x, dim, to)
        return known[dim, to]

    def findings(self) -> Findings:
        """Without experts, this is the only wait for the GPU."""
        maxima, errors = (
            torch.stack([x for *_, x in found]).tolist() if found else []
            for found in (self._maxima, self._errors)
        )
        pairs = zip(self._maxima, maxima, strict=True)
        non_finite = [(site, label) for (site, label, _), x in pairs if not x < math.inf]
        casts = [(*x[:2], *figures) for x, figures in zip(self._errors, errors, strict=True)]
        return Findings([x for x in casts if x[:2] not in non_finite], non_finite)


def _own_rows(x: Tensor, gemm: WeightGemm, label: str) -> Tensor:
    """Rows past the last group are garbage."""
    if gemm.offs is None or label == "weight":
        return x
    return x[: int(gemm.offs[-1])] if gemm.weight_side else x[..., : int(gemm.offs[-1])]
