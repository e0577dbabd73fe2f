"""What a legal graph is. Tests and ``TORCH_LOGS=+fp8inductor`` check it after every pass."""

from collections.abc import Collection, Iterator

from torch import fx

from ...core.formats import E4M3, E5M2
from . import graphs
from .graphs import shape, val
from .kernel_nodes import kernel
from .nodes import Amax, Gemm, Quantize, ScaledMm


def verify(graph: fx.Graph, done: Collection[str]) -> None:
    """Raise if the graph is illegal after the passes in `done`, the last of which has just run."""
    graph.lint()
    for node in graph.nodes:
        for problem in _problems(node, done):
            *_, last = done
            raise AssertionError(f"fp8inductor: after {last}, {node.format_node()} {problem}")


def _operands(node: fx.Node) -> list[fx.Node]:
    """Return the tensor inputs, but for attention's last: its launches, which stay on the host."""
    tensors = list(filter(graphs.is_tensor, node.all_input_nodes))
    return tensors[:-1] if "varlen_attention" in str(node.target) else tensors


def _problems(node: fx.Node, done: Collection[str]) -> Iterator[str]:
    is_joint = "trace_fused_collectives" not in done
    if Gemm.matches(node) and Gemm(node).role and "rewrite_gemms" in done:
        yield "is planned for FP8, but still in high precision"
    if (Amax.of(node) or Quantize.of(node)) and "outline_casts" in done:
        yield "is not a kernel yet"
    if node.target is kernel and "lower" in done:
        yield "is not lowered yet"

    is_ours = node.target is kernel or getattr(node.target, "namespace", "") == "fp8inductor"
    gemm = ScaledMm.of(node)
    if not (is_ours or (gemm and gemm.role)):
        return
    if any("val" not in x.meta for x in (node, *node.all_input_nodes)):
        yield "lacks a fake value, or an input of it does"
    if len({val(x).device for x in _operands(node)}) > 1:
        yield "has inputs on several devices"

    if cast := Quantize.of(node):
        (rows, cols), to = shape(cast.x), cast.format
        groups = shape(cast.amax)[0] if cast.group_ids else 1
        by_row = (groups, cols) if cast.transpose else (rows, 1)
        expected = None if to.is_blockwise else by_row if to.per_row else ()
        if (cast.amax and shape(cast.amax)) != expected:
            yield f"needs an amax of shape {expected}"
        if is_joint and not (cast.role and cast.operand):
            yield "does not say which GEMM and operand it is for"

    if gemm and not gemm.is_blockwise:
        (m, k), (_, n) = shape(gemm.a), shape(gemm.b)
        if {val(gemm.a).dtype, val(gemm.b).dtype} not in ({E4M3}, {E4M3, E5M2}):
            yield "needs FP8 operands, of which one is e4m3"
        if not (graphs.is_aligned(k) and graphs.is_aligned(n)):
            yield "is not padded to multiples of 16"
        if (shape(gemm.scale_a), shape(gemm.scale_b)) not in (((), ()), ((m, 1), (1, n))):
            yield "needs one scale for each operand, or one for each row and column"

    in_checkpoint = gemm and is_joint and "recompute" in node.meta
    if gemm and in_checkpoint and any("recompute" not in x.node.meta for x in gemm.casts):
        yield "is checkpointed, but a cast of it is not, and would be saved for backward"
