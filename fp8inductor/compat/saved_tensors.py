"""Protects a tensor that autograd has saved from later mutation, by copy-on-write."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import dispatch, dynamo


@dynamo.untraced
def call_with_snapshot(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return ``function(x)``, whose backward pass reads the values that `x` has now."""
    if not torch.is_grad_enabled():
        return function(x)
    if not _can_copy_on_write(x):
        return function(x.clone())
    before = dispatch.last_sequence_nr()
    result = function(x)
    _snapshot(x, result, before)
    return result


@torch.compiler.disable
def _can_copy_on_write(x: Tensor) -> bool:
    """Return whether `_Snapshot` is usable: a saved tensor takes only one pair of hooks."""
    if dynamo.has_saved_tensor_hooks() or type(x) is not Tensor:
        return False
    if x.is_cuda:  # torch copies on the default stream
        return torch.cuda.current_stream(x.device) == torch.cuda.default_stream(x.device)
    return x.is_cpu


@torch.compiler.disable
def _snapshot(x: Tensor, result: Tensor, before: int) -> None:
    for node in _nodes_since(result.grad_fn, before):
        for saved in getattr(node, "_raw_saved_tensors", ()):
            tensor = None if saved.unpack_hook else saved.data
            if tensor is not None and dispatch.shares_storage(tensor, x):
                saved.register_hooks(_Snapshot, _Snapshot.unpack)


def _nodes_since(root: Any, before: int) -> Iterator[Any]:
    pending, seen = [root], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node._sequence_nr() > before:
            seen.add(node)
            pending += [x for x, _ in node.next_functions]
            yield node


class _Snapshot:
    def __init__(self, x: Tensor) -> None:
        self._original = self._values = x.detach()
        try:
            self._values = torch._lazy_clone(self._original)
        except RuntimeError:  # its memory is not from torch's own allocator, as in a CUDA graph
            self._values = self._original.clone()

    def unpack(self) -> Tensor:
        """Return the values. ``data_ptr()`` counts as a write, so the last use drops the clone."""
        address = torch._C._data_address  # type: ignore[attr-defined]
        is_last = not torch._C._autograd._get_current_graph_task_keep_graph()
        if is_last and address(self._values) == address(self._original):
            self._values = self._original
        return self._values
