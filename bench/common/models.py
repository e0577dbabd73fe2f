"""Plain transformer blocks, written with no thought of FP8."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


class LlamaBlock(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, dim: int, hidden: int, heads: int, kv_heads: int, context: int) -> None:
        super().__init__()
        self.head_dim = dim // heads
        self.attention_norm = nn.RMSNorm(dim, eps=1e-5)
        self.q_proj = nn.Linear(dim, dim, bias=False)
        self.k_proj = nn.Linear(dim, kv_heads * self.head_dim, bias=False)
        self.v_proj = nn.Linear(dim, kv_heads * self.head_dim, bias=False)
        self.o_proj = nn.Linear(dim, dim, bias=False)
        self.mlp_norm = nn.RMSNorm(dim, eps=1e-5)
        self.gate_proj = nn.Linear(dim, hidden, bias=False)
        self.up_proj = nn.Linear(dim, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, dim, bias=False)
        frequencies = 10000 ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = (torch.arange(context)[:, None] * frequencies).repeat(1, 2)[:, None]
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.attention_norm(x)
        q, k, v = (
            projection(h).unflatten(-1, (-1, self.head_dim))
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        cos, sin = self.cos[: q.shape[1]].to(q.dtype), self.sin[: q.shape[1]].to(q.dtype)
        q, k, v = (t.transpose(1, 2) for t in (_rotate(q, cos, sin), _rotate(k, cos, sin), v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o_proj(attended.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down_proj(F.silu(self.gate_proj(h)) * self.up_proj(h))


class VitBlock(nn.Module):
    def __init__(self, dim: int, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(dim)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(dim, dim) for _ in range(4))
        self.mlp_norm = nn.LayerNorm(dim)
        self.up_proj = nn.Linear(dim, hidden)
        self.down_proj = nn.Linear(hidden, dim)

    def forward(self, x: Tensor) -> Tensor:
        h = self.attention_norm(x)
        q, k, v = (
            projection(h).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        x = x + self.o_proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down_proj(F.gelu(self.up_proj(self.mlp_norm(x))))


class DitBlock(nn.Module):
    """A diffusion transformer's block: adaLN modulation and gates, and Flux's norms on q and k."""

    def __init__(self, dim: int, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.conditions = nn.Parameter(torch.randn(256, dim))  # stands in for embedded timesteps
        self.modulation = nn.Linear(dim, 6 * dim)
        self.norm = nn.LayerNorm(dim, eps=1e-6, elementwise_affine=False)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(dim, dim) for _ in range(4))
        self.q_norm, self.k_norm = (nn.RMSNorm(dim // heads, eps=1e-6) for _ in range(2))
        self.up_proj = nn.Linear(dim, hidden)
        self.down_proj = nn.Linear(hidden, dim)

    def forward(self, x: Tensor) -> Tensor:
        modulation = self.modulation(F.silu(self.conditions[: len(x)]))[:, None]
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation.chunk(6, dim=-1)
        h = self.norm(x) * (1 + scale) + shift
        q, k, v = (
            projection(h).unflatten(-1, (self.heads, -1))
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k, v = (t.transpose(1, 2) for t in (self.q_norm(q), self.k_norm(k), v))
        attended = F.scaled_dot_product_attention(q, k, v)
        x = x + gate * self.o_proj(attended.transpose(1, 2).flatten(2))
        h = self.norm(x) * (1 + mlp_scale) + mlp_shift
        return x + mlp_gate * self.down_proj(F.gelu(self.up_proj(h), approximate="tanh"))


class Mlp(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(dim, eps=1e-5)
        self.up_proj = nn.Linear(dim, 4 * dim, bias=False)
        self.down_proj = nn.Linear(4 * dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down_proj(F.gelu(self.up_proj(self.norm(x))))


class ExpertLayer(nn.Module):
    """With `skew`, the router favours the first experts, as Zipf's law does with that exponent."""

    favour: Tensor

    def __init__(self, dim: int, hidden: int, experts: int, top: int, skew: float = 0) -> None:
        super().__init__()
        self.top, self.skew = top, skew
        self.register_buffer("favour", -skew * torch.arange(1, experts + 1).log(), persistent=False)
        self.router = nn.Linear(dim, experts, bias=False)
        self.gate_up = nn.Parameter(torch.randn(experts, 2 * hidden, dim) * dim**-0.5)
        self.down = nn.Parameter(torch.randn(experts, dim, hidden) * hidden**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        logits = self.router(tokens)
        scores, chosen = (logits + self.favour if self.skew else logits).topk(self.top)
        experts, order = chosen.flatten().sort()
        numbers = torch.arange(len(self.down), device=x.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        gate, up = F.grouped_mm(tokens[order // self.top], self.gate_up.mT, offs=ends).chunk(2, -1)
        results = F.grouped_mm(F.silu(gate) * up, self.down.mT, offs=ends)[order.argsort()]
        return (
            (results.unflatten(0, chosen.shape) * scores.softmax(-1)[..., None]).sum(1).view_as(x)
        )


class RankOfExperts(nn.Module):
    """One expert-parallel rank's experts: tokens arrive sorted, in uneven groups."""

    shares: Tensor

    def __init__(self, dim: int, hidden: int, experts: int) -> None:
        super().__init__()
        self.gate_up = nn.Parameter(torch.randn(experts, 2 * hidden, dim) * dim**-0.5)
        self.down = nn.Parameter(torch.randn(experts, dim, hidden) * hidden**-0.5)
        self.register_buffer(
            "shares", torch.randint(75, 126, (experts,)).cumsum(0), persistent=False
        )

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        ends = (self.shares * len(tokens) // self.shares[-1]).int()
        gate, up = F.grouped_mm(tokens, self.gate_up.mT, offs=ends).chunk(2, -1)
        return F.grouped_mm(F.silu(gate) * up, self.down.mT, offs=ends).view_as(x)


class ByteLlama(nn.Module):
    def __init__(self, layers: int, dim: int, hidden: int, heads: int, context: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, dim)
        self.layers = nn.ModuleList(
            LlamaBlock(dim, hidden, heads, heads, context) for _ in range(layers)
        )
        self.norm = nn.RMSNorm(dim, eps=1e-5)
        self.lm_head = nn.Linear(dim, 256, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.lm_head(self.norm(x))


class HuggingFaceLlama(nn.Module):
    """``LlamaForCausalLM`` in bf16, from token ids to the loss."""

    def __init__(
        self, layers: int, dim: int, hidden: int, heads: int, kv_heads: int, vocabulary: int
    ) -> None:
        from transformers import AutoModelForCausalLM, LlamaConfig

        super().__init__()
        config = LlamaConfig(
            num_hidden_layers=layers,
            hidden_size=dim,
            intermediate_size=hidden,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            vocab_size=vocabulary,
            use_cache=False,
        )
        self.llama = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.llama(input_ids=tokens, labels=tokens).loss


class Block(NamedTuple):
    build: Callable[[], nn.Module]
    input_shape: tuple[int, int, int]


BLOCKS = {
    "llama-8b": Block(lambda: LlamaBlock(4096, 14336, 32, 8, 4096), (4, 2048, 4096)),
    "llama-70b": Block(lambda: LlamaBlock(8192, 28672, 64, 8, 2048), (4, 2048, 8192)),
    "llama-1b": Block(lambda: LlamaBlock(2048, 8192, 32, 8, 2048), (8, 2048, 2048)),
    "vit-l": Block(lambda: VitBlock(1024, 4096, 16), (128, 256, 1024)),
    "dit": Block(lambda: DitBlock(3072, 12288, 24), (8, 1024, 3072)),
    "mixtral": Block(lambda: ExpertLayer(4096, 14336, 8, 2), (4, 2048, 4096)),
    "fine-grained": Block(lambda: ExpertLayer(2048, 768, 128, 8), (4, 4096, 2048)),
    "skewed": Block(lambda: ExpertLayer(2048, 768, 128, 8, skew=0.5), (4, 4096, 2048)),
    "deepseek-rank": Block(lambda: RankOfExperts(7168, 2048, 8), (8, 4096, 7168)),
}
EXPERTS = ["mixtral", "fine-grained", "skewed", "deepseek-rank"]
DENSE = ["llama-8b", "llama-70b", "llama-1b", "vit-l"]

WHOLE_MODELS = {
    "hf-llama-8b": Block(
        lambda: HuggingFaceLlama(4, 4096, 14336, 32, 8, 128256), (4, 2048, 128256)
    ),
    "hf-llama-tiny": Block(lambda: HuggingFaceLlama(1, 64, 128, 2, 1, 256), (2, 32, 256)),
}
"""They take token ids, so the last of `input_shape` is the size of the vocabulary."""
TINY_BLOCKS = {
    "llama-tiny": Block(lambda: LlamaBlock(64, 128, 4, 2, 128), (2, 48, 64)),
    "dit-tiny": Block(lambda: DitBlock(64, 128, 4), (2, 48, 64)),
}
"""Small enough to try the benchmarks on a CPU."""
