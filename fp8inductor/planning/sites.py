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
from ..core.formats import E4M3, HIGH_PRECISION
from ..core.recipes import RECIPES, GemmRole, Recipe
from ..distributed.gathered import GatheredWeight
from ..model.roles import Finding
from ..storage.tensor import FrozenWeight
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
NO_WEIGHT = "no operand is a weight"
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


@dataclass(frozen=True)
class Site:
    node: fx.Node
    name: str
    """As in ``named_modules()``, relative to the module that was compiled."""
    weight_name: str = ""
    weight_position: int | None = None
    """The index in `probe.arguments`. None unless the matmul multiplies data by one weight."""
    input: fx.Node | None = None
    """The other operand, if it is one of the node's arguments."""
    tokens: int = 0
    in_features: int = 0
    out_features: int = 0
    stack: int = 1
    """The number of weight matrices, each with `tokens` rows of its own on average."""
    skip_reason: str = ""
    """Why the site cannot be converted."""
    unsupported: bool = False
    """True if `skip_reason` is a limitation of this backend, which calls for a warning."""
    opaque_weight: fx.Node | None = None
    """The weight, if the matmul is inside a call that dynamo does not trace into."""
    finding: Finding | None = None
    """The evidence that the site is an LM head or a MoE router. The planner sets it."""
    batch_as_groups: bool = False
    """True if its batched GEMMs against stacked weights run as grouped GEMMs."""
    is_dispatched: bool = False
    """True for a rank's experts under expert parallelism, whose tokens an all-to-all brings."""
    function: LinearFunction | None = None
    """Set if the node calls an ``autograd.Function`` that is a plain linear."""
    prefix: str = ""
    """The FQN of the compiled module, if the site has no name within it."""
    stored_recipe: str = ""
    """Set if its weight is stored in FP8 with scales that only this other recipe's GEMMs take."""

    @property
    def weight(self) -> fx.Node:
        assert self.weight_position is not None
        return probe.arguments(self.node)[self.weight_position]

    def parameters(self, provenance: Provenance) -> frozenset[fx.Node]:
        """Return the parameters behind the weight, or behind all operands if there is no weight."""
        weight = self.opaque_weight if self.weight_position is None else self.weight
        operands = [weight] if weight else self.node.all_input_nodes
        return frozenset[fx.Node]().union(*map(provenance.parameters, operands))

    @property
    def is_grouped(self) -> bool:
        return self.batch_as_groups or op_name(self.node) in _GROUPED or self.is_loop

    @property
    def is_loop(self) -> bool:
        """True for Hugging Face's loop over the experts, which runs one GEMM per expert."""
        return expert_loop.matches(self.node)

    @property
    def may_be_empty(self) -> bool:
        return self.input is not None and symbolic.is_data_dependent(value_of(self.input).numel())

    @property
    def symbolic_tokens(self) -> int | torch.SymInt:
        if self.input is None:
            return self.tokens
        elements = value_of(self.input).numel()
        per_token = self.in_features * self.stack
        if self.is_grouped:  # the experts' average is rounded up
            tokens = (elements + per_token - 1) // per_token
            return tokens if symbolic.hint(tokens) == self.tokens else self.tokens
        is_exact = symbolic.hint(elements) == self.tokens * per_token
        return elements // per_token if is_exact else self.tokens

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
        """True if the input comes from a norm or a pointwise op that only matmuls use."""
        return (
            self.input is not None
            and bool(_FUSED_PRODUCERS.fullmatch(op_name(self.input)))
            and all(op_name(user) == op_name(self.node) for user in self.input.users)
        )

    def recipe(self, name: str) -> Recipe:
        """Return the recipe that this site uses when the user asks for the recipe `name`."""
        name = self.stored_recipe or name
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
        return user_source_line(re.findall(r'File "(.+?)", line (\d+)', trace))


