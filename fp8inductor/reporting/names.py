"""Dotted names of modules and parameters."""

from torch import nn

from ..planning.provenance import unwrapped


def of_modules(model: nn.Module) -> dict[nn.Module, str]:
    return {module: unwrapped(name) for name, module in model.named_modules()}


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def is_within(name: str, module: str) -> bool:
    return not module or f"{name}.".startswith(f"{module}.")


def moved(name: str, old: str, new: str) -> str:
    """The name that `name` has if the module `old` is called `new`."""
    return new + name.removeprefix(old) if is_within(name, old) else name


def of_site(caller: str, weight: str) -> str:
    """As the planner names a site: after its module, or the child that owns its weight."""
    owner = parent(weight.partition("parametrizations.")[0])
    return (owner if is_within(owner, caller) else caller) or weight
