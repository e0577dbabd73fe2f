"""Decides, at each call of a block, between its own attention, ours, and ours on real tokens."""

import contextlib
import functools
import inspect
import logging
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...compat import dispatch, dynamo
from ...core.diagnostics import should_log
from ...reporting import capture
from ...reporting.notes import Notes
from ..prepared import PreparedModel
from ..region import Call
from . import interface, outside, padding, probe
from .batch import Batch, Layout, lengthen
from .blocks import Verdicts
from .constants import Constants, Memo
from .inputs import NO_MASK, Inputs, mark_length_dynamic, view_of

_FEW_SHAPES = 8
"""So many shapes of batch repeat often enough as they are."""
_MAX_TRUTHS, _MAX_SPANS = 4096, 32


def install(prepared: PreparedModel) -> None:
    if not prepared.options.fast_attention or interface.registry() is None:
        return
    masks = _Masks(prepared)
    for block in masks.attentions:
        prepared.add_hook(block, functools.partial(_one_thread, threading.RLock()))
        prepared.add_hook(block, functools.partial(masks.in_block, block))
        for module in masks.attentions[block]:
            prepared.add_hook(module, functools.partial(_switch_again, [module]))
    if masks.attentions:
        probe.register()
        prepared.add_hook(prepared.model, masks.in_model)
        for module in masks.embeddings:
            prepared.add_hook(module, masks.in_embedding)
        for module in prepared.compiled:
            prepared.region(module).hooks.insert(0, masks.in_compiled)
        prepared.recomputation_hooks.append(masks.in_recomputation)


def _one_thread(lock: Any, _: Call) -> contextlib.AbstractContextManager[Any]:
    """A call switches the config of the block's attention, which other threads would read."""
    return lock


def _takes_mask(module: nn.Module) -> bool:
    return hasattr(getattr(module, "config", None), "_attn_implementation") and (
        "attention_mask" in inspect.signature(module.forward).parameters
    )


def _switch_again(modules: list[nn.Module], call: Call) -> contextlib.AbstractContextManager[None]:
    """A checkpoint that is no part of the block's graph recomputes outside the block's call."""
    values = [*call.args, *call.kwargs.values()]
    values += [x for f in values if isinstance(f, functools.partial) for x in f.keywords.values()]
    has_ranges = any(isinstance(x, interface.Ranges) for x in values)
    return interface.switched(modules) if has_ranges else contextlib.nullcontext()


