"""The two layouts of a checkpoint: compressed-tensors, and fine-grained FP8 for blocks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...core.formats import E4M3, Format
from .errors import CannotExportError

_BLOCK = (128, 128)


def check(to: Format, recipe: str) -> None:
    if to.dtype != E4M3 or (to.in_blocks and to.block != _BLOCK):
        raise CannotExportError(f"under the recipe {recipe!r}, for which there is no layout")


def cast(weight: Tensor, to: Format) -> tuple[Tensor, Tensor]:
    """The forward GEMM's bytes, without its padding, and their scales.

    A tensor's one scale is repeated for each row. Servers join q, k and v, and would otherwise
    round them again, to the largest of the three scales.
    """
    if weight.dim() == 3:
        data, scales = zip(*(cast(expert, to) for expert in weight), strict=True)
        return torch.stack(data), torch.stack(scales)
    weight, (rows, cols) = weight.contiguous(), weight.shape
    amax = None if to.in_blocks else ops.amax(weight)[ops.amax_for(to)]
    to = replace(to, transposed_scales=False)
    padded, scale = ops.quantize(weight, amax, to.encode(), False, False)
    scale = scale if to.in_blocks else scale.expand(rows, 1)
    return padded[:rows, :cols].view(torch.uint8), scale.float()


def scale_key(key: str, to: Format) -> str:
    """Despite its name, `scale_inv` is also the factor that gives the real values."""
    return f"{key}_scale_inv" if to.in_blocks else f"{key}_scale"


def quantization_config(to: Format, kept: Sequence[str], heads: Sequence[str]) -> dict[str, Any]:
    """`kept` are the modules in high precision, and `heads` the output heads in FP8."""
    if to.in_blocks:
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": list(to.block),
            "modules_to_not_convert": list(kept),
            "ignored_layers": list(kept),  # the only name that some versions of vLLM read
        }
    e4m3 = {"type": "float", "num_bits": 8, "symmetric": True}
    scheme = {
        "targets": ["Linear", *heads],  # in vLLM a head is no Linear
        "weights": e4m3 | {"strategy": "channel", "dynamic": False},
        "input_activations": e4m3 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": list(kept),
    }
