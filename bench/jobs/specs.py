"""The training jobs that `bench.jobs` times."""

from typing import Any, NamedTuple

import torch

_LLAMA_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 16384,
}
_LLAMA_1B = _LLAMA_8B | {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "tie_word_embeddings": True,
}
_LLAMA_70B = _LLAMA_8B | {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
}
_LLAMA_2560 = _LLAMA_8B | {
    "num_hidden_layers": 16,
    "hidden_size": 2560,
    "intermediate_size": 6912,
    "num_attention_heads": 20,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}
_QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}
_QWEN2_7B = {
    "model_type": "qwen2",
    "num_hidden_layers": 28,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
}
_QWEN3_1_7B = {
    "model_type": "qwen3",
    "num_hidden_layers": 28,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
_GEMMA3_12B = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 48,
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "sliding_window": 1024,
    "vocab_size": 262208,
}
_GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 24,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "vocab_size": 201088,
}
_VIT_L = {
    "model_type": "timm",
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "num_attention_heads": 16,
}
_QWEN2_05B = _QWEN2_7B | {
    "num_hidden_layers": 24,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
_BERT_LARGE = _VIT_L | {"model_type": "bert", "intermediate_size": 4096, "vocab_size": 30522}
_FLUX = {
    "model_type": "flux",
    "num_hidden_layers": 4,
    "num_single_layers": 8,
    "num_attention_heads": 24,
    "head_dim": 128,
}
_TINY = {
    "num_hidden_layers": 3,
    "num_single_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 64,
    "num_experts": 4,
    "num_local_experts": 4,
    "sliding_window": 8,
    "num_experts_per_tok": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "vocab_size": 512,
}


class Spec(NamedTuple):
    config: dict[str, Any]
    micro_batches: list[tuple[int, int]]
    """The batch size and sequence length of each."""
    dtype: torch.dtype = torch.bfloat16
    """The parameters' dtype. Computation is in bf16, through FSDP2's policy or else autocast."""
    checkpointed: bool = False
    lora_rank: int = 0
    ranks: int = 1
    padding: float = 0
    """The share of tokens that are padding."""
    documents: int = 1
    """How many are packed into each sequence."""
    prompt: float = 0
    """The share of each sequence whose labels are ignored."""
    spread: int = 0
    """Each micro-batch's length differs from the one given by up to so much."""
    base_in_fp8: bool = False
    """The blocks are made and cast one at a time, as they would not fit in 16 bits."""

    @property
    def layers(self) -> int:
        return self.config["num_hidden_layers"]

    @property
    def tokens(self) -> int:
        return sum(batch * sequence for batch, sequence in self.micro_batches)

    @property
    def is_ragged(self) -> bool:
        return bool(self.spread) or any(batch * n % 16 for batch, n in self.micro_batches)

    @property
    def has_mask(self) -> bool:
        return bool(self.padding) or self.documents > 1 or "sliding_window" in self.config

    def tiny(self) -> "Spec":
        config = {key: _TINY.get(key, value) for key, value in self.config.items()}
        shapes = [(2, n // 64 if self.is_ragged else 32) for _, n in self.micro_batches[:2]]
        shapes = [(16, 5)] if config["model_type"] == "timm" else shapes
        return self._replace(config=config, micro_batches=shapes, spread=self.spread // 32)

    def two_layers(self) -> "Spec":
        """Keep the same graphs. One layer would not be a repeated block, and under LoRA the
        first layer differs from the others, because its input needs no gradient.
        """
        config = self.config | {key: 2 for key in self.config if key.endswith("_layers")}
        if "sliding_window" in config:
            config["layer_types"] = ["sliding_attention", "full_attention"]
        distinct = list(dict.fromkeys(self.micro_batches))
        return self._replace(config=config, micro_batches=distinct * (2 if self.spread else 1))


def _cut(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """Cut the vocabulary with the layers, so that the head keeps its share of the work."""
    vocabulary = config["vocab_size"] * layers // config["num_hidden_layers"]
    return config | {"num_hidden_layers": layers, "vocab_size": vocabulary}


JOBS = {
    "small": Spec(_LLAMA_1B, 4 * [(4, 2048)]),
    "full": Spec(_LLAMA_8B, 4 * [(1, 4096)], checkpointed=True),
    "lora": Spec(_LLAMA_8B, 2 * [(1, 4096)], lora_rank=16),
    "ragged": Spec(_cut(_LLAMA_8B, 8), [(4, 1750), (4, 1102), (4, 1500), (4, 1295)]),
    "long": Spec(_cut(_LLAMA_8B, 8), [(1, 16384)]),
    "fsdp": Spec(_cut(_LLAMA_8B, 8), [(1, 8192)], torch.float32, ranks=8),
    "moe": Spec(_cut(_QWEN3_30B_A3B, 6), 2 * [(4, 4096)]),
    "fp32": Spec(_LLAMA_2560, [(4, 1500)], torch.float32),
}
_SHORT = Spec(_cut(_LLAMA_8B, 12), 4 * [(2, 768)], checkpointed=True, lora_rank=16)
OPTIONAL_JOBS = {
    "vit": Spec(_VIT_L, [(128, 197)]),
    "prompts": JOBS["small"]._replace(prompt=0.5),
    "plain": Spec(_cut(_QWEN2_7B, 6), 2 * [(8, 1024)]),
    "padded": Spec(_cut(_QWEN2_7B, 6), 2 * [(8, 1024)], padding=0.34),
    "packed": Spec(_cut(_QWEN2_7B, 6), 2 * [(1, 8192)], documents=12),
    "window": Spec(_cut(_GEMMA3_12B, 6), 2 * [(1, 8192)]),
    "sinks": Spec(_cut(_GPT_OSS_20B, 2), 2 * [(4, 2048)]),
    "short": _SHORT,
    "short-ragged": _SHORT._replace(spread=192),
    "narrow": Spec(_QWEN3_1_7B, 2 * [(4, 1024)]),
    "narrow-ragged": Spec(_QWEN3_1_7B, 2 * [(4, 1024)], spread=128),
    "0.5b": Spec(_QWEN2_05B, 2 * [(4, 1024)]),
    "flux": Spec(_FLUX, 2 * [(1, 4608)], lora_rank=16),
    "bert": Spec(_BERT_LARGE, [(48, 512)]),
    "lora-checkpointed": Spec(_LLAMA_8B, [(1, 4096)], checkpointed=True, lora_rank=16),
    "70b": Spec(_LLAMA_70B, [(1, 2048)], checkpointed=True, lora_rank=16, base_in_fp8=True),
}
"""They run only if they are named. `vit` needs timm, and `flux` diffusers."""
_SFT = Spec(_cut(_QWEN2_7B, 8), 12 * [(8, 1024)])
SFT_JOBS = {"sft": _SFT, "sft-lora": _SFT._replace(lora_rank=16)}
"""Those of `bench.jobs.sft`. A micro-batch's length is the most that a chat may have."""


def resized(spec: Spec, size: str) -> Spec:
    """Give each micro-batch a size such as ``2x768``."""
    batch, _, length = size.partition("x")
    if not (batch.isdecimal() and length.isdecimal() and int(batch) and int(length)):
        raise ValueError(f"a size is written as 2x768, not as {size}")
    return spec._replace(micro_batches=len(spec.micro_batches) * [(int(batch), int(length))])
