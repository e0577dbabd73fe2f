"""Map a PEFT model's FQNs to those of the base model that its adapters were merged into."""

from collections.abc import Mapping
from typing import Any

from ..model.names import is_within, join, parent, replace_prefix
from .errors import CannotExportError, listed


def find_wrappers(modules: Mapping[str, Any]) -> dict[str, str]:
    """Map the FQN of each PEFT wrapper to that of the child whose weights are in use.

    Raises `CannotExportError` unless every active adapter has been merged.
    """
    tuners = {name: x for name, x in modules.items() if hasattr(type(x), "get_base_layer")}
    if unmerged := [name for name, tuner in tuners.items() if _has_unmerged_adapter(tuner)]:
        raise CannotExportError(
            f"{listed(unmerged)}: the adapters are not merged. Call merge_adapter(), or export the "
            "result of merge_and_unload()"
        )
    children = dict.fromkeys(tuners, "base_layer")
    for name, module in modules.items():
        if join(name, "token_adapter") in tuners:
            children[name] = "token_adapter"
        elif join(name, "original_module") in modules:
            children[name] = _active_child(module)
    return {name: join(name, child) for name, child in children.items()}


def base_name(name: str, wrappers: Mapping[str, str]) -> str | None:
    """Return the base model's FQN for a module or tensor, or None if only PEFT has it."""
    if name in wrappers:
        return None
    ancestor = name
    while ancestor := parent(ancestor):
        if ancestor in wrappers:
            if not is_within(name, wrappers[ancestor]):
                return None
            name = replace_prefix(name, wrappers[ancestor], ancestor)
    return name


def _has_unmerged_adapter(tuner: Any) -> bool:
    own = {name for kind in tuner.adapter_layer_names for name in getattr(tuner, kind)}
    return bool(own.intersection(tuner.active_adapters).difference(tuner.merged_adapters))


def _active_child(wrapper: Any) -> str:
    """Return the child that a wrapper for `modules_to_save` calls."""
    active = [name for name in wrapper.active_adapters if name in wrapper.modules_to_save]
    is_on = active and not wrapper.disable_adapters
    return f"modules_to_save.{active[0]}" if is_on else "original_module"
