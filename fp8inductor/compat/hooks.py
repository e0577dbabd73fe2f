"""Guards on module hooks, which dynamo skips by default."""

from typing import Any

from torch import nn
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, LocalSource
from torch._dynamo.symbolic_convert import InstructionTranslator

_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def guard_module_hooks() -> None:
    """Guard the frame being compiled on the number of hooks of each module that it calls.

    Dynamo assumes that an empty hook dict stays empty (pytorch#138942), and never guards the global
    ones. A graph would then run without a hook that is added later, or that only one block has.
    """
    try:
        tx = InstructionTranslator.current_tx()
    except AttributeError:  # the backend was called without dynamo
        return
    if tx is None:
        return
    empty = GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
    dicts = [x.originating_source for x in tx.output.guards if x.create_fn is empty]
    if dicts:
        module = tx.import_source(nn.modules.module.__name__)
        dicts += [AttrSource(module, f"_global_{kind}") for kind in _KINDS]
        install_guard(*(x.make_guard(GuardBuilder.SEQUENCE_LENGTH) for x in dicts))
    root = tx.f_locals.get("self")
    if tx.output.compile_subgraph_reason.graph_break and isinstance(root, nn.Module):
        _guard_hooks_behind_break(root)


def _guard_hooks_behind_break(root: nn.Module) -> None:
    """Keep a graph that ends at a module with a hook from serving a block without that hook.

    Dynamo does not guard on the cause of a break. A checkpoint could then recompute a block in
    pieces that it had run as one graph, if a hook's side effect has failed that graph's guards.
    """
    expected = _hooked(root)

    def is_alike(module: object) -> bool:
        return isinstance(module, nn.Module) and _hooked(module) == expected

    def add_guard(builder: Any, guard: Any) -> None:
        description = ["fp8inductor: the same modules have backward hooks"]
        builder.get_guard_manager(guard).add_lambda_guard(is_alike, description, guard.user_stack)

    if expected:
        install_guard(LocalSource("self", is_input=True).make_guard(add_guard))


def _hooked(root: nn.Module) -> list[str]:
    return [name for name, x in root.named_modules() if x._backward_hooks or x._backward_pre_hooks]
