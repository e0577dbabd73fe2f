"""Decides which of a script's modules are its models, prepares them, and says what it did."""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..compat import dynamo, interception
from ..core.diagnostics import warn_once
from ..model import layers, roles
from ..planning import hierarchy
from ..planning.plan import Decision
from ..reporting import capture
from ..runtime.adapters.trainer import running_trainer
from ..runtime.enable import enable
from ..runtime.prepare import prepare
from ..runtime.prepared import PreparedModel, owners
from ..runtime.stats import Stats


class Session:
    def __init__(self, options: dict[str, Any], folder: Path) -> None:
        self._options, self._folder = options, folder
        self._stats: list[tuple[str, Stats]] = []
        self._owners = weakref.WeakSet[PreparedModel]()
        self._signatures: set[Hashable] = set()
        """Those of the prepared models."""
        self._models = weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]()
        """For each called module that is not trained yet: a weak reference to its model."""
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(capture.add_listener(self._watch_graph))
        self._undo.enter_context(enable(options))  # for what the script compiles itself

    def close(self) -> None:
        self._undo.close()

    def consider(self, called: nn.Module) -> None:
        """Prepare the model that this module is or belongs to, if it is trained or a reference."""
        is_first = called not in self._models
        if is_first:
            if any(map(nn.parameter.is_lazy, called.parameters())):  # wait for the next call
                return
            if (found := _model_of(called)) is None:
                interception.settled.add(called)
                return
            whole = _trainers_model_around(found)
            self._models[called] = weakref.ref(found if whole is None else whole)
            # Its parts are not models of their own.
            interception.settled.update(x for x in _unwrap(called).modules() if x is not called)
        if (model := self._models[called]()) is None:
            return
        if any(self._is_final(owner, model) for owner in owners(model)):
            interception.settled.update(called.modules())
        elif self._is_wanted(model, search=is_first):
            interception.settled.update((*called.modules(), *model.modules()))
            self._prepare(called, model)

    def _is_final(self, owner: PreparedModel, model: nn.Module) -> bool:
        """Return whether the script made this owner, or it already covers the whole model."""
        if owner in self._owners:
            return owner.model is model or owner.model not in set(model.modules())
        return not any(owner.compiler is x.compiler for x in self._owners)  # as a reference's is

    def _is_wanted(self, model: nn.Module, *, search: bool) -> bool:
        """A frozen encoder, a teacher or a reward model is left in high precision."""
        if _is_trainable(model) and (torch.is_grad_enabled() or model.training):
            return True
        if search and _trainers_model_around(model) is not None:
            return True
        if (search and running_trainer()) or not (self._signatures or search):
            return False
        signature = _signature(model)
        if signature in self._signatures:
            return True
        # A reference may run before its policy does.
        twins = (x for x in hierarchy.live_modules() if type(x) is type(model) and x is not model)
        return search and any(_is_trainable(x) and _signature(x) == signature for x in twins)

    def _prepare(self, called: nn.Module, model: nn.Module) -> None:
        name = type(model).__name__
        compiled = (x for x in model.modules() if dynamo.original_module(x) is not x)
        if any(map(_has_matrix, compiled)):
            _say(f"{name} runs in FP8 where the script compiles it")
            return
        wrappers = [x for x in called.modules() if dynamo.original_module(x) is not x]
        for wrapper in wrappers:
            interception.bypass_compile(wrapper, dynamo.original_module(wrapper))
        if (owner := next(owners(prepare(model, self._options)), None)) is None:
            return  # it has said why
        self._owners.add(owner)
        self._signatures.add(_signature(model))
        self._stats = [(x, found) for x, found in self._stats if not found.is_removed]
        self._stats.append((name, owner.stats))
        how = "whole" if owner.blocks == [model] else f"{len(owner.blocks)} blocks"
        instead = ", in place of the script's torch.compile" if wrappers else ""
        _say(f"prepared {name} ({how}, {owner.options.recipe}){instead}")

    def _watch_graph(self, _: Any, decisions: Sequence[Decision]) -> Callable[[Any], None]:
        is_fp8 = any(decision.converted for decision in decisions)
        return lambda _: _leave_mark(self._folder, os.getpid()) if is_fp8 else None

    def summary(self) -> list[str]:
        lines = []
        for name, found in self._stats:
            line = f"{name} ran {found.coverage():.1%} of its last step's matmul FLOPs in FP8"
            worst = found.as_dict().get("fp8/worst_sqnr")
            lines.append(line if worst is None else f"{line}, at an SQNR of {worst:.1f} dB or more")
        return lines


@functools.cache
def _leave_mark(folder: Path, process: int) -> None:
    with contextlib.suppress(FileNotFoundError):  # a child has outlived the command
        (folder / str(process)).touch()


def _say(message: str) -> None:
    if not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
        print(f"fp8inductor: {message}", file=sys.stderr, flush=True)


def _unwrap(module: nn.Module) -> nn.Module:
    """Return what torch.compile, DDP or DeepSpeed has wrapped."""
    children = dict(module.named_children())
    is_wrapper = children.keys() in ({"_orig_mod"}, {"module"})
    has_parameters = any(True for _ in module.parameters(recurse=False))
    return _unwrap(*children.values()) if is_wrapper and not has_parameters else module


def _model_of(called: nn.Module) -> nn.Module | None:
    """Return the model to prepare for a module that was called from outside any other model.

    That may be one of its blocks, if the script calls `forward` or a `training_step` directly.
    """
    module = _unwrap(called)
    is_leaf = not any(module.children()) and dynamo.is_stock(module)
    # A LightningModule holds the model beside others, such as frozen encoders.
    if is_leaf or layers.is_linear(module) or hasattr(module, "training_step"):
        return None
    if any(isinstance(x, torch.jit.ScriptModule) for x in module.modules()):
        warn_once(f"{type(module).__name__} holds TorchScript, so it runs in high precision")
        return None
    is_part = False
    for parent, path in hierarchy.ancestors(called).items():
        blocks = (
            []
            if isinstance(parent, nn.ModuleList | nn.ModuleDict)
            else layers.repeated_blocks(parent)
        )
        if any(called in set(block.modules()) for block in blocks):
            return parent
        # A LightningModule's members are models of their own, unless it lists blocks itself.
        lists = [x for x in parent.children() if isinstance(x, nn.ModuleList | nn.ModuleDict)]
        if hasattr(parent, "training_step") and not any(map(layers.repeated_blocks, lists)):
            blocks = []
        is_part |= bool(blocks or roles.by_name(path))
    if layers.repeated_blocks(module):
        return module
    return module if _has_matrix(module) and not is_part else None


def _trainers_model_around(part: nn.Module) -> nn.Module | None:
    """Return the running trainer's model or reference if it holds `part`, such as its backbone."""
    trainer = running_trainer()
    own = (getattr(trainer, name, None) for name in ("model", "ref_model"))
    models = (_unwrap(x) for x in own if isinstance(x, nn.Module))
    return next((x for x in models if part in set(x.modules())), None)


def _has_matrix(module: nn.Module) -> bool:
    return any(x.dim() > 1 for x in module.parameters())


def _is_trainable(model: nn.Module) -> bool:
    return any(x.requires_grad for x in model.parameters())


def _signature(model: nn.Module) -> Hashable:
    """Return a key that a model shares with its copies. FSDP2 makes a class for each."""
    kind = type(model).__name__.removeprefix("FSDP")
    return kind, *(tuple(x.shape) for x in model.parameters() if not nn.parameter.is_lazy(x))
