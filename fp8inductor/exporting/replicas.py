"""Lets any rank export an unsharded model, and picks one writer if several ranks hold the same.

No rank can know whether others will call `export`, so they share no collective. They meet in the
process group's key-value store instead.
"""

import collections
import hashlib
import os
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

_Result = TypeVar("_Result")

_exports = collections.Counter[str]()
"""How often this process has exported a model to a folder, by their fingerprint."""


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
