"""Runs the FP8 pipeline under ``backend="inductor"``."""

import contextlib
from collections.abc import Mapping
from typing import Any

from .. import backend
from ..compat import monkeypatches
from ..core.options import parse


def enable(options: Mapping[str, Any] | None = None) -> contextlib.AbstractContextManager[Any]:
    """Make torch's default backend do what ``backend="fp8"`` does with these options.

    It lasts for the process or, in a ``with`` statement, to the end of the block. What
    ``torch.compile`` returned in the meantime stays in FP8. It calls ``torch.compiler.reset()``.
    """
    return monkeypatches.divert_inductor(backend.Compiler(*parse(options)))
