"""What vLLM and SGLang need of a checkpoint beyond its layout, according to their model files."""

import re
from collections.abc import Container

from ..model.names import join, parent

# Siblings that run as one GEMM, if the last of them exists. The first match holds.
_FUSED = (
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj"),  # Kimi delta attention
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("c_fc_0", "c_fc_1"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_a", "in_proj_b"),
)
_EXPERT = ("0.gate_proj", "0.up_proj", "0.down_proj")

# Layers whose scales a server mishandles, by regexes for the model type and for the layer's name.
_MISREAD = {
    (".*", r".*\.(indexer\.(weights_proj|wk)|input_mix_weight_\w+|block_inject_weight)"): (
        "servers build it unquantised"
    ),
    ("olmo", r".*\.self_attn\..*"): "SGLang builds it unquantised",
    # vLLM had the same bug until vllm#34243.
    ("llama4.*", r".*\.self_attn\.[qkv]_proj"): (
        "SGLang permutes the rows of q and k, but not their scales"
    ),
}


def why_misread(name: str, model_type: str) -> str | None:
    """Return why a server would misread this layer in FP8, or None."""
    for (types, layers), reason in _MISREAD.items():
        if re.fullmatch(types, model_type) and re.fullmatch(layers, name):
            return reason
    return None


def fused_name(name: str, layers: Container[str]) -> str:
    """Return a name that is shared by those of a checkpoint's `layers` that servers fuse."""
    owner, own = parent(name), name.rpartition(".")[2]
    fused = (x for x in _FUSED if own in x and join(owner, x[-1]) in layers)
    return _experts(name) or join(owner, "+".join(next(fused, [own])))


def aliases(name: str) -> list[str]:
    """Return the names under which servers look a layer up. Experts get one family's names."""
    experts = _experts(name)
    return [name, experts, *(join(experts, part) for part in _EXPERT)] if experts else [name]


def _experts(name: str) -> str:
    before, experts, _ = f"{name}.".partition(".experts.")
    return f"{before}.experts" if experts else ""
