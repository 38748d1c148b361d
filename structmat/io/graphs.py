"""Files that list a graph by its nodes: GraphML, GML, adjacency lists and gene sets."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from xml.etree.ElementTree import Element, SubElement, fromstring

import numpy as np

from ..operator import Operator
from .cells import from_cells, node_order, tidy
from .columns import find_weight
from .disk import decode
from .edges import are_sizes, from_edges
from .request import Request, parsing, quoted
from .sheet import SPACES, ragged_rows

_OWN = {"graph", "node", "edge", "id", "key", "source", "target", "sourceport", "targetport", "directed"}
_IN_A_LITERAL = re.compile(r"\{['}]|(-?\d+|'\w*')\)$").match
_IS_A_CODE = re.compile(r"\w|\w[-\w]*\d").fullmatch
_FROM_NETWORKX = re.compile(r"#.*\n# GMT ").match  # which gives each node one line
Edge = tuple[str, str, bool, dict[str, str]]  # the ends' ids, whether it is directed, and its attributes


def read_graphml(data: bytes, request: Request) -> Operator:
    if declared := re.match(rb"<\?xml[^>]*encoding=.([\w-]+)", data):
        request.encoding = request.encoding or declared[1].decode()
    text = decode(data, request)
    with parsing("GraphML file"):
        root = fromstring(text.lstrip())
    keys = [key for key in root.iterfind("{*}key[@id]") if key.get("for", "all") in ("edge", "all")]
    names = {key.attrib["id"]: key.get("attr.name", key.attrib["id"]) for key in keys}
    usual = {names[key.attrib["id"]]: key.findtext("{*}default", "") for key in keys}
    nodes, edges = _nodes_and_edges(root, "GraphML file", names)
    ids = [*nodes, *(end for edge in edges for end in edge[:2])]
    return _from_graph({node: node for node in ids}, edges, usual, request)


def read_gml(data: bytes, request: Request) -> Operator:
    """Its lists become elements, as in GraphML. Nodes go by their labels if those tell them apart."""
    from networkx.readwrite.gml import unescape

    tokens = filter(None, re.findall(r'#.*|("[^"]*"|[\[\]"]|[^\s\[\]"]+)', decode(data, request)))
    path = [root := Element("gml")]
    with parsing("GML file"):
        for token in tokens:
            key = token.lower() if token.lower() in _OWN else token
            if key == "]" and len(path) > 1:
                path.pop()
            elif not key[0].isidentifier() or (value := next(tokens, "]")) in ("]", '"'):
                raise ValueError(f"a key and a value are expected at {quoted(key)}")
            elif value == "[":
                path.append(SubElement(path[-1], key))
            else:  # a weight that is given twice is no number
                path[-1].set(key, f"{path[-1].get(key, ''):.40}; {value}".removeprefix("; "))
        if len(path) > 1:
            raise ValueError("a list does not close")
    nodes, edges = _nodes_and_edges(root, "GML file", {})
    for end in (end for edge in edges for end in edge[:2] if end not in nodes):
        raise ValueError(f"An edge names the id {quoted(end)}, which no node has. Correct it.")
    cells = {node: tidy(unescape(element.get("label", "").strip('"'))) for node, element in nodes.items()}
    cells = cells if len(set(cells.values()) - {""}) == len(cells) else {node: node for node in nodes}
    return _from_graph(cells, edges, {}, request)


def _nodes_and_edges(
    root: Element, kind: str, names: dict[str, str]
) -> tuple[dict[str, Element], list[Edge]]:
    """Of the only graph and the graphs inside its nodes, which networkx would lose. `names` is for GraphML's keys."""
    if (count := len(root.findall("{*}graph"))) != 1:
        raise ValueError(f"One graph is read, but the file has {count}. Save each in a file of its own.")
    for tag in (tag for tag in ("hyperedge", "locator") if root.find(f".//{{*}}{tag}") is not None):
        raise ValueError(f"A {tag} is not supported. Write each link as an edge in this file.")
    nodes: dict[str, Element] = {}
    edges = []
    with parsing(kind):
        for graph in root.iterfind(".//{*}graph"):
            for node in graph.iterfind("{*}node"):
                if nodes.setdefault(node.attrib["id"].strip('"'), node) is not node:
                    raise ValueError(f"two nodes have the id {node.get('id')}")
            for edge in graph.iterfind("{*}edge"):
                mark = edge.get("directed") or graph.get("directed") or graph.get("edgedefault", "")
                u, v = (edge.attrib[end].strip('"') for end in ("source", "target"))
                values = {key: text.strip('"') for key, text in edge.items() if key not in _OWN}
                for data in edge.iterfind("{*}data"):
                    values[names.get(key := data.attrib["key"], key)] = data.text or ""
                edges.append((u, v, mark.lower() in ("1", "true", "directed"), values))
    return nodes, edges


