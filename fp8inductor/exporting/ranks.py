"""Lets all ranks gather a sharded model while rank 0 writes it, and fail together."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from .errors import CannotExportError, listed

_Result = TypeVar("_Result")


def is_sharded(tensors: Mapping[str, Tensor]) -> bool:
    return any(isinstance(tensor, DTensor) for tensor in tensors.values())


def check_same_keys(tensors: Mapping[str, Tensor]) -> None:
    """Raise `CannotExportError` on every rank, unless all of them have the same tensors."""
    keys: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(keys, set(tensors))
    if partial := set.union(*keys) - set.intersection(*keys):
        raise CannotExportError(
            f"{listed(sorted(partial))}: only some ranks have it, as in a pipeline"
        )


def on_rank_zero(
    work: Callable[[], _Result], follow: Callable[[], object] = lambda: None
) -> _Result | None:
    """Run `work` on rank 0, and raise its error on all ranks.

    `follow` must join whichever collectives of `work` this rank has not joined yet.
    """
    result, failure = None, None
    try:
        result = None if dist.get_rank() else work()
    except Exception as error:
        failure = error
    follow()
    messages = [None if failure is None else f"{type(failure).__name__}: {failure}"]
    dist.broadcast_object_list(messages, src=0)
    if failure is not None:
        raise failure
    if messages[0] is not None:
        raise RuntimeError(f"fp8inductor: the export failed on rank 0, with {messages[0]}")
    return result


def whole(tensor: Tensor) -> Tensor:
    """Return the full tensor, which for a DTensor takes a collective."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):  # under CPU offload, a shard is not on its mesh's device
        return tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    return tensor
