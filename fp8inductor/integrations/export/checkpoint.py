"""Checks that a model can be exported, and then writes it tensor by tensor."""

import collections
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from ...core.diagnostics import warn_once
from ...core.formats import Format
from ...core.options import parse
from ...core.recipes import RECIPES
from ...reporting.names import parent
from . import files, layers, layouts, pretrained, ranks, renaming, servers, state
from .errors import CannotExportError, listed
from .layers import Choice
from .renaming import Group
from .state import State


class Summary(NamedTuple):
    in_fp8: int
    """The number of matrices."""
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
    """`extras` are files to copy into the folder, by name. Only the first rank gets a summary."""
    settings, _ = parse(options)
    if not isinstance(model, nn.Module):
        raise TypeError(f"fp8inductor: export takes an nn.Module, not {type(model).__name__}")
    to = RECIPES[settings.recipe].weight_format
    layouts.check(to, settings.recipe)
    source = state.read(model)
    group_of_ranks = ranks.Ranks(source.tensors)
    group_of_ranks.on_first(lambda: files.check_free(folder))

    choice = layers.choose(source, settings)
    ties = pretrained.ties(source, choice.formats)
    groups = renaming.groups(source.model, source.tensors, choice.formats)
    config = _quantization_config(source, choice, groups, to)
    groups = [group for group in groups if not ties.omitted.issuperset(group.keys)]
    gathered = ((x, {key: ranks.whole(source.tensors[key]) for key in x.keys}) for x in groups)

    def work() -> Summary:
        total = sum(source.tensors[key].numel() for group in groups for key in group.keys)
        with files.staged(folder) as staging:
            pretrained.write_configs(source.model, staging, config, ties.untie)
            for name, file in extras.items():
                (staging / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, staging / name)
            with Progress(console=Console(stderr=True), redirect_stdout=False) as progress:
                task = progress.add_task("exporting", total=total)

                def tensors() -> Iterator[tuple[str, Tensor]]:
                    for group, values in gathered:
                        yield from _converted(source, group, values, choice.formats).items()
                        progress.advance(task, sum(x.numel() for x in values.values()))

                nbytes = files.write_shards(staging, tensors())
        return Summary(
            sum(len(x.saved_keys) for x in groups if x.keys[0] in choice.formats), nbytes
        )

    return group_of_ranks.on_first(work, lambda: collections.deque(gathered, maxlen=0))


def _quantization_config(
    source: State, choice: Choice, groups: list[Group], to: Format
) -> dict[str, Any]:
    """Servers know a layer by its name in the checkpoint, and transformers by that in the model."""
    saved = {key: group.saved_keys for group in groups for key in group.keys}

    def saved_names(keys: Iterable[str]) -> list[str]:
        return [parent(name) for key in keys for name in saved[key]]

    kept = saved_names(choice.kept)
    if pretrained.is_pretrained(source.model):
        rows = {
            x: source.tensors[key].shape[-2] for key in choice.formats for x in saved_names([key])
        }
        servers.check(rows, kept, to)
        kept = [alias for name in kept for alias in servers.aliases(name)]
        if choice.heads:
            warn_once(
                f"{listed(map(parent, choice.heads))} is exported in FP8, and SGLang reads no "
                "output head in FP8. Name it in `exclude` to serve the model there"
            )
    elif inner := [name for name, x in source.modules.items() if pretrained.is_pretrained(x)]:
        warn_once(
            f"{type(source.model).__name__} is no transformers model, so servers cannot load its "
            f"export. They can load that of its module {inner[0]!r}"
        )
    heads = {*saved_names(choice.heads), *map(parent, choice.heads)}
    return layouts.quantization_config(
        to, sorted({*kept, *map(parent, choice.kept)}), sorted(heads)
    )


def _converted(
    source: State, group: Group, values: dict[str, Tensor], formats: Mapping[str, Format]
) -> dict[str, Tensor]:
    """A group's tensors as the checkpoint holds them. Casts run on the CPU, beside any training."""
    to = formats.get(group.keys[0])
    values = {
        key: x.cpu().to(source.forward_dtype(key) if to else x.dtype) for key, x in values.items()
    }
    for key, value in values.items():
        is_mask = not isinstance(source.tensors[key], nn.Parameter)  # a buffer may hold -inf
        if not is_mask and not value.isfinite().all():
            raise CannotExportError(f"{key}: it holds an infinity or a NaN")
    if to is None:
        return group.saved(source.model, values)
    casts = {key: layouts.cast(value, to) for key, value in values.items()}
    data = group.saved(source.model, {key: cast[0] for key, cast in casts.items()})
    scales = group.saved(source.model, {key: cast[1] for key, cast in casts.items()})
    weights = {key: x.view(to.dtype) for key, x in data.items()}
    return weights | {layouts.scale_key(key, to): x for key, x in scales.items()}
