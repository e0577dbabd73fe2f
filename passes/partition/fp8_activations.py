"""Save an activation's inputs in FP8, under the option `fp8_activations`.

    h = silu(gate) * up; backward(gate, up, h)
        ->  h = silu(gate) * up; gate8, up8 = quantize(gate), quantize(up)
            backward(gate', up', silu(gate') * up'), where gate' = gate8 * scales

The forward pass still computes with the GEMMs' own results. An activation is any pointwise function
that is not linear, between a converted GEMM and other GEMMs. What also reaches a norm, attention, a
loss or the caller is left as it is, and so is an activation inside a checkpoint.

Backward casts `h` with the amaxes that the forward pass found. A recomputed value that exceeds its
amax saturates, which only takes it closer to the true one.
"""

from typing import Any

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ... import ops
from ...compat import inductor, symbolic
from ...core.formats import Format
from ...core.recipes import Operand
from ..ir import graphs, producers, snapshots
from ..ir.context import Context
from ..ir.graphs import arg, aten, val
from ..ir.nodes import Gemm, ScaledMm

_DONE = "fp8_saved"
"""A `meta` key of values already saved in FP8. A nested compile region is passed through twice."""
_SUMS = (aten.add.Tensor, aten.sub.Tensor)
_SCALINGS = (aten.mul.Tensor, aten.div.Tensor, aten.neg.default, graphs.CONVERT, *producers.VIEWS)
# `as_strided` drops the padding behind a data-dependent number of rows.
_SLICES = (*graphs.SLICES, aten.as_strided.default)
_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def save_activations_in_fp8(graph: fx.Graph, context: Context) -> int:
    if not any(site.saving.result for site in context.sites.values()):
        return 0
    forward = inductor.forward_nodes(graph)
    pointwise = set(filter(producers.is_pointwise_or_view, forward))
    inputs: dict[fx.Node, Format] = {}
    computed: set[fx.Node] = set()
    for x, to in _activation_inputs(graph, forward, context).items():
        steps, readers = graphs.downstream(x, pointwise.__contains__)
        is_needed = any(_reads_values(node) for node in readers if node not in forward)
        feeds_gemms = all(_is_gemm_input(node) for node in readers if node in forward)
        if is_needed and feeds_gemms and not any(map(_is_recomputed, steps)):
            inputs[x] = to
            computed.update(steps)

    in_backward: dict[fx.Node, fx.Node] = {}
    for node in sorted(computed):
        readers = [x for x in node.users if x not in forward and _reads_values(x)]
        with graph.inserting_before(node.next):
            if node in inputs:
                node.meta[_DONE] = True
                in_backward[node] = snapshots.save_in_fp8(node, inputs[node], Operand.INPUT)
            else:
                args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: in_backward.get(x, x))
                in_backward[node] = snapshots.recompute_emitter(node)(node.target, *args, **kwargs)  # type: ignore[arg-type]
        for reader in readers:
            reader.replace_input_with(node, in_backward[node])
    graphs.erase_unused(*in_backward.values())
    return len(inputs)


def _activation_inputs(
    graph: fx.Graph, forward: set[fx.Node], context: Context
) -> dict[fx.Node, Format]:
    """Return the GEMM results, after bias and adapters, that feed an activation, with formats."""
    linear: dict[fx.Node, Format | None] = {}
    found = {}
    for node in filter(forward.__contains__, graph.nodes):
        formats = [linear[x] for x in node.all_input_nodes if x in linear]
        if node.target in ops.FP8_GEMMS or Gemm.matches(node):
            linear[node] = _format_of(node, context)
        elif formats and _is_linear(node, linear):
            linear[node] = next(filter(None, formats), None)
        elif formats and producers.is_pointwise(node):
            for x in node.all_input_nodes:
                if x in linear and (to := linear[x]) and _can_cast(x := _unscaled(x)):
                    found[x] = to
    return found


def _format_of(gemm: fx.Node, context: Context) -> Format | None:
    """Return the format to save a GEMM's result in, or None if unconverted or checkpointed."""
    is_ours = ScaledMm(gemm).role or gemm.target in (ops.grouped_scaled_mm, ops.scaled_addmm)
    return context.site(gemm).saving.result if is_ours and not _is_recomputed(gemm) else None


def _is_recomputed(node: fx.Node) -> bool:
    return node.meta.get("recompute") in _RECOMPUTED


def _full_size_inputs(node: fx.Node) -> list[fx.Node]:
    tensors: list[Any] = [*filter(graphs.is_tensor, node.args)]
    return [x for x in tensors if graphs.numel(x) >= graphs.numel(node)]


def _is_scaling(node: fx.Node) -> bool:
    """Return whether the node only rearranges one tensor, or scales it by a smaller one."""
    if node.target not in _SCALINGS or len(large := _full_size_inputs(node)) != 1:
        return False
    return node.target is not aten.div.Tensor or large[0] is arg(node, 0)


def _is_linear(node: fx.Node, linear: dict[fx.Node, Format | None]) -> bool:
    if node.target in _SUMS or _is_scaling(node):
        large = _full_size_inputs(node)
        return bool(large) and all(x in linear for x in large)
    return node.target in _SLICES


def _unscaled(x: fx.Node) -> fx.Node:
    """Return the tensor under any scaling: SiLU reads ``x`` and ``-x``, but one is saved."""
    while _is_scaling(x) or (x.target in _SUMS and len(x.all_input_nodes) == 1):
        x = _full_size_inputs(x)[0]
    return x


def _can_cast(x: fx.Node) -> bool:
    strides = [*map(symbolic.hint, val(x).stride())]
    is_row_major = len(strides) > 1 and strides == sorted(strides, reverse=True)
    return is_row_major and val(x).is_floating_point() and _DONE not in x.meta


def _reads_values(node: fx.Node) -> bool:
    return node.target is not aten.sym_size.int


def _is_gemm_input(node: fx.Node) -> bool:
    is_cast = node.target in (ops.amax, ops.quantize)
    return is_cast or Gemm.matches(node) or not _reads_values(node)
