"""Tells the user what runs outside FP8 in a prepared model although they would expect it not to."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import backend
from ..compat import dynamo, sources
from ..compat.dispatch import tensors_in
from ..core.diagnostics import fp8_did_not_run, warn_once
from ..model import layers, names
from ..storage.freezing import is_in_fp8
from .lazy_logits import LazyLogits
from .prepared import PreparedModel
from .region import Call

SKIPPED = (
    "{name} never reaches the backend and runs in high precision, because dynamo did not compile "
    "the code that calls it. TORCH_LOGS=graph_breaks,recompiles says why"
)
_OUTSIDE = (
    "{name} never reaches the backend and runs in high precision, because it is outside the "
    "repeated blocks{others}. Name it in `include` to convert it, or in `exclude` to leave it"
)
_NOT_A_LINEAR = (
    "{name} is included, but it is neither a linear nor in a repeated block, so it runs in high "
    "precision. torch.compile(model, backend='fp8') reaches it"
)
_NO_HEAD = (
    "`head` is set, but prepare knows no linear of this model as its output head, so the head runs "
    "in high precision. Name it in `include`, or use torch.compile(model, backend='fp8')"
)
_OVERRULED = (
    "the prepared model ran without the FP8 backend. If a trainer or your own code compiles it a "
    "second time, turn that off. If not, TORCH_LOGS=graph_breaks,recompiles says why"
)
_UNCALLED = (
    "{name} is included or is a head that `head` asks for, but the step never called it, so a "
    "loss that reads its weight runs in high precision. "
    "If the loss is your own, compile it with backend='fp8'. If not, name {name} in `exclude`"
)


def install(prepared: PreparedModel) -> None:
    _check_patterns(prepared)
    _check_included_weights(prepared)
    _check_head(prepared)

    backend.runs.start()
    strict = prepared.options.strict
    prepared.add_hook(prepared.model, functools.partial(expect_graphs, _OVERRULED, strict))
    _check_first_gradient(prepared)
    compiled_alone = [x for x in prepared.outer_linears if x in prepared.compiled]
    for linear in (*prepared.inner_linears, *compiled_alone):
        if _expects_fp8(prepared, linear) or prepared.is_wanted_head(linear):
            message = SKIPPED.format(name=_folded(prepared.names[linear]))
            prepared.add_hook(linear, functools.partial(expect_graphs, message, strict))
    _EagerLinears(prepared)
    _UncalledLinears(prepared)


@contextlib.contextmanager
def expect_graphs(message: str, strict: bool, call: Call) -> Iterator[None]:
    """Warn if the call ran no FP8 graph. A linear inside a graph never gets here."""
    before = backend.runs.count
    yield
    is_deferred = isinstance(call.result, LazyLogits)  # it runs in its loss's graph
    if backend.runs.count == before and not (is_deferred or dynamo.is_forced_eager()):
        fp8_did_not_run(message, strict=strict)


def _expects_fp8(prepared: PreparedModel, linear: nn.Module) -> bool:
    rule = prepared.rule_of(linear)
    return rule.is_included or (not (rule.excluded or rule.finding) and prepared.is_large(linear))


def _folded(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def _check_patterns(prepared: PreparedModel) -> None:
    weights = names.weight_fqns(prepared.model)
    sites = [name for name, owner, x in weights if sources.may_be_a_matrix(getattr(owner, x))]
    for option in ("include", "exclude"):
        for pattern in getattr(prepared.options, option):
            if not any(names.first_match(name, [pattern]) for name in sites):
                example = f", such as {sites[len(sites) // 2]!r}" if sites else ""
                warn_once(
                    f"the {option} pattern {pattern!r} matches no linear. "
                    f"It must match a whole name{example}"
                )


def _check_included_weights(prepared: PreparedModel) -> None:
    compiled = {module for region in prepared.compiled for module in region.modules()}
    for name, module, attribute in names.weight_fqns(prepared.model):
        # Of torch's own layers, only the linears have a matmul that could be converted.
        if module in compiled or (dynamo.is_stock(module) and not layers.is_linear(module)):
            continue
        if prepared.rules[name].is_included and sources.may_be_a_matrix(getattr(module, attribute)):
            fp8_did_not_run(_NOT_A_LINEAR.format(name=name), strict=prepared.options.strict)


def _check_head(prepared: PreparedModel) -> None:
    """Warn if `head` finds no linear: a head may be a bare parameter, or an embedding."""
    if prepared.options.head == "high" or prepared.model in prepared.compiled:
        return
    linears = (*prepared.inner_linears, *prepared.outer_linears)
    is_named = any(x in prepared.compiled for x in prepared.outer_linears)
    if not (is_named or any(prepared.rule_of(x).is_head for x in linears)):
        fp8_did_not_run(_NO_HEAD, strict=prepared.options.strict)


def _check_first_gradient(prepared: PreparedModel) -> None:
    """Notice a compiler around the model: dynamo inlines a module, and skips its region."""
    weights = (x for block in prepared.blocks for x in block.parameters())
    trained = (x for x in weights if x.requires_grad and not is_in_fp8(x))  # that one is replaced
    if (weight := next(trained, None)) is None or not weight.is_leaf:
        return
    has_run = False

    def note_call(_: Call) -> contextlib.AbstractContextManager[None]:
        nonlocal has_run
        has_run = True
        return contextlib.nullcontext()

    @torch.compiler.disable
    def check(_: Tensor) -> None:
        if not (has_run or backend.runs.count != runs_before or dynamo.is_forced_eager()):
            fp8_did_not_run(_OVERRULED, strict=strict)

    # `check` must not hold the model: the collector cannot see a cycle through this kind of hook.
    runs_before, strict = backend.runs.count, prepared.options.strict
    prepared.add_hook(prepared.model, note_call)
    prepared.undo.enter_context(weight.register_post_accumulate_grad_hook(check))


class _EagerLinears:
    """Lists, in one warning, the large linears outside the blocks that the model calls.

    High precision is the plan for them, so this is no error under `strict`.
    """

    def __init__(self, prepared: PreparedModel) -> None:
        self._called: dict[str, None] = {}
        self._has_warned = False
        eager = [x for x in prepared.outer_linears if x not in prepared.compiled]
        for linear in (watched := [x for x in eager if _expects_fp8(prepared, x)]):
            name = _folded(prepared.names[linear])
            prepared.add_hook(linear, functools.partial(self._in_linear, name))
        if watched:
            prepared.add_hook(prepared.model, self._in_model)

    def _in_linear(self, name: str, _: Call) -> contextlib.AbstractContextManager[None]:
        if not dynamo.is_forced_eager():
            self._called[name] = None
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _in_model(self, _: Call) -> Iterator[None]:
        yield
        if self._called and not self._has_warned:
            self._has_warned = True
            name, *rest = self._called
            others = f", like {', '.join(rest)}" if rest else ""
            warn_once(_OUTSIDE.format(name=name, others=others))


class _UncalledLinears:
    """Warns of a linear that is compiled on its own, and that a training step never calls.

    A fused or chunked loss never calls the head: it reads the weight and multiplies by it, in code
    that `prepare` has not compiled. A linear is watched until it first runs in training.
    """

    def __init__(self, prepared: PreparedModel) -> None:
        outer = prepared.outer_linears
        self._waiting = {x: prepared.names[x] for x in outer if x in prepared.compiled}
        heads = [x for x in outer if prepared.rule_of(x).is_head]
        self._only_head = heads[0] if len(heads) == 1 else None
        """The head that every loss needs, whereas other linears may idle."""
        self._strict, self._runs, self._head_has_run = prepared.options.strict, 0, False
        if self._waiting:
            prepared.add_hook(prepared.model, self._in_model)
            for module in prepared.compiled:
                prepared.add_hook(module, functools.partial(self._in_region, module))

    @contextlib.contextmanager
    def _in_region(self, module: nn.Module, call: Call) -> Iterator[None]:
        yield
        if not self._waiting:
            return
        self._runs = backend.runs.count
        self._head_has_run |= module is self._only_head
        if torch.is_grad_enabled():
            self._waiting.pop(module, None)
        for x in tensors_in(call.result) if self._waiting else ():
            if not isinstance(x, LazyLogits) and x.grad_fn is not None:
                x.register_hook(self._check)  # the loss has been computed by the time this runs

    @contextlib.contextmanager
    def _in_model(self, call: Call) -> Iterator[None]:
        self._head_has_run = False
        yield
        if self._only_head not in self._waiting or self._head_has_run:
            return
        # If the model returns hidden states, its caller may yet pass them to the head.
        width, tensors = getattr(self._only_head, "in_features", None), tensors_in(call.result)
        has_loss = any(x.dim() == 0 and x.is_floating_point() for x in tensors)
        if has_loss and not any(x.shape[-1:] == (width,) for x in tensors):
            self._check()

    def _check(self, *_: Any) -> None:
        if backend.runs.count != self._runs:  # the caller has compiled the loss with this backend
            self._waiting.clear()
        for linear, name in self._waiting.items():
            if linear is self._only_head or any(p.grad is not None for p in linear.parameters()):
                fp8_did_not_run(_UNCALLED.format(name=name), strict=self._strict)
