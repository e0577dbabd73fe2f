"""Any of transformers' causal language models, at a tiny size."""

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TINY = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "intermediate_size_mlp", "ffn_dim"), 64),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("head_dim", "kv_lora_rank", "q_lora_rank", "qk_nope_head_dim"), 16),
    **dict.fromkeys(("v_head_dim", "mamba_d_head"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "attention_chunk_size", "mamba_n_heads"), 8),
    **dict.fromkeys(("mamba_chunk_size", "mamba_d_state"), 8),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_experts"), 4),
    **dict.fromkeys(("num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok", "eos_token_id"), 2),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "bos_token_id"), 1),
    "vocab_size": 96,
    "word_embed_proj_dim": 64,
    "mamba_d_ssm": 128,
    "sliding_window": 6,
    "pad_token_id": 0,
    "initializer_range": 0.1,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
}


def build(family, **settings):
    kind = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family])
    default = kind.config_class()
    own = {k: x for k, x in TINY.items() if k in vars(default) or k in default.attribute_map}
    if "kv_lora_rank" in own:  # latent attention
        own = {k: x for k, x in own.items() if k != "head_dim"} | {"num_key_value_heads": 4}
    return kind(kind.config_class(**own | settings)).eval()
