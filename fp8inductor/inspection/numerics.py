"""Run a model on real inputs, forward and backward, and rank its sites by their FP8 error.

The model runs in its own precision, so one site's error does not reach the next.
"""

import functools
import glob
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat import dispatch, dynamo
from ..compat.dispatch import tensors_in
from ..core.recipes import RECIPES, GemmRole
from ..planning.plan import BACKWARD_ONLY
from . import nonfinite, rounding, steps
from .eager import OpObserver, WeightGemm
from .explain import Example, FakeRun
from .nonfinite import Origin
from .rounding import Errors

HARMFUL_SQNR = 20.0  # in dB. A healthy worst row is near 29 in e4m3, and near 23 in e5m2

# The usual ratio of a tensor's largest magnitude to its median, relative to a weight's. An outlier
# also raises that ratio in the activations and gradients of neighbouring sites, where it is higher
# to begin with. Without these divisors, a neighbour would often rank above the outlier's own site.
_USUAL_SPREAD = {"weight": 1, "input": 4, "gradient": 32}


class SiteErrors(NamedTuple):
    name: str
    converted: bool
    patterns: tuple[str, ...]  # the globs that would exclude the site
    errors: dict[str, Errors]  # by recipe

    def worst_sqnr(self, recipe: str) -> float:
        return rounding.lowest(x.worst_sqnr for x in self.errors[recipe].casts.values())

    def outlier(self, recipe: str) -> tuple[float, str]:
        """Return the largest normalized spread among the operands, and that operand's name."""
        casts = self.errors[recipe].casts
        scores = {name: cast.spread / _USUAL_SPREAD[name] for name, cast in casts.items()}
        return max((math.inf if math.isnan(x) else x, name) for name, x in scores.items())

    def is_harmed(self, recipe: str) -> bool:
        """Return whether FP8 harms the site. A NaN SQNR means non-finite operands, not harm."""
        return self.converted and self.worst_sqnr(recipe) < HARMFUL_SQNR


class Numerics(NamedTuple):
    recipe: str
    sites: list[SiteErrors]  # worst first
    first_non_finite: Origin | None
    exclude: list[str]
    notes: list[str]


def analyse(
    example: Example, options: Mapping[str, Any] | None, progress: Callable[[str], None]
) -> Numerics:
    """Measure every site. `progress` is called before each GEMM is measured."""
    model = dynamo.original_module(example.model)
    inputs = tensors_in(example[1:])
    steps.check_is_real(example)
    fake_run = FakeRun(example, options)
    entries = fake_run.explain().entries
    origin = nonfinite.find_first("input", ((str(at), x) for at, x in enumerate(inputs)))
    origin = origin or nonfinite.find_first("parameter", model.named_parameters())

    run = _ErrorObserver(model, progress)
    with torch.compiler.set_stance("force_eager"), run.observe():
        output = model(*example.args, **example.kwargs)
        run.hook_last_gemm()
        notes, gradients = _backpropagate(output, steps.leaves(example))

    recipe = fake_run.options.recipe
    sites = []
    for (name, weights), by_recipe in run.errors.items():
        same_weight = [entry for entry in entries if entry.weights & weights]
        own = [entry for entry in same_weight if entry.site.name == name] or same_weight
        converted = [entry for entry in own if entry.site.converted]
        patterns = tuple(dict.fromkeys(glob.escape(entry.label) for entry in converted))
        if converted and all(BACKWARD_ONLY in entry.site.reason for entry in converted):
            by_recipe = {key: _backward_errors(found) for key, found in by_recipe.items()}
        errors = {key: rounding.merge(found) for key, found in by_recipe.items()}
        fqn = own[0].site.name if own else name
        sites.append(SiteErrors(fqn, bool(converted), patterns, errors))
    sites.sort(key=functools.partial(_sort_key, recipe))

    # An infinity that the model masks out again is harmless.
    has_nan = any(math.isnan(site.worst_sqnr(recipe)) for site in sites)
    if has_nan or nonfinite.kinds([*tensors_in(output), *gradients]):
        origin = origin or run.origin
    harmed = [pattern for site in sites if site.is_harmed(recipe) for pattern in site.patterns]
    exclude = list(dict.fromkeys([*fake_run.options.exclude, *harmed]))
    return Numerics(recipe, sites, origin, exclude, notes)


def _backward_errors(errors: list[Errors]) -> list[Errors]:
    """Return the errors of the backward GEMMs, or all errors if no gradient arrived."""
    backward = [
        x for x in errors if x.results and rounding.RESULTS[GemmRole.FORWARD] not in x.results
    ]
    return backward or errors


def _sort_key(recipe: str, site: SiteErrors) -> tuple[bool, bool, float]:
    """Rank by harm, then by spread. Among harmed or healthy sites, SQNR varies mostly by chance."""
    return (not site.converted, site.worst_sqnr(recipe) >= HARMFUL_SQNR, -site.outlier(recipe)[0])


