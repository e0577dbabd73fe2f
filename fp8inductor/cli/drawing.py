"""Lay an FX graph out in rows, top to bottom. Views are hidden, and plain ops share a box."""

import operator
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx
import torch
from torch import fx

from .. import ops
from ..core import tags
from ..ops import GEMMS
from ..passes.ir.listing import node_line, result_type, target_name
from ..planning.provenance import dotted_name

_WIDTH, _HEIGHT = 196, 52
_GAP_X, _GAP_Y = 18, 30
_MAX_CHARS = 28
_SWEEPS = 4


@dataclass
class Box:
    kind: str
    lines: list[str]
    tooltip: str
    x: float = 0
    y: float = 0
    width: int = _WIDTH
    height: int = _HEIGHT


class Edge(NamedTuple):
    path: str
    fp8: bool


class Drawing(NamedTuple):
    width: float
    height: float
    boxes: list[Box]
    edges: list[Edge]


def draw(graph: fx.Graph, sites: Sequence[str]) -> Drawing:
    dag = _simplify(graph)
    boxes = {node: _box(members, sites) for node, members in dag.nodes(data="members")}
    rows = _rows(dag)
    _place(dag, rows, boxes)
    edges = [Edge(_curve(boxes[a], boxes[b]), fp8) for a, b, fp8 in dag.edges(data="fp8")]
    width = max((box.x for box in boxes.values()), default=0) + _WIDTH + _GAP_X
    return Drawing(width, len(rows) * (_HEIGHT + _GAP_Y), list(boxes.values()), edges)


def _kind(node: fx.Node) -> str:
    name = target_name(node)
    if node.target is ops.emulated_scaled_mm or "_scaled_m" in name:
        return "fp8-gemm"
    if node.target in (ops.kernel, ops.concat):
        return "fp8-kernel"
    if getattr(node.target, "overloadpacket", None) in GEMMS or "attention" in name:
        return "gemm"
    return "collective" if "c10d" in name else "plain"


def _is_hidden(node: fx.Node) -> bool:
    is_view = getattr(node.target, "is_view", False)
    return is_view or node.target is operator.getitem or "wait_tensor" in str(node.target)


def _simplify(graph: fx.Graph) -> nx.DiGraph:
    dag = nx.DiGraph()
    shown: dict[fx.Node, fx.Node | None] = {}
    for node in graph.nodes:
        if node.op != "call_function" or result_type(node) in ("SymInt", "int"):
            continue
        if _is_hidden(node):
            shown[node] = shown.get(node.all_input_nodes[0])
            continue
        shown[node] = node
        dag.add_node(node, members=[node])
        for source in node.all_input_nodes:
            if producer := shown.get(source):
                known = dag.get_edge_data(producer, node, {"fp8": False})["fp8"]
                dag.add_edge(producer, node, fp8=known or _is_fp8(source))
    # A plain op is merged into its only user's box, which cannot create a cycle.
    for node in list(dag):
        users = list(dag.successors(node))
        if len(users) == 1 and _kind(node) == _kind(users[0]) == "plain":
            dag.nodes[users[0]]["members"][:0] = dag.nodes[node]["members"]
            dag.add_edges_from((a, users[0], data) for a, _, data in dag.in_edges(node, data=True))
            dag.remove_node(node)
    return dag


