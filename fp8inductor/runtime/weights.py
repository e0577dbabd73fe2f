"""Connects a prepared model's weights to FSDP2's FP8 all-gather, `cache_weights` and graphs."""

import contextlib
import dataclasses
import glob
import weakref
from collections.abc import Iterator

import torch
from torch.distributed.fsdp import FSDPModule

from ..cache.store import WeightStore
from ..cuda_graphs import replayer
from ..distributed import all_gather
from .prepared import PreparedModel
from .region import Call


def install_cache(prepared: PreparedModel) -> None:
    if not prepared.options.cache_weights:
        return
    store = WeightStore(prepared.model)
    prepared.undo.callback(store.close)
    for module in {prepared.model, *prepared.compiled}:
        prepared.add_hook(module, lambda _: store.activate())


def install_release(prepared: PreparedModel) -> None:
    """CUDA graphs are recorded for these weights, so they end with the model."""
    prepared.undo.callback(weakref.finalize(prepared.model, replayer.forget))
    prepared.add_hook(prepared.model, _release_if_short)


@contextlib.contextmanager
def _release_if_short(_: Call) -> Iterator[None]:
    """A trainer that retries with a smaller batch gets the graphs' memory back."""
    try:
        yield
    except torch.OutOfMemoryError:
        replayer.forget()
        raise


def install_all_gather(prepared: PreparedModel) -> None:
    """Enable it now or at the first call, because a trainer may shard after `prepare`."""
    if not prepared.options.fp8_all_gather or _enable_if_sharded(prepared):
        return
    is_first = True

    @contextlib.contextmanager
    def look_again(_: Call) -> Iterator[None]:
        nonlocal is_first
        if is_first:
            _enable_if_sharded(prepared)
            is_first = False
        yield

    prepared.add_hook(prepared.model, look_again)


def _enable_if_sharded(prepared: PreparedModel) -> bool:
    model, options = prepared.model, prepared.options
    if not prepared.gathers_in_fp8 and any(isinstance(x, FSDPModule) for x in model.modules()):
        eager = [prepared.names[x] for x in prepared.outer_linears if x not in prepared.compiled]
        exclude = (*options.exclude, *map(glob.escape, eager))
        all_gather.enable(model, dataclasses.replace(options, exclude=exclude))
        prepared.gathers_in_fp8 = True
    return prepared.gathers_in_fp8


def stop_all_gather(prepared: PreparedModel) -> None:
    if prepared.gathers_in_fp8:
        all_gather.disable(prepared.model)
        prepared.gathers_in_fp8 = False
