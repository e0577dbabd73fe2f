"""Simulate one tensor-parallel rank in a single process, with torch's fake process group."""

import contextlib
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from glob import escape
from typing import Any

import torch.distributed as dist
from torch import nn

from ..compat import distributed
from ..model import names
from .errors import UsageError

_ROWWISE_NAMES = {"o_proj", "out_proj", "down_proj", "c_proj", "proj", "wo", "w2", "fc2", "linear2"}
_COLWISE_NAMES = {"k_proj", "v_proj", "up_proj", "wk", "wv", "w3", "key", "value", "lm_head"}


@contextlib.contextmanager
def fake_process_group(rank: int, size: int | None) -> Iterator[None]:
    if size is None:
        yield
        return
    if not dist.is_available():
        raise UsageError("--tp needs a build of torch with torch.distributed")
    distributed.join_fake_process_group(rank, size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def shard(model: nn.Module, size: int) -> list[str]:
    """Apply TP, unless the model is already sharded. Return notes on assumptions."""
    from torch.distributed.tensor.parallel import parallelize_module

    if any(distributed.local_tensor(x) is not x for x in model.parameters()):
        return []
    notes = []
    if plan := getattr(model, "tp_plan", None):
        _check_heads(getattr(model, "config", None), size)
    else:
        plan = _guess_plan(model)
        notes.append(
            "the model has no tp_plan, so its nn.Linears were sharded by columns and rows in turn, "
            "with whole activations in between"
        )
    device = next((x.device.type for x in model.parameters() if not x.is_meta), "cpu")
    mesh = dist.init_device_mesh(device, (size,), mesh_dim_names=("tp",))
    unknown, count = set(), 0
    for name, module in model.named_modules():
        kind = next((kind for glob, kind in plan.items() if _matches(name, glob)), None)
        if kind is None:
            continue
        if (style := _style(kind)) is None or not isinstance(module, nn.Linear):
            has_matrix = any(x.dim() > 1 for x in module.parameters())
            if has_matrix and not isinstance(module, nn.Embedding):
                unknown.add(str(kind))
            continue
        # DTensor cannot infer the global width from an unevenly sharded local input.
        if kind == "rowwise" and (width := module.in_features) % size:
            raise UsageError(f"--tp {size} does not divide the {width} inputs of {name}")
        parallelize_module(module, mesh, style, src_data_rank=None)
        count += 1
    if not count:
        raise UsageError("--tp found no nn.Linear to shard: shard the model in your own function")
    if unknown:
        notes.append(f"these styles of the tp_plan were left out: {', '.join(sorted(unknown))}")
    return notes


def _matches(name: str, glob: str) -> bool:
    """Match an FQN. A ``*`` spans one level, as in torch's and Hugging Face's TP plans."""
    return name.count(".") == glob.count(".") and fnmatchcase(name, glob)


def _style(kind: Any) -> Any:
    """Return the ParallelStyle for an entry of a `tp_plan`, or None if it is unknown."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

    if isinstance(kind, ParallelStyle):
        return kind
    return {
        "colwise": ColwiseParallel(),
        "rowwise": RowwiseParallel(),
        "colwise_gather_output": ColwiseParallel(output_layouts=Replicate()),
        "rowwise_split_input": RowwiseParallel(input_layouts=Replicate()),
    }.get(kind)


def _guess_plan(model: nn.Module) -> Mapping[str, str]:
    """Guess a plan. Activations stay replicated, so any model runs, with TP's GEMM shapes."""
    plan = {}
    open_widths: dict[str, int] = {}  # by parent: the width of its last column-wise linear
    for name, module in model.named_modules():
        if type(module).__name__ == "NonDynamicallyQuantizableLinear":  # its parent never calls it
            continue
        if isinstance(module, nn.Linear):
            parent, last = names.parent(name), name.rpartition(".")[2]
            follows = open_widths.pop(parent, None) == module.in_features
            rowwise = last in _ROWWISE_NAMES or (follows and last not in _COLWISE_NAMES)
            plan[escape(name)] = "rowwise_split_input" if rowwise else "colwise_gather_output"
            if not rowwise:
                open_widths[parent] = module.out_features
    return plan


def _check_heads(config: Any, size: int) -> None:
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    for field in ("num_attention_heads", "num_key_value_heads"):
        heads = getattr(config, field, None)
        if isinstance(heads, int) and heads % size:
            raise UsageError(f"--tp {size} does not divide the model's {field}, {heads}")
