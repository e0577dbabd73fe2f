"""Wrapper tensor subclasses: making one, tracing one, and changing a tensor's class in place."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx import traceback
from torch.utils.checkpoint import CheckpointPolicy

__all__ = ["is_fake"]

_Wrapper = TypeVar("_Wrapper", bound="Wrapper")


class Wrapper(Tensor):
    """A tensor without storage, whose ops all go to `__torch_dispatch__`."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def like(cls: type[_Wrapper], meta: Tensor, device: torch.device) -> _Wrapper:
        """Return one with the sizes, strides and dtype of `meta`."""
        return cls.make(
            meta.shape,
            meta.dtype,
            device,
            strides=meta.stride(),
            storage_offset=meta.storage_offset(),
        )

    @classmethod
    def make(
        cls: type[_Wrapper],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        **layout: Any,
    ) -> _Wrapper:
        with torch.inference_mode(False):  # a view of it must be able to share a version counter
            return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device, **layout)


def swap(a: Tensor, b: Tensor) -> None:
    """Exchange two tensors' classes, attributes and contents, so that all who hold one see it.

    ``torch.utils.swap_tensors`` refuses a tensor that has a view, or that dynamo has seen.
    """
    a.__class__, b.__class__ = b.__class__, a.__class__
    a.__dict__, b.__dict__ = b.__dict__, a.__dict__
    torch._C._swap_tensor_impl(a, b)


def is_in_autograd(x: Tensor) -> bool:
    """Return whether a leaf has what `swap` would leave behind: a gradient, a hook, or DDP's."""
    has_hooks = x._backward_hooks or x._post_accumulate_grad_hooks
    return bool(has_hooks) or x.grad is not None or x._use_count() > 1  # type: ignore[attr-defined]


@contextlib.contextmanager
def never_saved() -> Iterator[None]:
    """Make the partitioner recompute in backward the ops that are traced within."""
    meta = traceback.get_current_meta()
    outer = {key: meta.pop(key) for key in ("recompute", "ac_graph_id") if key in meta}
    meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    try:
        yield
    finally:
        del meta["recompute"]
        meta.update(outer)


def wait_for(result: Any) -> None:
    """Wait for the collective whose c10d op returned `result`."""
    for item in result if isinstance(result, tuple) else [result]:
        if isinstance(item, torch.ScriptObject):
            torch.distributed.Work.unbox(item).wait()
