"""Whether experts sit between a router's copies of tokens and their sum, which makes casts cheap.

This only prices them. The passes decide by themselves, on the ATen graph.
"""

from torch import Tensor, fx

from ..compat import symbolic
from .provenance import op_name, value_of

MAX_COPIES = 16
"""The most experts for each token that the sum of their results is made fast for."""

_GATHERS = {"getitem", "index_select"}
_WEIGH_ROWS = {"mul", "where", "masked_fill", "masked_fill_"}
_KEEP_ROWS = {
    *(*_GATHERS, *_WEIGH_ROWS, "cat", "vstack"),
    *("to", "type_as", "float", "bfloat16", "contiguous", "view", "reshape"),
}
_MAX_ACTIVATION_OPS = 16


def _elements(node: fx.Node) -> int:
    return symbolic.hint(x.numel()) if isinstance(x := value_of(node), Tensor) else 0


def _is_wide(node: fx.Node) -> bool:
    return (
        isinstance(x := value_of(node), Tensor) and x.dim() > 0 and symbolic.hint(x.shape[-1]) > 1
    )


def _find_token_permute(tokens: fx.Node) -> fx.Node | None:
    """That which makes them, by copying rows."""
    while op_name(tokens) in _KEEP_ROWS and tokens.all_input_nodes:
        source = max(tokens.all_input_nodes, key=_elements)
        if 2 * _elements(source) <= _elements(tokens):
            return tokens if op_name(tokens) in _GATHERS and _elements(source) > 0 else None
        if op_name(tokens) in _WEIGH_ROWS and sum(map(_is_wide, tokens.all_input_nodes)) > 1:
            break
        tokens = source
    return None


def _gemms_of(tokens: fx.Node) -> set[fx.Node]:
    direct = {user for user in tokens.users if "grouped_mm" in op_name(user)}
    return direct.union(*(_gemms_of(user) for user in tokens.users if op_name(user) in _KEEP_ROWS))


def share_of_copies(tokens: fx.Node) -> float:
    """0 unless they are copies. Gate and up projections that read the same ones have half each."""
    gather = _find_token_permute(tokens)
    return 1 / max(len(_gemms_of(gather)), 1) if gather else 0


def follows_copies(tokens: fx.Node) -> bool:
    """Whether they are what other experts made of copies. The results are then summed by token."""
    for _ in range(_MAX_ACTIVATION_OPS):
        if not tokens.all_input_nodes:
            break
        if "grouped_mm" in op_name(tokens):
            return _find_token_permute(tokens.all_input_nodes[0]) is not None
        tokens = max(tokens.all_input_nodes, key=_elements)
    return False
