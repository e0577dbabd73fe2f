"""Finds code outside the blocks that could carry their outputs at padding into the loss.

transformers' own models give each token the loss of its own label. Nothing is known of a model that
adds a recurrence, a pooling or a loss of its own, and a probe of it would need values.
"""

import inspect
from collections.abc import Container
from typing import Any

from torch import nn

from ...compat import dynamo

BLIND_HOOKS = (
    "fp8inductor.runtime.adapters.",
    "fp8inductor.runtime.compiling",
    "transformers.utils.output_capturing",
    "torch.distributed.fsdp",
)
"""Hooks from these packages take any shape, and any mask."""
_KNOWN = (
    *BLIND_HOOKS,
    *("transformers.", "peft.", "trl.", "accelerate.", "liger_kernel.", "fp8inductor."),
    *(f"torch.nn.modules.{x}" for x in ("module", "container", "linear", "sparse", "dropout")),
    *(f"torch.nn.modules.{x}" for x in ("normalization", "activation", "loss")),
    "torch.distributed.",
)
_AHEAD_OF_BLOCKS = (nn.Embedding, nn.Conv2d, nn.Conv3d, nn.AvgPool2d)


def unknown_code(model: nn.Module, blocks: Container[nn.Module]) -> str:
    """Return the first module whose `forward` or hook may mix tokens, or ""."""
    found = [model]
    for module in found:
        if not isinstance(module, _AHEAD_OF_BLOCKS):
            if not _is_known(module.forward):
                return type(module).__name__
            if not all(map(_is_known, dynamo.hooks_of(module))):
                return f"a hook on {type(module).__name__}"
        found += [x for x in module.children() if x not in blocks]
    return ""


def _is_known(function: Any) -> bool:
    function = inspect.unwrap(function)
    return dynamo.is_defined_in(getattr(function, "func", function), _KNOWN)
