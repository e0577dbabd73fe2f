"""Keeps a prepared model's frozen weights in FP8: a checkpoint's, and `fp8_frozen_weights`."""

import contextlib

import torch
from torch import Tensor, nn

from ..core import devices
from ..core.diagnostics import fp8_did_not_run, warn_once
from ..core.recipes import RECIPES
from ..distributed.shards import Shard
from ..storage import checkpoints, freezing
from ..storage.layout import Layout
from ..storage.tensor import dense
from .prepared import PreparedModel
from .region import Call

_NOTHING_FROZEN = "fp8_frozen_weights is set, but no weight that runs in FP8 is frozen"
_KEPT = "fp8_frozen_weights leaves {} in high precision"
_EXPANDED = (
    "FSDP2 has expanded this checkpoint's FP8 weights to high precision. Set fp8_frozen_weights to "
    "keep its shards in FP8"
)
_QUANTIZED = (
    "the linears that are quantized to integers or to 4 bits, such as {name}, do not run in FP8. "
    "To train adapters on an FP8 base, load the 16-bit model and set fp8_frozen_weights"
)


def install(prepared: PreparedModel) -> None:
    model, options = prepared.model, prepared.options
    try:
        checkpoints.adopt(model)
    except checkpoints.CannotAdoptError as error:
        fp8_did_not_run(str(error), strict=options.strict)
    if prepared.quantized:
        fp8_did_not_run(_QUANTIZED.format(name=prepared.quantized[0]), strict=options.strict)
    if options.fp8_frozen_weights or any(map(freezing.is_in_fp8, model.parameters())):
        freezer = _Freezer(prepared)
        for module in {prepared.model, *prepared.compiled}:
            prepared.add_hook(module, freezer)


def restore(model: nn.Module) -> None:
    for shard in Shard.all_in(model):
        if (local := shard.local) is not (values := dense(local)):
            shard.local = values
    for module in model.modules():
        freezing.restore(module)


class _Freezer:
    """Casts now, and again at the first call: a trainer may add adapters or shard in between."""

    def __init__(self, prepared: PreparedModel) -> None:
        self._prepared, self._seen = prepared, prepared.cast_weights
        self._has_run = self._has_trained = False
        self._cast()
        self._stored = any(map(freezing.is_in_fp8, prepared.model.parameters()))

    def __call__(self, _: Call) -> contextlib.AbstractContextManager[None]:
        if torch.is_grad_enabled() and not self._has_trained:
            self._has_trained = True
            freezing.thaw_trained(self._prepared.model)  # a checkpoint's, in a full fine-tune
        if not self._has_run:
            self._has_run = True
            self._check(self._cast())
        return contextlib.nullcontext()

    def _cast(self) -> set[str]:
        """Return the kinds of weights that had to stay in high precision."""
        prepared, kept = self._prepared, set[str]()
        if not prepared.options.fp8_frozen_weights:
            return kept
        shards = {owner: x for x in Shard.all_in(prepared.model) for owner in x.owners}
        chosen = freezing.choose(
            prepared.model, prepared.compiled, prepared.rules, prepared.options
        )
        for owner, layout in chosen:
            weight = getattr(*owner)
            if owner in shards:
                kept.add(_cast_shard(shards[owner], layout))
            elif not freezing.can_cast(weight):
                kept.add(f"weights of class {type(weight).__name__} on {weight.device.type}")
            else:
                if not (owner in self._seen or _no_fp8(weight)):
                    freezing.freeze(owner, layout)
                self._seen.add(owner)
        return kept - {""}

    def _check(self, kept: set[str]) -> None:
        model, options = self._prepared.model, self._prepared.options
        for kind in sorted(kept):
            warn_once(_KEPT.format(kind))
        stored = list(filter(freezing.is_in_fp8, model.parameters()))
        if any(map(_no_fp8, stored)):  # Triton cannot read FP8 there. The planner says why
            restore(model)
        is_sharded = any(True for _ in Shard.all_in(model))
        if options.fp8_frozen_weights and not (stored or kept or self._seen or is_sharded):
            warn_once(_NOTHING_FROZEN)
        is_frozen = not all(x.requires_grad for x in model.parameters())
        if self._stored and is_sharded and is_frozen and not (stored or options.fp8_frozen_weights):
            warn_once(_EXPANDED)


def _no_fp8(weight: Tensor) -> bool:
    return bool(devices.why_no_fp8(weight.device))


def _cast_shard(shard: Shard, layout: Layout) -> str:
    """Store this rank's rows in FP8, which changes no collective. Or return why not."""
    local = shard.local
    if freezing.is_in_fp8(local) or _no_fp8(local):
        return ""
    is_by_output = len(layout.shape) == 3 or not layout.transposed
    if not (shard.holds_whole_rows and is_by_output and freezing.can_cast(local)):
        return "FSDP2's shards that are padded, offloaded, or not whole rows of outputs"
    to = layout.format if layout.format.per_row else RECIPES["rowwise"].weight_format
    frozen = freezing.cast(local, layout._replace(shape=tuple(local.shape), format=to))
    if local.is_cuda:  # FSDP2 reads shards on a stream of its own
        torch.cuda.synchronize(local.device)
    shard.local = frozen
    return ""
