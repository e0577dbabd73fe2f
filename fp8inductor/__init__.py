"""Train an untouched model in FP8: ``torch.compile(model, backend="fp8")``.

The backend's name, its options, their environment variables, the command line and the names in
``__all__`` are the public interface. Every submodule is internal.
"""

# TORCH_LOGS=fp8inductor imports this file, and every subpackage's, during `import torch`: none of
# them may import torch.

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config.config_files import load_options
    from .distributed.all_gather import enable_fp8_all_gather
    from .exporting.checkpoint import export
    from .inspection.explain import explain
    from .reporting.capture import capture
    from .reporting.records import Report
    from .runtime.adapters.trainer import StatsCallback
    from .runtime.enable import enable
    from .runtime.prepare import prepare, unprepare
    from .runtime.stats import stats

__version__ = "0.1.0"

__all__ = [
    "Report",
    "StatsCallback",
    "capture",
    "enable",
    "enable_fp8_all_gather",
    "explain",
    "export",
    "load_options",
    "prepare",
    "stats",
    "unprepare",
]

_HOMES = {
    "Report": ".reporting.records",
    "StatsCallback": ".runtime.adapters.trainer",
    "capture": ".reporting.capture",
    "enable": ".runtime.enable",
    "enable_fp8_all_gather": ".distributed.all_gather",
    "explain": ".inspection.explain",
    "export": ".exporting.checkpoint",
    "load_options": ".config.config_files",
    "prepare": ".runtime.prepare",
    "stats": ".runtime.stats",
    "unprepare": ".runtime.prepare",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
