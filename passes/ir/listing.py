"""Graphs as text: GEMMs, casts and collectives for goldens, and every node for logs and dumps."""

import operator
from collections import Counter
from typing import Any

import torch
from torch import fx

from ... import ops
from ...compat import schemas
from ...kernels.program import Program
from . import graphs
from .graphs import arg, aten, val
from .kernel_nodes import POOL, kernel
from .nodes import Quantize, ScaledMm

_LISTED = (
    ops.amax,
    ops.quantize,
    ops.kernel,
    ops.concat,
    ops.emulated_scaled_mm,
    *ops.FP8_GEMMS,
    graphs.ALL_GATHER,
    graphs.REDUCE_SCATTER,
)
_UNLISTED_VIEWS = (*graphs.LAYOUT_OPS, aten.view.dtype, graphs.WAIT)
_DTYPES = {
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}


def listing(graph: fx.Graph) -> str:
    names: dict[fx.Node, str] = {}
    lines = []

    def describe(x: fx.Node) -> str:
        """Return the name of the listed op that `x` views, or else its type."""
        source = x
        while source not in names and source.target in _UNLISTED_VIEWS:
            source = arg(source, 0)
        if source.target is operator.getitem and arg(source, 0) in names:
            return f"{names[arg(source, 0)]}.{arg(source, 1)}"
        return names.get(source) or _type(val(x))

    for node in graph.nodes:
        is_gemm = getattr(node.target, "overloadpacket", None) in ops.GEMMS
        if not (is_gemm or node.target is kernel or node.target in _LISTED):
            continue
        name = node.target.__name__.split(".")[0].lstrip("_")
        args = [describe(x) for x in node.all_input_nodes if isinstance(val(x), torch.Tensor)]
        if ScaledMm.of(node) and ScaledMm(node).fast_accum:
            args.append("fast_accum")
        if Quantize.of(node) and Quantize(node).transpose:
            args.append("transpose")
        if "fp8_program" in node.meta:
            name += _summary(node.meta["fp8_program"])
        if isinstance(val(node), torch.Tensor):
            result = _type(val(node))
        else:
            result = " ".join(_type(val(x)) for _, x in sorted(dict(graphs.results(node)).items()))
        policy = node.meta.get("recompute")
        note = f"  # {policy.name}" if policy else ""
        lines.append(f"%{len(names)} = {name}({', '.join(args)}) -> {result}{note}")
        names[node] = f"%{len(names)}"
    return "\n".join(lines)


def full_listing(graph: fx.Graph) -> str:
    """List one line per node, under the node's own name, so that two stages make a short diff."""
    return "\n".join(map(node_line, graph.nodes))


def node_line(node: fx.Node) -> str:
    if node.op == "output":
        return f"return {node.args[0]}"
    args = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
    if node.target is ops.kernel:
        del args[0]  # the whole encoded program
    call = f"{target_name(node)}({', '.join(args)})" if node.op.startswith("call") else node.op
    policy = node.meta.get("recompute")
    note = f"  # {policy.name}" if policy else ""
    if slot := node.meta.get(POOL):
        note += f"  # in pool {slot.pool}"
    return f"{node.name}: {result_type(node)} = {call}{note}"


def target_name(node: fx.Node) -> str:
    if "fp8_program" in node.meta:
        return f"fp8inductor.kernel{_summary(node.meta['fp8_program'])}"
    if isinstance(node.target, schemas.OpOverload):
        return str(node.target).removesuffix(".default")
    return getattr(node.target, "__name__", str(node.target))


def result_type(node: fx.Node) -> str:
    def show(x: Any) -> str:
        if isinstance(x, list | tuple):
            return f"({', '.join(map(show, x))})"
        return _type(x) if isinstance(x, torch.Tensor) else type(x).__name__

    return show(node.meta["val"]) if "val" in node.meta else "?"


def _type(x: Any) -> str:
    dtype = _DTYPES.get(x.dtype, str(x.dtype).removeprefix("torch."))
    return f"{dtype}[{','.join(map(str, x.shape))}]"


def _summary(program: Program) -> str:
    counts = Counter(value.op for value in program.values)
    kinds = ("sum", "amax", "block_amax", "scale")
    shown = [op if counts[op] == 1 else f"{op}*{counts[op]}" for op in kinds if counts[op]]
    return f"<{' '.join(shown)}>"
