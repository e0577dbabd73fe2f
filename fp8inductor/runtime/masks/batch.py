"""What one call of the model says about its tokens, and what follows for each of its masks."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...compat import dynamo
from ...inspection.masks import IGNORED, SKIPPED
from . import padding, probe, spans
from .blocks import Survey
from .constants import Constants
from .inputs import Inputs, is_cache, is_plain_cache, view_of
from .interface import Ranges
from .padding import Lengthened, RealTokens, Rows

_UNMARKED = "the prepared model was not called with an attention_mask that marks it"


class Layout(NamedTuple):
    """How the blocks run."""

    refusal: str = ""
    ranges: Ranges | None = None
    rows: Rows | None = None
    """None if they run on their caller's."""
    has_blind_queries: bool = False
    """Whether some query sees no key at all, as padding on the left does."""
    notes: tuple[str, ...] = ()


class Batch:
    def __init__(
        self, arguments: Mapping[str, Any], skip_padding: str, unknown_code: Callable[[], str] = str
    ) -> None:
        self._skip_padding, self._unknown_code = skip_padding, unknown_code
        self._mask: Any = arguments.get("attention_mask")
        self._shifted = arguments.get("shift_labels")
        self._labels: Any = arguments.get("labels") if self._shifted is None else self._shifted
        self.has_cache = any(map(is_cache, arguments.values()))
        self.has_custom_mask = self._mask is not None and getattr(self._mask, "ndim", 0) != 2
        self._tokens: dict[Any, RealTokens] = {}
        self.unmasked: dict[Any, Layout] = {}
        """The layouts of blocks without a mask, by their stack and their inputs' shape."""
        self._is_whole_call = bool(arguments)
        self._read_ahead: list[tuple[Tensor, Any, tuple[spans.Spans | None, np.ndarray]]] = []
        self.survey = functools.cache(Survey.of)
        self.has_surveyed = False
        self.constants: Constants | None = None
        """Only in a call without an `attention_mask`."""

    def close(self) -> None:
        """Layouts live as long as their masks, and refer to this, so it must hold no mask."""
        self._mask = self._shifted = self._labels = None
        self._read_ahead = []
        if self.constants:
            self.constants.stop()
        lengthened = [x.rows for x in self.unmasked.values() if x.rows]
        for rows in (*self._tokens.values(), *lengthened):
            rows.forget()

    def lay_out(self, inputs: Inputs, mixing: Callable[[], str], is_varied: bool) -> Layout:
        """`mixing` returns why the blocks need their shapes, or "". With `is_varied`, the size of a
        batch without padding is rounded up too.
        """
        batch, length, _ = inputs.hidden.shape
        # Ahead of the wait for the device, which may still have the last step to finish.
        why_not = self._why_padding_stays(inputs) or mixing()
        with probe.unobserved():
            found, on_host = self._read(inputs)
            if found is None:
                return Layout("its mask has gaps or biases")
            is_real = found.is_real
            notes, tokens = [], None
            has_blind_queries, pairs = not found.sizes.all(), found.sizes.sum()
            if is_real.all():
                if is_varied and not (_why_shapes_stay(inputs) or mixing()):
                    tokens = self._real_tokens(is_real, inputs)
            else:
                why_not = why_not or self._why_these_stay(is_real, on_host, batch)
                kept = None if why_not else found.without_padding()
                if kept is None:
                    notes.append(f"padding was computed, because {why_not or 'tokens see it'}")
                else:
                    found, tokens = kept, self._real_tokens(is_real, inputs)
                    has_blind_queries, pairs = False, kept.sizes.sum()
                    notes.append(f"the blocks ran on {tokens.count} of {batch * length} tokens")
            if tokens is not None:
                found = found.with_copies(tokens.copies)
            planned = spans.plan(found, length if tokens is None else len(found.start))
            if planned is None:
                return Layout("its mask is not made of documents, windows and padding")
            if not spans.fits_kernel(planned[0], batch * length):
                return Layout("its sequences are too many and too short")
            offsets = planned[0].to(inputs.hidden.device, non_blocking=True)
        return Layout(
            "",
            Ranges(dynamo.with_dynamic_size(offsets, 1), dynamo.with_dynamic_size(planned[1], 0)),
            tokens,
            has_blind_queries,
            (
                f"{SKIPPED} {pairs / (batch * length**2):.0%} of the mask's pairs of tokens",
                *(f"skip_padding: {x}" for x in notes),
            ),
        )

    def _read(self, inputs: Inputs) -> tuple[spans.Spans | None, np.ndarray]:
        """Return the mask's spans and the tokens' flags. Later blocks' masks are read with it."""
        for mask, view, result in self._read_ahead:
            if mask is inputs.mask and view == view_of(mask):
                return result
        masks = [inputs.mask, *(inputs.other_masks() if self._is_whole_call else ())]
        marks = (self._mask, 0), (self._labels, IGNORED)
        marked = marks if _is_by_token(self._mask, inputs) else ()  # or padding stays in any case

        def read() -> tuple[list[spans.Spans | None], np.ndarray]:
            flags = [x != unused for x, unused in marked if _is_by_token(x, inputs)]
            batch = len(inputs.hidden)
            return spans.read_all([x[:, 0].expand(batch, -1, -1) for x in masks], flags)

        key = [len(inputs.hidden), *masks]
        found, on_host = self.constants.recall(key, read) if self.constants else read()
        pairs = zip(masks[1:], found[1:], strict=True)
        self._read_ahead = [(mask, view_of(mask), (x, on_host)) for mask, x in pairs]
        return found[0], on_host

    def _why_padding_stays(self, inputs: Inputs) -> str:
        if self._skip_padding == "never":
            return "the option is 'never'"
        if not _is_by_token(self._mask, inputs):
            return _UNMARKED
        if self._skip_padding == "auto" and not _is_by_token(self._labels, inputs):
            return "the call has no labels by token, so its loss may count padding"
        if reason := _why_shapes_stay(inputs):
            return reason
        if self._skip_padding == "auto" and (name := self._unknown_code()):
            return f"{name} may carry padding into the loss. If it does not, pass 'always'"
        return ""

    def _why_these_stay(self, is_real: np.ndarray, flags: np.ndarray, batch: int) -> str:
        if not np.array_equal(flags[0], is_real):
            return _UNMARKED
        if self._skip_padding == "always":
            return ""
        counts = flags[1].reshape(batch, -1).copy()
        if self._shifted is None:  # a causal model predicts the next token's label
            counts[:, :-1] |= flags[1].reshape(batch, -1)[:, 1:]
        return "a label counts a padded position" if (counts.flatten() & ~is_real).any() else ""

    def _real_tokens(self, is_real: np.ndarray, inputs: Inputs) -> RealTokens:
        """Masks of the same tokens share one, so that they stay flat between kinds of block."""
        batch, device = len(inputs.hidden), inputs.hidden.device
        if (key := (batch, device, is_real.tobytes())) not in self._tokens:
            self._tokens[key] = RealTokens(is_real, batch, device)
        return self._tokens[key]


def lengthen(inputs: Inputs, obstacle: Callable[[], str]) -> Layout:
    """Return the layout of blocks without a mask, whose length keeps changing."""
    batch, length, _ = inputs.hidden.shape
    if padding.rounded_length(batch, length) == length:
        return Layout()
    if reason := _why_shapes_stay(inputs) or obstacle():
        return Layout(notes=(f"lengths were not rounded up, because {reason}",))
    rows = Lengthened(batch, length, inputs.hidden.device)
    return Layout(rows=rows, notes=(f"a length of {length} was rounded up to {rows.shape[1]}",))


def _why_shapes_stay(inputs: Inputs) -> str:
    if set(padding.collected()) - {"router_logits"}:
        return "the call asks for the blocks' outputs"
    if not is_plain_cache(inputs.cache):
        return f"the blocks fill a cache of the kind {type(inputs.cache).__name__}"
    return ""


def _is_by_token(x: Any, inputs: Inputs) -> bool:
    return type(x) is Tensor and x.shape == inputs.hidden.shape[:2]
