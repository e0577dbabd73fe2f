"""Casts a rank's shard of a weight for FSDP2's all-gather, through FSDP2's extension interface.

FSDP2 looks for that interface on a parameter's local tensor. `to_empty` and ``assign=True`` replace
that tensor, and checkpoints would have to know a subclass of it. So the parameter stays as it is,
and its `FSDPParam` returns a `Shard` as the local tensor.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_param
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from ..core.formats import Format
from ..storage.tensor import FrozenWeight, dense
from .casts import cast_shards
from .gathered import GatheredWeight

_ALIGNMENT = 16
"""NCCL leaves its fast path unless a rank's message is a multiple of this many bytes."""


class _Fp8FSDPParam(FSDPParam):
    fp8_shard: "Shard"

    @property
    def _sharded_local_tensor(self) -> Any:
        return self.fp8_shard


class Shard:
    """One parameter that FSDP2 manages."""

    def __init__(self, fsdp_param: Any, all_gather: "_AllGather") -> None:
        self._param, self._all_gather = fsdp_param, all_gather
        self.format: Format

    @classmethod
    def all_in(cls, model: nn.Module) -> Iterator["Shard"]:
        modules: list[Any] = [x for x in model.modules() if isinstance(x, FSDPModule)]
        states = {id(s): s for x in modules if (s := x._get_fsdp_state()) is not None}
        for state in states.values():
            # In torch 2.11 a state has a single parameter group.
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for group in filter(None, groups):
                yield from _AllGather(group).shards

    @property
    def owners(self) -> list[tuple[nn.Module, str]]:
        """The modules that share the parameter, each with its attribute name."""
        info = self._param._module_info
        shared = zip(info.shared_modules, info.shared_param_names, strict=True)
        return [(info.module, info.param_name), *shared]

    @property
    def parameter(self) -> Tensor:
        return self._param.sharded_param

    @property
    def local(self) -> Tensor:
        """This rank's part of the parameter."""
        return self._param.sharded_param._local_tensor

    @local.setter
    def local(self, new: Tensor) -> None:
        self._param.sharded_param._local_tensor = new
        self._param._sharded_param_data = new.view(-1)

    @property
    def holds_whole_rows(self) -> bool:
        """True if `local` is what this rank sends, and no dimension but the first is split."""
        is_whole = self.local.shape == self.size() and self.size()[1:] == self.parameter.shape[1:]
        return is_whole and not self._param.offload_to_cpu

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The process group that all-gathers the parameter, or None if it has a single rank."""
        group = getattr(self._param.mesh_info, "shard_process_group", None)
        return group if group is not None and group.size() > 1 else None

    @property
    def was_gathered(self) -> bool:
        return bool(self._param.all_gather_outputs)

    @property
    def skip_reason(self) -> str | None:
        param = self._param
        if param.fsdp_placement.dim != 0:
            return "it is not sharded by rows"
        if param.post_forward_mesh_info not in (None, param.mesh_info):
            return "FSDP2 has no extensions when reshard_after_forward is a number"
        if type(self.local) not in (Tensor, FrozenWeight):
            return "it is a tensor subclass"
        return None

    @property
    def in_fp8(self) -> bool:
        return isinstance(self._param, _Fp8FSDPParam)

    @property
    def nbytes(self) -> int:
        """The bytes that each rank sends for the parameter."""
        if self.in_fp8:
            scales = self.size()[0] if self.format.per_row else 1
            return self.size().numel() + scales * torch.float32.itemsize
        return self.size().numel() * (self._param.param_dtype or self.parameter.dtype).itemsize

    def set_wire_format(self, wire: Format | None) -> None:
        """Set the format of the all-gather. None means high precision."""
        if wire is not None:
            self.format = wire
            self._param.__class__, self._param.fp8_shard = _Fp8FSDPParam, self
        elif self.in_fp8:
            self._param.__class__ = FSDPParam
        self._param._init_extensions()

    def on_device(self) -> Tensor:
        """Return the padded shard on the compute device. Under CPU offload, this copies it."""
        padded = dense(self._param._sharded_param_data).detach().view(self.size())
        return padded.to(self._param.device, non_blocking=True)

    # What FSDP2 calls on a local tensor.

    def size(self) -> torch.Size:
        return self._param.padded_sharded_param_size

    def to(self, *_: Any, **__: Any) -> "Shard":
        return self

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: Any, strides: Any, module: Any, policy: Any
    ) -> tuple[Sequence[Any], None]:
        data, scale = self._all_gather.cast(self)
        if data.shape != self.size():
            data = data[:, : self.size()[1]].contiguous()
        parts = [data, _as_all_gather_input(scale.view(-1))]
        if padding := self._all_gather.padding_after(self):
            parts.append(_as_all_gather_input(data.new_empty(padding, dtype=torch.uint8)))
        return tuple(parts), None

    def fsdp_post_all_gather(
        self, gathered: Sequence[Tensor], metadata: None, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, list[Tensor]] | None:
        if out is not None:  # it is made of views of `gathered`, which FSDP2 has filled again
            return None
        rows, (data, scales, *_) = self._param._orig_size[0], gathered
        scale = scales[:rows, None] if self.format.per_row else scales[0]
        weight = GatheredWeight(
            data[:rows].detach(), scale.detach(), dtype, self._all_gather.module_is_running
        )
        return weight, []


def _as_all_gather_input(x: Tensor) -> Any:
    """Wrap `x` for torch 2.16, whose FSDP2 needs a bare input to have the padded shard's shape."""
    wrapper = getattr(_fsdp_param, "AllGatherInput", None)
    return x if wrapper is None else wrapper(x, dim=0)


class _AllGather:
    """The parameters that FSDP2 gathers in one collective."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.shards = [Shard(x, self) for x in group.fsdp_params]
        self._pending: dict[Shard, Sequence[Tensor]] = {}

    def module_is_running(self) -> bool:
        """Return whether the module is in its forward or backward pass."""
        return self._group._training_state != TrainingState.IDLE

    def cast(self, shard: Shard) -> Sequence[Tensor]:
        """Return a shard's data and scale. FSDP2 asks in order, so the first call casts all shards.

        Nothing is cached for a later gather: a write through ``.data`` bumps no version counter,
        and a write on a single rank must not change which collectives that rank runs.
        """
        if shard is next(x for x in self.shards if x.in_fp8):
            self._pending = {}
            dtype = self._group.mp_policy.param_dtype
            for to in dict.fromkeys(x.format for x in self.shards if x.in_fp8):
                shards = [x for x in self.shards if x.in_fp8 and x.format == to]
                casts = cast_shards([x.on_device() for x in shards], dtype, to, shard.group)
                self._pending |= zip(shards, casts, strict=True)
        return self._pending.pop(shard)

    def padding_after(self, shard: Shard) -> int:
        """Return the bytes of padding after a shard. The last FP8 shard pads the whole message."""
        if shard is not next(x for x in reversed(self.shards) if x.in_fp8):
            return 0
        return -sum(x.nbytes for x in self.shards) % _ALIGNMENT