class _Masks:
    def __init__(self, prepared: PreparedModel) -> None:
        self._prepared, self._verdicts = prepared, Verdicts()
        self._batch: ContextVar[Batch | None] = ContextVar("batch", default=None)
        self._layouts = WeakIdKeyDictionary()
        """By the mask's storage: a checkpoint around a block recomputes with an alias of it."""
        self._forms: dict[tuple[nn.Module, bool], set[bool]] = defaultdict(set)
        self._shapes: set[torch.Size] = set()
        self._needs_surveys = False
        self._truths, self._spans = Memo(_MAX_TRUTHS), Memo(_MAX_SPANS)
        self._notes = Notes()
        self._parameters = list(inspect.signature(prepared.model.forward).parameters)

        blocks = [x for x in prepared.blocks if x is not prepared.model]
        inside = {x: [y for y in x.modules() if y is not x and _takes_mask(y)] for x in blocks}
        self.attentions = {block: found for block, found in inside.items() if found}
        self._unknown_code = functools.partial(outside.unknown_code, prepared.model, set(blocks))
        outer = prepared.names.keys() - {y for x in blocks for y in x.modules()}
        self.embeddings = [x for x in outer if isinstance(x, nn.Embedding)]
        parents = {x: prepared.names[x].rpartition(".")[0] for x in blocks}
        self._stacks = {x: [y for y in blocks if parents[y] == parents[x]] for x in self.attentions}
        models = [x for x in prepared.model.modules() if hasattr(x, "_supports_sdpa")]
        self._has_sdpa = {y: x._supports_sdpa for x in models for y in x.modules() if y in inside}

    @contextlib.contextmanager
    def in_model(self, call: Call) -> Iterator[None]:
        arguments = dict(zip(self._parameters, call.args, strict=False)) | call.kwargs
        batch = Batch(arguments, self._prepared.options.skip_padding, self._unknown_code)
        if arguments.get("attention_mask") is None and arguments.get("position_ids") is None:
            batch.constants = Constants(self._truths, self._spans)
        token = self._batch.set(batch)
        try:
            yield
        finally:
            self._batch.reset(token)
            self._needs_surveys = batch.has_surveyed
            batch.close()

    @contextlib.contextmanager
    def in_embedding(self, _: Call) -> Iterator[None]:
        """Survey the blocks now, since the GPU is idle after the model has built its mask."""
        if (batch := self._batch.get()) and self._needs_surveys:
            for block in self._prepared.blocks:
                batch.survey(block)
        yield
        if batch and batch.constants:
            batch.constants.start()

    def in_compiled(self, _: Call) -> contextlib.AbstractContextManager[None]:
        if (batch := self._batch.get()) and batch.constants:
            batch.constants.stop()
        return contextlib.nullcontext()

    def in_recomputation(self, call: Call) -> contextlib.AbstractContextManager[None]:
        function = call.args[0]
        owners = getattr(function, "args", ()), [getattr(function, "__self__", None)]
        blocks = [x for found in owners for x in found if isinstance(x, nn.Module)]
        return _switch_again([y for x in blocks for y in self.attentions.get(x, ())], call)

    @contextlib.contextmanager
    def in_block(self, block: nn.Module, call: Call) -> Iterator[None]:
        if dynamo.is_forced_eager():
            yield
            return
        inputs = Inputs.of(call.args, call.kwargs) or Inputs.unmasked(call.args, call.kwargs)
        layout, modules = self._decide(block, inputs, call)
        if capture.wants_notes() or should_log(logging.INFO):
            self._tell(layout)
        forms = self._forms[block, torch.is_grad_enabled()]
        forms.add(layout.ranges is None)
        if len(forms) > 1:  # or each form would get a static graph and a dynamic one
            mark_length_dynamic(call.args, call.kwargs)
        if inputs is None or (layout.ranges is None and layout.rows is None):
            yield
            return
        with contextlib.ExitStack() as stack:
            if (ranges := layout.ranges) is not None:
                call.args = tuple(ranges if x is inputs.mask else x for x in call.args)
                call.kwargs = {k: ranges if x is inputs.mask else x for k, x in call.kwargs.items()}
                stack.enter_context(interface.switched(modules))
            if layout.rows is not None:
                stack.enter_context(layout.rows.rearranged(inputs, modules[0], call))
            yield

    def _decide(
        self, block: nn.Module, inputs: Inputs | None, call: Call
    ) -> tuple[Layout, list[nn.Module]]:
        batch = self._batch.get()
        config: Any = self.attentions[block][0].config
        name = config._attn_implementation
        if name != "sdpa" and (name != "eager" or self._has_sdpa.get(block, True)):
            return Layout(f"you chose {name}"), []
        if batch and batch.has_cache:
            return Layout("the call has a KV cache"), []
        if inputs is None or inputs.mask is NO_MASK:
            mask = call.kwargs.get("attention_mask")
            if isinstance(mask, dict) or (type(mask) is Tensor and mask.dim() > 2):
                return Layout("its mask is of an unknown form"), []
            return self._unmasked_layout(block, inputs, batch), self.attentions[block]
        layout = self._known_layout(inputs.mask, batch)
        is_recomputed = dispatch.current_sequence_nr() is not None
        if _may_be_copied(inputs) or (is_recomputed and layout is None):
            return Layout("a checkpoint around the block may recompute from a copy of the mask"), []
        if layout is None and (refusal := self._refusal(inputs, batch)):
            layout = self._keep_layout(inputs.mask, batch, Layout(refusal))
        if layout and layout.refusal:
            return layout, []
        known = batch or Batch({}, "auto")
        verdict, modules = self._verdicts.attention(known.survey(block), inputs)
        if verdict.refusal:
            return Layout(verdict.refusal), []
        if layout is None:
            mixing = functools.partial(self._mixing, block, inputs, known)
            layout = known.lay_out(inputs, mixing, self._is_varied(inputs, batch))
            self._keep_layout(inputs.mask, batch, layout)
        # Under an additive mask, a query without keys averages all values, unless it has a sink.
        if layout.has_blind_queries and inputs.mask.is_floating_point() and not verdict.has_sinks:
            return Layout("it gives padding that sees no token a value"), []
        return layout, modules

    def _unmasked_layout(
        self, block: nn.Module, inputs: Inputs | None, batch: Batch | None
    ) -> Layout:
        if inputs is None or batch is None or not self._is_varied(inputs, batch):
            return Layout()
        key = self._stacks[block][0], inputs.structure(), inputs.hidden.shape
        if key not in batch.unmasked:
            mixing = functools.partial(self._mixing, block, inputs, batch)
            batch.unmasked[key] = lengthen(inputs, mixing)
        return batch.unmasked[key]

    def _mixing(self, block: nn.Module, inputs: Inputs, batch: Batch) -> str:
        batch.has_surveyed = True
        return self._verdicts.mixing(map(batch.survey, self._stacks[block]), inputs)

    def _is_varied(self, inputs: Inputs, batch: Batch | None) -> bool:
        """Return whether to round sizes up. A recomputation around the block could not tell."""
        if not (batch and torch.is_grad_enabled()) or dispatch.current_sequence_nr() is not None:
            return False
        if self._prepared.options.skip_padding == "never":
            return False
        if len(self._shapes) <= _FEW_SHAPES:
            self._shapes.add(inputs.hidden.shape[:2])
        is_wrapped = dynamo.has_saved_tensor_hooks() or dispatch.has_transforms()
        return len(self._shapes) > _FEW_SHAPES and not is_wrapped

    def _refusal(self, inputs: Inputs, batch: Batch | None) -> str:
        is_cuda = inputs.hidden.is_cuda
        if batch and batch.has_custom_mask:
            return "the call has a custom mask"
        if batch is None and inputs.cache is not None:
            return "the call has a KV cache"
        if "attentions" in padding.collected() or inputs.kwargs.get("output_attentions"):
            return "the call asks for its weights"
        mask = inputs.mask
        if mask.requires_grad or not (mask.dtype == torch.bool or mask.is_floating_point()):
            return "its mask has gaps or biases"
        if dispatch.has_transforms():
            return "it is inside a transform of torch.func"
        if is_cuda and torch.cuda.current_stream() != torch.cuda.default_stream():
            # The warm-up must compile the graph that the capture will run.
            return "it is on a side stream, as a CUDA graph and its warm-up are"
        if not torch.backends.cuda.flash_sdp_enabled():
            return "FlashAttention is turned off"
        return ""

    def _known_layout(self, mask: Tensor, batch: Batch | None) -> Layout | None:
        """A recomputation is in no call of the model, and takes what forward decided."""
        view, owner, layout = self._layouts.get(mask.untyped_storage(), (None, None, None))
        return layout if view == view_of(mask) and batch in (None, owner) else None

    def _keep_layout(self, mask: Tensor, batch: Batch | None, layout: Layout) -> Layout:
        self._layouts[mask.untyped_storage()] = view_of(mask), batch, layout
        return layout

    def _tell(self, layout: Layout) -> None:
        refusal = f"fast_attention: the model's own attention ran, because {layout.refusal}"
        for note in (refusal,) if layout.refusal else layout.notes:
            self._notes.add(note, kind=re.sub(r"\d", "", note))


def _may_be_copied(inputs: Inputs) -> bool:
    """Offloading copies what a checkpoint saves: positional arguments, or all if reentrant."""
    return dynamo.has_saved_tensor_hooks() and (
        any(x is inputs.mask for x in inputs.args) or not torch.is_grad_enabled()
    )
