"""Where a graph's inputs and calls come from, through the private interfaces of dynamo and FSDP1.

A source is dynamo's path from a frame's variables to a value. It can be followed only while that
frame is being compiled.
"""

import ast
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch._dynamo import guards
from torch._dynamo.source import AttrSource, ConstDictKeySource
from torch._dynamo.symbolic_convert import InstructionTranslator

_MODULE_CALL = nn.Module._wrapped_call_impl.__code__


def source_of(placeholder: fx.Node) -> str:
    """Return dynamo's source for a graph input, such as ``L['self']._parameters['weight']``."""
    source = _source(placeholder)
    return _with_keys(source.name) if source is not None else ""


def module_stack(node: fx.Node) -> list[str]:
    """Return the sources of the modules whose calls made a node, outermost first."""
    return [_with_keys(source) for source, _ in node.meta.get("nn_module_stack", {}).values()]


def _with_keys(source: str) -> str:
    """Rewrite each ``dict.__getitem__(x, list(dict.keys(x))[0])`` in a source as ``x['key']``.

    Dynamo addresses the items of ordered dicts, such as ZeRO-3's parameters, by their position.
    """
    if "dict.keys(" not in source and "dict.__getitem__(" not in source:
        return source
    return ast.unparse(_KeyResolver().visit(ast.parse(source, mode="eval")))


class _KeyResolver(ast.NodeTransformer):
    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        match node.value:
            case ast.Call(ast.Name("list"), [ast.Call(ast.Attribute(ast.Name("dict"), "keys"))]):
                key = eval(ast.unparse(node), _scope())  # as dynamo's guards evaluate it
                return ast.Constant(key if isinstance(key, str | int) else type(key).__name__)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match self.generic_visit(node):
            case ast.Call(ast.Attribute(ast.Name("dict"), "__getitem__"), [mapping, key]):
                return ast.Subscript(mapping, key, ast.Load())
        return node


class Owner(NamedTuple):
    """The module that holds one of a graph's inputs."""

    module: nn.Module
    attribute: str
    source: Any

    def read_guarded(self, name: str) -> str:
        """Read an attribute of the module, and guard the graph on its value."""
        source = AttrSource(self.source, name)
        guards.install_guard(source.make_guard(guards.GuardBuilder.EQUALS_MATCH))
        return getattr(self.module, name)

    def parameter_name(self) -> str | None:
        """Return the name of the parameter that the attribute is, or is derived from.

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
    """Return the innermost module on the input's path, or None if there is no module on it."""
    source = _source(placeholder)
    for base, module in _modules_above(source):
        # Some sources only wrap their base, and have neither an index nor a member.
        steps = (getattr(x, "index", getattr(x, "member", None)) for x in _path(source))
        step = next(x for x in steps if x is not None)
        key = step.get_value(_scope(), {}, {}) if isinstance(step, ConstDictKeySource) else step
        return Owner(module, str(key), base)
    return None


class Root(NamedTuple):
    """The outermost module through which a frame reaches one of its graph's inputs."""

    module: nn.Module
    source: Any

    def guard(self, accepts: Callable[[nn.Module], bool], description: str) -> None:
        """Guard the graph on ``accepts(module)``, which is called once per module."""
        answers = weakref.WeakKeyDictionary({self.module: True})

        def check(module: Any) -> bool:
            if not isinstance(module, nn.Module):
                return False
            if module not in answers:
                answers[module] = accepts(module)
            return answers[module]

        def add_guard(builder: Any, guard: Any) -> None:
            manager = builder.get_guard_manager(guard)
            manager.add_lambda_guard(check, [description], guard.user_stack)

        guards.install_guard(self.source.make_guard(add_guard))


def root_of(placeholder: fx.Node) -> Root | None:
    """Return the outermost module on the input's path, or None if there is no module on it."""
    modules = list(_modules_above(_source(placeholder)))
    return Root(*reversed(modules[-1])) if modules else None


def running_modules() -> list[nn.Module]:
    """Return the modules that this thread is calling, innermost first."""
    modules = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is _MODULE_CALL:
            modules.append(frame.f_locals["self"])
    return modules


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Return a module's children by name, even if its constructor has not run."""
    return vars(module).get("_modules", {})


def real_value(placeholder: fx.Node) -> Any:
    return placeholder.meta["grapharg"].example


def aliases(placeholder: fx.Node) -> list[str]:
    """Return all paths to a parameter from its outermost module. Dynamo keeps one, even if tied."""
    owner = owner_of(placeholder)
    if owner is None or (name := owner.parameter_name()) is None:
        return []
    *_, (source, root) = _modules_above(_source(placeholder))
    parameter = owner.module._parameters[name]
    named = root.named_parameters(remove_duplicate=False)
    return [f"{_with_keys(source.name)}.{path}" for path, other in named if other is parameter]


def _source(placeholder: fx.Node) -> Any:
    return getattr(placeholder.meta.get("grapharg"), "source", None)


def _path(source: Any) -> Iterator[Any]:
    while source is not None:
        yield source
        source = getattr(source, "base", None)


def _modules_above(source: Any) -> Iterator[tuple[Any, nn.Module]]:
    if source is None or not source.guard_source.name.endswith("_MODULE"):
        return
    scope = _scope()
    for base in _path(source.base):
        if isinstance(value := base.get_value(scope, {}, {}), nn.Module):
            yield base, value


def _scope() -> dict[str, Any]:
    frame = InstructionTranslator.current_tx().output.root_tx
    return {"L": frame.f_locals, "G": frame.f_globals, **guards._get_closure_vars()}


def may_be_a_matrix(parameter: torch.Tensor) -> bool:
    """Return whether a parameter has 2+ dims, or is flattened by FSDP1 between forwards."""
    return parameter.dim() > 1 or getattr(parameter, "_fsdp_flattened", False)


def is_fsdp_weight(placeholder: fx.Node) -> bool:
    source = _source(placeholder)
    return bool(source and source.guard_source.is_fsdp_module())


def has_fsdp_weights(module: fx.GraphModule) -> bool:
    return any(map(is_fsdp_weight, module.graph.find_nodes(op="placeholder")))


def is_fsdp_managed(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def is_untraceable_fsdp(module: nn.Module) -> bool:
    """Return whether this is an FSDP1 with ``use_orig_params=False``, which dynamo skips."""
    return getattr(module, "_fsdp_use_orig_params", None) is False
