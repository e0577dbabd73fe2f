"""Runs the FP8 pipeline under ``backend="inductor"``."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import fx

from .. import backend
from ..compat import monkeypatches
from ..core.options import Options, parse


def enable(options: Mapping[str, Any] | None = None) -> contextlib.AbstractContextManager[Any]:
    """Make torch's default backend do what ``backend="fp8"`` does with these options.

    It lasts for the process or, in a ``with`` statement, to the end of the block. What
    ``torch.compile`` returned in the meantime stays in FP8. It calls ``torch.compiler.reset()``.
    """
    return monkeypatches.divert_inductor(_Compiler(*parse(options)))


@dataclasses.dataclass
class _Compiler:
    options: Options
    patches: dict[str, Any]

    def __call__(self, module: fx.GraphModule, inputs: Any, patches: Mapping[str, Any]) -> Any:
        return backend.compile_graph(module, inputs, self.options, self.patches | dict(patches))
