"""What vLLM and SGLang need of a checkpoint, because they run several layers as one."""

from collections.abc import Iterable, Mapping

from ...core.diagnostics import warn_once
from ...core.formats import Format
from ...reporting.names import join, parent
from .errors import CannotExportError, listed

_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
_EXPERT = ("0.gate_proj", "0.up_proj", "0.down_proj")


def check(in_fp8: Mapping[str, int], kept: Iterable[str], to: Format) -> None:
    """Takes the checkpoint's names of layers, and for those in FP8 their number of rows."""
    fused = {_fused(name) for name in in_fp8}
    if odd := [name for name in kept if _fused(name) in fused]:
        mixed = set(map(_fused, odd))
        others = listed(name for name in in_fp8 if _fused(name) in mixed)
        raise CannotExportError(
            f"{others} in FP8 and {listed(odd)} in high precision: vLLM and SGLang run them as one "
            "layer. Name all of them in `exclude`, or in `include`"
        )
    if to.in_blocks and (
        short := [x for x, rows in in_fp8.items() if rows % to.block[0] and _fused(x) != x]
    ):
        warn_once(
            f"vLLM and SGLang may refuse this export: they join {listed(short)} to other layers, "
            f"which takes a multiple of {to.block[0]} rows. The recipe 'rowwise' has no such limit"
        )


def aliases(name: str) -> list[str]:
    """The names under which servers look a layer up. For experts they assume one family's."""
    experts = _experts(name)
    return [name, experts, *(join(experts, part) for part in _EXPERT)] if experts else [name]


def _experts(name: str) -> str:
    before, experts, _ = f"{name}.".partition(".experts.")
    return f"{before}.experts" if experts else ""


def _fused(name: str) -> str:
    """Equal for the layers that run as one."""
    own = name.rpartition(".")[2]
    siblings = next((names for names in _SIBLINGS if own in names), [own])
    return _experts(name) or join(parent(name), "+".join(siblings))
