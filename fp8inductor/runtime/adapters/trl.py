"""Runs TRL's fused LM head through this backend, if `head` or `include` asks for the head.

TRL never calls the head: it passes its weight to an ``autograd.Function``, and has no hook for
another. So that function is replaced for the length of a prepared model's call.
"""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...compat import dynamo
from ..fused_head import compile_for, logits_of, why_never_fused
from ..lazy_logits import Expression
from ..prepared import PreparedModel
from ..region import Call

_MODULE, _FUNCTION = "trl.trainer.utils", "_ChunkedLogProbFunction"
_PARAMETERS = (
    *("ctx", "hidden", "weight", "bias", "targets", "temperature", "chunk_size"),
    *("final_logit_softcapping", "logit_scale", "outputs"),
    *("support_ids", "score_ids", "vocab_size"),
)
"""With any others, it is a version of the function that this file does not know."""
_OUTPUTS = {"log_probs", "entropy", "is_top1"}


def install(prepared: PreparedModel) -> None:
    heads = [x for x in prepared.outer_linears if x in prepared.compiled]
    heads = [x for x in heads if isinstance(x, nn.Linear) and not why_never_fused(prepared, x)]
    if heads:
        scorer = functools.cache(lambda head: compile_for(prepared, head, _score))
        prepared.add_hook(prepared.model, functools.partial(_replace, heads, scorer))


def _replace(
    heads: list[Any], scorer: Callable[..., Any], call: Call
) -> contextlib.AbstractContextManager[Any]:
    module = sys.modules.get(_MODULE) if call.kwargs.get("fused_lm_head") else None
    original = getattr(module, _FUNCTION, None)
    if not _is_known(original) or dynamo.is_forced_eager():
        return contextlib.nullcontext()
    apply = torch.compiler.disable(functools.partial(_apply, heads, scorer, original))
    return mock.patch.object(module, _FUNCTION, types.SimpleNamespace(apply=apply))


def _is_known(function: Any) -> bool:
    is_class = isinstance(function, type) and issubclass(function, torch.autograd.Function)
    return is_class and tuple(inspect.signature(function.forward).parameters) == _PARAMETERS


def _apply(heads: list[nn.Linear], scorer: Callable[..., Any], original: Any, *args: Any) -> Any:
    """Stand in for TRL's function, and leave to it the calls that the fused op cannot serve."""
    given = dict(zip(_PARAMETERS[1:], args, strict=False))
    head = next((x for x in heads if x.weight is given["weight"]), None)
    if head is None or len(args) != len(_PARAMETERS) - 1 or not _can_serve(head, given):
        return original.apply(*args)
    inputs = (given["hidden"], given["targets"], _expression(given), tuple(given["outputs"]))
    log_probs, entropy, is_top1 = scorer(head)(*inputs)
    return log_probs, entropy, None, None, is_top1, None


def _can_serve(head: nn.Linear, given: dict[str, Any]) -> bool:
    hidden, weight = given["hidden"], head.weight
    is_plain = type(hidden) is Tensor and type(weight) is nn.Parameter
    return (
        is_plain
        and not hasattr(weight, "ds_id")  # ZeRO-3 gathers it only inside TRL's own backward
        and (given["bias"] is head.bias and len(hidden) > 1)
        and (torch.is_autocast_enabled(hidden.device.type) or hidden.dtype == weight.dtype)
        and _OUTPUTS.issuperset(given["outputs"])
        and all(given[name] is None for name in ("support_ids", "score_ids", "vocab_size"))
    )


def _expression(given: dict[str, Any]) -> Expression:
    logits: Expression = ("to", ("linear", 0), torch.float32)
    logits = ("mul", logits, repr(float(given["logit_scale"])))
    if given["final_logit_softcapping"] is not None:
        cap = repr(float(given["final_logit_softcapping"]))
        logits = ("mul", ("tanh", ("div", logits, cap)), cap)
    return ("div", logits, repr(float(given["temperature"])))


def _score(
    self: nn.Linear, hidden: Tensor, labels: Tensor, expression: Expression, wanted: tuple[str, ...]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    logits = logits_of(expression, [(self, hidden)])
    log_probs = -F.cross_entropy(logits, labels, reduction="none")
    entropy = torch.special.entr(logits.softmax(-1)).sum(-1) if "entropy" in wanted else None
    return log_probs, entropy, logits.argmax(-1) == labels if "is_top1" in wanted else None
