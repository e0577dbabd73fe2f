"""Check that a model can be exported, and then write it tensor by tensor."""

import collections
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from ..compat import distributed
from ..core.diagnostics import warn_once
from ..core.options import parse
from ..core.recipes import RECIPES
from ..model.names import parent
from ..storage.tensor import FrozenWeight, dense
from . import files, ignored, layers, layouts, pretrained, ranks, renaming, staging, state
from .errors import CannotExportError, listed
from .layers import Choice
from .renaming import Group
from .skeleton import is_pretrained
from .state import State

_ROUNDED_AGAIN = (
    "weights that are stored in FP8 have other scales than `recipe` gives, so the export rounds "
    "them a second time. recipe='blockwise' keeps blocks, and 'tensorwise' single scales"
)


class Summary(NamedTuple):
    fp8_matrices: int
    nbytes: int


def export(
    model: nn.Module, folder: str | os.PathLike[str], options: Mapping[str, Any] | None = None
) -> None:
    """Write `model` to a new or empty `folder`, with the FP8 weights that its forward pass uses.

    Give it the options that the model was trained with. Call it on every rank of a sharded model.
    """
    write(model, Path(folder), options, {})


def write(
    model: nn.Module, folder: Path, options: Mapping[str, Any] | None, extras: Mapping[str, Path]
) -> Summary | None:
    """Export a model, and copy `extras` beside it. Only the rank that writes gets a summary."""
    settings, _ = parse(options)
    if not isinstance(model, nn.Module):
        raise TypeError(f"fp8inductor: export takes an nn.Module, not {type(model).__name__}")
    to = RECIPES[settings.recipe].weight_format
    layouts.check(to, settings.recipe)
    source = state.read(model)
    is_sharded = ranks.is_sharded(source.tensors)
    if is_sharded:
        ranks.on_rank_zero(lambda: staging.check_free(folder))

    groups = renaming.groups(source, to)
    choice = layers.choose(source, groups, settings)
    ties = pretrained.ties(source, choice.formats)
    config = ignored.quantization_config(source, choice, groups)
    dtype = pretrained.compute_dtype(source, choice.formats)
    _warn_of_loaders(source, choice)
    groups = [group for group in groups if not ties.omitted.issuperset(group.keys)]
    gathered = ((x, {k: ranks.full_tensor(source.tensors[k]) for k in x.keys}) for x in groups)

    def work() -> Summary:
        total = sum(source.tensors[key].numel() for group in groups for key in group.keys)
        staging.check_free(folder)
        with staging.staged(folder) as hidden:
            pretrained.write_configs(source, hidden, config, dtype, ties.untie)
            for name, file in extras.items():
                (hidden / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, hidden / name)
            with Progress(console=Console(stderr=True), redirect_stdout=False) as progress:
                task = progress.add_task("exporting", total=total)

                def tensors() -> Iterator[tuple[str, Tensor]]:
                    for group, values in gathered:
                        yield from _quantize_group(source, group, values, choice).items()
                        progress.advance(task, sum(x.numel() for x in values.values()))

                nbytes = files.write_shards(hidden, tensors())
        matrices = sum(len(x.saved_keys) for x in groups if x.keys[0] in choice.formats)
        return Summary(matrices, nbytes)

    if is_sharded:
        return ranks.on_rank_zero(work, lambda: collections.deque(gathered, maxlen=0))
    return ranks.write_once(work, source.tensors, folder)


def _warn_of_loaders(source: State, choice: Choice) -> None:
    for key, to in choice.formats.items():
        weight = distributed.local_tensor(source.tensors[key])
        if (
            isinstance(weight, FrozenWeight)
            and weight.in_fp8
            and weight.fp8_layout.format.block != to.block
        ):
            warn_once(_ROUNDED_AGAIN)
    if not is_pretrained(source.model):
        if inner := [name for name, x in source.modules.items() if is_pretrained(x)]:
            warn_once(
                f"{type(source.model).__name__} is no transformers model, so servers cannot load "
                f"its export. They can load that of its module {inner[0]!r}"
            )
    elif choice.heads:
        warn_once(
            f"{listed(map(parent, choice.heads))} is exported in FP8, as `include` asks. vLLM and "
            "SGLang read an output head in FP8 for most families of models, but not for all"
        )


def _quantize_group(
    source: State, group: Group, values: dict[str, Tensor], choice: Choice
) -> dict[str, Tensor]:
    """Return a group's tensors as the checkpoint holds them. Casts run on the CPU."""
    to = choice.formats.get(group.keys[0])
    values = {key: dense(x.cpu()) for key, x in values.items()}
    if to:
        values = {key: x.to(source.forward_dtype(key)) for key, x in values.items()}
    for key, value in values.items():
        is_mask = not isinstance(source.tensors[key], nn.Parameter)  # a buffer may hold -inf
        if not is_mask and not value.isfinite().all():
            raise CannotExportError(f"{key}: it holds an infinity or a NaN")
    if group.is_transposed:
        values = {key: x.mT for key, x in values.items()}
    if to is None:
        return group.saved(values)
    casts = {key: layouts.cast(value, to) for key, value in values.items()}
    data = group.saved({key: cast[0] for key, cast in casts.items()})
    scales = group.saved_scales({key: cast[1] for key, cast in casts.items()})
    weights = {key: x.view(to.dtype) for key, x in data.items()}
    return weights | dict(choice.layout.scale(key, x) for key, x in scales.items())
