"""Finds the sites of a dynamo graph: its matmuls, each with its weight, name and sizes."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from ..compat import dispatch, distributed, sources, symbolic
from ..compat.dispatch import tensors_in
from ..core.formats import E4M3
from ..core.recipes import RECIPES, GemmRole, Recipe
from ..distributed.gathered import GatheredWeight
from ..model.roles import Finding
from . import expert_loop, linear_functions, opaque, probe, torchao_layers
from .linear_functions import LinearFunction
from .provenance import Provenance, dotted_name, is_torch_op, module_name, op_name, value_of

_MATMULS = {
    *("mm", "bmm", "addmm", "baddbmm", "matmul", "linalg_matmul", "__matmul__", "__rmatmul__"),
    *("imatmul", "einsum", "tensordot", "inner", "linalg_multi_dot"),
}
# Arguments that are weights whatever they are computed from, by position and keyword.
_WEIGHT_ARGUMENTS: dict[str, list[tuple[int, str]]] = {
    "linear": [(1, "weight")],
    "multi_head_attention_forward": [
        (5, "in_proj_weight"),
        (11, "out_proj_weight"),
        (18, "q_proj_weight"),
        (19, "k_proj_weight"),
        (20, "v_proj_weight"),
    ],
}
_GROUPED = {"_grouped_mm", "grouped_mm"}
_CONVERTIBLE = {*_MATMULS, *_WEIGHT_ARGUMENTS, *_GROUPED}
_FAST_PATHS = {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}
_OPAQUE = _FAST_PATHS | {
    *("bilinear", "addbmm", "addmm_", "baddbmm_", "lstm", "gru", "lstm_cell", "gru_cell"),
    *("rnn_tanh", "rnn_relu", "rnn_tanh_cell", "rnn_relu_cell", "linear_cross_entropy"),
}
# Higher-order ops whose body is traced with the plan's tags and differentiated by autograd.
_TRANSPARENT = {
    *("tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap", "hints_wrapper"),
    *("wrap_with_autocast", "wrap_with_set_grad_enabled", "dynamo_bypassing_wrapper"),
    "invoke_subgraph",
}
_HIGHER_ORDER_NAMES = {"autograd_function_apply": "an autograd.Function that is not a plain linear"}
_FUSED_PRODUCERS = re.compile(r"(rms|layer)_norm|mul|add|to|type_as|dropout|\w+elu|silu|tanh")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Site:
    node: fx.Node
    name: str
    """As in ``named_modules()``, relative to the module that was compiled."""
    weight_name: str = ""
    weight_position: int | None = None
    """In `probe.arguments`. None if the matmul is not a product of data and one weight."""
    input: fx.Node | None = None
    """The other operand, if it is one of the node's arguments."""
    tokens: int = 0
    in_features: int = 0
    out_features: int = 0
    stack: int = 1
    """How many weight matrices there are, each with `tokens` rows of its own, on average."""
    skip_reason: str = ""
    """Why the site cannot be converted."""
    unsupported: bool = False
    """Whether `skip_reason` is a limit of this backend, so that the user should be warned."""
    hidden_weight: fx.Node | None = None
    """The weight, if the matmul is inside a call that dynamo does not trace into."""
    finding: Finding | None = None
    """Or a router. The plan finds that out."""
    batch_as_groups: bool = False
    """Whether its batched GEMMs against a stack of weights run as grouped ones."""
    is_dispatched: bool = False
    """Whether it is a rank's experts, with as many tokens as an all-to-all happens to bring."""
    function: LinearFunction | None = None
    """Set if the node calls an ``autograd.Function`` that is a plain linear."""
    prefix: str = ""
    """The full name of the module that was compiled, if the site has no name within it."""

    @property
    def weight(self) -> fx.Node:
        assert self.weight_position is not None
        return probe.arguments(self.node)[self.weight_position]

    def parameters(self, provenance: Provenance) -> frozenset[fx.Node]:
        """The parameters that its weight is computed from, or its operands if it has no weight."""
        weight = self.hidden_weight if self.weight_position is None else self.weight
        operands = [weight] if weight else self.node.all_input_nodes
        return frozenset[fx.Node]().union(*map(provenance.parameters, operands))

    @property
    def is_grouped(self) -> bool:
        return self.batch_as_groups or op_name(self.node) in _GROUPED or self.is_loop

    @property
    def is_loop(self) -> bool:
        """Whether it runs one GEMM after another if it is not converted."""
        return expert_loop.is_one(self.node)

    @property
    def may_be_empty(self) -> bool:
        return self.input is not None and symbolic.is_data_dependent(value_of(self.input).numel())

    @property
    def symbolic_tokens(self) -> int | torch.SymInt:
        if self.input is None:
            return self.tokens
        elements = value_of(self.input).numel()
        per_token = self.in_features * self.stack
        return (
            elements // per_token
            if symbolic.hint(elements) == self.tokens * per_token
            else self.tokens
        )

    @property
    def requires_grad(self) -> bool:
        return any(x.requires_grad for x in tensors_in(value_of(self.node)))

    @property
    def roles(self) -> list[GemmRole]:
        """The GEMMs that autograd will need."""
        if not self.requires_grad:
            return [GemmRole.FORWARD]
        needed = {
            GemmRole.FORWARD: True,
            GemmRole.GRAD_INPUT: self.input is None or value_of(self.input).requires_grad,
            GemmRole.GRAD_WEIGHT: value_of(self.weight).requires_grad,
        }
        return [role for role in GemmRole if needed[role]]

    @property
    def fused_input(self) -> bool:
        """Whether the input comes from a norm or a pointwise op that only matmuls use."""
        return (
            self.input is not None
            and bool(_FUSED_PRODUCERS.fullmatch(op_name(self.input)))
            and all(op_name(user) == op_name(self.node) for user in self.input.users)
        )

    def recipe(self, name: str) -> Recipe:
        """The recipe that this site uses when the user asks for the one called `name`."""
        if self.is_grouped:
            return RECIPES[name].for_groups
        return RECIPES[name].for_heads if self.finding else RECIPES[name]

    @property
    def label(self) -> str:
        if self.prefix:
            return f"{self.prefix}.{self.weight_name}".removesuffix(".weight").rstrip(".")
        return self.name or self.weight_name or self.node.name

    @property
    def device(self) -> torch.device:
        return probe.tensor_arguments(self.node)[0].device

    @property
    def source_line(self) -> str:
        trace = self.node.meta.get("stack_trace") or ""
        return users_line(re.findall(r'File "(.+?)", line (\d+)', trace))


