"""Translate the FP8 settings of accelerate, axolotl, torchtitan and torchtune into options."""

import glob
import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import settings
from .settings import Setting

_DYNAMIC = "each scale comes from the tensor's current amax, with no history or margin"
_OVERRIDDEN = (
    "all three GEMMs run in FP8. recipe='rowwise_with_gw_hp' keeps grad-weight in high precision"
)
_DELAYED_SCALING = {
    *("margin", "interval", "amax_history_len", "amax_history_length"),
    *("amax_compute_algo", "amax_compute_algorithm"),
}
_OVERRIDES = {"override_linear_precision", "override_fprop", "override_dgrad", "override_wgrad"}
_TORCHAO = {"backend", "pad_inner_dim", "enable_fsdp_float8_all_gather"}
_MXFP8 = "use_mxfp8_block_scaling"
_TORCHAO_RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp"]
_ENABLE_KEYS = "`mixed_precision: fp8`, `fp8: true` or `enable_fp8_training: true`"
_MX_RECIPES = ["mxfp8", "mxfp8_cublas", "mxfp8_cublas_rceil", "mxfp8_emulated"]
# Each of torchtitan's converters has a table of its name. torchtitan 0.1 has the short names.
_LINEAR_CONVERTERS = ("quantize.linear.float8", "quantize.linear.mx", "float8", "mx")
_EXPERT_CONVERTERS = ("quantize.grouped_mm.float8", "quantize.grouped_mm.mx")
_NOT_NEEDED = {
    *("precompute_float8_dynamic_scale_for_fsdp", "force_recompute_fp8_weight_in_bwd", "emulate"),
    *("mxfp8_dim1_cast_kernel_choice", "use_fp8_dim1_cast_triton_kernel"),
}


class Loaded(NamedTuple):
    options: dict[str, Any]
    remarks: list[str]


