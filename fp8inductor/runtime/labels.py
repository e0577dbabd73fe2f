"""Makes a compiled cross-entropy refuse negative labels, as the eager one does.

Inductor takes a negative index to count from the end, so a label of -1 would train the last class.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from ..planning.provenance import value_of

_MESSAGE = "fp8inductor: a label is negative, and is not the loss's ignore_index"


@dataclass
class CheckingLabels:
    """A backend that adds the check to each graph. Equal ones share their graphs."""

    __name__ = "fp8_loss"

    backend: Callable[[fx.GraphModule, Sequence[Any]], Any]

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        for node in module.graph.find_nodes(op="call_function", target=F.cross_entropy):
            _check(node, *node.args, **node.kwargs)
        module.recompile()
        return self.backend(module, inputs)


def _check(
    loss: fx.Node,
    /,
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: Any = -100,
    *_: Any,
    **__: Any,
) -> None:
    if value_of(target).is_floating_point():  # probabilities
        return
    with loss.graph.inserting_before(loss):
        emit = loss.graph.call_function
        is_valid = emit(torch.ge, (target, 0)), emit(torch.eq, (target, ignore_index))
        are_valid = emit(torch.all, (emit(torch.logical_or, is_valid),))
        emit(torch._assert_async, (are_valid, _MESSAGE))
