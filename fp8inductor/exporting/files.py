"""Write sharded safetensors, and their index."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

SHARD_BYTES = 2**30  # one shard is in memory at a time


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> int:
    """Write the tensors, and return their size in bytes."""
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
        # safetensors takes neither non-contiguous tensors nor two that share storage.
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
    # safetensors ignores the umask (safetensors#782), and a server often runs as another user.
    file.chmod(mode)
