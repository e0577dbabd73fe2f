"""What a transformers model's checkpoint holds besides its weights: ties and config files."""

import copy
import json
import sys
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from .errors import CannotExportError, listed
from .state import State


def is_pretrained(model: nn.Module) -> bool:
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


class Ties(NamedTuple):
    omitted: set[str]
    """The keys that a loader fills in by itself."""
    untie: bool
    """Whether the head differs from the embedding that the config ties it to."""


def ties(state: State, in_fp8: Container[str]) -> Ties:
    model: Any = state.model
    if not is_pretrained(model):
        return Ties(set(), False)
    tensors = state.tensors
    pairs = {
        copied: source
        for copied, source in model.get_expanded_tied_weights_keys(all_submodels=True).items()
        if copied in tensors and source in tensors
    }
    mixed = [key for key, source in pairs.items() if (key in in_fp8) != (source in in_fp8)]
    same = {key for key, source in pairs.items() if tensors[key] is tensors[source]}
    # The config has one switch for all ties, which in an encoder-decoder also changes the forward.
    can_untie = len(pairs) == 1 and not getattr(model.config, "is_encoder_decoder", False)
    if mixed and not can_untie:
        raise CannotExportError(
            f"{listed(mixed)}: it is tied to {listed(pairs[key] for key in mixed)}, and only one "
            "of the two would be in FP8. Name its layer in `exclude`"
        )
    omitted = {key for key in same if key not in in_fp8 and key not in mixed}
    untie = can_untie and (bool(mixed) or not same)
    return Ties(omitted.union(model._keys_to_ignore_on_save or ()), untie)


def write_configs(model: Any, folder: Path, quantization: dict[str, Any], untie: bool) -> None:
    if not is_pretrained(model):
        text = json.dumps({"quantization_config": quantization}, indent=2)
        (folder / "config.json").write_text(text + "\n")
        return
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype, config.quantization_config = model.dtype, quantization
    if untie:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    if model.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():  # its `save_pretrained` refuses settings that published models have
        model.generation_config.to_json_file(
            folder / "generation_config.json", keys_to_pop=["compile_config"]
        )