def _backpropagate(output: Any, leaves: list[Tensor]) -> tuple[list[str], list[Tensor]]:
    results = [x for x in tensors_in(output) if x.requires_grad]
    if not results or not leaves:
        return ["no output needs a gradient, so only the forward pass was measured"], []
    backward = steps.Backward()
    backward(output)
    random = "the model returns no loss, so its outputs were given random gradients"
    notes = [random] if backward.noise else []
    return notes, [x.grad for x in leaves if x.grad is not None]


class _ErrorObserver(OpObserver):
    def __init__(self, model: nn.Module, progress: Callable[[str], None]) -> None:
        super().__init__(model)
        self._progress = progress
        self.errors: dict[tuple[str, frozenset[str]], dict[str, list[Errors]]] = {}
        self.origin: Origin | None = None
        self._modules: dict[int, str] = {}  # by autograd's sequence number
        self._unhooked: tuple[Tensor, WeightGemm] | None = None

    def on_op(self, op: Any, inputs: Any, result: Any, gemm: WeightGemm | None) -> None:
        self.hook_last_gemm()
        running = dispatch.current_sequence_nr()
        if running is None or torch.is_grad_enabled():  # checkpointing runs forward code again
            self._modules.setdefault(dispatch.last_sequence_nr(), self.module)
            if gemm and _is_measurable(gemm):
                if running is None:
                    self._measure(gemm, GemmRole.FORWARD)
                self._unhooked = (result, gemm)
        if self.origin is None and (value := nonfinite.produced_by(op, inputs, result)):
            phase = "forward" if running is None else "backward"
            name = self.module if running is None else self._modules.get(running, "")
            self.origin = Origin(value, phase, name, str(op).removesuffix(".default"))

    def hook_last_gemm(self) -> None:
        """Hook the previous GEMM's backward: a result has no `grad_fn` until its op returns."""
        if self._unhooked is None:
            return
        (result, gemm), self._unhooked = self._unhooked, None
        side = gemm.weight_side
        needed = {
            GemmRole.GRAD_INPUT: gemm.operands[1 - side],
            GemmRole.GRAD_WEIGHT: gemm.operands[side],
        }
        roles = [role for role, operand in needed.items() if operand.requires_grad]

        def received(gradients: Any) -> None:
            for role in roles if gradients[0] is not None else ():
                self._measure(gemm, role, gradients[0])

        if result.grad_fn is not None:
            result.grad_fn.register_prehook(received)

    def _measure(self, gemm: WeightGemm, role: GemmRole, gradient: Tensor | None = None) -> None:
        self._progress(f"{gemm.site}: {role.value}")
        device = gemm.operands[0].device.type
        with dispatch.no_dispatch_modes(), torch.no_grad(), torch.autocast(device, enabled=False):
            operands, groups = _canonical_operands(gemm, gradient), list[int]()
            if gemm.offs is not None:
                operands, groups = _ungroup(operands, gemm.offs.tolist())
            found = rounding.measure(operands, role, RECIPES.values(), groups)
        by_recipe = self.errors.setdefault((gemm.site, gemm.weight_names), defaultdict(list))
        for recipe, errors in found.items():
            by_recipe[recipe].append(errors)


def _is_measurable(gemm: WeightGemm) -> bool:
    """Return whether the GEMM is non-empty and, if grouped, M-grouped as the backend needs."""
    if not all(x.numel() for x in gemm.operands):
        return False
    if not gemm.grouped:
        return True
    ranks = [gemm.operands[side].dim() for side in (1 - gemm.weight_side, gemm.weight_side)]
    with dispatch.no_dispatch_modes():
        return ranks == [2, 3] and gemm.offs is not None and bool(gemm.offs[-1])


def _ungroup(operands: dict[str, Tensor], offs: list[int]) -> tuple[dict[str, Tensor], list[int]]:
    """Flatten the experts' weights, drop rows past the last offset, and return the group sizes."""
    matrices = {
        name: x.flatten(0, 1) if name == "weight" else x[: offs[-1]] for name, x in operands.items()
    }
    return matrices, [end - start for start, end in itertools.pairwise([0, *offs])]


def _canonical_operands(gemm: WeightGemm, gradient: Tensor | None) -> dict[str, Tensor]:
    """Return the operands as `rounding` takes them. A broadcast weight's batch joins the tokens."""
    a, b = gemm.operands
    x, weight = (a, b.mT) if gemm.weight_side else (b.mT, a)
    rows = {"input": x}
    if gradient is not None:
        rows["gradient"] = gradient if gemm.weight_side else gradient.mT
    if weight.dim() == 3 and weight.stride(0) == 0:
        return {"weight": weight[0]} | {name: x.flatten(0, 1) for name, x in rows.items()}
    return {"weight": weight} | rows
