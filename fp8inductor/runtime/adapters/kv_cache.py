"""Lets the blocks of a transformers model share their graphs while they fill a key-value cache.

A block calls ``cache.update(keys, values, self.layer_idx)``, and dynamo guards on that index, so
each block would get graphs of its own. Here the block's layer of the cache is looked up before the
call, and the graph never reads the index.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from ...compat import dynamo
from ..prepared import PreparedModel
from ..region import Call


def install(prepared: PreparedModel) -> None:
    base = getattr(sys.modules.get("transformers.cache_utils"), "Cache", None)
    for block in prepared.compiled if base else ():
        if owners := [x for x in block.modules() if hasattr(x, "layer_idx")]:
            prepared.add_hook(block, functools.partial(_bind_layer, owners, base))


@contextlib.contextmanager
def _bind_layer(owners: list[Any], base: Any, call: Call) -> Iterator[None]:
    for cache in (*call.args, *call.kwargs.values()):
        if isinstance(cache, base) and (layer := _own_layer(owners, cache, base)) is not None:
            try:
                vars(cache)["update"] = _Update(cache, layer)
                yield
            finally:
                vars(cache).pop("update", None)
            return
    yield


def _own_layer(owners: list[Any], cache: Any, base: Any) -> Any:
    """Return the block's cache layer, if it has one index and `update` only forwards to it."""
    if type(cache).update is not base.update or "update" in vars(cache):
        return None
    index, layers = owners[0].layer_idx, getattr(cache, "layers", ())
    if getattr(cache, "offloading", True) or index not in range(len(layers)):
        return None
    for owner in owners:
        if owner.layer_idx != index:
            return None
    return layers[index]


class _Update:
    def __init__(self, cache: Any, layer: Any) -> None:
        self.cache, self.layer = cache, layer

    @dynamo.untraced
    def __call__(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if dynamo.is_read_from_attribute("layer_idx", layer_idx):
            return self.layer.update(key_states, value_states, *args, **kwargs)
        update = type(self.cache).update
        return update(self.cache, key_states, value_states, layer_idx, *args, **kwargs)
