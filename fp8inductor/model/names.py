"""Fully qualified names (FQNs) of modules and parameters, and the patterns that match them."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def clean_fqn(name: str) -> str:
    """Return a name from ``named_modules()`` without the levels that torch's wrappers add."""
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def module_fqns(model: nn.Module) -> dict[nn.Module, str]:
    return {module: clean_fqn(name) for name, module in model.named_modules()}


def weight_fqns(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield (site FQN, owning module, attribute name) for each parameter."""
    for path, module in model.named_modules():
        for attribute, _ in module.named_parameters(recurse=False, remove_duplicate=False):
            owner, _, parametrized = f".{clean_fqn(path)}".partition(".parametrizations.")
            yield owner[1:] or parametrized or attribute, module, attribute


def site_fqn(caller: str, weight: str) -> str:
    """Return a site's name: that of the calling module, or of the child that owns the weight."""
    owner = parent(weight.partition("parametrizations.")[0])
    return (owner if is_within(owner, caller) else caller) or weight


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def is_within(name: str, module: str) -> bool:
    return not module or f"{name}.".startswith(f"{module}.")


def replace_prefix(name: str, old: str, new: str) -> str:
    """Return `name` with its module prefix `old` replaced by `new`."""
    return new + name.removeprefix(old) if is_within(name, old) else name


def without_peft(name: str) -> str:
    """Return a layer's FQN without the levels that PEFT adds, such as ``.base_layer``."""
    return re.sub(r"\.base_layer$|\.(original_module|modules_to_save\.[^.]+)(?=\.|$)", "", name)


def adapted_layer(name: str) -> str | None:
    """Return the name of the layer that a LoRA matrix adapts, or None for any other name."""
    found = re.fullmatch(r"(.*)\.lora_[AB]\.[^.]+", name)
    return found[1] if found else None


def is_in_adapter(name: str) -> bool:
    """Return whether the name is of a LoRA matrix, or of PEFT's trained copy of a module."""
    return bool(re.search(r"(^|\.)(lora_\w+|modules_to_save)\.", name))


def first_match(name: str, patterns: Sequence[str]) -> str | None:
    """Return the first pattern that matches.

    The leading dot lets ``*.k_proj`` match when the attention module alone was compiled.
    """
    names = [name, f".{name}", without_peft(name), f".{without_peft(name)}"]
    return next((p for p in patterns if any(fnmatchcase(name, p) for name in names)), None)
