"""What a block of a transformers model needs in order to be compiled on its own."""

import contextlib
import sys
from collections.abc import Iterator

from torch import nn

from .. import dynamo


@contextlib.contextmanager
def traceable_output_hooks(block: nn.Module) -> Iterator[None]:
    """Lets dynamo trace the hooks that collect router logits and hidden states.

    They read a context variable, unless the model's own `forward` was traced too. That breaks the
    graph, and a break inside a checkpoint keeps the whole block out of it. A checkpoint around the
    block is another matter: it must run the same graph again in backward, when nothing collects.
    """
    module = sys.modules.get("transformers.utils.output_capturing")
    collector = getattr(module, "_active_collector", None)
    checkpoints = block.training and getattr(block, "gradient_checkpointing", False)
    if not checkpoints or getattr(collector, "compiling", True) or dynamo.has_saved_tensor_hooks():
        yield
        return
    assert collector is not None
    collector.global_var, collector.compiling = collector.context_var.get(), True
    try:
        yield
    finally:
        collector.global_var, collector.compiling = None, False
