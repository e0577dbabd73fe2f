"""Casts a rank's shard of a weight for FSDP2's all-gather, through FSDP2's extension interface.

FSDP2 looks for that interface on a parameter's local tensor. `to_empty` and ``assign=True`` replace
that tensor, and checkpoints would have to know a subclass of it. So the parameter stays as it is,
and FSDP2's own record of it hands out a `Shard` instead.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_param
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from .. import ops
from ..kernels import casts
from ..kernels.program import Builder, Program
from ..recipes import E4M3, Recipe
from .gathered import GatheredWeight


class _GatheredInFp8(FSDPParam):
    fp8_shard: "Shard"

    @property
    def _sharded_local_tensor(self) -> Any:
        return self.fp8_shard


class Shard:
    """One parameter that FSDP2 manages."""

    def __init__(self, record: Any) -> None:
        self._record = record
        self._recipe: Recipe
        self._amaxes: GlobalAmaxes | None = None

    @classmethod
    def all_in(cls, model: nn.Module) -> Iterator["Shard"]:
        states = {id(s): s for m in model.modules() if (s := _state(m)) is not None}
        for state in states.values():
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for group in filter(None, groups):
                yield from map(cls, group.fsdp_params)

    @property
    def owners(self) -> list[tuple[nn.Module, str]]:
        """Each module that has the parameter, and under which name."""
        info = self._record._module_info
        shared = zip(info.shared_modules, info.shared_param_names, strict=True)
        return [(info.module, info.param_name), *shared]

    @property
    def parameter(self) -> Tensor:
        return self._record.sharded_param

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The ranks that gather it, if there are several."""
        group = getattr(self._record.mesh_info, "shard_process_group", None)
        return group if group is not None and group.size() > 1 else None

    @property
    def was_gathered(self) -> bool:
        return bool(self._record.all_gather_outputs)

    @property
    def obstacle(self) -> str | None:
        record = self._record
        if record.fsdp_placement.dim != 0:
            return "it is not sharded by rows"
        if record.post_forward_mesh_info not in (None, record.mesh_info):
            return "FSDP2 has no extensions when reshard_after_forward is a number"
        if type(record.sharded_param._local_tensor) is not Tensor:
            return "it is a tensor subclass"
        return None

    def gather_in(self, recipe: Recipe | None, amaxes: "GlobalAmaxes") -> None:
        """With no recipe, in high precision."""
        if recipe is not None:
            self._recipe = recipe
            self._amaxes = None if recipe.per_slice else amaxes.add(self)
            self._record.__class__, self._record.fp8_shard = _GatheredInFp8, self
        elif self._record.__class__ is _GatheredInFp8:
            self._record.__class__ = FSDPParam
        self._record._init_extensions()

    def _run(self, program: Any, *others: Tensor) -> list[Tensor]:
        record = self._record
        padded = record._sharded_param_data.detach().view(self.size()).to(record.device)
        dtype = record.mp_policy.param_dtype or padded.dtype
        return ops.run(program(padded.shape, dtype, self._recipe), [padded, *others])

    def amax(self) -> Tensor:
        return self._run(_amax_program)[0]

    # What FSDP2 calls on a local tensor.

    def size(self) -> torch.Size:
        return self._record.padded_sharded_param_size

    def to(self, *_: Any, **__: Any) -> "Shard":
        return self

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: Any, strides: Any, module: Any, policy: Any
    ) -> tuple[Sequence[Any], None]:
        amax = self.amax() if self._amaxes is None else self._amaxes.of(self)
        data, scale = self._run(_cast_program, amax)
        return (data[:, : self.size()[1]].contiguous(), _of_own_shape(scale.view(-1))), None

    def fsdp_post_all_gather(
        self, gathered: Sequence[Tensor], metadata: None, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, list[Tensor]] | None:
        if out is not None:  # it is made of views of `gathered`, which FSDP2 has filled again
            return None
        rows, (data, scales) = self._record._orig_size[0], gathered
        scale = scales[:rows, None] if self._recipe.per_slice else scales[0]
        return GatheredWeight(data[:rows].detach(), scale.detach(), dtype), []


def _of_own_shape(x: Tensor) -> Any:
    """Where torch has this record, a bare tensor must have the shape of the padded shard."""
    record = getattr(_fsdp_param, "AllGatherInput", None)
    return x if record is None else record(x, dim=0)


def _state(module: nn.Module) -> Any:
    return module._get_fsdp_state() if isinstance(module, FSDPModule) else None


class GlobalAmaxes:
    """The amaxes of whole weights, for recipes with one scale each, from one all-reduce.

    Nothing says when weights change. But a weight that changed has had a forward pass, so the
    amaxes are found anew whenever a weight comes up for its second forward pass. A layer that runs
    twice in a pass does so in mid-step, hence also at the weight that the first pass began with.
    """

    def __init__(self) -> None:
        self._shards: list[Shard] = []
        self._amaxes: dict[Shard, Tensor] = {}
        self._used: set[Shard] = set()
        self._first: Shard | None = None

    def add(self, shard: Shard) -> "GlobalAmaxes":
        self._shards.append(shard)
        return self

    def of(self, shard: Shard) -> Tensor:
        if torch._C._current_graph_task_id() == -1:  # not in a backward pass
            self._first = self._first or shard
            if shard in self._used or shard is self._first:
                self._refresh()
            self._used.add(shard)
        return self._amaxes[shard]

    def _refresh(self) -> None:
        self._used.clear()
        amaxes = torch.stack([shard.amax() for shard in self._shards])
        # As integers they are in the same order, and no backend can drop a NaN.
        dist.all_reduce(amaxes.view(torch.int32), dist.ReduceOp.MAX, self._shards[0].group)
        self._amaxes = dict(zip(self._shards, amaxes, strict=True))


def _rounded(program: Program, dtype: torch.dtype, outputs: slice) -> Program:
    """`program` on a matrix that is first rounded, as FSDP2's mixed precision would round it."""
    builder, rounding = Builder(program.shape), str(dtype).removeprefix("torch.")

    def load(position: int, index: Any) -> int:
        value = builder.load(position, index)
        return builder.add(rounding, value) if position == 0 and dtype.itemsize == 2 else value

    return builder.finish(builder.replay(program, range(2), load)[outputs])[0]


@functools.cache
def _amax_program(shape: Sequence[int], dtype: torch.dtype, recipe: Recipe) -> Program:
    which = ops.PER_ROW if recipe.per_slice else ops.PER_TENSOR
    return _rounded(casts.amax(shape), dtype, slice(which, which + 1))


@functools.cache
def _cast_program(shape: Sequence[int], dtype: torch.dtype, recipe: Recipe) -> Program:
    program = casts.quantize(shape, recipe.per_slice, E4M3, recipe.power_of_two, False, False)
    return _rounded(program, dtype, slice(None))
