"""Detects experts between a MoE token permute and its combine, where casts are cheap.

Only the cost model uses this. The passes match the pattern again, on the ATen graph.
"""

from torch import Tensor, fx

from ..compat import symbolic
from .provenance import op_name, value_of

MAX_TOP_K = 16
"""The largest top-k for which the combine of a token's expert outputs is optimized."""

_GATHERS = {"getitem", "index_select"}
_SCALE_ROWS = {"mul", "where", "masked_fill", "masked_fill_"}
_KEEP_ROWS = {
    *(*_GATHERS, *_SCALE_ROWS, "cat", "vstack"),
    *("to", "type_as", "float", "bfloat16", "contiguous", "view", "reshape"),
}
_MAX_ACTIVATION_OPS = 16


def _numel(node: fx.Node) -> int:
    return symbolic.hint(x.numel()) if isinstance(x := value_of(node), Tensor) else 0


def _is_wide(node: fx.Node) -> bool:
    x = value_of(node)
    return isinstance(x, Tensor) and x.dim() > 0 and symbolic.hint(x.shape[-1]) > 1


def _find_token_permute(tokens: fx.Node) -> fx.Node | None:
    """Return the gather that permutes `tokens` into expert order, or None."""
    while op_name(tokens) in _KEEP_ROWS and tokens.all_input_nodes:
        source = max(tokens.all_input_nodes, key=_numel)
        if 2 * _numel(source) <= _numel(tokens):
            return tokens if op_name(tokens) in _GATHERS and _numel(source) > 0 else None
        if op_name(tokens) in _SCALE_ROWS and sum(map(_is_wide, tokens.all_input_nodes)) > 1:
            break
        tokens = source
    return None


def _grouped_mm_users(tokens: fx.Node) -> set[fx.Node]:
    direct = {user for user in tokens.users if "grouped_mm" in op_name(user)}
    return direct.union(
        *(_grouped_mm_users(user) for user in tokens.users if op_name(user) in _KEEP_ROWS)
    )


def permute_share(tokens: fx.Node) -> float:
    """Return a GEMM's share of the permute behind `tokens`: 0 if none, 1/2 for gate or up."""
    gather = _find_token_permute(tokens)
    return 1 / max(len(_grouped_mm_users(gather)), 1) if gather else 0


def feeds_combine(tokens: fx.Node) -> bool:
    """Return whether `tokens` come from a grouped GEMM on permuted tokens, so a combine follows."""
    for _ in range(_MAX_ACTIVATION_OPS):
        if not tokens.all_input_nodes:
            break
        if "grouped_mm" in op_name(tokens):
            return _find_token_permute(tokens.all_input_nodes[0]) is not None
        tokens = max(tokens.all_input_nodes, key=_numel)
    return False
