"""Whether experts sit between a router's copies of tokens and their sum, which makes casts cheap.

This only prices them. The passes decide by themselves, on the ATen graph.
"""

from torch import Tensor, fx

from ..compat import symbolic
from .provenance import op_name, value_of

MAX_COPIES = 16
"""The most experts for each token that the sum of their results is made fast for."""

_GATHERS = {"getitem", "index_select"}
_KEEP_ROWS = _GATHERS | {
    *("to", "type_as", "float", "bfloat16", "contiguous", "view", "reshape"),
    *("mul", "where", "masked_fill", "masked_fill_", "cat", "vstack"),
}
_MAX_ACTIVATION_OPS = 16


def _elements(node: fx.Node) -> int:
    return symbolic.hint(x.numel()) if isinstance(x := value_of(node), Tensor) else 0


def are_copies(tokens: fx.Node) -> bool:
    while op_name(tokens) in _KEEP_ROWS and tokens.all_input_nodes:
        source = max(tokens.all_input_nodes, key=_elements)
        if 2 * _elements(source) <= _elements(tokens):
            return op_name(tokens) in _GATHERS and _elements(source) > 0
        tokens = source
    return False


def follows_copies(tokens: fx.Node) -> bool:
    """Whether they are what other experts made of copies. The results are then summed by token."""
    for _ in range(_MAX_ACTIVATION_OPS):
        if not tokens.all_input_nodes:
            break
        if "grouped_mm" in op_name(tokens):
            return are_copies(tokens.all_input_nodes[0])
        tokens = max(tokens.all_input_nodes, key=_elements)
    return False
