"""Stops a capture ahead of any op that a replay might not repeat faithfully.

Inductor launches its Triton kernels itself, so only its other ops are seen here.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..compat import schemas
from ..compat.dispatch import TorchDispatchMode, tensors_in

_ATEN = {
    *("mm", "addmm", "bmm", "baddbmm", "_scaled_mm", "_scaled_mm_v2"),
    *("convolution", "convolution_backward", "sort", "topk", "cumsum", "histc"),
    *("randint", "rand", "randn", "native_dropout", "copy_", "fill_", "zero_", "clone"),
    *("empty", "empty_strided", "empty_like", "new_empty", "zeros", "_to_copy"),
    *("sum", "amax", "amin", "_addmm_activation", "_fused_rms_norm", "scatter_reduce_"),
    *("uniform", "exponential", "bernoulli_", "_assert_async", "_adaptive_avg_pool2d_backward"),
    *(
        f"_scaled_dot_product_{kind}_attention{phase}"
        for kind in ("flash", "cudnn", "efficient")
        for phase in ("", "_backward")
    ),
}
_GRADIENTS = {"weight_gradient", "grouped_weight_gradient"}
_OURS = {
    *("concat", "block_scaled_mm", "grouped_scaled_mm"),
    *("scaled_addmm", "scaled_addmm_", "varlen_attention", "varlen_attention_backward"),
    *_GRADIENTS,
}
_KNOWN = {"aten": _ATEN, "fp8inductor": _OURS}


class UnsafeError(Exception):
    """Its text completes "the graph is not captured, because"."""


class Watch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, weight_gradient: Callable[..., Any]) -> None:
        """``weight_gradient(op, *args)`` runs each op that may add to a ``.grad``."""
        super().__init__()
        self._weight_gradient = weight_gradient

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.__name__ == "graphsafe_run_with_rng_state":
            check(args[0], args[1:], kwargs)
        elif check(op, args, kwargs) in _GRADIENTS:
            return self._weight_gradient(op, *args)
        return op(*args, **kwargs)


def is_foreign(target: Any) -> bool:
    """Return whether a node of dynamo's graph is a collective, or another library's op."""
    namespace = schemas.namespace_of(target)
    return namespace is not None and namespace not in (*_KNOWN, "prims")


def check(op: Any, args: Any, kwargs: dict[str, Any]) -> str:
    """Return the op's name, or raise."""
    name = op.__name__.partition(".")[0]
    tensors = tensors_in([*args, *kwargs.values()])
    on_host = [x.is_cpu for x in tensors]
    if name == "_local_scalar_dense" and all(on_host):  # a host's input is part of the key
        return name
    if name == "_grouped_mm":  # elsewhere it loops over offsets that it reads
        is_known = args[0].dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] == 9
    else:
        is_known = name in _KNOWN.get(op.namespace, ()) or getattr(op, "is_view", False)
    if not is_known:
        raise UnsafeError(f"it runs {op.namespace}::{name}, which is not known to be safe")
    if "efficient" in name and any(type(x) is float and x for x in args):
        raise UnsafeError("this attention keeps the seed of its dropout on the host")
    goes_to_host = name == "_to_copy" and torch.device(kwargs.get("device", "cuda")).type == "cpu"
    if goes_to_host or ("attention" not in name and any(on_host)):
        raise UnsafeError(f"it runs {name} on the host's memory")
    return name
