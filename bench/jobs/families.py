"""Each kind of model in `bench.jobs`: how it is built, its batches, and its loss."""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp8inductor
from fp8inductor.compat import dynamo
from fp8inductor.inspection import masks, measure

from .specs import Spec

Batch = dict[str, Tensor]
_PATCH, _TEXT_SHARE = 16, 9
"""One in so many of Flux's tokens is text."""


class Family(abc.ABC):
    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @abc.abstractmethod
    def model(self) -> Any: ...

    @abc.abstractmethod
    def batch(self, size: int, length: int) -> Batch: ...

    @abc.abstractmethod
    def stacks(self, model: Any) -> Sequence[Any]:
        """Return the lists of blocks."""

    @abc.abstractmethod
    def loss(self, model: Any, batch: Batch) -> Tensor: ...

    def rival(self, model: Any, name: str) -> nn.Module:
        """Compile what is outside the blocks, if that pays."""
        return model


class CausalLm(Family):
    def model(self) -> Any:
        from transformers import AutoConfig, AutoModelForCausalLM

        settings: dict[str, Any] = {"dtype": self.spec.dtype}
        if "num_experts_per_tok" in self.spec.config:
            settings["experts_implementation"] = "grouped_mm"
        config = AutoConfig.for_model(**self.spec.config, use_cache=False)
        build = functools.partial(AutoModelForCausalLM.from_config, **settings)
        return _build_in_fp8(build, config) if self.spec.base_in_fp8 else build(config)

    def batch(self, size: int, length: int) -> Batch:
        spec = self.spec
        ids = torch.randint(spec.config["vocab_size"], (size, length), device=measure.device())
        inputs = {"input_ids": ids, "labels": ids.clone()}
        inputs["labels"][:, : int(spec.prompt * length)] = -100
        inputs = masks.padded(inputs, spec.padding) if spec.padding else inputs
        return masks.packed(inputs, spec.documents) if spec.documents > 1 else inputs

    def stacks(self, model: Any) -> Sequence[Any]:
        return [model.model.layers]

    def rival(self, model: Any, name: str) -> nn.Module:
        norm, model.model.norm = model.model.norm, nn.Identity()
        return _WithCompiledHead(name, model.model, nn.Sequential(norm, model.lm_head))

    def loss(self, model: Any, batch: Batch) -> Tensor:
        output = model(**batch)
        return output if isinstance(output, Tensor) else output.loss


class Bert(Family):
    def model(self) -> Any:
        from transformers import AutoConfig, AutoModelForSequenceClassification

        config = AutoConfig.for_model(**self.spec.config)
        return AutoModelForSequenceClassification.from_config(config, dtype=self.spec.dtype)

    def stacks(self, model: Any) -> Sequence[Any]:
        return [model.bert.encoder.layer]

    def batch(self, size: int, length: int) -> Batch:
        with torch.device(measure.device()):
            ids = torch.randint(self.spec.config["vocab_size"], (size, length))
            return {"input_ids": ids, "labels": torch.arange(size) % 2}

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return model(**batch).loss


class Vit(Family):
    def model(self) -> Any:
        import timm

        config = self.spec.config
        return timm.create_model(
            "vit_large_patch16_224",
            img_size=self._side(),
            depth=self.spec.layers,
            embed_dim=config["hidden_size"],
            num_heads=config["num_attention_heads"],
        ).to(self.spec.dtype)

    def _side(self) -> int:
        """One token is the class token."""
        return _PATCH * math.isqrt(self.spec.micro_batches[0][1] - 1)

    def batch(self, size: int, length: int) -> Batch:
        with torch.device(measure.device()):
            images = torch.randn(size, 3, self._side(), self._side(), dtype=self.spec.dtype)
            return {"images": images, "labels": torch.arange(size)}

    def stacks(self, model: Any) -> Sequence[Any]:
        return [model.blocks]

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch["images"]).float(), batch["labels"])


class Flux(Family):
    def model(self) -> Any:
        from diffusers import FluxTransformer2DModel

        config, width = self.spec.config, self.spec.config["head_dim"]
        return FluxTransformer2DModel(
            num_layers=self.spec.layers,
            num_single_layers=config["num_single_layers"],
            num_attention_heads=config["num_attention_heads"],
            attention_head_dim=width,
            axes_dims_rope=(width // 8, 7 * width // 16, 7 * width // 16),
        ).to(self.spec.dtype)

    def batch(self, size: int, length: int) -> Batch:
        text = length // _TEXT_SHARE
        shapes = {
            "hidden_states": (size, length - text, 64),
            "encoder_hidden_states": (size, text, 4096),
            "pooled_projections": (size, 768),
            "timestep": (size,),
            "img_ids": (length - text, 3),
            "txt_ids": (text, 3),
        }
        settings: dict[str, Any] = {"dtype": self.spec.dtype, "device": measure.device()}
        return {name: torch.randn(shape, **settings) for name, shape in shapes.items()}

    def stacks(self, model: Any) -> Sequence[Any]:
        return [model.transformer_blocks, model.single_transformer_blocks]

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return F.mse_loss(model(**batch).sample.float(), batch["hidden_states"].float())


def of(spec: Spec) -> Family:
    kinds: dict[str, type[Family]] = {"bert": Bert, "timm": Vit, "flux": Flux}
    return kinds.get(spec.config["model_type"], CausalLm)(spec)


def build_model(spec: Spec) -> Any:
    """With random weights, which are made on the device."""
    torch.manual_seed(0)
    with torch.device(measure.device()):
        model = of(spec).model()
        if spec.checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if spec.lora_rank:
            model = _with_lora(model, spec)
    return model.train()


def _with_lora(model: Any, spec: Spec) -> Any:
    """Adapt the linears of the blocks, except those that modulate a norm."""
    from peft import LoraConfig, get_peft_model

    inside = {x for stack in of(spec).stacks(model) for x in stack.modules()}
    linears = (name for name, x in model.named_modules() if x in inside and type(x) is nn.Linear)
    targets = [name for name in linears if "norm" not in name]
    # By default half of the adapters are zeros, on which the card draws less power.
    lora = LoraConfig(r=spec.lora_rank, target_modules=targets, init_lora_weights=False)
    return get_peft_model(model, lora, autocast_adapter_dtype=False)


def _build_in_fp8(build: Callable[[Any], Any], config: Any) -> Any:
    layers, config.num_hidden_layers = config.num_hidden_layers, 1
    model = build(config)
    first, config.num_hidden_layers = model.model.layers.pop(0), layers
    for index in range(layers):
        block = type(first)(config, index).to(model.dtype).requires_grad_(False)
        model.model.layers.append(fp8inductor.prepare(block, fp8_frozen_weights=True, include="*"))
    return model


def _head_loss(head: nn.Module, hidden: Tensor, labels: Tensor) -> Tensor:
    labels = F.pad(labels[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(head(hidden).flatten(0, 1).float(), labels.flatten())


class _WithCompiledHead(nn.Module):
    """The head and the loss are one graph, which never writes fp32 logits."""

    def __init__(self, name: str, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head
        self.head_loss = torch.compile(dynamo.with_own_code(_head_loss, name))

    def forward(self, labels: Tensor, **inputs: Tensor) -> Tensor:
        hidden = self.backbone(**inputs).last_hidden_state
        return self.head_loss(self.head, hidden, labels)