def read_adjlist(data: bytes, request: Request) -> Operator:
    text = decode(data, request)
    sep = request.sep or ("\t" if re.search(r"(?m)^[^#\n]*\t", text) else SPACES)
    rows = ragged_rows(text, sep, request)
    neighbours = {node for row in rows if row[0][0] != "#" for node in row[1:]}
    rows = [row for row in rows if row[0][0] != "#" or row[0] in neighbours]
    rows = rows if _FROM_NETWORKX(text) or ':"' in text or ":" not in text else _without_colons(rows, sep)
    for node in (node for node in sorted(neighbours) if _IN_A_LITERAL(node)):
        raise ValueError(
            f"{quoted(node)} is part of a tuple or of an edge's attributes, and no node. A multiline adjacency "
            "list, or one with spaces in its labels, is not supported. Save the graph as GraphML."
        )
    for word in _doubtful_words(rows, text, sep)[:1] if request.sep is None else []:
        raise ValueError(
            f"{quoted(word)} could be a node, several, or a piece of a label that has spaces. Pass sep=, the one "
            "character between nodes, such as ' '. If it also stands in labels, save the list again with tabs."
        )
    pairs = [(row[0], node) for row in rows for node in row[1:]]
    if not pairs and request.sep is None:
        raise ValueError("No line has a node and a neighbour. Pass sep=, the character between them.")
    if request.skip_rows is None and not _FROM_NETWORKX(text) and _starts_with_sizes(rows, pairs):
        raise ValueError(
            f"The first row, {rows[0]}, could count the nodes and edges. Pass skip_rows= with the number of lines "
            "up to that one, or skip_rows=0 if it is a node."
        )
    if not request.given("symmetric", "bipartite") and set(pairs) != {(v, u) for u, v in pairs}:
        raise ValueError("The edges could be directed or undirected. Pass symmetric=False or symmetric=True.")
    nodes = list(dict.fromkeys(node for row in rows for node in row))
    cells = {nodes[i]: nodes[i] for i in node_order(nodes)}
    return _from_graph(cells, [(u, v, True, {}) for u, v in pairs], {}, request)


def _without_colons(rows: list[list[str]], sep: str) -> list[list[str]]:
    """In `a: b c` the colon ends the node, if each line has one such. A lone word needs none."""
    colon, spaced = re.compile(":(?![^\0])" if sep == SPACES else ":(?![^\0 ])"), sep == SPACES
    lines = [colon.split("\0".join(row)) for row in rows]
    for (node, *rest), row in zip(lines, rows, strict=True):
        is_lone = spaced and len(row) == 1 and not rest
        if not is_lone and (len(rest) != 1 or not node or not (spaced or "\0" not in node[:-1])):
            return rows
    cells = ([node.replace("\0", " "), *"".join(rest).split("\0")] for node, *rest in lines)
    return [list(filter(None, map(str.strip, row))) for row in cells]


