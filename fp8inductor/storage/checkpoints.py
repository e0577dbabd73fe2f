"""Turns a model that was loaded from an FP8 checkpoint into the plain model, with the same bytes.

The loaders' own layers are made for inference: they fake-quantize inputs, decompress at the first
call, or call kernels that dynamo cannot see into.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.diagnostics import warn_once
from ..core.formats import ALL, E4M3, HIGH_PRECISION, Format
from ..model import names
from . import freezing
from .layout import Layout
from .tensor import FrozenWeight

_REMEDY = (
    "Load it with `quantization_config=CompressedTensorsConfig(dequantize=True)` or "
    "`FineGrainedFP8Config(dequantize=True)`, and prepare it with fp8_frozen_weights=True"
)
_ROUNDED_ADAPTERS = (
    "the adapters had their base's FP8 dtype, which has rounded any that were loaded. Load them "
    "after prepare"
)
_SCALES = ("_scale", "_scale_inv")
"""What follows a weight's name. Despite its name, `_scale_inv` multiplies too."""
_OF_QUANTIZATION = re.compile(
    r"(^|\.)(weight|input|output|[qkv])_(scale|zero_point|g_idx)$|(_scale_inv|activation_scale)$"
)
_LOADED = ("compressed", "decompressed")
"""Under any other status, compressed-tensors is calibrating or training its scales."""


class CannotAdoptError(ValueError):
    """The model is left as it was loaded."""


class _Stored(NamedTuple):
    owner: freezing.Owner
    scale: Tensor
    layout: Layout


def adopt(model: nn.Module) -> bool:
    """Make each of a loader's FP8 weights a `FrozenWeight`. Return whether there was one."""
    before = sum(map(freezing.is_in_fp8, model.parameters()))
    for module in model.modules():
        for attribute, weight in module.named_parameters(recurse=False):
            if type(weight).__name__ == "Float8Tensor":
                _adopt_torchao(module, attribute)
    for module in model.modules():
        # PEFT's layer for torchao would quantize a merged weight again.
        if type(module).__name__ == "TorchaoLoraLinear" and freezing.is_in_fp8(module.weight):  # type: ignore[arg-type]
            module.__class__ = type(module).__mro__[1]
    for root in [x for x in model.modules() if "hf_quantizer" in vars(x)]:
        _adopt_transformers(root)
    for name, module in model.named_modules():
        if _is_quantized(module) and _has_fp8(module):
            raise _cannot_adopt(name, "is given without the whole model that from_pretrained made")
    return sum(map(freezing.is_in_fp8, model.parameters())) > before


def _adopt_torchao(module: nn.Module, attribute: str) -> None:
    """The planner reports the sites of a weight that this leaves."""
    weight = getattr(module, attribute)
    data, scale, block = weight.qdata, weight.scale, tuple(weight.block_size[-2:])
    if data.dtype == E4M3 and (layout := _layout(weight.shape, scale, block)):
        _take(_Stored((module, attribute), scale, layout), data, weight.dtype)
        vars(module).pop("extra_repr", None)  # torchao's describes its own tensor


def _adopt_transformers(root: Any) -> None:
    method = root.hf_quantizer.quantization_config.quant_method
    modules = {name: x for name, x in root.named_modules() if _is_quantized(x)}
    if method == "torchao" and not any(_is_torchao(x) for x in root.parameters()):
        root.hf_quantizer.remove_quantization_config(root)
        _undo_loaders_freezing(root)
    if method not in ("fp8", "compressed-tensors") or not any(map(_has_fp8, modules.values())):
        return
    found = [x for name, module in modules.items() for x in _stored_in(name, module)]
    stock = _stock_layers(root, modules)
    weights = (x for name, x in root.named_parameters() if not _OF_QUANTIZATION.search(name))
    dtype = next((x.dtype for x in weights if x.dtype in HIGH_PRECISION), torch.bfloat16)
    has_run = any(
        getattr(x, "quantization_status", None) == "decompressed" for x in modules.values()
    )
    if method == "compressed-tensors":
        _undo_compressed_tensors(root)
    root.hf_quantizer.remove_quantization_config(root)
    for stored in found:
        _take(stored, _bytes_of(stored), dtype)
    for module in modules.values():
        _strip(module)
    for module, plain in stock.items():
        _turn_into(module, plain)
    if has_run:
        _undo_loaders_freezing(root)
    for x in root.parameters():
        if x.dtype == E4M3:  # an adapter is given its base's dtype
            warn_once(_ROUNDED_ADAPTERS)
            x.data = x.data.to(dtype)


def _undo_loaders_freezing(root: nn.Module) -> None:
    """If the user has frozen nothing, a fine-tune is meant to train the FP8 weights too."""
    if all(x.requires_grad or freezing.is_in_fp8(x) for x in root.parameters()):
        root.requires_grad_()


def _is_torchao(x: Tensor) -> bool:
    return type(x).__module__.startswith("torchao.")


def _is_replaced(module: nn.Module) -> bool:
    """Return whether transformers has put an FP8 layer of its own in a model's layer's place."""
    kind = type(module)
    return kind.__module__.startswith("transformers.integrations.") and "FP8" in kind.__name__


def _is_quantized(module: nn.Module) -> bool:
    return "quantization_scheme" in vars(module) or _is_replaced(module)


def _has_fp8(module: Any) -> bool:
    if _is_replaced(module):
        return True
    weights, is_loaded = module.quantization_scheme.weights, module.quantization_status in _LOADED
    return is_loaded and weights is not None and (weights.type, weights.num_bits) == ("float", 8)


