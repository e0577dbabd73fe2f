"""Guards on module hooks, which dynamo skips by default."""

from torch import nn
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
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
