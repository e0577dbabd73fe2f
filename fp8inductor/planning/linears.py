"""Recognises linear layers, and reads their sizes even while FSDP1 keeps their weights flat."""

from collections.abc import Sequence

from torch import Tensor, nn


def weight_shape(module: nn.Module) -> Sequence[int] | None:
    """None if the module is not a linear. GPT-2's linears are of a class named Conv1D."""
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    weight = getattr(module, "weight", None) if type(module).__name__ == "Conv1D" else None
    if not isinstance(weight, Tensor):
        return None
    attributes = vars(module)
    return (attributes["nx"], attributes["nf"]) if "nx" in attributes else weight.shape