def _is_fp8(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize == 1


def _box(members: list[fx.Node], sites: Sequence[str]) -> Box:
    last = members[-1]
    if len(members) == 1:
        title = target_name(last).replace("emulated_", "").partition(".")[2] or target_name(last)
    else:
        counts = Counter(target_name(node).split(".")[:2][-1] for node in members)
        title = " ".join(name.replace("convert_element_type", "to") for name in counts)
    owners = _owners(last, sites)
    short = owners if len(owners) < 2 else [owner.rpartition(".")[2] for owner in owners]
    fp8_results = [result_type(user) for user in last.users if _is_fp8(user) and _is_hidden(user)]
    result = " ".join(fp8_results) if last.target is ops.kernel else ""
    result = result or result_type(last)
    lines = [_truncate(title), _truncate(result), _truncate(" ".join(short)[::-1])[::-1]]
    return Box(_kind(last), lines, "\n".join([*owners, *map(node_line, members)]))


def _owners(node: fx.Node, sites: Sequence[str]) -> list[str]:
    """Return the FQN of a node's module, or of its sites if their operands were concatenated."""

    def producer(x: fx.Node) -> fx.Node:
        return producer(x.all_input_nodes[0]) if _is_hidden(x) else x

    merged = [x for x in (node, *map(producer, node.all_input_nodes)) if x.target is ops.concat]
    parts = [producer(part) for concat in merged for part in concat.all_input_nodes]
    numbers = {tags.get(x.meta, tags.MATMUL) for x in (node, *parts)}
    known = sorted(int(number) for number in numbers if number is not None)
    if known and _kind(node) != "plain":
        # Casts that were merged into one kernel keep only one site's tag.
        return [sites[number] for number in known] + ["+ siblings"] * (len(known) == 1 < len(parts))
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return [dotted_name(source) for source, _ in list(stack.values())[-1:]]


def _truncate(text: str) -> str:
    return text if len(text) <= _MAX_CHARS else text[: _MAX_CHARS - 1] + "…"


def _rows(dag: nx.DiGraph) -> list[list[fx.Node]]:
    """Assign rows by depth, then sink each node, such as a weight's cast, to its first user."""
    depth = {node: at for at, row in enumerate(nx.topological_generations(dag)) for node in row}
    for node in reversed(list(depth)):
        depth[node] = min((depth[user] - 1 for user in dag.successors(node)), default=depth[node])
    rows: list[list[fx.Node]] = [[] for _ in range(max(depth.values(), default=-1) + 1)]
    for node in dag:
        rows[depth[node]].append(node)
    return rows


def _place(dag: nx.DiGraph, rows: list[list[fx.Node]], boxes: dict[fx.Node, Box]) -> None:
    """Sweep down and up, moving each box towards its neighbours without overlapping its row."""
    step = _WIDTH + _GAP_X
    for sweep in range(_SWEEPS):
        neighbours = dag.predecessors if sweep % 2 else dag.successors
        for row in rows if sweep % 2 else reversed(rows):
            wanted = {
                node: statistics.fmean([boxes[n].x for n in neighbours(node)] or [boxes[node].x])
                for node in row
            }
            row.sort(key=wanted.__getitem__)
            start = statistics.fmean(wanted.values()) - step * (len(row) - 1) / 2
            # Whole half-steps, drawn towards the middle, keep the drawing narrow.
            start = round(start / step) * step / 2 - step * (len(row) - 1) / 4
            for at, node in enumerate(row):
                boxes[node].x = start + at * step
    left = min((box.x for box in boxes.values()), default=0) - _GAP_X
    for at, row in enumerate(rows):
        for node in row:
            boxes[node].x -= left
            boxes[node].y = at * (_HEIGHT + _GAP_Y) + _GAP_Y / 2


def _curve(a: Box, b: Box) -> str:
    x0, y0, x1, y1 = a.x + _WIDTH / 2, a.y + _HEIGHT, b.x + _WIDTH / 2, b.y
    if y1 - y0 <= _GAP_Y:
        middle = (y0 + y1) / 2
        return f"M{x0:g},{y0:g} C{x0:g},{middle:g} {x1:g},{middle:g} {x1:g},{y1:g}"
    # A long edge runs beside its source's column, where a straight one would hide behind boxes.
    lane, top, bottom = a.x + _WIDTH + _GAP_X / 2, y0 + _GAP_Y, y1 - _GAP_Y
    return (
        f"M{x0:g},{y0:g} C{x0:g},{top:g} {lane:g},{y0:g} {lane:g},{top:g} "
        f"V{bottom:g} C{lane:g},{y1:g} {x1:g},{bottom:g} {x1:g},{y1:g}"
    )
