"""Rebuild a transformers model on the meta device, as a loader will build it from the config."""

import copy
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from ..model.names import join
from .errors import CannotExportError, listed


def is_pretrained(model: nn.Module) -> bool:
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def build(model: Any, tensors: Mapping[str, Tensor]) -> nn.Module:
    """Return a meta model with exactly this state_dict, or raise `CannotExportError`.

    A model that no config describes, or whose class needs more than a config, is its own skeleton.
    """
    if not is_pretrained(model):
        return model
    problem = None
    for skeleton in _candidates(model):
        problem = _mismatch(skeleton, tensors)
        if problem is None:
            skeleton._weight_conversions = getattr(model, "_weight_conversions", None)
            return skeleton
    if problem:
        raise CannotExportError(problem)
    return model


def _candidates(model: Any) -> Iterator[Any]:
    """Yield a model of the stock class, which servers know by name, and then of the subclass."""
    classes: list[Any] = [x for x in type(model).__mro__ if not issubclass(x, FSDPModule)]
    stock = [x for x in classes if x.__module__.startswith("transformers.models.")][:1]
    if model.is_remote_code() or not (stock and stock[0].config_class is type(model.config)):
        stock = []
    for cls in dict.fromkeys([*stock, classes[0]]):
        if cls.__name__.endswith("PreTrainedModel"):
            continue
        # A config does not record constructor flags such as `add_pooling_layer`.
        parameters = inspect.signature(cls.__init__).parameters.values()
        flags = [x.name for x in parameters if isinstance(x.default, bool)]
        for values in itertools.product((False, True), repeat=len(flags)):
            config = copy.deepcopy(model.config)
            try:
                with torch.device("meta"), torch.random.fork_rng(devices=[]):
                    skeleton = cls(config, **dict(zip(flags, values, strict=True)))
            except Exception:  # a custom class may take other arguments, or read real values
                continue
            yield skeleton


def _mismatch(skeleton: Any, tensors: Mapping[str, Tensor]) -> str | None:
    expected = skeleton.state_dict()
    built = f"the {type(skeleton).__name__} that a loader builds from the config"
    if missing := [key for key in expected if key not in tensors]:
        return f"this model: it lacks {listed(missing)}, which {built} has"
    if extra := [key for key in tensors if key not in expected]:
        return f"{listed(extra)}: {built} has no such tensor. Merge it or remove it"
    if resized := [key for key, x in expected.items() if x.shape != tensors[key].shape]:
        ours, theirs = list(tensors[resized[0]].shape), list(expected[resized[0]].shape)
        return f"{listed(resized)}: its shape is {ours}, and {theirs} in {built}. Update the config"
    return None


def language_models(skeleton: Any) -> dict[str, Any]:
    """Return the submodels that the text config describes, by FQN. The root may be one."""
    text = type(skeleton.config.get_text_config(decoder=True))
    submodels: dict[str, Any] = {n: x for n, x in skeleton.named_modules() if is_pretrained(x)}
    return {name: x for name, x in submodels.items() if type(x.config) is text} or submodels


def towers(skeleton: nn.Module) -> list[str]:
    """Return the outermost modules outside the language model: encoders and their projectors."""
    language = set(language_models(skeleton).values())

    def visit(name: str, module: nn.Module, in_language: bool) -> Iterator[str]:
        in_language = module in language if is_pretrained(module) else in_language
        if in_language or language.intersection(module.modules()):
            for own, child in module.named_children():
                yield from visit(join(name, own), child, in_language)
        else:
            yield name

    return list(visit("", skeleton, False))
