"""Lets all ranks gather a model while the first one writes it, and fail together."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from .errors import CannotExportError, listed

_Result = TypeVar("_Result")


class Ranks:
    """Only a sharded model makes ranks talk, so that any other can be exported by one alone."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._sharded = any(isinstance(tensor, DTensor) for tensor in tensors.values())
        self._writes = not (dist.is_available() and dist.is_initialized() and dist.get_rank())
        if self._sharded:
            keys: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(keys, set(tensors))
            if partial := set.union(*keys) - set.intersection(*keys):
                raise CannotExportError(
                    f"{listed(sorted(partial))}: only some ranks have it, as in a pipeline"
                )

    def on_first(
        self, work: Callable[[], _Result], follow: Callable[[], object] = lambda: None
    ) -> _Result | None:
        """Runs `work` on the first rank, and raises its error on all.

        `follow` must join whichever collectives of `work` this rank has not joined yet.
        """
        if not self._sharded:
            return work() if self._writes else None
        result, failure = None, None
        try:
            result = work() if self._writes else None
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
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):  # under CPU offload, a shard is not on its mesh's device
        return tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    return tensor
