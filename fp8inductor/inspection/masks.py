"""Pads or packs a transformers batch, and says what a batch's mask hides."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

IGNORED = -100
"""The label that transformers' losses ignore."""
SKIPPED = "fast_attention: attention ran on"
"""How the note begins if a prepared model has skipped what its mask hides."""


def padded(inputs: Mapping[str, Tensor], share: float) -> dict[str, Tensor]:
    """Pad about `share` of the tokens, on the right. Lengths fall evenly from row to row."""
    ids = inputs["input_ids"]
    batch, length = ids.shape
    spread = min(share, 1 - share) * (torch.linspace(-1, 1, batch) if batch > 1 else torch.zeros(1))
    lengths = (length * (1 - share - spread)).round().clamp(min=2)
    is_real = (torch.arange(length) < lengths[:, None]).to(ids.device)
    labels = {k: x.masked_fill(~is_real, IGNORED) for k, x in inputs.items() if k == "labels"}
    return {**inputs, "attention_mask": is_real.long(), **labels}


def packed(inputs: Mapping[str, Tensor], documents: int) -> dict[str, Tensor]:
    """Cut each row into `documents` at random places, which `position_ids` show."""
    ids = inputs["input_ids"]
    token = torch.arange(ids.shape[1]).expand(ids.shape)
    cuts = torch.rand(len(ids), ids.shape[1] - 1).argsort()[:, : documents - 1] + 1
    starts = torch.zeros_like(token).scatter(1, cuts, cuts).cummax(1).values
    return {**inputs, "position_ids": (token - starts).to(ids.device)}


def notes(inputs: Mapping[str, Any]) -> list[str]:
    """Return a note if the batch has padding or packed documents."""
    mask, positions = (inputs.get(x) for x in ("attention_mask", "position_ids"))
    given = positions if mask is None else mask
    if type(given) is not Tensor or given.dim() != 2 or given.is_meta or not given.numel():
        return []
    batch, length = given.shape
    if mask is None:
        begins = given.diff(prepend=given[:, :1]) != 1
        lengths = (begins.flatten().cumsum(0) - 1).bincount()
        what, rest = f"{len(lengths)} documents", "attention skips the rest"
    else:
        lengths = given.count_nonzero(1)
        what = f"{1 - int(lengths.sum()) / given.numel():.0%} padding"
        rest = "attention skips the rest, and the blocks skip padding that no label counts"
    if (lengths == length).all():
        return []
    share = int(lengths.square().sum()) / (batch * length**2)
    return [
        f"with {what}, {share:.0%} of attention's pairs of tokens lie within one sequence. Under "
        f"prepare, {rest}, if the model allows. These figures are for all tokens; "
        "`fp8inductor bench` shows what is skipped"
    ]
