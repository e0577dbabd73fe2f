"""Recognises linears, stacked expert weights and repeated blocks."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from ..compat import dynamo, sources

MIN_WEIGHT = 32
"""Under ``policy="auto"``, a weight with a smaller dimension is too skinny for FP8."""

_LISTS = (nn.ModuleList, nn.ModuleDict)


def is_large(shape: Sequence[int]) -> bool:
    return min(shape[-2:]) >= MIN_WEIGHT


def weight_shape(module: nn.Module) -> Sequence[int] | None:
    """Return a linear's sizes, even while FSDP1 keeps its weight flat, or None for other modules.

    GPT-2's linears are of a class named Conv1D.
    """
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    weight = getattr(module, "weight", None) if type(module).__name__ == "Conv1D" else None
    if not isinstance(weight, Tensor):
        return None
    attributes = vars(module)
    return (attributes["nx"], attributes["nf"]) if "nx" in attributes else weight.shape


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) or weight_shape(module) is not None


def is_large_linear(linear: nn.Module) -> bool:
    matrices = [parameter.shape for parameter in linear.parameters() if parameter.dim() > 1]
    return any(map(is_large, matrices or filter(None, map(weight_shape, linear.modules()))))


def is_quantized(module: nn.Module) -> bool:
    """Return whether this is a linear whose weight is packed, as by bitsandbytes, GPTQ or AWQ."""
    weights = dict(module.named_parameters(recurse=False)) | dict(
        module.named_buffers(recurse=False)
    )
    return "qweight" in weights or any(
        hasattr(weights.get("weight"), x) for x in ("quant_state", "SCB")
    )


def is_expert_stack(owner: nn.Module | None, owner_name: str, tensor: Tensor) -> bool:
    of_experts = "Experts" in type(owner).__name__ or "experts" in owner_name.split(".")
    return of_experts and tensor.dim() == 3 and isinstance(tensor, nn.Parameter)


def count_experts(experts: nn.Module) -> int:
    stacks = [x for x in experts.parameters(recurse=False) if x.dim() == 3]
    return len(stacks[0]) if stacks else len(list(experts.children()))


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the members of the outermost containers in which some class of block occurs twice."""
    if isinstance(module, (*_LISTS, nn.Sequential)):
        blocks = [member for member in _members(module) if _is_block(member)]
        if max(Counter(type(block).__name__ for block in blocks).values(), default=0) > 1:
            return list(dict.fromkeys(blocks))
    return list(dict.fromkeys(x for child in module.children() for x in repeated_blocks(child)))


def _members(container: nn.Module) -> Iterator[nn.Module]:
    """Yield a container's children, flattening nested lists, which are never called themselves."""
    for child in container.children():
        yield from _members(child) if isinstance(child, _LISTS) else [child]


def _is_block(module: nn.Module) -> bool:
    is_layer = is_linear(module) or (dynamo.is_stock(module) and not any(module.children()))
    return not is_layer and any(map(sources.may_be_a_matrix, module.parameters()))
