"""Make the fake value of a returned view share the storage of the node that it now views.

    return view(mm)  ->  return view(scaled_mm), whose fake value still views the mm's

In torch 2.11 to 2.13, `fx_graph_cse` and `remove_noop_ops` read storages to tell which nodes are
outputs. With stale ones they merge two equal GEMMs, or drop a clone, and two results alias.
"""

from torch import fx

from ..ir import graphs
from ..ir.context import Context
from ..ir.graphs import val


def refresh_views(graph: fx.Graph, context: Context) -> int:
    bases = set(map(graphs.base, graph.output_node().all_input_nodes))
    refreshed = 0
    for base in filter(graphs.is_tensor, bases):
        views = graphs.downstream(base, lambda x: graphs.is_view(x) and not _makes_symbols(x))[0]
        storage = val(base).untyped_storage()
        if any(val(x).untyped_storage() is not storage for x in filter(graphs.is_tensor, views)):
            for view in views[1:]:
                view.meta["val"] = graphs.fake_result(view)
            refreshed += 1
    return refreshed


def refresh_views_again(graph: fx.Graph, context: Context) -> int:
    """Refresh again, because Inductor has since removed some clones and left their views stale."""
    return refresh_views(graph, context)


def _makes_symbols(view: fx.Node) -> bool:
    """Return whether the view binds unbacked symbols, which retracing it would replace."""
    return bool(view.meta.get("unbacked_bindings"))
