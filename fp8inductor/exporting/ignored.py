"""List the high-precision layers under every FQN that a loader may look them up by."""

from collections.abc import Iterable
from typing import Any

from ..model.names import is_within, join, parent
from . import servers, skeleton
from .layers import Choice
from .renaming import Group
from .state import State


def quantization_config(state: State, choice: Choice, groups: list[Group]) -> dict[str, Any]:
    """Return the checkpoint's `quantization_config`."""
    saved = {key: group.saved_keys for group in groups for key in group.keys}

    def names(keys: Iterable[str]) -> set[str]:
        """Return the layers' FQNs in the model, for transformers, and on disk, for servers."""
        return {parent(name) for key in keys for name in (key, *saved[key])}

    kept, towers = names(choice.kept), set[str]()
    if skeleton.is_pretrained(state.model):
        in_fp8 = names(choice.formats)
        # Loaders also match by suffix, so an alias must not be the end of an FP8 layer's name.
        taken = {x.split(".", n)[-1] for x in in_fp8 for n in range(x.count(".") + 1)}
        aliases = kept | _in_other_classes(map(parent, choice.kept), state.skeleton)
        kept |= {"lm_head", *(x for name in aliases for x in servers.aliases(name))} - taken
        parts = {part for name in in_fp8 for part in name.split(".")}
        with_linears = [x for x in choice.towers if any(is_within(parent(y), x) for y in kept)]
        towers = {name.rpartition(".")[2] for name in with_linears} - parts
    heads = sorted(names(choice.heads))
    return choice.layout.quantization_config(sorted(kept), sorted(towers), heads)


def _in_other_classes(layers: Iterable[str], model: Any) -> set[str]:
    """Return the layers' FQNs in the other model classes that load the same checkpoint.

    `model.language_model.layers.0` of a multimodal model is `model.layers.0` under
    AutoModelForCausalLM, and `layers.0` in a base model.
    """
    submodels = skeleton.language_models(model)
    bases = {name: x for name, x in submodels.items() if x.base_model is x}
    bases |= {name: x for name, x in model.named_modules() if x is model.base_model}
    return {
        join(prefix, layer.removeprefix(name).lstrip("."))
        for layer in layers
        for name, base in bases.items()
        if is_within(layer, name)
        for prefix in ("", base.base_model_prefix)
    }
