"""Decomposes the custom op that Hugging Face compiles for non-bf16 experts: a loop over the groups.

A converted one becomes torch ops, so that the passes see its three GEMMs.

    grouped_mm_fallback(x, w, offs)  ->  _grouped_mm(x.bfloat16(), w.bfloat16(), offs).to(x.dtype)
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.proxy import GraphAppendingTracer

from ..compat import schemas, symbolic
from .provenance import meta_without_value, value_of

_ARGUMENTS = ("input", "weight", "offs")
_ALIGNMENT = 8
"""In bf16 elements: ``_grouped_mm`` needs row strides that are multiples of 16 bytes."""


def matches(node: fx.Node) -> bool:
    return schemas.custom_op_name(node.target) == "transformers::grouped_mm_fallback"


def decompose(node: fx.Node) -> None:
    """Replace the custom op by torch ops, which inherit its tags."""
    tracer, new = GraphAppendingTracer(node.graph), node.prev
    named: dict[str, Any] = dict(zip(_ARGUMENTS, node.args, strict=False)) | node.kwargs
    proxies: list[Any] = [fx.Proxy(named[name], tracer) for name in _ARGUMENTS]
    x, weight, offs = proxies
    with node.graph.inserting_before(node):
        result: Any = _grouped_mm_like_loop(x, weight, offs, like=value_of(named["weight"]))
    while (new := new.next) is not node:
        new.meta = meta_without_value(node)
    result.node.meta = dict(node.meta)
    node.replace_all_uses_with(result.node)
    node.graph.erase_node(node)


def _grouped_mm_like_loop(x: Tensor, weight: Tensor, offs: Tensor, *, like: Tensor) -> Tensor:
    """Compute the loop with ``_grouped_mm``. `like` is the example value of `weight`."""
    k, n = map(symbolic.hint, like.shape[1:])
    # The loop leaves zeros after the last group, in its result and in the input's gradient.
    in_group = (torch.arange(x.size(0), device=like.device) < offs[-1]).unsqueeze(1)
    x, weight = torch.where(in_group, x, 0).bfloat16(), weight.bfloat16()
    inner, outer = sorted(map(symbolic.hint, like.stride()[1:]))
    lengths = (k, n, outer, symbolic.hint(like.stride(0)))
    if inner != 1 or any(length % _ALIGNMENT for length in lengths):
        x = F.pad(x, (0, -k % _ALIGNMENT))
        weight = F.pad(weight, (0, -n % _ALIGNMENT, 0, -k % _ALIGNMENT)).contiguous()
    product = torch._grouped_mm(x.contiguous(), weight, offs.int())
    product = product.flatten().view_as(product)  # so that its gradient is contiguous too
    return torch.where(in_group, product[:, :n], 0).to(like.dtype)
