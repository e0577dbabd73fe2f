"""Hands a block's attention to our op, through transformers' `AttentionInterface`."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.attention import WIDTH_MULTIPLE
from .op import varlen_attention

NAME = "fp8inductor"


class Ranges(NamedTuple):
    """What a block is given in place of its mask: the arguments of `varlen_attention`."""

    offsets: Tensor
    launches: Tensor


def registry() -> Any:
    """Return transformers' attention functions, or None if no model of it can exist yet."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS", None)


def padded_width(query: Tensor, value: Tensor) -> int:
    return -(-max(query.shape[-1], value.shape[-1]) // WIDTH_MULTIPLE) * WIDTH_MULTIPLE


def applied_cap(module: Any, softcap: float | None) -> float | None:
    """Under SDPA, which is Gemma 2's default in transformers 5.17, the model drops its cap."""
    if softcap is None:
        return None
    config = getattr(module.config, "original", module.config)
    return None if config._attn_implementation == "sdpa" else float(softcap)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Ranges,
    dropout: float = 0.0,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes ``[batch, heads, tokens, width]``, and returns ``[batch, tokens, heads, width]``."""
    if dropout:
        raise RuntimeError(
            "fp8inductor: attention's dropout was turned on after the first step. "
            "Call prepare again"
        )
    device, width = query.device.type, padded_width(query, value)
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    q, k, v = (x.transpose(1, 2).flatten(0, 1).to(dtype) for x in (query, key, value))
    q, k, v = (x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1])) for x in (q, k, v))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    cap = applied_cap(module, softcap)
    out, _lse = varlen_attention(
        q.contiguous(), k.contiguous(), v.contiguous(), s_aux, *attention_mask, scale, cap
    )
    return out[..., : value.shape[-1]].unflatten(0, (query.shape[0], -1)).contiguous(), None


class Config:
    """A module's view of its config, in which attention has another name.

    The model's own config stays as it is, because its masks and its other users depend on it.
    """

    def __init__(self, original: Any, name: str) -> None:
        self.original, self._attn_implementation = original, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


@contextlib.contextmanager
def switched(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Make these attention modules call `attend`."""
    plain = [(vars(x), x.config) for x in modules if not isinstance(x.config, Config)]
    try:
        for attributes, config in plain:
            attributes["config"] = Config(config, NAME)
        yield
    finally:
        for attributes, config in plain:
            attributes["config"] = config
