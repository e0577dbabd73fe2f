"""TransformerEngine's own `TransformerLayer`, as a contender with a `LlamaBlock`'s weights."""

import importlib.util
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from ..common.models import LlamaBlock

RECIPES = {
    "te-delayed": "DelayedScaling",
    "te-current": "Float8CurrentScaling",
    "te-blockwise": "Float8BlockScaling",
}


def check_installed() -> None:
    if importlib.util.find_spec("transformer_engine") is None:
        raise ValueError(
            "the te-* contenders need TransformerEngine, which is not installed: "
            "pip install --no-build-isolation 'transformer-engine[pytorch]==2.11.0'"
        )


class Layer(nn.Module):
    """Runs eagerly, with the recipe's defaults. Like the other contenders, it casts its weights in
    every step.
    """

    angles: Tensor

    def __init__(self, name: str, block: LlamaBlock) -> None:
        import transformer_engine.pytorch as te
        from transformer_engine.common import recipe

        super().__init__()
        self.autocast, self.recipe = te.autocast, getattr(recipe, RECIPES[name])()
        hidden, dim = block.up_proj.weight.shape
        self.layer = te.TransformerLayer(
            dim,
            hidden,
            num_attention_heads=dim // block.head_dim,
            num_gqa_groups=block.k_proj.out_features // block.head_dim,
            layernorm_epsilon=block.mlp_norm.eps,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            self_attn_mask_type="causal",
            params_dtype=block.up_proj.weight.dtype,
            fuse_qkv_params=True,
            qkv_weight_interleaved=False,  # interleaved queries would be copied ahead of rope
            bias=False,
            activation="swiglu",
            normalization="RMSNorm",
            attn_input_format="bshd",
        )
        angles = te.RotaryPositionEmbedding(block.head_dim)(len(block.cos))
        self.register_buffer("angles", angles, persistent=False)
        self._copy_weights(block)

    @torch.no_grad()
    def _copy_weights(self, block: LlamaBlock) -> None:
        sources: dict[str, list[nn.Module]] = {
            "self_attention.layernorm_qkv.layer_norm_weight": [block.attention_norm],
            "self_attention.layernorm_qkv.weight": [block.q_proj, block.k_proj, block.v_proj],
            "self_attention.proj.weight": [block.o_proj],
            "layernorm_mlp.layer_norm_weight": [block.mlp_norm],
            "layernorm_mlp.fc1_weight": [block.gate_proj, block.up_proj],
            "layernorm_mlp.fc2_weight": [block.down_proj],
        }
        for name, parameter in self.layer.named_parameters():
            parameter.copy_(torch.cat([x.get_parameter("weight") for x in sources[name]]))

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        angles = self.angles[: x.shape[1]]
        with self.autocast(recipe=self.recipe):
            return self.layer(x, rotary_pos_emb=angles, is_first_microbatch=is_first_microbatch)


class DecoderLayer(Layer):
    """Stands in for a Hugging Face Llama's layer, and casts its weights once in each step."""

    def __init__(self, name: str, original: Any, micro_batches: int) -> None:
        config, weight = original.self_attn.config, original.mlp.up_proj.weight
        hidden, dim = weight.shape
        heads = config.num_attention_heads, config.num_key_value_heads
        with weight.device:
            block = LlamaBlock(dim, hidden, *heads, config.max_position_embeddings)
        for part, module in (*original.self_attn.named_children(), *original.mlp.named_children()):
            setattr(block, part, module)
        block.attention_norm.weight = original.input_layernorm.weight
        block.mlp_norm.weight = original.post_attention_layernorm.weight
        block.mlp_norm.eps = config.rms_norm_eps
        super().__init__(name, block)
        self._is_first = itertools.cycle(at == 0 for at in range(micro_batches))

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        return super().forward(x, next(self._is_first))
