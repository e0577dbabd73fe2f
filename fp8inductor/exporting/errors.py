"""The error that refuses an export."""

import re
from collections.abc import Iterable

_SHOWN = 4


class CannotExportError(ValueError):
    """The checkpoint would be wrong, or its loaders could not read it."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"fp8inductor: cannot export {problem}")


def listed(names: Iterable[str]) -> str:
    """Join a few FQNs for a message. Those that differ only in a layer index become one glob."""
    alike: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        alike.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), []).append(name)
    shown = [pattern if len(members) > 1 else members[0] for pattern, members in alike.items()]
    rest = f" and {len(shown) - _SHOWN} more" if len(shown) > _SHOWN else ""
    return ", ".join(shown[:_SHOWN]) + rest
