"""How a weight is laid out as FP8 bytes and scales, and the conversions in both directions."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import ops
from ..core.formats import Format


class Layout(NamedTuple):
    """The bytes are one matrix with a row for each output, and experts on top of each other.

    Under block scales, each expert is padded to whole blocks, as its GEMM takes it.
    """

    shape: tuple[int, ...]
    """The weight's own."""
    format: Format
    transposed: bool = False
    """True if the weight's last dimension is the outputs, as in GPT-2's Conv1D."""
    rounding: torch.dtype | None = None
    """The 16-bit dtype that the weight had before it was converted, so that its values stay."""

    @property
    def _by_output(self) -> tuple[int, ...]:
        *stack, rows, cols = self.shape
        return (*stack, cols, rows) if self.transposed else self.shape

    @property
    def _padded(self) -> tuple[int, ...]:
        *stack, rows, cols = self._by_output
        height, width = self.format.block if self.format.is_blockwise else (1, 1)
        return (*stack, rows + -rows % height, cols + -cols % width)

    def as_matrix(self, weight: Tensor) -> Tensor:
        """Return a weight, of any dtype, in the layout of the bytes."""
        weight = weight.mT if self.transposed else weight
        rows, cols = (self._padded[dim] - weight.shape[dim] for dim in (-2, -1))
        if rows or cols:
            bits = weight.view(torch.uint8) if weight.itemsize == 1 else weight
            weight = pad(bits, (0, cols, 0, rows)).view(weight.dtype)
        return weight.contiguous().flatten(0, -2)

    def cast(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the bytes and the scales that a forward GEMM would cast the weight to."""
        matrix, to = self.as_matrix(weight), replace(self.format, transposed_scales=False)
        amax = None if to.is_blockwise else ops.amax(matrix)[ops.amax_for(to)]
        data, scale = ops.quantize(matrix, amax, to.encode(), False, False)
        return data[:, : matrix.shape[1]].contiguous().detach(), scale.detach()

    def dequantize(self, data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the weight. `passes/ir/dequantized.py` matches these ops."""
        if self.format.is_blockwise:
            (rows, cols), (height, width) = scale.shape, self.format.block
            data, scale = data.view(rows, height, cols, width), scale.view(rows, 1, cols, 1)
        weight = (data.float() * scale).to(self.rounding or dtype).to(dtype).view(self._padded)
        if weight.numel() != math.prod(self.shape):
            rows, cols = self._by_output[-2:]
            weight = weight[..., :rows, :cols].contiguous()
        return weight.mT if self.transposed else weight
