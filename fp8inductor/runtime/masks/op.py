"""The attention op that a block's graph calls, and the check of its kernel on each GPU."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...kernels import attention
from ...kernels.attention import Flash, Reference
from . import spans

_library = torch.library.Library("fp8inductor", "FRAGMENT")


def gpu_kernel(cap: float | None) -> Any:
    if cap is None:
        return Flash
    from ...kernels.capped_attention import Capped

    return Capped(cap)


def _define(schema: str, function: Any, fake: Any) -> Any:
    def run(kernel_for: Any, *args: Any) -> Any:
        return function(kernel_for(args[-1]), *args[:-1])

    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _library.impl(name, functools.partial(run, gpu_kernel), "CUDA")
    _library.impl(
        name, torch.autocast("cpu", enabled=False)(functools.partial(run, Reference)), "CPU"
    )
    torch.library.register_fake(f"fp8inductor::{name}", fake, lib=_library)
    return getattr(torch.ops.fp8inductor, name).default


varlen_attention = _define(
    "varlen_attention(Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor offsets,"
    " Tensor launches, float scale, float? cap) -> (Tensor, Tensor)",
    attention.forward,
    lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[1::-1], dtype=torch.float32)),
)
_gradients = _define(
    "varlen_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse,"
    " Tensor offsets, Tensor launches, float scale, float? cap) -> (Tensor, Tensor, Tensor)",
    attention.backward,
    lambda grad, q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v)),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:-2], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.numbers = inputs[-2:]


def _backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    q, k, v, sinks, offsets, launches, out, lse = ctx.saved_tensors
    found = _gradients(grad.contiguous(), q, k, v, out, lse, offsets, launches, *ctx.numbers)
    of_sinks = None
    if sinks is not None and ctx.needs_input_grad[3]:
        share = (sinks.float() - lse.t()).exp()
        of_sinks = -(share * (grad.float() * out).sum(-1)).sum(0).to(sinks.dtype)
    return *found, of_sinks, None, None, None, None


torch.library.register_autograd(varlen_attention, _backward, setup_context=_save, lib=_library)


@functools.cache
def kernel_fault(
    device: torch.device, dtype: torch.dtype, heads: int, groups: int, width: int, has_cap: bool
) -> str:
    """Return why the kernel cannot be used at this size, or "". What it takes depends on the
    card and on torch's build, so it is tried: with and without a window, and with padding.
    """
    cap, name = (1.5, "our kernel for soft caps") if has_cap else (None, "torch's FlashAttention")
    generator = torch.Generator().manual_seed(0)
    sizes = [(2 * 160, count, width) for count in (heads, heads, groups, groups)]
    tensors = (torch.randn(x, generator=generator, device="cpu") for x in sizes)
    grad, q, k, v = (x.to(device, dtype) for x in tensors)
    key = torch.arange(160, device="cpu")
    causal = (key <= key[:, None]) & torch.stack([key >= 9, key < 131])[:, None]
    for mask in (causal, causal & (key > key[:, None] - 40), causal | causal[:, -1:]):
        found = spans.read(mask)
        planned = found and spans.plan(found, 160)
        assert planned
        rest = planned[0].to(device), planned[1], width**-0.5
        results = []
        for kernel in (Reference(cap), gpu_kernel(cap)):
            try:
                with torch.autocast(device.type, enabled=False):
                    out, lse = attention.forward(kernel, q, k, v, None, *rest)
                    results.append(
                        (out, *attention.backward(kernel, grad, q, k, v, out, lse, *rest))
                    )
            except Exception as error:  # Triton's errors are no RuntimeErrors
                return f"{name} failed here ({' '.join(str(error).splitlines()[:1])})"
        for expected, actual in zip(*results, strict=True):
            if not (actual.float() - expected).norm() < 0.02 * expected.float().norm():
                return f"{name} differs from its reference here"
    return ""
