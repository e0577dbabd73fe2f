"""The layouts of a checkpoint: compressed-tensors, and fine-grained FP8 for blocks."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..core.formats import E4M3, Format
from .errors import CannotExportError

_BLOCK = (128, 128)


def check(to: Format, recipe: str) -> None:
    if to.dtype != E4M3 or (to.is_blockwise and to.block != _BLOCK):
        raise CannotExportError(f"under the recipe {recipe!r}, for which there is no layout")


def cast(weight: Tensor, to: Format) -> tuple[Tensor, Tensor]:
    """Return the forward GEMM's bytes, without its padding, and their scales.

    A tensor's one scale is repeated for each row. Servers fuse q, k and v, and would otherwise
    requantize them, to the largest of the three scales.
    """
    if weight.dim() == 3:
        data, scales = zip(*(cast(expert, to) for expert in weight), strict=True)
        return torch.stack(data), torch.stack(scales)
    weight, (rows, cols) = weight.contiguous(), weight.shape
    amax = None if to.is_blockwise else ops.amax(weight)[ops.amax_for(to)]
    to = replace(to, transposed_scales=False)
    padded, scale = ops.quantize(weight, amax, to.encode(), False, False)
    scale = scale if to.is_blockwise else scale.expand(rows, 1)
    return padded[:rows, :cols].view(torch.uint8), scale.float()


class Layout(NamedTuple):
    to: Format
    per_tensor: bool
    """True if each weight has a single scale, as a checkpoint with a Conv1D needs.

    A Conv1D stores its weight transposed. Servers transpose it back, but not its scales, and
    transformers transposes neither, so no rowwise scale would suit both.
    """

    def scale(self, key: str, scale: Tensor) -> tuple[str, Tensor]:
        """Return the key and the tensor under which a weight's scales are stored."""
        if self.to.is_blockwise:  # despite its name, `scale_inv` is the dequantization scale too
            return f"{key}_scale_inv", scale
        return f"{key}_scale", scale[0] if self.per_tensor else scale

    def quantization_config(
        self, kept: Sequence[str], towers: Sequence[str], heads: Sequence[str]
    ) -> dict[str, Any]:
        """Return the entry for config.json.

        `kept` are the layers in high precision, and `towers` the modules that are so throughout,
        whatever a server calls their layers. `heads` are the LM heads in FP8.
        """
        if self.to.is_blockwise:
            return {
                "quant_method": "fp8",
                "activation_scheme": "dynamic",
                "weight_block_size": list(self.to.block),
                "modules_to_not_convert": [*kept, *towers],
                "ignored_layers": [*kept, *towers],  # some vLLM versions read only vllm#6657's key
            }
        e4m3 = {"type": "float", "num_bits": 8, "symmetric": True}
        strategy = "tensor" if self.per_tensor else "channel"
        scheme = {
            "targets": ["Linear", *heads],  # vLLM's LM head is not a Linear
            "weights": e4m3 | {"strategy": strategy, "dynamic": False},
            "input_activations": e4m3 | {"strategy": "token", "dynamic": True},
        }
        config = {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": scheme},
            "ignore": [*kept, *(rf"re:(.*\.)?{re.escape(name)}\..*" for name in towers)],
        }
        # As of 5.27, transformers applies a Conv1D's scale only if it dequantizes on load.
        return config | {"dequantize": True} if self.per_tensor else config