def _doubtful_words(rows: list[list[str]], text: str, sep: str) -> list[str]:
    """Words that hold another separator, or that lack a line of their own, as the York of New York does.

    A list of only numbers, letters and codes such as `n7` may leave lines out, and so may one that quotes labels.
    """
    heads, words = Counter(row[0] for row in rows), dict.fromkeys(word for row in rows for word in row)
    if sep != SPACES:  # a tab may follow the node alone
        lists = {word: re.split("[ ,;|]+", word) for word in words if word not in heads}
        return [
            w for w, parts in lists.items() if parts[1:] and all(p in heads or p.isdigit() for p in parts)
        ]
    joined = [word for word in words if re.search("[,;|]", word)] if '"' not in text else []
    if not _FROM_NETWORKX(text) and ('"' in text or all(map(_IS_A_CODE, words))):
        return joined
    return joined or [word for word in words if heads[word] != 1]


def _starts_with_sizes(rows: list[list[str]], pairs: list[tuple[str, str]]) -> bool:
    if len(rows) < 3 or len(rows[0]) > 2 or not all(map(str.isdecimal, rows[0])):
        return False
    counts_nodes = float(rows[0][0]) == len({node for row in rows[1:] for node in row})
    return counts_nodes and (
        not rows[0][1:] or are_sizes(rows[0], *np.array(pairs[1:], object).reshape(-1, 2).T)
    )


def _from_graph(
    cells: dict[str, str], edges: list[Edge], usual: dict[str, str], request: Request
) -> Operator:
    """`cells` spells the nodes, in order, and `usual` has the attributes' defaults. θ goes node by node."""
    from pandas import DataFrame

    order, columns, rows = {node: i for i, node in enumerate(cells)}, defaultdict(list), []
    for name, cell in [item for *_, values in edges for item in values.items()] + list(usual.items()):
        columns[name].append(cell.strip())
    filled = {i: list(filter(None, column)) for i, column in enumerate(columns.values())}
    key = find_weight(names := list(columns), filled, request)
    if not request.bipartite:
        request.nodes = request.nodes or tuple(from_cells(list(dict.fromkeys(map(tidy, cells.values())))))
        if request.symmetric is not False and not any(edge[2] for edge in edges):
            request.symmetric = request.undirected = True
    starts, stops = set(map(str, request.sources or ())), set(map(str, request.targets or ()))
    for u, v, directed, values in edges:
        weight = "" if key is None else values.get(names[key], usual.get(names[key]) or "1")
        turn = cells[v] in starts or cells[u] in stops if starts or stops else order[v] < order[u]
        u, v = (v, u) if turn and not directed else (u, v)
        rows.append((cells[u], cells[v], weight, order[u]))
        if not (directed or u == v or request.symmetric or request.bipartite):
            rows.append((cells[v], cells[u], weight, order[v]))
    frame = DataFrame(rows, columns=range(4)).sort_values(3, kind="stable")
    roles = {"source": 0, "target": 1} | ({} if key is None else {"weight": 2})
    return from_edges(frame, roles, lambda i: f"the edge {rows[i][:2]}", request, ",")


def read_gmt(data: bytes, request: Request) -> Operator:
    """Each line is a set's name, a description and its genes. An edge runs from a gene to its set."""
    from pandas import DataFrame

    sets: dict[str, int] = {}
    edges = []
    for number, line in enumerate(decode(data, request).split("\n"), 1):
        name, *cells = map(tidy, line.split("\t"))
        if line.strip() and (not name or not cells or sets.setdefault(name, number) != number):
            raise ValueError(f"Line {number} needs a new set's name, a description and genes, between tabs.")
        edges += [(gene, name) for gene in cells[1:] if gene]
    if request.bipartite is False:
        raise ValueError("Gene sets are bipartite. Leave out bipartite=False.")
    request.bipartite, request.targets = True, request.targets or tuple(from_cells(list(sets)))
    frame, columns = DataFrame(edges, columns=range(2)), {"source": 0, "target": 1}
    return from_edges(frame, columns, lambda i: f"line {sets[edges[i][1]]}", request, "\t")
