"""Finds what a block does with its mask and its tokens, by running a twin of it on meta tensors.

The twin has no hooks and no values, so a probe changes nothing and never communicates.
"""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...compat import dispatch, dynamo
from ...compat.dispatch import tensors_in
from ...core.diagnostics import log
from ...kernels.attention import MAX_WIDTH
from ...model import layers
from . import interface, op, spans
from .inputs import NO_MASK, SCALARS, Inputs, Recorder, is_cache
from .tokenwise import PRIMES, Tokenwise

_PROBE = "fp8inductor_probe"
_MASK = interface.Ranges(*2 * [torch.empty(0, device="cpu")])


class Attention(NamedTuple):
    """What a block needs for `fast_attention`."""

    refusal: str = ""
    modules: tuple[str, ...] = ()
    """The attention modules, by their names in the block."""
    has_sinks: bool = False


class _Request(NamedTuple):
    module: Any
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    options: dict[str, Any]


def attention(block: nn.Module, inputs: Inputs, dtype: torch.dtype) -> Attention:
    try:
        twin, requests, _ = _run(block, inputs, dtype, lambda x, _: x.shape)
    except Exception as error:
        return Attention(f"{_failing_module(error)} needs its dense mask, real values or a cache")
    if not requests:
        return Attention("the block does not use transformers' AttentionInterface")
    names = {module: name for name, module in twin.named_modules()}
    refusals = (_refusal(x, inputs.hidden, dtype) for x in requests)
    return Attention(
        next(filter(None, refusals), ""),
        tuple(dict.fromkeys(names[x.module] for x in requests)),
        all(x.options.get("s_aux") is not None for x in requests),
    )


def _refusal(request: _Request, hidden: Tensor, dtype: torch.dtype) -> str:
    _, q, k, v, mask, options = request
    if mask is not _MASK or {(len(x), x.shape[2]) for x in (q, k, v)} != {hidden.shape[:2]}:
        return "the block does not hand its own mask and tokens to attention"
    if options.get("dropout"):
        return "it has dropout"
    if (width := interface.padded_width(q, v)) > MAX_WIDTH:
        return f"its heads are wider than {MAX_WIDTH}"
    if not _is_standard(request):
        return "it computes more than its arguments describe"
    if hidden.is_cpu:
        return ""
    if not (hidden.is_cuda and (v.itemsize == 2 or torch.is_autocast_enabled("cuda"))):
        return "FlashAttention needs 16-bit values on a CUDA GPU"
    has_cap = interface.applied_cap(request.module, options.get("softcap")) is not None
    return op.kernel_fault(hidden.device, dtype, q.shape[1], k.shape[1], width, has_cap)


def _is_standard(request: _Request) -> bool:
    """Compare the model's own attention function with ours, on a few tokens."""
    module, *qkv, _, options = request
    generator, length = torch.Generator().manual_seed(0), 6

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu")

    q, k, v = [random(1, x.shape[1], length, x.shape[3]) for x in qkv]
    if (sinks := options.get("s_aux")) is not None:
        options = options | {"s_aux": random(*sinks.shape)}
        vars(module).update(
            {n: options["s_aux"] for n, x in module.named_parameters() if x is sinks}
        )
    if options.get("softcap") is not None:  # a usual cap would hardly change these scores
        options = options | {"softcap": 0.5}
    visible = torch.ones(1, length, length, dtype=torch.bool, device="cpu").tril().triu(-3)
    found = spans.read(visible)
    planned = found and spans.plan(found, length)
    assert planned
    try:
        own = _own_attention(module)
        with torch.autocast("cpu", enabled=False):
            expected, _ = own(module, q, k, v, visible[None].float().log(), **options)
            actual, _ = interface.attend(module, q, k, v, interface.Ranges(*planned), **options)
        return actual.shape == expected.shape and torch.allclose(actual, expected, atol=1e-3)
    except Exception:
        return False


def _own_attention(module: Any) -> Any:
    module.config = getattr(module.config, "original", module.config)
    default = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    return interface.registry().get(module.config._attn_implementation, default)


def foresight(block: nn.Module, inputs: Inputs, dtype: torch.dtype) -> str:
    """Return how a token of a block without a mask may see later ones in attention, or ""."""
    generator, reason = torch.Generator().manual_seed(0), "has attention that may see later tokens"
    try:
        for module, *like, mask, options in _run(block, inputs, dtype, lambda x, _: x.shape)[1]:
            shapes = [(1, x.shape[1], 6, x.shape[3]) for x in like]
            qkv = [torch.randn(x, generator=generator, device="cpu") for x in shapes]
            own = functools.partial(_own_attention(module), module, **options | {"dropout": 0.0})
            with torch.autocast("cpu", enabled=False):
                whole, start = own(*qkv, mask)[0], own(*(x[:, :, :4] for x in qkv), mask)[0]
            if not torch.allclose(whole[:, :4], start, atol=1e-4):
                return reason
    except Exception:
        return reason
    return ""


