"""The custom op that Hugging Face compiles for experts that are not bf16: a loop over the groups.

A converted one is spelled out in torch's own ops, so that the passes see its three GEMMs.

    grouped_mm_fallback(x, w, ends)  ->  _grouped_mm(x.bfloat16(), w.bfloat16(), ends).to(x.dtype)
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.proxy import GraphAppendingTracer

from ..compat import schemas, symbolic
from .provenance import value_of

_ARGUMENTS = ("input", "weight", "offs")
_ALIGNMENT = 8
"""``_grouped_mm`` takes rows of a multiple of 16 bytes."""


def is_one(node: fx.Node) -> bool:
    return schemas.custom_op_name(node.target) == "transformers::grouped_mm_fallback"


def spell_out(node: fx.Node) -> None:
    """The new nodes get its tags, as the ops behind any other matmul do."""
    tracer, new = GraphAppendingTracer(node.graph), node.prev
    named: dict[str, Any] = dict(zip(_ARGUMENTS, node.args, strict=False)) | node.kwargs
    proxies: list[Any] = [fx.Proxy(named[name], tracer) for name in _ARGUMENTS]
    x, stack, ends = proxies
    with node.graph.inserting_before(node):
        result: Any = _product(x, stack, ends, like=value_of(named["weight"]))
    while (new := new.next) is not node:
        new.meta = {key: value for key, value in node.meta.items() if key != "example_value"}
    result.node.meta = dict(node.meta)
    node.replace_all_uses_with(result.node)
    node.graph.erase_node(node)


def _product(x: Tensor, stack: Tensor, ends: Tensor, *, like: Tensor) -> Tensor:
    """`like` is the stack's example value."""
    k, n = map(symbolic.hint, like.shape[1:])
    # The loop leaves zeros after the last group, in its result and in the input's gradient.
    counted = (torch.arange(x.size(0), device=like.device) < ends[-1]).unsqueeze(1)
    x, stack = torch.where(counted, x, 0).bfloat16(), stack.bfloat16()
    inner, outer = sorted(map(symbolic.hint, like.stride()[1:]))
    lengths = (k, n, outer, symbolic.hint(like.stride(0)))
    if inner != 1 or any(length % _ALIGNMENT for length in lengths):
        x = F.pad(x, (0, -k % _ALIGNMENT))
        stack = F.pad(stack, (0, -n % _ALIGNMENT, 0, -k % _ALIGNMENT)).contiguous()
    product = torch._grouped_mm(x.contiguous(), stack, ends.int())
    product = product.flatten().view_as(product)  # so that its gradient is contiguous too
    return torch.where(counted, product[:, :n], 0).to(like.dtype)
