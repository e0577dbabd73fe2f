"""Runs a head, its loss and their backward pass, one chunk of tokens at a time.

The operands are the hidden states (tokens, in) and the weight (classes, in); then a second such
pair for a LoRA adapter, if any; then the bias, if any.
"""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.recipes import GemmRole
from ..kernels.program import aligned
from .chunks import MAX_ROUNDINGS, Chunks
from .gemms import Matrix, multiply
from .settings import Settings
from .softmax import Columns, kernel_, reference_, result_dtype

_BAD_LABEL = (
    "fp8inductor: a label is negative or beyond the last class, and is not the loss's ignore_index"
)


def gradient_dtype(settings: Settings, operand: Tensor) -> torch.dtype:
    """Return the dtype of an operand's gradient. In fp16, `Settings.gain` could overflow."""
    return torch.float32 if torch.float16 in (settings.dtype, operand.dtype) else operand.dtype


def run(
    settings: Settings,
    operands: Sequence[Tensor],
    labels: Tensor,
    class_weight: Tensor | None,
    given: Columns,
    needs_grad: Sequence[bool],
) -> tuple[Columns, list[Tensor]]:
    """Return each token's results and, `given` their gradients, the operands' that are needed."""
    classes, tokens = len(operands[1]), len(labels)
    is_valid = ((labels >= 0) & (labels < classes)) | (labels == settings.ignore_index)
    torch._assert_async(is_valid.all(), _BAD_LABEL)
    with torch.no_grad(), torch.autocast(labels.device.type, enabled=False):
        chunks, softmax_ = Chunks(settings, labels), kernel_ if labels.is_cuda else reference_
        class_weight = None if class_weight is None else class_weight.float().contiguous()
        head = _Head(settings, operands, needs_grad, chunks.most)
        # One more token stands for the chunks' padding.
        labels = F.pad(labels, (0, 1), value=settings.ignore_index)
        given = {name: F.pad(x.float(), (0, 1)) for name, x in given.items() if any(needs_grad)}
        results = {
            name: labels.new_zeros(tokens + 1, dtype=result_dtype(name))
            for name in ("loss", *settings.extras)
        }
        for rows in chunks:
            logits, own = head.forward(rows), {name: x[rows] for name, x in given.items()}
            found = softmax_(settings, classes, logits, labels[rows], class_weight, own)
            for name, result in results.items():
                result.index_copy_(0, rows, found[name])
            if given:
                head.backward(rows, logits)
            del logits  # or two chunks would be alive at once
        return {name: x[:tokens] for name, x in results.items()}, head.gradients()


class _Head:
    def __init__(
        self, settings: Settings, operands: Sequence[Tensor], needs: Sequence[bool], chunks: int
    ) -> None:
        self._settings, self._operands, self._needs = settings, operands, needs
        self._is_long_sum = chunks > MAX_ROUNDINGS
        self._pairs = range(0, len(operands) - 1, 2)
        # GEMMs are slow on rows that are not aligned, and each row of logits has `classes`.
        classes = len(operands[1])
        is_aligned = classes % (32 if settings.formats else 8) == 0
        self._padding = 0 if is_aligned else int(aligned(classes, 128)) - classes
        self._factors = {at + 1: Matrix(self._padded(operands[at + 1])) for at in self._pairs}
        self._bias = self._padded(operands[-1]) if len(operands) % 2 else None
        self._sums: dict[int, Tensor] = {}

    def _padded(self, x: Tensor) -> Tensor:
        x = x.to(self._settings.dtype)
        if self._padding:
            x = F.pad(x, (0, 0) * (x.dim() - 1) + (0, self._padding))
        return x.contiguous()

    def _settings_of(self, pair: int) -> Settings:
        return self._settings._replace(formats=()) if pair else self._settings

    def forward(self, rows: Tensor) -> Tensor:
        dtype, rows = self._settings.dtype, rows.clamp(max=len(self._operands[0]) - 1)
        for at in self._pairs:
            self._factors[at] = Matrix(self._operands[at].index_select(0, rows).to(dtype))
        x, weight, bias = self._factors[0], self._factors[1], self._bias
        if self._settings.formats_of(GemmRole.FORWARD):
            logits = multiply(self._settings, GemmRole.FORWARD, x, weight, dtype)
            logits = logits if bias is None else logits.add_(bias)
        else:
            logits = F.linear(x.values, weight.values, bias)
        for at in self._pairs[1:]:
            logits.addmm_(self._factors[at].values, self._factors[at + 1].values.t())
        return logits

    def backward(self, rows: Tensor, grad_logits: Tensor) -> None:
        gradient, sums = Matrix(grad_logits), self._sums
        for at in self._pairs:
            gemm = functools.partial(multiply, self._settings_of(at))
            if self._needs[at]:
                hidden = self._operands[at]
                dtype = self._written_dtype(hidden)
                if at not in sums:
                    sums[at] = hidden.new_zeros((len(hidden) + 1, hidden.size(1)), dtype=dtype)
                part = gemm(GemmRole.GRAD_INPUT, gradient, self._factors[at + 1], dtype)
                sums[at].index_copy_(0, rows, part)
                gradient.drop_casts()
            if self._needs[at + 1]:
                dtype = self._written_dtype(self._operands[at + 1])
                factors = (gradient, self._factors[at])
                dtype = torch.float32 if self._is_long_sum else dtype
                sums[at + 1] = gemm(GemmRole.GRAD_WEIGHT, *factors, dtype, sums.get(at + 1))
        if self._bias is not None and self._needs[-1]:
            at, part = len(self._operands) - 1, grad_logits.sum(0, dtype=torch.float32)
            sums[at] = sums[at].add_(part) if at in sums else part

    def _written_dtype(self, operand: Tensor) -> torch.dtype:
        return torch.promote_types(gradient_dtype(self._settings, operand), self._settings.dtype)

    def gradients(self) -> list[Tensor]:
        self._factors.clear()
        return [
            self._sums.pop(at)[: len(x)].to(gradient_dtype(self._settings, x))
            for at, x in enumerate(self._operands)
            if self._needs[at]
        ]