def mixing(block: nn.Module, inputs: Inputs, dtype: torch.dtype) -> str:
    """Return how a block's tokens may affect each other outside attention, or ""."""
    scalars = []
    for tokens in PRIMES:

        def flat(x: Tensor, axis: int | None, tokens: int = tokens) -> Any:
            return None if axis is None else (*x.shape[:axis], 1, tokens, *x.shape[axis + 2 :])

        watch = Tokenwise(tokens)
        try:
            twin, requests, results = _run(block, inputs, dtype, flat, watch)
        except Exception as error:
            return f"has a part, {_failing_module(error)}, that does not run on a flat batch"
        if reason := _mixing_in(watch, tokens, inputs, requests, *results):
            return reason
        scalars.append((watch.scalars, [x.options.get("scaling") for x in requests]))
        requests.clear()
        del results
        if watch.has_survivors():  # such as a router's logits, which a loss may read later
            return "stores a tensor by token"
        del twin
    return "" if scalars[0] == scalars[1] else "computes with the number of tokens"


def _mixing_in(
    watch: Tokenwise,
    tokens: int,
    inputs: Inputs,
    requests: list[_Request],
    output: Any,
    cache: Recorder,
) -> str:
    if watch.mixing:
        return f"mixes tokens outside attention, or counts them ({watch.mixing})"
    shapes = [x.shape for x in tensors_in(output)]
    if not shapes or any(x[:2] != (1, tokens) and x[:1] != (tokens,) for x in shapes):
        return "returns a tensor that is not by token"
    mask = None if inputs.mask is NO_MASK else _MASK
    if any(x.mask is not mask or watch.axes(x.key) != [2] for x in requests):
        return "attends to more than its own tokens"
    if cache.states and (
        [watch.axes(x) for x in cache.states] != [[2], [2]]
        or [getattr(x.module, "layer_idx", None) for x in requests] != [cache.layer_idx]
    ):
        return "keeps more than its own keys and values in the cache"
    return ""


def _failing_module(error: Exception) -> str:
    log.debug("a probe of a block failed", exc_info=error)
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((type(x).__name__ for x in owners[::-1] if isinstance(x, nn.Module)), "the block")


def _run(
    block: nn.Module,
    inputs: Inputs,
    dtype: torch.dtype,
    shape_of: Callable[[Tensor, int | None], Any],
    watch: Tokenwise | None = None,
) -> tuple[nn.Module, list[_Request], tuple[Any, Recorder]]:
    """`shape_of` gives an input's shape from its axis of tokens, or None if it must not be used."""
    requests: list[_Request] = []
    recorder = Recorder()

    def convert(x: Any) -> Any:
        if x is inputs.mask:
            return _MASK
        if isinstance(x, Tensor):
            shape = shape_of(x, inputs.token_axis(x)) if x.dim() else ()
            return object() if shape is None else _meta(x, dtype, shape)
        if type(x) is tuple:
            return tuple(map(convert, x))
        if isinstance(x, Mapping) and not watch:
            return {key: convert(value) for key, value in x.items()}
        return x if isinstance(x, SCALARS) else recorder if is_cache(x) else object()

    twin = _twin(block, "", dtype, requests)
    args, kwargs = convert(inputs.args), {key: convert(x) for key, x in inputs.kwargs.items()}
    with _NoPointers(), watch or contextlib.nullcontext():
        return twin, requests, (twin.forward(*args, **kwargs), recorder)


class _NoPointers(TorchFunctionMode):
    """A meta tensor's address is null, and Triton would launch a kernel on it all the same."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.data_ptr:
            raise RuntimeError("it launches a kernel of its own")
        return func(*args, **(kwargs or {}))


def _meta(x: Tensor, dtype: torch.dtype, shape: Any) -> Tensor:
    """Autocast does not act on meta tensors, so all floats get one dtype."""
    return torch.empty(shape, dtype=dtype if x.is_floating_point() else x.dtype, device="meta")


def _twin(module: Any, name: str, dtype: torch.dtype, requests: list[_Request]) -> Any:
    twin = dynamo.bare_copy(module)
    for key, x in module._parameters.items():
        twin._parameters[key] = x if x is None else nn.Parameter(_meta(x, dtype, x.shape), False)
    for key, x in module._buffers.items():
        twin._buffers[key] = x if x is None else _meta(x, dtype, x.shape)
    for key, x in module._modules.items():
        twin._modules[key] = x if x is None else _twin(x, key, dtype, requests)
    if hasattr(getattr(module, "config", None), "_attn_implementation"):
        twin.config = interface.Config(module.config, _PROBE)
        vars(twin)[_PROBE] = requests
    if any(layers.is_expert_stack(module, name, x) for x in module.parameters()) and (
        "Experts" in type(module).__name__ or name == "experts"
    ):
        twin.forward = functools.partial(_run_experts, twin.forward)
    return twin


def _run_experts(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Experts that are told each token's choices sort the tokens, but treat each alone."""
    hidden, *others = tensors_in((args, kwargs))
    if any(not x.is_floating_point() and x.shape[:-1] == hidden.shape[:-1] for x in others):
        return torch.empty_like(hidden)
    return forward(*args, **kwargs)


def _note_request(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    vars(module)[_PROBE].append(_Request(module, query, key, value, attention_mask, options))
    return value.new_empty(len(query), query.shape[2], query.shape[1], value.shape[3]), None


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide work from autograd, the random generator and modes, which a recomputation would miss."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        dispatch.no_dispatch_modes(),
        torch.random.fork_rng(devices=[]),
    ):
        yield


def register() -> None:
    interface.registry().register(interface.NAME, interface.attend)
    interface.registry().register(_PROBE, _note_request)
