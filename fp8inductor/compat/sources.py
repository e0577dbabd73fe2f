"""Where a graph's inputs and calls come from, through the private interfaces of dynamo and FSDP1.

A source is dynamo's path from a frame's variables to a value. It can be followed only while that
frame is being compiled.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch._dynamo import guards
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator


def source_of(placeholder: fx.Node) -> str:
    """Where dynamo found a graph input, such as ``L['self']._parameters['weight']``."""
    source = _source(placeholder)
    return source.name if source is not None else ""


class Owner(NamedTuple):
    """The module that holds one of a graph's inputs."""

    module: nn.Module
    attribute: str
    source: Any

    def read_guarded(self, name: str) -> str:
        """Reads an attribute of the module, and guards the graph on its value."""
        source = AttrSource(self.source, name)
        guards.install_guard(source.make_guard(guards.GuardBuilder.EQUALS_MATCH))
        return getattr(self.module, name)

    def parameter_name(self) -> str | None:
        """The module's parameter that the attribute is, or stands for.

        During a forward, FSDP1 registers plain views in place of the parameters. Pruning and
        old-style weight norm compute `weight` from a `weight_orig` or `weight_v` of its shape.
        """
        parameters = self.module._parameters
        if self.attribute in parameters:
            return self.attribute
        shape = getattr(vars(self.module).get(self.attribute), "shape", None)
        originals = (
            name
            for name, parameter in parameters.items()
            if name.startswith(f"{self.attribute}_")
            and parameter is not None
            and parameter.shape == shape
        )
        return next(originals, None)


def owner_of(placeholder: fx.Node) -> Owner | None:
    """The innermost module on the input's path."""
    source = _source(placeholder)
    for base, module in _modules_above(source):
        # Some sources only wrap their base, and have neither an index nor a member.
        steps = (getattr(x, "index", getattr(x, "member", None)) for x in _path(source))
        return Owner(module, str(next(x for x in steps if x is not None)), base)
    return None


def real_value(placeholder: fx.Node) -> Any:
    return placeholder.meta["grapharg"].example


def aliases(placeholder: fx.Node) -> list[str]:
    """Every path to a parameter from its outermost module. Dynamo keeps one, even if it is tied."""
    owner = owner_of(placeholder)
    if owner is None or (name := owner.parameter_name()) is None:
        return []
    *_, (source, root) = _modules_above(_source(placeholder))
    parameter = owner.module._parameters[name]
    named = root.named_parameters(remove_duplicate=False)
    return [f"{source.name}.{path}" for path, other in named if other is parameter]


def _source(placeholder: fx.Node) -> Any:
    return getattr(placeholder.meta.get("grapharg"), "source", None)


def _path(source: Any) -> Iterator[Any]:
    while source is not None:
        yield source
        source = getattr(source, "base", None)


def _modules_above(source: Any) -> Iterator[tuple[Any, nn.Module]]:
    if source is None or not source.guard_source.name.endswith("_MODULE"):
        return
    frame = InstructionTranslator.current_tx().output.root_tx
    scope = {"L": frame.f_locals, "G": frame.f_globals, **guards._get_closure_vars()}
    for base in _path(source.base):
        if isinstance(value := base.get_value(scope, {}, {}), nn.Module):
            yield base, value


def may_be_a_matrix(parameter: torch.Tensor) -> bool:
    """Between forwards, FSDP1 keeps every parameter flat."""
    return parameter.dim() > 1 or getattr(parameter, "_fsdp_flattened", False)


def is_fsdp_weight(placeholder: fx.Node) -> bool:
    source = _source(placeholder)
    return bool(source and source.guard_source.is_fsdp_module())


def has_fsdp_weights(module: fx.GraphModule) -> bool:
    return any(map(is_fsdp_weight, module.graph.find_nodes(op="placeholder")))


def is_untraceable_fsdp(module: nn.Module) -> bool:
    """Dynamo leaves out the modules under an FSDP1 that does not keep the original parameters."""
    return getattr(module, "_fsdp_use_orig_params", None) is False