def users_line(frames: Sequence[tuple[str, Any]]) -> str:
    """``file:line`` of the innermost frame that is not torch's own."""
    own = [frame for frame in frames if not frame[0].startswith(f"{torch.__path__[0]}{os.sep}")]
    return ":".join(map(str, (own or frames)[-1])) if frames else "?"


def find(provenance: Provenance) -> Iterator[Site]:
    matched: set[fx.Node | None] = set()
    for node, enclosing in provenance.enclosing.items():
        name = op_name(node)
        if provenance.callers.get(node.graph) in matched:
            continue
        if torchao_layers.is_fp8_matmul(node):
            yield Site(node, module_name(node), skip_reason=torchao_layers.REASON)
        elif linear := _function_site(node, provenance):
            matched.add(node)
            yield _with_limits(linear, enclosing)
        elif name in _OPAQUE and is_torch_op(node):
            skip_reason = f"{name} is not supported"
            if name in _FAST_PATHS:
                skip_reason += "; call torch.backends.mha.set_fastpath_enabled(False) to avoid it"
            yield Site(node, module_name(node), skip_reason=skip_reason, unsupported=True)
        elif (name in _CONVERTIBLE and is_torch_op(node)) or expert_loop.is_one(node):
            yield from (_with_limits(site, enclosing) for site in _sites_of(node, provenance))
        elif "grouped_mm" in name and not is_torch_op(node):
            skip_reason = f"{name} is a custom op"
            yield Site(node, module_name(node), skip_reason=skip_reason, unsupported=True)
        elif kind := opaque.kind_of(node):
            yield from _hidden_sites(node, kind, provenance)


def _with_limits(site: Site, enclosing: tuple[str, ...]) -> Site:
    limit = "" if site.skip_reason else _why_unsupported(site, enclosing)
    return replace(site, skip_reason=limit, unsupported=True) if limit else site


def _function_site(node: fx.Node, provenance: Provenance) -> Site | None:
    """Return the site of a call of an ``autograd.Function`` that is a plain linear, or None."""
    if (linear := linear_functions.match(node)) is None:
        return None
    x, weight = (probe.arguments(node)[at] for at in (linear.input, linear.weight))
    if provenance.parameters(x) or not provenance.parameters(weight) or _why_not_plain(node):
        return None
    *leading, in_features = map(symbolic.hint, value_of(x).shape)
    out_features = symbolic.hint(value_of(weight).shape[0 if linear.has_rows_out else 1])
    sizes = (math.prod(leading), in_features, out_features)
    site = Site(node, *_names(node, weight, provenance), linear.weight, x, *sizes, function=linear)
    return replace(site, skip_reason="an operand is empty") if 0 in sizes else site


def _hidden_sites(node: fx.Node, kind: str, provenance: Provenance) -> Iterator[Site]:
    skip_reason = f"matmuls inside {kind} are not supported"
    products = opaque.multiplied_weights(node, provenance)
    for weight in filter(products.__contains__, node.all_input_nodes):
        tokens, out_features, in_features = products[weight]
        yield Site(
            node,
            *_names(node, weight, provenance),
            tokens=tokens,
            in_features=in_features,
            out_features=out_features,
            skip_reason=skip_reason,
            unsupported=True,
            hidden_weight=weight,
        )


