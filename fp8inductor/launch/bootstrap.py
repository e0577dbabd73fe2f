"""Arms a process for `fp8inductor run` without importing torch.

A script may set variables such as CUDA_VISIBLE_DEVICES first. So nothing happens until it imports
torch, and the compiler is not imported until it calls a module with parameters, or compiles.
"""

import contextlib
import functools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import wrapt

if TYPE_CHECKING:
    from .session import Session

_VARIABLE = "_FP8INDUCTOR_RUN"


def export_settings(options: dict[str, Any], folder: Path) -> None:
    """Hand the options to this process and its children. Each leaves a file if it runs FP8."""
    os.environ[_VARIABLE] = json.dumps({"options": options, "folder": str(folder)})
    paths = (str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


@functools.cache
def activate() -> None:
    if _VARIABLE in os.environ:
        wrapt.register_post_import_hook(_intercept, "torch")
        wrapt.register_post_import_hook(_adopt_on_load, "transformers.modeling_utils")


def _adopt_on_load(module: Any) -> None:
    """Take over an FP8 checkpoint at once, because a script may resume before its first step."""

    def from_pretrained(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        result = wrapped(*args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result
        if hasattr(model, "hf_quantizer"):
            from ..storage import checkpoints

            with contextlib.suppress(checkpoints.CannotAdoptError):  # `prepare` reports it
                checkpoints.adopt(model)
        return result

    wrapt.wrap_function_wrapper(module, "PreTrainedModel.from_pretrained", from_pretrained)


def _intercept(_: Any) -> None:
    from ..compat import interception

    interception.install(lambda: session().consider)


@functools.cache
def session() -> "Session":
    from .session import Session

    settings = json.loads(os.environ[_VARIABLE])
    return Session(settings["options"], Path(settings["folder"]))


def summary() -> list[str]:
    return session().summary() if session.cache_info().currsize else []
