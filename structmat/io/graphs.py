"""Files that list a graph by its nodes: GraphML, GML and adjacency lists through networkx, and gene sets."""

from __future__ import annotations

import io
from numbers import Real
from typing import Any

from ..operator import Operator
from .columns import find_columns
from .disk import decode
from .edges import from_edges
from .labels import from_cells, node_order, tidy
from .request import Request, parsing
from .sheet import SAMPLE


def read_graphml(data: bytes, request: Request) -> Operator:
    from networkx import read_graphml

    with parsing("GraphML file"):
        graph = read_graphml(io.BytesIO(data))
    return _from_graph(graph, {node: tidy(str(node)) for node in graph}, request)


def read_gml(data: bytes, request: Request) -> Operator:
    """Nodes go by their labels if those tell them apart, and else by their ids."""
    from networkx import parse_gml

    text = decode(data, request)
    with parsing("GML file"):
        graph = parse_gml(text, label=None)
    cells = {node: tidy(str(label)) for node, label in graph.nodes(data="label", default="")}
    if len(set(cells.values()) - {""}) < len(cells):
        cells = {node: str(node) for node in graph}
    return _from_graph(graph, cells, request)


def read_adjlist(data: bytes, request: Request) -> Operator:
    from networkx import MultiDiGraph, parse_adjlist

    lines = [line.partition(" # ")[0].strip() for line in decode(data, request).split("\n")]
    lines = [line for line in lines if line and line[0] != "#"]  # networkx would cut a label at a # too
    sep = (request.sep or ("\t" if "\t" in "".join(lines) else " ")).strip(" ") or None
    graph = parse_adjlist(lines, comments="\0", delimiter=sep, create_using=MultiDiGraph)
    if not graph.size() and request.sep is None:
        raise ValueError("No line has a node and a neighbour. Pass sep=, the character between them.")
    if not request.given("symmetric", "bipartite") and not all(
        graph.has_edge(v, u) for u, v in graph.edges()
    ):
        request.warn(
            "The edges could be undirected, but were read as directed. Pass symmetric=True or False."
        )
    nodes = list(graph)
    return _from_graph(graph, {nodes[i]: tidy(nodes[i]) for i in node_order(nodes)}, request)


def _from_graph(graph: Any, cells: dict[Any, str], request: Request) -> Operator:
    """`cells` spells the nodes, in their order. The edges' numeric attributes are an edge list's columns."""
    from pandas import DataFrame

    if not request.bipartite:
        request.nodes = request.nodes or tuple(from_cells(list(dict.fromkeys(cells.values()))))
        graph = graph.to_directed() if request.symmetric is False else graph
        request.symmetric = request.symmetric or not graph.is_directed()
    usual = graph.graph.get("edge_default", {})
    edges = [(cells[u], cells[v], usual | values) for u, v, values in graph.edges(data=True)]
    if request.bipartite and not graph.is_directed():
        starts, stops = set(map(str, request.sources or ())), set(map(str, request.targets or ()))
        edges = [(v, u, values) if v in starts or u in stops else (u, v, values) for u, v, values in edges]
    wanted = ("weight", request.weight)
    keys = {k: 1 for *_, values in edges for k, v in values.items() if isinstance(v, Real) or k in wanted}
    rows = [[u, v, *(str(values.get(key, 1)) for key in keys)] for u, v, values in edges]
    request.source, request.target = 0, 1
    columns = find_columns(["source", "target", *keys], rows[:SAMPLE], 2 + len(keys), request)
    frame = DataFrame(rows, columns=range(2 + len(keys)))
    return from_edges(frame, columns, lambda i: f"the edge {rows[i][:2]}", request, ",")


def read_gmt(data: bytes, request: Request) -> Operator:
    """Each line is a set's name, a description and its genes. An edge runs from a gene to its set."""
    from pandas import DataFrame

    sets: dict[str, int] = {}
    edges = []
    for number, line in enumerate(decode(data, request).split("\n"), 1):
        name, *cells = map(tidy, line.split("\t"))
        if line.strip() and (not name or not cells or sets.setdefault(name, number) != number):
            raise ValueError(
                f"Line {number} must have a new set's name, a description and genes, between tabs."
            )
        edges += [(gene, name) for gene in cells[1:] if gene]
    if request.bipartite is False:
        raise ValueError("Gene sets are bipartite. Leave out bipartite=False.")
    request.bipartite, request.targets = True, request.targets or tuple(from_cells(list(sets)))
    frame, columns = DataFrame(edges, columns=range(2)), {"source": 0, "target": 1}
    return from_edges(frame, columns, lambda i: f"line {sets[edges[i][1]]}", request, "\t")
