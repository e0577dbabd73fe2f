"""The backend's options: their defaults, their environment variables and their checks."""

import dataclasses
import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..compat import inductor
from .choices import CHOICES
from .devices import TARGETS
from .recipes import RECIPES

_ENV_PREFIX = "FP8INDUCTOR_"
BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


@dataclasses.dataclass(frozen=True)
class Options:
    recipe: str = "rowwise"
    policy: str = "auto"
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    fast_accum: bool | None = None
    """None enables fast accumulation only where K is small enough to stay accurate."""
    target: str | None = None
    fp8_all_gather: bool = False
    strict: bool = False
    mode: str = "default"
    head: str = "high"
    cache_weights: bool = False
    fp8_activations: bool = False
    fp8_frozen_weights: bool = False
    monitor_every: int = 0
    fast_attention: bool = True
    skip_padding: str = "auto"
    cuda_graphs: str = "auto"


_DEFAULTS = dataclasses.asdict(Options())
_SWITCHES = {x.name for x in dataclasses.fields(Options) if x.type in (bool, bool | None)}


def parse(given: Mapping[str, Any] | None) -> tuple[Options, dict[str, Any]]:
    """Split ``torch.compile``'s options into ours and Inductor's config patches."""
    ours, theirs = _from_environment(), {}
    inductor_names = inductor.option_names()
    for key, value in (given or {}).items():
        name = str(key).replace("-", "_")
        if name in _DEFAULTS:
            ours[name] = _validate(name, value, f"option {name!r}")
        elif name in inductor_names:
            theirs[name] = value
        else:
            nearest = _nearest(name, _DEFAULTS, inductor_names)
            raise ValueError(f"fp8inductor: unknown option {key!r}. Did you mean {nearest!r}?")
    options = Options(**ours)
    return options, inductor.config_patches(options.mode, theirs)


def is_given(name: str, given: Mapping[str, Any]) -> bool:
    """Return whether an option has its value from the user, and not from its default."""
    return name in {*(str(key).replace("-", "_") for key in given), *_from_environment()}


def _from_environment() -> dict[str, Any]:
    variables = {_ENV_PREFIX + name.upper(): name for name in _DEFAULTS}
    values = {}
    for variable, text in os.environ.items():
        if not variable.startswith(_ENV_PREFIX) or not (text := text.strip()):
            continue
        if variable not in variables:
            raise ValueError(
                f"fp8inductor: unknown environment variable {variable}. "
                f"Did you mean {_nearest(variable, variables)}?"
            )
        name = variables[variable]
        value: Any = text.lower()
        if name in _SWITCHES:
            value = BOOLEANS.get(value, text)
        elif isinstance(_DEFAULTS[name], int):
            value = int(text) if text.isdecimal() else text
        elif isinstance(_DEFAULTS[name], tuple):
            value = [pattern.strip() for pattern in text.split(",") if pattern.strip()]
        values[name] = _validate(name, value, variable)
    return values


def _validate(name: str, value: Any, origin: str) -> Any:
    default = _DEFAULTS[name]
    if name in _SWITCHES:
        if not isinstance(value, bool) and value is not default:
            raise ValueError(f"fp8inductor: {origin} must be True or False, not {value!r}")
        return value
    if isinstance(default, int):
        if type(value) is not int or value < 0:
            raise ValueError(f"fp8inductor: {origin} must be a number of steps or 0, not {value!r}")
        return value
    if isinstance(default, tuple):
        patterns = [value] if isinstance(value, str) else value
        is_collection = isinstance(patterns, list | tuple | set | frozenset)
        if not is_collection or not all(isinstance(pattern, str) for pattern in patterns):
            raise ValueError(
                f"fp8inductor: {origin} must be a list of globs on module names, "
                f"such as ['*.k_proj'], not {value!r}"
            )
        return tuple(sorted(patterns))
    registered = {"recipe": list(RECIPES), "target": list(TARGETS), "mode": inductor.modes()}
    choices = (CHOICES | registered)[name]
    if value is None and name in ("target", "mode"):
        return default
    if value not in choices:
        raise ValueError(
            f"fp8inductor: {value!r} is not valid for {origin}. "
            f"Did you mean {_nearest(str(value), choices)!r}? Choose from: {', '.join(choices)}"
        )
    return value


def _nearest(word: str, preferred: Iterable[str], others: Sequence[str] = ()) -> str:
    """Return the name most similar to `word`. One of `others` wins only if it is clearly closer."""

    def similarity(name: str) -> float:
        ratio = difflib.SequenceMatcher(None, word.lower(), name.lower()).ratio()
        return ratio - 0.2 * (name in others)

    return max([*preferred, *others], key=similarity)