def _stored_in(name: str, module: Any) -> Iterator[_Stored]:
    """Yield the module's FP8 weights, or raise if it has one that cannot be taken over."""
    scheme = getattr(module, "quantization_scheme", None)
    if scheme and scheme.weights is None:  # it quantizes only activations or the KV cache
        return
    is_matmul = isinstance(module, nn.Linear) or "Experts" in type(module).__name__
    if not (is_matmul and _has_fp8(module)) or (scheme and not scheme.weights.symmetric):
        raise _cannot_adopt(name, "is neither a linear nor experts with symmetric FP8 weights")
    block = scheme.weights.block_structure if scheme else getattr(module, "block_size", None)
    parameters = dict(module.named_parameters(recurse=False))
    for attribute in parameters:
        scales = [parameters[attribute + x] for x in _SCALES if attribute + x in parameters]
        if not scales:
            continue
        weight, scale = getattr(module, attribute), scales[0]
        if hasattr(weight, "placements"):
            raise _cannot_adopt(name, "is sharded already; FSDP2 can shard it after prepare")
        if weight.is_meta or not (scheme or weight.dtype == E4M3):
            raise _cannot_adopt(name, f"holds {weight.dtype} on the device {weight.device}")
        if not (layout := _layout(weight.shape, scale, block)):
            raise _cannot_adopt(name, f"has scales of shape {list(scale.shape)}")
        yield _Stored((module, attribute), scale, layout)


def _cannot_adopt(name: str, problem: str) -> CannotAdoptError:
    return CannotAdoptError(
        f"this checkpoint's weights run in its loader's layers, and not in this backend's FP8, "
        f"because {name} {problem}. {_REMEDY}"
    )


def _layout(shape: torch.Size, scale: Tensor, block: Any) -> Layout | None:
    """Return the layout that these scales describe: one for each matrix, row or block."""
    matrices, rows, cols = shape[:-2].numel(), *shape[-2:]
    if block and tuple(block) == (128, 128):
        if scale.shape[-2:] != (-(-rows // 128), -(-cols // 128)):
            return None
        return Layout(tuple(shape), Format(E4M3, (128, 128), power_of_two=False))
    is_by_row = scale.numel() == matrices * rows and (not block or block[0] == 1)
    if not (is_by_row or scale.numel() == matrices):
        return None
    is_one = scale.numel() == 1 and len(shape) == 2
    return Layout(tuple(shape), Format(E4M3, (ALL if is_one else 1, ALL), power_of_two=False))


def _scale_of(stored: _Stored) -> Tensor:
    scale, shape, to = stored.scale.detach().float(), stored.layout.shape, stored.layout.format
    if to.is_blockwise:
        return scale.flatten(0, -2).contiguous()
    if to.per_tensor:
        return scale.reshape(())
    matrices = torch.Size(shape[:-2]).numel()
    return scale.reshape(matrices, -1).expand(matrices, shape[-2]).reshape(-1, 1).contiguous()


def _bytes_of(stored: _Stored) -> Tensor:
    module: Any = stored.owner[0]
    weight = getattr(*stored.owner).detach()
    if getattr(module, "quantization_status", None) == "decompressed":
        ones = torch.ones_like(weight, dtype=E4M3)
        scales = stored.layout.dequantize(
            stored.layout.as_matrix(ones), _scale_of(stored), torch.float32
        )
        limit = torch.finfo(E4M3).max
        weight = (weight / scales).nan_to_num().clamp(-limit, limit)
    return weight.to(E4M3)


def _take(stored: _Stored, data: Tensor, dtype: torch.dtype) -> None:
    with torch.inference_mode(False):
        matrix, scale = stored.layout.as_matrix(data).detach(), _scale_of(stored).detach()
        freezing.store(stored.owner, FrozenWeight(matrix, scale, stored.layout, dtype))


def _undo_compressed_tensors(root: Any) -> None:
    root.hf_quantizer.compressor.remove_decompression_hook(root)
    if any(not isinstance(x._parameters, dict) for x in root.modules()):  # since its first call
        from compressed_tensors.offload import remove_dispatch

        remove_dispatch(root, onload_tensors=True)


def _strip(module: nn.Module) -> None:
    """Remove what a quantized layer has beyond the plain one."""
    for name in list(filter(_OF_QUANTIZATION.search, (*module._parameters, *module._buffers))):
        delattr(module, name)
    attributes = vars(module)
    if "quantization_scheme" in attributes:
        for name in ("quantization_scheme", "quantization_status", "quantization_enabled"):
            attributes.pop(name, None)
        # Under a device_map, accelerate's hook has wrapped it.
        if "_old_forward" in attributes:
            attributes["_old_forward"] = type(module).forward.__get__(module)
        else:
            attributes.pop("forward", None)


def _stock_layers(root: Any, modules: dict[str, nn.Module]) -> dict[nn.Module, nn.Module]:
    """Return what the model's class would have built in place of each of transformers' layers."""
    if not (replaced := {name: x for name, x in modules.items() if _is_replaced(x)}):
        return {}
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        plain = dict(type(root)(root.config).named_modules())
    stock = {}
    for name, module in replaced.items():
        own = names.without_peft(names.clean_fqn(name)).replace(".base_layer", "")
        if own not in plain:
            raise _cannot_adopt(name, "is no layer of the model that its config describes")
        stock[module] = plain[own]
    return stock


def _turn_into(module: nn.Module, stock: nn.Module) -> None:
    """Give a layer another's class and attributes. It keeps its parameters and hooks."""
    module.__class__, of_any_module = type(stock), vars(nn.Module())
    vars(module).update({key: x for key, x in vars(stock).items() if key not in of_any_module})
    for name, child in stock.named_children():
        if not (hasattr(module, name) or any(True for _ in child.parameters())):
            module.add_module(name, child)
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = type(module).forward.__get__(module)
