"""Coordinate an export between ranks.

All ranks gather a sharded model while rank 0 writes it, and they fail together. Any rank may export
an unsharded one, and none knows whether others will, so replicas use no collective. They elect a
writer through the process group's key-value store instead.
"""

import collections
import hashlib
import os
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .errors import CannotExportError, listed

_Result = TypeVar("_Result")

_exports = collections.Counter[str]()
"""How often this process has exported a model to a folder, by their fingerprint."""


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


def full_tensor(tensor: Tensor) -> Tensor:
    """Return the full tensor, which for a DTensor takes a collective."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):  # under CPU offload, a shard is not on its mesh's device
        return tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    return tensor


def write_once(
    work: Callable[[], _Result], tensors: Mapping[str, Tensor], folder: Path
) -> _Result | None:
    """Run `work`, unless a rank that came earlier exports the same parameters to `folder`.

    Rank 0 waits for that rank, since a program goes on to use the folder there.
    """
    world = dist.group.WORLD if dist.is_available() else None
    if world is None or world.size() == 1 or dist.get_backend() == "fake":
        return work()
    store, fingerprint = world.get_group_store(), _fingerprint(tensors, folder)
    _exports[fingerprint] += 1
    key = f"fp8inductor/export/{fingerprint}/{_exports[fingerprint]}"
    if store.add(f"{key}/callers", 1) == 1:
        try:
            result = work()
            store.add(f"{key}/written", 1)
            return result
        finally:
            store.add(f"{key}/finished", 1)
    if world.rank():
        return None
    while not store.add(f"{key}/finished", 0):  # `store.wait` would time out on a large model
        time.sleep(0.1)
    # The writer may have failed, or its host may have a disk of its own.
    is_here = store.add(f"{key}/written", 0) and (folder / "config.json").exists()
    return None if is_here else work()


def _fingerprint(tensors: Mapping[str, Tensor], folder: Path) -> str:
    """Hash the path and the parameters. Buffers such as running means differ between replicas."""
    digest = hashlib.sha256(os.fsencode(folder.resolve()))
    for key, tensor in tensors.items():
        if isinstance(tensor, nn.Parameter):
            data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            digest.update(f"{key}:{zlib.crc32(data.data)}".encode())
    return digest.hexdigest()
