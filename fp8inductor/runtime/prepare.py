"""`prepare` and `unprepare`, and the list of what a prepared model gets."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import backend
from ..compat import inductor
from ..core.diagnostics import fp8_did_not_run
from ..core.options import is_given, parse
from ..cuda_graphs.pace import Pace
from ..planning import torchao_layers
from . import audit, compiling, final_norm, frozen, head_loss, monitor, stats, user_hooks, weights
from .adapters import checkpoints, kv_cache, trainer, trl
from .masks import feature as masks
from .prepared import PreparedModel, owners

_Model = TypeVar("_Model", bound=nn.Module)

FEATURES = (
    frozen.install,  # first: it replaces the layers of a checkpoint's loader
    head_loss.install,  # outermost: it traces the logits, and the audit's look at them is no use
    trl.install,
    trainer.install,
    audit.install,
    stats.install,
    monitor.install,
    weights.install_all_gather,
    weights.install_cache,
    weights.install_release,
    compiling.install,
    final_norm.install,
    masks.install,
    checkpoints.install,
    kv_cache.install,
    user_hooks.install,
)
"""A region's hooks open in this order."""


def prepare(model: _Model, options: Mapping[str, Any] | None = None, **keywords: Any) -> _Model:
    """Compile `model` in place with the FP8 backend, per repeated block if it has any.

    Options are a dict or keywords, which win. They replace those of an earlier call. Returns
    `model`.
    """
    if not isinstance(options, Mapping | None):
        raise TypeError(f"fp8inductor: options must be a dict, not {type(options).__name__}")
    compiler = _compiler({**(options or {}), **keywords})
    inner = _unwrap(model, "prepare")
    if any(torchao_layers.is_fp8_layer(type(module)) for module in inner.modules()):
        fp8_did_not_run(torchao_layers.ADVICE, strict=compiler.options.strict)
        return model
    _remove_owners(inner)
    PreparedModel(inner, compiler, FEATURES).install()
    return model


def _compiler(given: Mapping[str, Any]) -> backend.Compiler:
    """`cuda_graphs` takes the place of Inductor's CUDA graphs, which fail under gradient
    accumulation (pytorch#169545) and inside checkpoints (pytorch#154306).
    """
    options, patches = parse(given)
    if inductor.setting("triton.cudagraphs", patches) and not is_given("cuda_graphs", given):
        options = dataclasses.replace(options, cuda_graphs="always")
    patches = patches | {"triton.cudagraphs": False}
    pace = None if options.cuda_graphs == "never" else Pace(options.cuda_graphs == "always")
    return backend.Compiler(options, patches, stamped=True, pace=pace)


def unprepare(model: _Model) -> _Model:
    """Undo `prepare` on `model`, and on any prepared model inside it. Returns `model`."""
    inner = _unwrap(model, "unprepare")
    _remove_owners(inner)
    if any(owners(inner)):
        raise ValueError("fp8inductor: this is only part of a prepared model. Unprepare the whole")
    frozen.restore(inner)
    return model


def _remove_owners(model: nn.Module) -> None:
    """Remove the owners of these blocks, whose root may be gone, as after `merge_and_unload`."""
    modules = set(model.modules())
    for owner in list(owners(model)):
        if modules.issuperset(owner.blocks):
            weights.stop_all_gather(owner)
            owner.remove()


def _unwrap(model: Any, function: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"fp8inductor: {function} takes an nn.Module, not {type(model).__name__}")
    if "_orig_mod" in dict(model.named_children()):
        raise TypeError(
            f"fp8inductor: {function} takes the model itself, not torch.compile's wrapper"
        )
    return _unwrap(model.module, function) if isinstance(model, DistributedDataParallel) else model
