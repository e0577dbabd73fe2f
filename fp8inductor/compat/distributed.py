"""DTensor's local tensors, symmetric memory, and the fake process group."""

from typing import Any

import torch


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return a DTensor's local tensor, and any other tensor unchanged."""
    return getattr(tensor, "_local_tensor", tensor)


def with_local_tensor(dtensor: Any, local: torch.Tensor) -> torch.Tensor:
    return type(dtensor)(local, dtensor._spec, requires_grad=False)


def symmetric_groups() -> tuple[str, ...]:
    """Return the names of the process groups whose collectives async TP may fuse."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return ()
    from torch.distributed._symmetric_memory import is_symm_mem_enabled_for_group

    names = torch.distributed.distributed_c10d._world.pg_names.values()
    return tuple(sorted(filter(is_symm_mem_enabled_for_group, names)))


def join_fake_process_group(rank: int, size: int) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
