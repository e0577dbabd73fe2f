"""The ways to compile a model that the benchmarks compare. All share the model's parameters."""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx, nn

from fp8inductor.backend import Compiler
from fp8inductor.compat import inductor
from fp8inductor.core.formats import E4M3
from fp8inductor.core.options import Options, parse
from fp8inductor.core.recipes import RECIPES
from fp8inductor.passes import runner
from fp8inductor.passes.ir import graphs

from ..common import parallel
from ..common.models import LlamaBlock
from . import te

DEFAULT = ["rowwise", "tensorwise", "bf16", "torchao-tensorwise", "torchao-rowwise", "free-casts"]

aten = torch.ops.aten


class _Name(NamedTuple):
    base: str
    switches: tuple[str, ...]
    skipped: tuple[str, ...]


def _parse(name: str) -> _Name:
    base = re.split(r"\+|(?<!^torchao)(?<!^free)-", name)[0]
    changes = name.removeprefix(base)
    switches, skipped = (tuple(re.findall(f"[{sign}]([^+-]*)", changes)) for sign in "+-")
    return _Name(base, switches, skipped)


def check(name: str) -> str:
    """Return the name, unless it is misspelt. torchao's switches are left for it to judge."""
    base, switches, skipped = _parse(name)
    if name in te.RECIPES:
        te.check_installed()
    elif base in RECIPES:
        _backend(base, switches, skipped)
    elif base not in DEFAULT or skipped or (switches and not base.startswith("torchao-")):
        raise ValueError(f"no such contender: {name}")
    return name


def compile_as(
    name: str, model: nn.Module, mesh: Any = None, dynamic: bool = False, graphed: bool = False
) -> Any:
    """`name` is one of DEFAULT, or a recipe with changes, as in ``rowwise+always-fuse_norms``.

    A minus skips a pass. A plus sets the policy, or switches on a boolean option: one of ours, or
    one of torchao's, as in ``torchao-rowwise+pad_inner_dim``. TransformerEngine's contenders
    are not compiled, and have copies of the parameters.
    """
    if name in te.RECIPES:
        return te.Layer(name, cast(LlamaBlock, model))
    base, switches, skipped = _parse(check(name))
    model = copy.deepcopy(model, {id(t): t for t in (*model.parameters(), *model.buffers())})
    if base.startswith("torchao-"):
        _convert_with_torchao(model, base.removeprefix("torchao-"), switches)
    if mesh is not None:
        parallel.shard_block(model, mesh)
    options: dict[str, Any] = {"triton.cudagraphs": True} if graphed else {}
    if base == "free-casts":
        options["joint_custom_pre_pass"] = _FreeCasts()
    elif base.startswith("torchao-"):
        options["emulate_precision_casts"] = base == "torchao-rowwise"  # as torchtitan sets it
    backend = _backend(base, switches, skipped) if base in RECIPES else "inductor"
    return torch.compile(model, dynamic=dynamic, backend=backend, options=options)


@functools.cache  # blocks share a graph only if they share the backend
def _backend(
    recipe: str, switches: tuple[str, ...], skipped: tuple[str, ...]
) -> Callable[..., Any]:
    ours: dict[str, Any] = {"recipe": recipe, "policy": "auto"}
    booleans = [name for name, value in vars(Options()).items() if isinstance(value, bool)]
    for switch in switches:
        if switch not in (choices := ["auto", "always", *booleans]):
            raise ValueError(f"no such switch: {switch}. Choose from {choices}")
        if switch in booleans:
            ours[switch] = True
        else:
            ours["policy"] = switch
    runner.check_skipped(skipped)

    def backend(module: fx.GraphModule, inputs: list[Any], options: Any = None) -> Any:
        return Compiler(*parse(ours | (options or {})), without=frozenset(skipped))(module, inputs)

    return backend


def _convert_with_torchao(model: nn.Module, recipe: str, switches: tuple[str, ...]) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    changes = {"emulate": next(model.parameters()).is_cpu} | dict.fromkeys(switches, True)
    convert_to_float8_training(
        model,
        config=dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), **changes),
        module_filter_fn=lambda _, name: not name.endswith(("lm_head", "modulation")),
    )


_operands: dict[tuple[int, ...], tuple[Tensor, Tensor, Tensor, Tensor]] = {}


@torch.library.custom_op("bench::free_mm", mutates_args=(), tags=[torch.Tag.flexible_layout])
def _free_mm(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """An FP8 GEMM on operands that were cast once, on the first call with these shapes."""
    key = (*a.shape, *b.shape)
    if key not in _operands:
        scales = [x.abs().max().float() / torch.finfo(E4M3).max for x in (a, b)]
        a8, b8 = (
            (x.float() / s).to(E4M3).contiguous() for x, s in zip((a, b.t()), scales, strict=True)
        )
        _operands[key] = (a8, b8.t(), scales[0], scales[1])
    return torch._scaled_mm(*_operands[key], bias=bias, out_dtype=a.dtype, use_fast_accum=True)


_free_mm.register_fake(lambda a, b, bias: a.new_empty(a.shape[0], b.shape[1]))


class _FreeCasts(inductor.CustomGraphPass):
    """The bf16 graph with FP8 GEMMs and no casts. Its results are meaningless; its time is not."""

    def __call__(self, graph: fx.Graph) -> None:
        for node in [*graphs.find(graph, aten.mm.default), *graphs.find(graph, aten.addmm.default)]:
            *bias, a, b = node.args
            with graphs.emit_before(node) as emit:
                graphs.replace(node, emit(torch.ops.bench.free_mm.default, a, b, *bias or [None]))

    def uuid(self) -> str:
        return "free-casts"
