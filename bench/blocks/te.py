"""TransformerEngine's own `TransformerLayer`, as a contender with a `LlamaBlock`'s weights."""

import importlib.util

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

    def forward(self, x: Tensor) -> Tensor:
        with self.autocast(recipe=self.recipe):
            return self.layer(x, rotary_pos_emb=self.angles[: x.shape[1]])
