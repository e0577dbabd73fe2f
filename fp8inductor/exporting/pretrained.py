"""Handle the rest of a transformers checkpoint: tied weights, the dtype and the configs."""

import copy
import json
import sys
from collections import Counter
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .errors import CannotExportError, listed
from .skeleton import is_pretrained
from .state import State

_HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Ties(NamedTuple):
    omitted: set[str]  # the state_dict keys that a loader fills in by itself
    untie: bool  # true if the LM head differs from the embedding that the config ties it to


def ties(state: State, in_fp8: Container[str]) -> Ties:
    """Return which keys the checkpoint omits, and whether its config must untie the head."""
    model: Any = state.skeleton
    if not is_pretrained(model):
        return Ties(set(), False)
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    pairs = {key: source for key, source in tied.items() if {key, source} <= state.tensors.keys()}
    same = {key for key, source in pairs.items() if state.tensors[key] is state.tensors[source]}
    # The config has one switch for all ties, which in an encoder-decoder also changes the forward.
    can_untie = len(pairs) == 1 and not getattr(model.config, "is_encoder_decoder", False)
    untie = can_untie and not same
    mixed = [key for key, source in pairs.items() if (key in in_fp8) != (source in in_fp8)]
    if mixed and not untie:
        raise CannotExportError(
            f"{listed(mixed)}: it is tied to {listed(pairs[key] for key in mixed)}, and only one "
            "of the two would be in FP8. Name its layer in `exclude`"
        )
    omitted = {key for key in same if key not in in_fp8}
    return Ties(omitted.union(model._keys_to_ignore_on_save or ()), untie)


def compute_dtype(state: State, in_fp8: Iterable[str]) -> torch.dtype:
    """Return the 16-bit dtype that the model computes in, or else bfloat16.

    It is never float32, which SGLang would serve in float16, where activations can overflow.
    """
    device = next(iter(state.tensors.values())).device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    accelerate = sys.modules.get("accelerate.state")
    if accelerate and accelerate.is_initialized() and hasattr(state.model, "_original_forward"):
        return _HALF_DTYPES.get(accelerate.AcceleratorState().mixed_precision, torch.bfloat16)
    [(dtype, _)] = Counter(map(state.forward_dtype, in_fp8)).most_common(1)
    return dtype if dtype in _HALF_DTYPES.values() else torch.bfloat16


def write_configs(
    state: State, folder: Path, quantization: dict[str, Any], dtype: torch.dtype, untie: bool
) -> None:
    """Write config.json, and for a transformers model its generation config and remote code."""
    model: Any = state.model
    if not is_pretrained(model):
        text = json.dumps({"quantization_config": quantization}, indent=2)
        (folder / "config.json").write_text(text + "\n")
        return
    config = copy.deepcopy(model.config)
    config.architectures = [type(state.skeleton).__name__.removeprefix("FSDP")]
    config.quantization_config = quantization
    _set_dtype(config, dtype)
    if untie:
        text_config = config.get_text_config(decoder=True)
        config.tie_word_embeddings = text_config.tie_word_embeddings = False
    if model.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(state.skeleton, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        # `save_pretrained` rejects settings that published models have (transformers#29988).
        model.generation_config.to_json_file(
            folder / "generation_config.json", keys_to_pop=["compile_config"]
        )


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    """Set the dtype in the nested configs too, since SGLang reads the text config's."""
    config.dtype = dtype
    for name in config.sub_configs:
        if hasattr(nested := getattr(config, name, None), "sub_configs"):
            _set_dtype(nested, dtype)
