"""Writes sharded safetensors, into a folder that gets all of its files or none."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

SHARD_BYTES = 2**30
"""One shard is in memory at a time."""


def check_free(folder: Path, ours: Path | None = None) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise FileExistsError(f"fp8inductor: {folder} exists, and is not a folder")
    if folder.is_dir() and (other := next((x for x in folder.iterdir() if x != ours), None)):
        raise FileExistsError(
            f"fp8inductor: {folder} already holds {other.name}. Export to a new or empty folder"
        )


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder, whose files become `folder`'s if the block succeeds."""
    # A folder that exists is not replaced: it may be a mount point, a link or a shell's directory.
    exists = folder.is_dir()
    staging = (folder if exists else folder.parent) / f".fp8inductor-export-{uuid.uuid4().hex[:8]}"
    staging.mkdir(parents=True)
    try:
        yield staging
        check_free(folder, staging)
        if exists:
            _move_up(staging)
        else:
            staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _move_up(staging: Path) -> None:
    """config.json goes last, since no loader takes a folder without it for a checkpoint."""
    with contextlib.ExitStack() as undo:
        for file in sorted(staging.iterdir(), key=lambda file: file.name == "config.json"):
            undo.callback(file.rename(staging.parent / file.name).rename, file)
        undo.pop_all()


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> int:
    """Returns the tensors' size in bytes."""
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = written = 0

    def flush() -> None:
        _save(pending, folder / f"{len(shards)}.part")
        shards.append(list(pending))
        pending.clear()

    for key, tensor in tensors:
        if pending and total - written + tensor.nbytes > SHARD_BYTES:
            flush()
            written = total
        # safetensors takes neither strided tensors nor two that share memory.
        pending[key] = tensor.clone(memory_format=torch.contiguous_format)
        total += tensor.nbytes
    flush()

    weight_map: dict[str, str] = {}
    for number, keys in enumerate(shards):
        suffix = f"-{number + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = (folder / f"{number}.part").rename(folder / f"model{suffix}.safetensors")
        weight_map |= dict.fromkeys(keys, file.name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
    return total


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    file.touch()
    mode = file.stat().st_mode
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:  # a full disk, for one
        raise OSError(f"fp8inductor: cannot write the weights: {error}") from error
    file.chmod(mode)  # safetensors ignores the umask, and a server often runs as another user