def load_options(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the options that an accelerate, axolotl, torchtitan or torchtune config asks for.

    It warns of each FP8 setting that has no equivalent. If the file switches FP8 off, it warns and
    returns options that convert nothing. A malformed file, or another tool's, raises a ValueError.
    """
    options, remarks = read(path)
    for remark in remarks:
        warnings.warn(f"fp8inductor: {remark}", stacklevel=2)
    return options


def read(path: str | os.PathLike[str]) -> Loaded:
    file = settings.read_file(path)
    if {"converters", "flavor"} & _section(file, "model").keys():
        return _torchtitan(file, os.fspath(path))
    precision, switch = file.get("mixed_precision"), file.get("enable_fp8_training")
    if switch and switch.flag:
        return _torchtune(file)
    if precision and precision.choice(["fp8", "bf16", "fp16", "no", "false"]) == "fp8":
        return _accelerate(file)
    if "fp8" in file and file["fp8"].flag:
        return _axolotl(file)
    if cause := switch or file.get("fp8") or precision:
        why = f"{cause.place} is {cause.text}"
    elif _is_known_format(file):
        why = f"{os.fspath(path)} has no {_ENABLE_KEYS}"
    else:
        raise ValueError(
            f"fp8inductor: {os.fspath(path)} is not a config of accelerate, axolotl or torchtune, "
            f"which switch FP8 on with {_ENABLE_KEYS}, nor one of torchtitan, which has "
            "`model.converters`. Pass the options as a dict instead"
        )
    return _disabled(why)


def _disabled(why: str) -> Loaded:
    return Loaded({"exclude": ["*"]}, [f"{why}, so FP8 is switched off: nothing is converted"])


def _is_known_format(file: dict[str, Setting]) -> bool:
    """Return whether the file has a key that one of the tools writes even without FP8."""
    is_accelerate = "compute_environment" in file or "distributed_type" in file
    return is_accelerate or "_component_" in _section(file, "model") or "base_model" in file


def _section(file: dict[str, Setting], path: str) -> dict[str, Setting]:
    """Return the settings under a dotted path, or none if it leads to no mapping."""
    for key in path.split("."):
        file = file[key].members() if key in file and file[key].is_mapping else {}
    return file


def _torchtitan(file: dict[str, Setting], name: str) -> Loaded:
    """Return the options for the converters that are listed. A table alone switches none on."""
    listed = _section(file, "model").get("converters")
    converters = [x.lower() for x in listed.names] if listed else []
    linear = next((x for x in converters if x in _LINEAR_CONVERTERS), None)
    experts = next((x for x in converters if x in _EXPERT_CONVERTERS), None)
    remarks = [
        f"{name}: the converter {x!r} has no equivalent, and is ignored"
        for x in converters
        if x not in (linear, experts)
    ]
    if linear:
        options, unused = _torchtitan_linears(_section(file, linear), linear.endswith("mx"))
        remarks += unused
    elif experts:
        options = {"recipe": "mxfp8" if experts.endswith("mx") else "rowwise"}
        remarks.append(f"{name} converts only experts. Instead, linears run in FP8 too")
    else:
        options, off = _disabled(f"{name} has no float8 or mx converter in `model.converters`")
        return Loaded(options, remarks + off)
    fqns = _section(file, experts).get("fqns") if experts else None
    if fqns and fqns.names != ["experts"]:
        remarks.append(_no_equivalent(fqns, "all experts are converted, unless you exclude some"))
    return Loaded(options, remarks)


def _torchtitan_linears(table: dict[str, Setting], is_mx: bool) -> Loaded:
    named, filters = table.pop("recipe_name", None), table.pop("filter_fqns", None)
    gather = table.pop("enable_fsdp_float8_all_gather", None)
    recipe = named.choice(_MX_RECIPES if is_mx else _TORCHAO_RECIPES) if named else "tensorwise"
    unused = [setting for key, setting in table.items() if key not in _NOT_NEEDED]
    loaded = _with_recipe("mxfp8" if is_mx else recipe, gather.flag if gather else False, unused)
    # A filter matches anywhere in a name. The one for small layers is what policy="auto" does.
    names = [x for x in filters.names if x != "auto_filter_small_kn"] if filters else []
    if names:
        loaded.options["exclude"] = [f"*{glob.escape(x)}*" for x in names]
    return loaded


def _torchtune(file: dict[str, Setting]) -> Loaded:
    """Return the options. torchtune enables the FP8 all-gather only if no recipe is named."""
    named = file.get("fp8_recipe_name")
    recipe = named.choice(_TORCHAO_RECIPES) if named else "tensorwise"
    unused = _other_fp8_settings(file, "enable_fp8_training", "fp8_recipe_name")
    return _with_recipe(recipe, named is None, unused)


def _axolotl(file: dict[str, Setting]) -> Loaded:
    section = file["fp8_config"].members() if "fp8_config" in file else {}
    named, gather = section.pop("recipe", None), file.get("fp8_enable_fsdp_float8_all_gather")
    recipe = named.choice(_TORCHAO_RECIPES) if named else "tensorwise"
    unused = _other_fp8_settings(file, "fp8", "fp8_config", "fp8_enable_fsdp_float8_all_gather")
    return _with_recipe(recipe, gather.flag if gather else False, [*unused, *section.values()])


def _other_fp8_settings(file: dict[str, Setting], *known: str) -> list[Setting]:
    return [file[key] for key in file if ("fp8" in key or "float8" in key) and key not in known]


def _with_recipe(recipe: str, gather: bool, unused: list[Setting]) -> Loaded:
    remarks = [_no_equivalent(setting, f"the {recipe} recipe runs as it is") for setting in unused]
    return Loaded({"recipe": recipe, "fp8_all_gather": gather}, remarks)


def _accelerate(file: dict[str, Setting]) -> Loaded:
    section = file["fp8_config"].members() if "fp8_config" in file else {}
    written = {key.removeprefix("fp8_"): setting for key, setting in section.items()}
    # `accelerate launch` passes its flags on in these variables, so they win over the file.
    found = written | settings.read_environment("ACCELERATE_FP8_")
    backend = found["backend"].choice(["ao", "te", "msamp", "no"]) if "backend" in found else "no"
    is_torchao = backend in ("ao", "no")  # accelerate tries torchao first
    if is_torchao:  # the launcher exports TransformerEngine's defaults whatever the backend
        found = written | {key: found[key] for key in _TORCHAO & found.keys()}
    # It exports torchao's too, but under another backend only the file's setting counts.
    gather = (found if is_torchao else written).get("enable_fsdp_float8_all_gather")
    is_mx = backend == "te" and _MXFP8 in found and found[_MXFP8].flag
    recipe = "mxfp8" if is_mx else "tensorwise"
    options = {"recipe": recipe, "fp8_all_gather": gather.flag if gather else is_torchao}
    return Loaded(options, list(_remarks(found, is_torchao, recipe)))


def _remarks(found: dict[str, Setting], is_torchao: bool, recipe: str) -> Iterator[str]:
    for key, setting in found.items():
        instead = None
        if key == "backend":
            instead = None if is_torchao else f"the {recipe} recipe runs, and {_DYNAMIC}"
        elif key in _TORCHAO:
            _ = setting.flag  # checked only: operands are padded wherever they need it
        elif key in _DELAYED_SCALING:
            instead = _DYNAMIC
        elif key in _OVERRIDES:
            instead = _OVERRIDDEN if any(setting.flags) else None
        elif key == "format" and recipe == "mxfp8":
            if setting.choice(["hybrid", "e4m3", "e5m2"]) != "e4m3":
                instead = "the mxfp8 recipe is all e4m3"
        elif key == "format":
            if setting.choice(["hybrid", "e4m3", "e5m2"]) != "hybrid":
                instead = "gradients are e5m2 and the rest e4m3. recipe='rowwise' is all e4m3"
        elif key == "use_autocast_during_eval":
            instead = None if setting.flag else "evaluation runs in FP8 too"
        elif key == _MXFP8:
            if setting.flag and recipe != "mxfp8":
                instead = "tensorwise runs, as only `backend: TE` reads it. Pass recipe='mxfp8'"
        else:
            instead = f"the {recipe} recipe runs as it is"
        if instead:
            yield _no_equivalent(setting, instead)


def _no_equivalent(setting: Setting, instead: str) -> str:
    return f"{setting.place} has no equivalent. Instead, {instead}"
