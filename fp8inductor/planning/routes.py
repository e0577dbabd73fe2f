"""Whether experts sit between a router's copies of tokens and their sum, which makes casts cheap.

This only prices them. The passes decide by themselves, on the ATen graph.
"""

from torch import Tensor, fx

from ..compat import symbolic
from .provenance import op_name, value_of

_GATHERS = {"getitem", "index_select"}
_KEEP_ROWS = _GATHERS | {
    *("to", "type_as", "float", "bfloat16", "contiguous", "view", "reshape", "unflatten"),
    *("mul", "where", "masked_fill", "masked_fill_", "index_copy", "index_copy_"),
}


def _elements(node: fx.Node) -> int:
    return symbolic.hint(x.numel()) if isinstance(x := value_of(node), Tensor) else 0


def are_copies(tokens: fx.Node) -> bool:
    while op_name(tokens) in _KEEP_ROWS and tokens.all_input_nodes:
        source = max(tokens.all_input_nodes, key=_elements)
        if 2 * _elements(source) <= _elements(tokens):
            return op_name(tokens) in _GATHERS and _elements(source) > 0
        tokens = source
    return False


def are_summed(results: fx.Node) -> bool:
    pending = {results}
    while pending:
        users = {user for node in pending for user in node.users}
        if any(op_name(user) == "sum" for user in users):
            return True
        pending = {
            x for x in users if op_name(x) in _KEEP_ROWS and _elements(x) == _elements(results)
        }
    return False
