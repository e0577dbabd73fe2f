"""How each contender of `bench.jobs` sets up a model, and the step that all of them run."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._dynamo import pgo

import fp8inductor
from fp8inductor.compat import dynamo
from fp8inductor.core import options
from fp8inductor.inspection import measure
from fp8inductor.inspection.steps import shared_parameters

from ..common import parallel
from .specs import Spec, build_batch, build_model

FLEX = "bf16-flex"
RIVALS = ("bf16", "torchao", FLEX)
WHOLE = "whole-"
"""Ahead of bf16 or fp8, it stands for one plain `torch.compile` of the whole model."""


def check(name: str, rivals: Sequence[str] = (*RIVALS, f"{WHOLE}bf16")) -> str:
    """Return the name, unless it is misspelt."""
    if name not in rivals:
        options.parse(options_in(name))
    return name


def options_in(name: str) -> dict[str, Any]:
    """Return the options in a name such as ``fp8+strict+head=all``."""
    base, *switches = name.split("+")
    if base.removeprefix(WHOLE) != "fp8":
        raise ValueError(f"no such contender: {name}")
    pairs = (x.partition("=") for x in switches)
    return {key: {"": True, "false": False}.get(value, value) for key, _, value in pairs}


def _head_loss(norm: nn.Module, head: nn.Module, hidden: Tensor, labels: Tensor) -> Tensor:
    labels = F.pad(labels[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(head(norm(hidden)).flatten(0, 1).float(), labels.flatten())


def _compile_each(blocks: Any) -> None:
    for i, block in enumerate(blocks):
        blocks[i] = torch.compile(block)


class _Rival(nn.Module):
    """Each block is compiled along with any checkpoint around it. The last norm, the head and the
    loss are one graph, which never writes fp32 logits.
    """

    def __init__(self, name: str, model: Any) -> None:
        super().__init__()
        if name == FLEX:
            model.set_attn_implementation("flex_attention")
        self.model, self.lm_head, self.norm = model.model, model.lm_head, model.model.norm
        self.model.norm = nn.Identity()
        _compile_each(self.model.layers)
        self.head_loss = torch.compile(dynamo.with_own_code(_head_loss, name))

    def forward(self, labels: Tensor, **inputs: Tensor) -> Tensor:
        hidden = self.model(**inputs).last_hidden_state
        return self.head_loss(self.norm, self.lm_head, hidden, labels)


def _convert_with_torchao(blocks: nn.Module, spec: Spec) -> int:
    """Return how many linears it converted. LoRA's adapters are too skinny to gain from FP8."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.float8.float8_linear import Float8Linear

    config = Float8LinearConfig(
        pad_inner_dim=spec.is_ragged,
        enable_fsdp_float8_all_gather=spec.ranks > 1,
        emulate=measure.device() == "cpu",
    )
    convert_to_float8_training(
        blocks, config=config, module_filter_fn=lambda _, x: "lora_" not in x
    )
    return sum(isinstance(module, Float8Linear) for module in blocks.modules())


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)


class Contender:
    """Sets up `model` in place. Without an `optimizer` to share, it makes its own."""

    def __init__(
        self,
        name: str,
        spec: Spec,
        model: Any,
        batches: list[dict[str, Tensor]],
        optimizer: torch.optim.Optimizer | None,
    ) -> None:
        pgo.reset_code_state()  # or the sizes that one contender saw would be dynamic for the next
        self.name, self.spec, self.batches = name, spec, batches
        causal_lm = model.get_base_model() if spec.lora_rank else model
        blocks = model.blocks if spec.is_vit else causal_lm.model.layers
        self.torchao_linears = _convert_with_torchao(blocks, spec) if name == "torchao" else 0
        self.model = model
        if name in RIVALS and spec.is_vit:
            _compile_each(blocks)
        elif name in RIVALS:
            self.model = _Rival(name, causal_lm)
        if spec.ranks > 1:
            parallel.shard_on_fake_group([*blocks, self.model], spec.ranks, measure.device())
        if name == f"{WHOLE}bf16":
            self.model = torch.compile(model)
        elif name.startswith(WHOLE):
            self.model = torch.compile(model, backend="fp8", options=options_in(name))
        elif name not in RIVALS:
            fp8inductor.prepare(self.model, options_in(name))
        self.optimizer = optimizer or _adamw(self.model)
        self._precompute_scales()

    def losses(self) -> Iterator[Tensor]:
        """Runs forward on one micro-batch at a time."""
        autocast = self.spec.dtype == torch.float32 and self.spec.ranks == 1
        for batch in self.batches:
            with torch.autocast(measure.device(), torch.bfloat16, enabled=autocast):
                loss = self._loss(batch)
            loss = loss / len(self.batches)
            yield loss

    def _loss(self, batch: dict[str, Tensor]) -> Tensor:
        if self.spec.is_vit:
            return F.cross_entropy(self.model(batch["images"]).float(), batch["labels"])
        return self.model(**batch) if self.name in RIVALS else self.model(**batch).loss

    def step(self) -> None:
        for loss in self.losses():
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._precompute_scales()

    def _precompute_scales(self) -> None:
        """torchao's FP8 all-gather otherwise reduces each weight's amax by itself."""
        if self.name == "torchao" and self.spec.ranks > 1:
            from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

            precompute_float8_dynamic_scale_for_fsdp(self.model)


class Shared:
    """The data, parameters and optimiser of a job. Under FSDP2, which replaces the parameters,
    contenders share only the data and the seed.
    """

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        torch.manual_seed(0)
        self.batches = [build_batch(spec, *shape) for shape in spec.micro_batches]
        self.model = build_model(spec) if spec.ranks == 1 else None
        self.optimizer = None if self.model is None else _adamw(self.model)

    def allocate_optimizer_state(self) -> None:
        if self.optimizer is not None:
            measure.allocate_state(self.optimizer)

    def contender(self, name: str) -> Contender:
        if self.model is None:
            model = build_model(self.spec)
        else:
            buffers = {id(x): x for x in self.model.buffers()}
            model = copy.deepcopy(self.model, shared_parameters(self.model) | buffers)
        return Contender(name, self.spec, model, self.batches, self.optimizer)