def _why_unsupported(site: Site, enclosing: tuple[str, ...]) -> str:
    weight = value_of(site.weight)
    is_widened = weight.dtype == E4M3 and tensors_in(value_of(site.node))[0].dtype in _DTYPES
    if weight.dtype not in _DTYPES and not is_widened:  # as autocast does
        return f"{str(weight.dtype).removeprefix('torch.')} is not supported"
    if closed := [op for op in enclosing if op not in _TRANSPARENT]:
        name = _HIGHER_ORDER_NAMES.get(closed[0], closed[0])
        return f"matmuls inside {name} are not supported"
    return ""


def _why_not_plain(node: fx.Node) -> str:
    """Return which kind of operand cannot be cast, such as a sparse tensor or a subclass."""
    for tensor in probe.tensor_arguments(node):
        local = distributed.local_tensor(tensor)
        if not (dispatch.is_plain_tensor(local) or isinstance(local, GatheredWeight)):
            kind = type(tensor).__name__ if tensor.layout == torch.strided else tensor.layout
            kind = "torch.func" if kind == "Tensor" else kind
            return f"{kind} operands are not supported"
    return ""


def _weight_positions(node: fx.Node, provenance: Provenance) -> set[int]:
    leaves = probe.arguments(node)
    keywords = {key: len(node.args) + i for i, key in enumerate(node.kwargs)}
    if declared := _WEIGHT_ARGUMENTS.get(op_name(node)):
        positions = {keywords.get(key, at if at < len(node.args) else -1) for at, key in declared}
        return {at for at in positions if at >= 0 and leaves[at] is not None}
    positions = {
        at for at, x in enumerate(leaves) if isinstance(x, fx.Node) and provenance.parameters(x)
    }
    if op_name(node) == "addmm" and positions <= {0}:
        return {keywords.get("mat2", 2)}
    return positions


def _sites_of(node: fx.Node, provenance: Provenance) -> list[Site]:
    unconvertible = Site(node, module_name(node))
    weights = _weight_positions(node, provenance)
    if not weights:
        return [replace(unconvertible, skip_reason="no operand is a weight")]
    if skip_reason := _why_not_plain(node):
        return [replace(unconvertible, skip_reason=skip_reason, unsupported=True)]

    if unconvertible.is_grouped:
        return [_grouped_site(unconvertible, weights, provenance)]
    sites: dict[int, Site] = {}
    skip_reason = "it is not a product of two matrices"
    for gemm in probe.gemms(node):
        is_weight = [bool(x.sources) and x.sources <= weights for x in gemm.operands]
        if all(is_weight):
            skip_reason = "both operands are weights"
            continue
        if not any(is_weight):
            continue
        weight, data = gemm.operands if is_weight[0] else gemm.operands[::-1]
        if len(weight.sources) > 1:
            continue
        (position,) = weight.sources
        stack = gemm.batch if weight.stacked else 1
        tokens = data.width * gemm.batch // stack
        name, weight_name = _names(node, probe.arguments(node)[position], provenance)
        x = probe.arguments(node)[min(data.sources)] if len(data.sources) == 1 else None
        site = Site(node, name, weight_name, position, x, tokens, gemm.k, weight.width, stack)
        if 0 in (tokens, gemm.k, weight.width):
            site = replace(site, skip_reason="an operand is empty")
        sites.setdefault(position, site)
    return list(sites.values()) or [replace(unconvertible, skip_reason=skip_reason)]


def _grouped_site(bare: Site, weights: set[int], provenance: Provenance) -> Site:
    factors = probe.arguments(bare.node)[:2]
    ranks = [getattr(value_of(x), "ndim", 0) for x in factors]
    if sorted(ranks) != [2, 3] or weights != {ranks.index(3)}:
        skip_reason = "a grouped GEMM is supported only of rows of tokens and a stack of weights"
        return replace(bare, skip_reason=skip_reason, unsupported=True)
    (side,) = weights
    x, weight = factors[1 - side], factors[side]
    stack, *sizes = map(symbolic.hint, value_of(weight).shape)
    in_features, out_features = sizes if side else sizes[::-1]
    rows = symbolic.hint(value_of(x).shape[1 - side])
    if 0 in (stack, in_features, out_features, rows):
        return replace(bare, skip_reason="an operand is empty")
    names = _names(bare.node, weight, provenance)
    return Site(bare.node, *names, side, x, -(-rows // stack), in_features, out_features, stack)


def _names(node: fx.Node, weight: Any, provenance: Provenance) -> tuple[str, str]:
    """The names of the site and of its weight.

    A site is named after the module that calls it, or after the child that owns its weight.
    """
    parameters = provenance.parameters(weight)
    if len(parameters) != 1:
        return module_name(node), ""
    source = sources.source_of(*parameters)
    caller, weight_name = module_name(node, source), dotted_name(source)
    owner = weight_name.rpartition(".")[0].partition(".parametrizations")[0]
    # An adapter may multiply by the weight of the linear that it sits beside.
    is_adapted = owner.endswith(".base_layer") and caller.startswith(owner[: -len("base_layer")])
    is_child = not caller or owner.startswith(f"{caller}.") or is_adapted
    return (owner if is_child and owner != "parametrizations.weight" else caller), weight_name