def user_source_line(frames: Sequence[tuple[str, Any]]) -> str:
    """Return ``file:line`` of the innermost frame outside torch."""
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
            yield _check_support(linear, enclosing)
        elif name in _OPAQUE and is_torch_op(node):
            skip_reason = f"{name} is not supported"
            if name in _FAST_PATHS:
                skip_reason += "; call torch.backends.mha.set_fastpath_enabled(False) to avoid it"
            yield _unsupported(Site(node, module_name(node)), skip_reason)
        elif (name in _CONVERTIBLE and is_torch_op(node)) or expert_loop.matches(node):
            yield from (_check_support(site, enclosing) for site in _sites_of(node, provenance))
        elif "grouped_mm" in name and not is_torch_op(node):
            yield _unsupported(Site(node, module_name(node)), f"{name} is a custom op")
        elif kind := opaque.describe_call(node):
            yield from _opaque_sites(node, kind, provenance)


def _check_support(site: Site, enclosing: tuple[str, ...]) -> Site:
    """Mark the site as unsupported if its dtype or a higher-order op around it rules out FP8."""
    if site.skip_reason:
        return site
    dtype = value_of(site.weight).dtype
    is_upcast = dtype == E4M3 and tensors_in(value_of(site.node))[0].dtype in HIGH_PRECISION
    if dtype not in HIGH_PRECISION and not is_upcast:  # autocast upcasts an FP8 weight
        return _unsupported(site, f"{str(dtype).removeprefix('torch.')} is not supported")
    if closed := [op for op in enclosing if op not in _TRANSPARENT]:
        name = _HIGHER_ORDER_NAMES.get(closed[0], closed[0])
        return _unsupported(site, f"matmuls inside {name} are not supported")
    return site


def _unsupported(site: Site, reason: str) -> Site:
    return replace(site, skip_reason=reason, unsupported=True)


def _function_site(node: fx.Node, provenance: Provenance) -> Site | None:
    """Return the site of a call of an ``autograd.Function`` that is a plain linear, or None."""
    if (linear := linear_functions.match(node)) is None:
        return None
    x, weight = (probe.arguments(node)[at] for at in (linear.input, linear.weight))
    if provenance.parameters(x) or not provenance.parameters(weight) or _why_not_castable(node):
        return None
    *leading, in_features = map(symbolic.hint, value_of(x).shape)
    out_features = symbolic.hint(value_of(weight).shape[0 if linear.is_out_by_in else 1])
    sizes = (math.prod(leading), in_features, out_features)
    site = Site(node, *_names(node, weight, provenance), linear.weight, x, *sizes, function=linear)
    return replace(site, skip_reason="an operand is empty") if 0 in sizes else site


def _opaque_sites(node: fx.Node, kind: str, provenance: Provenance) -> Iterator[Site]:
    matmuls = opaque.multiplied_weights(node, provenance)
    for weight in filter(matmuls.__contains__, node.all_input_nodes):
        site = Site(node, *_names(node, weight, provenance), opaque_weight=weight)
        site = replace(site, **matmuls[weight]._asdict())
        yield _unsupported(site, f"matmuls inside {kind} are not supported")


def _why_not_castable(node: fx.Node) -> str:
    """Return why an operand cannot be cast, such as a sparse tensor or a subclass, or ""."""
    for tensor in probe.tensor_arguments(node):
        local = distributed.local_tensor(tensor)
        if not (
            dispatch.is_plain_tensor(local) or isinstance(local, GatheredWeight | FrozenWeight)
        ):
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
        return [replace(unconvertible, skip_reason=NO_WEIGHT)]
    if skip_reason := _why_not_castable(node):
        return [_unsupported(unconvertible, skip_reason)]

    if unconvertible.is_grouped:
        return [_grouped_site(unconvertible, weights, provenance)]
    sites: dict[int, Site] = {}
    skip_reason = "it is not a product of two matrices"
    for gemm in probe.gemms(node):
        is_weight = [bool(x.sources) and x.sources <= weights for x in gemm.operands]
        if all(is_weight):
            skip_reason = "both operands are weights"
        if sum(is_weight) != 1:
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
        return _unsupported(bare, skip_reason)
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
    """Return the names of the site and of its weight.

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
