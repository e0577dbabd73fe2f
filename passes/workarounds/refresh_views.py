"""Makes the fake value of a returned view share the storage of the node that it now views.

    return view(mm)  ->  return view(scaled_mm), whose fake value still views the mm's

Inductor reads storages to tell which nodes the caller gets. Misled, it merges two equal GEMMs, or
drops a clone, and two results become one buffer.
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
    """Inductor has since removed some of our clones, and left their views as they were."""
    return refresh_views(graph, context)


def _makes_symbols(view: fx.Node) -> bool:
    """Tracing a data-dependent slice again would give its size another symbol."""
    return bool(view.meta.get("unbacked_bindings"))
