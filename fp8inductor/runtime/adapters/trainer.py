"""Prepares a Hugging Face Trainer's reference model, and logs `stats` through the Trainer."""

import contextlib
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from ...compat import dynamo, interception
from ...core.diagnostics import warn_once
from ..prepared import PreparedModel, owners
from ..region import Call
from ..stats import stats

_TOO_LATE = (
    "under {setting}, the trainer runs its reference model before the policy, and so in high "
    "precision. A preference loss or a KL then starts from FP8's rounding. Call prepare on the "
    "reference too, with the policy's options, or start the script with `fp8inductor run`"
)
_CACHED = (
    "the reference's log-probabilities come from the dataset's cache, which does not say whether "
    "they were computed in FP8. If not, a preference loss starts from FP8's rounding: call "
    "dataset.cleanup_cache_files(), or turn off precompute_ref_log_probs"
)


def running_trainer() -> Any:
    """Return the innermost Trainer whose method is on this thread's stack, or None."""
    kind = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    frame = inspect.currentframe() if kind else None
    while frame := frame and frame.f_back:
        # Reading a frame's locals keeps them alive, so only trainers' frames are read.
        is_trainers = frame.f_globals.get("__name__", "").startswith(
            ("trl.", "transformers.trainer")
        )
        if is_trainers and kind and isinstance(found := frame.f_locals.get("self"), kind):
            return found
    return None


def install(prepared: PreparedModel) -> None:
    """A trainer makes its reference after `prepare`, so look for it at the policy's calls."""
    seen = weakref.WeakSet[Any]()

    def look(_: Call) -> contextlib.AbstractContextManager[None]:
        if (trainer := running_trainer()) and trainer not in seen:
            seen.add(trainer)
            if prepared in owners(trainer.model):
                _prepare_reference(prepared, trainer)
        return contextlib.nullcontext()

    prepared.add_hook(prepared.model, look)


def _prepare_reference(policy: PreparedModel, trainer: Any) -> None:
    reference = getattr(trainer, "ref_model", None)
    if not isinstance(reference, nn.Module) or any(owners(reference)):
        has_run = reference is not None and any(x.stats.has_run for x in owners(reference))
        is_precomputed = getattr(trainer.args, "precompute_ref_log_probs", False)
        if is_precomputed and trainer.is_in_train and not has_run:
            warn_once(_CACHED)
        return
    # Under torch_compile, a wrapper would take the prepared reference away from this backend.
    if dynamo.original_module(reference) is reference:
        twin = policy.for_model(trainer.accelerator.unwrap_model(reference))
        twin.install()
        policy.undo.callback(twin.remove)
    for setting in ("precompute_ref_log_probs", "use_vllm"):
        if getattr(trainer.args, setting, False):
            warn_once(_TOO_LATE.format(setting=setting))


class StatsCallback:
    """Adds `stats` to each log of a Hugging Face Trainer: ``callbacks=[StatsCallback()]``.

    It is no subclass of `TrainerCallback`, so that this package can be imported without it.
    """

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Move ahead of the callbacks that write logs out, which the Trainer puts first."""
        handler = running_trainer().callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)
        if not interception.is_installed():  # `run` prepares the model at its first call
            stats(handler.model)  # a model that is not prepared fails now, not at the first log

    def on_log(
        self, args: Any, state: Any, control: Any, *, logs: dict[str, float], model: Any, **_: Any
    ) -> None:
        found = stats(model)
        logs.update(found)
        state.log_history[-1].update(found)

    def __getattr__(self, event: str) -> Callable[..., None]:
        if not event.startswith("on_"):
            raise AttributeError(event)
        return lambda *_, **__: None
