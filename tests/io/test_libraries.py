"""Files that networkx, NumPy, SciPy and pandas write, gene sets, and DataFrames of edges."""

import gzip
import io
import random
import sys
import warnings

import networkx as nx
import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import torch

import structmat as sm

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FRAME = pd.DataFrame({"source": ["b", "a", "007"], "target": ["a", "007", "b"], "weight": [1.25, -2.0, 0.1]})
MATRIX = np.array([[0, 0, 0.1], [1.25, 0, 0], [0, -2, 0]])
NAMES = ("b", "a", "007")


def through(path, frame, **arguments):
    """The operator of a DataFrame, in memory or by way of a file."""
    if not path.suffix:
        return sm.as_operator(frame, **arguments)
    {".csv": frame.to_csv, ".parquet": frame.to_parquet, ".xlsx": frame.to_excel}[path.suffix](path)
    return sm.read(path, **arguments)


@pytest.mark.parametrize("name", ["memory", "a.csv", "a.parquet", "a.xlsx"])
def test_a_dataframe_is_read_by_one_set_of_rules(tmp_path, name):
    path = tmp_path / name
    for frame in (
        FRAME,
        FRAME.set_axis([8, 3, 5]).iloc[:, ::-1],
        FRAME.set_index(["source", "target"]),
        FRAME.set_axis(["pre", "post", "km"], axis=1).astype({"pre": "category"}).assign(kind="x"),
        pd.DataFrame(MATRIX, NAMES, NAMES).iloc[:, ::-1],
        pd.DataFrame(MATRIX, NAMES, NAMES).reset_index(names="node")
        if name in ("memory", "a.parquet")
        else FRAME,
    ):
        W = through(path, frame)
        assert (W.to_dense().tolist(), W.pattern.row_labels) == (MATRIX.tolist(), NAMES)
    numbered = pd.DataFrame({"from": [30, 2**40], "to": [4, 30], "km": [2, 3], "year": [1999, 2001]})
    with pytest.raises(ValueError, match="'km', 'year'.*weight="):
        through(path, numbered)
    W = through(path, numbered, weight="km")
    assert (W.theta.tolist(), W.pattern.row_labels) == ([2, 3], (4, 30, 2**40))
    W = through(path, numbered, weight="year", sources=[30], targets=[30, 4], unknown="drop")
    assert W.to_dense().tolist() == [[0], [1999]]
    with pytest.raises(ValueError, match="no finite number"):
        through(path, FRAME.assign(weight=[1, None, 2]))
    with pytest.raises(ValueError, match="has no target"):
        through(path, FRAME.assign(target=["a", None, "b"]))


def test_a_dataframe_in_memory():
    W = sm.as_operator(FRAME, weight=None, nodes=["a", "b", "007", "c"], dtype=torch.float32)
    assert (W.shape, W.theta.tolist(), W.dtype) == ((4, 4), [1, 1, 1], torch.float32)
    sm.as_operator(frame := FRAME.copy()).theta.zero_()
    assert frame.equals(FRAME)
    counted = (
        pd.DataFrame({"source": [1, 2, 3, 3], "target": [2, 3, 1, 1]}).groupby(["source", "target"]).size()
    )
    assert sm.as_operator(counted.reset_index()).theta.tolist() == [1, 1, 2]
    assert sm.as_operator(pd.DataFrame({"u": [(0, 1)], "v": [(1, 1)]})).pattern.row_labels == ((0, 1), (1, 1))
    assert sm.as_operator(pd.DataFrame({"u": [2**60 + 1], "v": [2.0]})).pattern.row_labels == (2, 2**60 + 1)
    assert sm.as_operator(pd.DataFrame({"u": [0.5, 1], "v": [2.5, 3]})).theta.tolist() == [0.5, 2.5, 1, 3]


@pytest.mark.parametrize("columns", [["x", "y"], [0, 1], ["user", "item"]])
@pytest.mark.parametrize("dtype", [int, float])
def test_a_dataframe_of_whole_numbers_could_be_edges(columns, dtype):
    frame = pd.DataFrame([[0, 1], [1, 2], [2, 3], [3, 4], [4, 0]], [9, 7, 5, 3, 1], columns, dtype)
    with pytest.raises(ValueError, match="format='edges' or format='table'"):
        sm.as_operator(frame)
    assert np.array_equal(sm.as_operator(frame, format="edges").to_dense(), np.roll(np.eye(5), 1, 0))
    for matrix in (frame, frame.reset_index(drop=True)):
        assert np.array_equal(sm.as_operator(matrix, format="table").to_dense(), frame)


def test_a_filtered_dataframe_takes_the_arguments_of_read():
    frame = pd.DataFrame({"x": list("abc"), "how": "binds", "y": list("bcd"), 7: [1.0, 2, np.nan], "n": 4})[
        1:
    ]
    with pytest.raises(ValueError, match="source= and target="):
        sm.as_operator(frame)
    for columns in ({"source": "x", "target": "y", "weight": 7}, {"source": 0, "target": 2, "weight": 3}):
        W = sm.as_operator(frame, **columns, symmetric=True, missing=[""])
        assert (W.pattern.row_labels, W.theta.tolist()) == (("b", "c", "d"), [2])
        assert W.to_dense().tolist() == [[0, 2, 0], [2, 0, 0], [0, 0, 0]]
    assert sm.as_operator(frame, source="x", target="y", weight="n", bipartite=True).shape == (2, 2)
    assert sm.as_operator(pd.DataFrame([[0, 3], [3, 1]]), symmetric=True).theta.tolist() == [3, 1]
    assert sm.as_operator(source=MATRIX).to_dense().tolist() == MATRIX.tolist()
    for data, argument in ((MATRIX, "symmetric"), (nx.path_graph(2), "target"), (frame, "header")):
        with pytest.raises(TypeError, match=f"{argument}="):
            sm.as_operator(data, **{argument: True})


@pytest.mark.parametrize("name, package", [("a.parquet", "pyarrow"), ("a.xlsx", "openpyxl")])
def test_a_missing_package_is_named(tmp_path, monkeypatch, name, package):
    through(tmp_path / name, FRAME)
    for module in (package, "pyarrow.parquet"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {package}"):
        sm.read(tmp_path / name)


def test_text_is_read_without_pyarrows_strings(tmp_path):
    with pd.option_context("mode.string_storage", "python"):
        assert through(tmp_path / "a.csv", FRAME).to_dense().tolist() == MATRIX.tolist()


def test_a_workbook_with_several_sheets(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        FRAME.to_excel(book, sheet_name="all", index=False, startrow=2, startcol=1)
        FRAME[:1].to_excel(book, sheet_name="one", index=False)
    with pytest.raises(ValueError, match="'all', 'one'.*key="):
        sm.read(tmp_path / "a.xlsx")
    assert sm.read(tmp_path / "a.xlsx", key="all").to_dense().tolist() == MATRIX.tolist()


def test_a_workbook_costs_what_its_cells_hold(tmp_path):
    book = openpyxl.Workbook()
    for row in ([], [None, None, "a", "b"], [None, "a", None, 1.5], [None, "b", 2]):
        book.active.append(row)
    book.save(path := tmp_path / "a.xlsx")
    assert sm.read(path).to_dense().tolist() == [[0, 1.5], [2, 0]]
    for row in range(5, 50):
        book.active.cell(row, 16000, "far")
    book.save(path)
    with pytest.raises(ValueError, match="cells would take.*max_bytes=100000"):
        sm.read(path, max_bytes=10**5)


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph])
@pytest.mark.parametrize("suffix", ["graphml", "gml", "adjlist"])
def test_files_that_networkx_writes(tmp_path, kind, suffix):
    graph = kind([("Zoë", "b", {"weight": 2.5}), ("b", "c", {"kind": "x"}), ("c", "c", {"weight": 3.0})])
    graph.add_node("alone")
    getattr(nx, f"write_{suffix}")(graph, path := tmp_path / f"a.{suffix}.gz")
    W = sm.read(path, symmetric=kind is nx.Graph if suffix == "adjlist" else None)
    assert np.array_equal(
        W.to_dense().T, nx.to_numpy_array(graph, weight=None if suffix == "adjlist" else "weight")
    )
    assert (W.pattern.row_labels, W.pattern.n_params) == (tuple(graph), 3)


def test_graph_files_take_the_arguments_of_edge_lists(tmp_path):
    graph = nx.Graph([(5, 1, {"value": 2, "lanes": 4}), (7, 5, {"value": 3, "lanes": 1})])
    nx.write_graphml(graph, path := tmp_path / "renamed.xml")
    assert sm.read(path).theta.tolist() == [2, 3]
    assert sm.read(path, weight="lanes", sources=[7, 1], targets=[5]).to_dense().tolist() == [[1, 4]]
    W = sm.read(path, weight=False, symmetric=False)
    assert (W.pattern.row_labels, W.theta.tolist()) == ((5, 1, 7), [1] * 4)
    path.write_text('Creator "x"\ngraph\n[\n node [ id 3 ]\n node [ id 1 ]\n edge [ source 1 target 3 ]\n]\n')
    assert sm.read(path).pattern.row_labels == (3, 1)


def graphml(graph, keys=""):
    graph = f'<graph edgedefault="directed">{graph}</graph>'
    return f'<graphml xmlns="http://graphml.graphdrawing.org/xmlns">{keys}{graph}</graphml>'


NODES = 'node [ id 1 label "x &amp; y" graphics [ w 3 ] ] node [ id 2 label "two\n\nlines # ]" ]'
KEY = '<key id="w" attr.name="km" attr.type="double"><default>7</default></key>'
PAIR = '<node id="1"/><node id="2"/>'


@pytest.mark.parametrize(
    "text, dense",
    [
        (f"graph [ directed 1 {NODES} edge [ id 8 source 1 target 2 value 2E3 ] ]", [[0, 0], [2000, 0]]),
        (
            f"graph [ {NODES} edge [ source 1 target 2 value 2 ] edge [ source 2 target 1 value 3 ] ]",
            [[0, 5], [5, 0]],
        ),
        (
            f"graph [ {NODES} edge [ source 2 target 1 directed 1 ] edge [ source 1 target 1 ] ]",
            [[1, 1], [0, 0]],
        ),
        (graphml(PAIR + '<edge source="1" target="2"><data key="weight">3</data></edge>'), [[0, 0], [3, 0]]),
        (graphml(PAIR + '<edge source="1" target="2" sourceport="4" weight="3"/>'), [[0, 0], [3, 0]]),
        (f"Graph [ Directed 1 {NODES} Edge [ Source 1 Target 2 edge-weight 3 ] ]", [[0, 0], [3, 0]]),
        ("graph [ node [ id 1 graph [ node [ id 2 ] edge [ source 1 target 2 ] ] ] ]", [[0, 1], [1, 0]]),
        (graphml(PAIR + '<edge id="e" source="1" target="2"/>' * 2, KEY), [[0, 0], [14, 0]]),
        (
            graphml(PAIR + '<edge source="1" target="2" directed="false"/><edge source="2" target="2"/>'),
            [[0, 1], [1, 1]],
        ),
        (
            graphml('<node id="1"><graph><node id="2"/><edge source="2" target="2"/></graph></node>'),
            [[0, 0], [0, 1]],
        ),
        (
            '<?xml version="1.0" encoding="ISO-8859-2"?>' + graphml('<edge source="Łódź" target="b"/>'),
            [[0, 0], [1, 0]],
        ),
    ],
)
def test_nothing_in_a_graph_file_is_lost(tmp_path, text, dense):
    (path := tmp_path / "a").write_bytes(text.encode("iso-8859-2"))
    with warnings.catch_warnings(action="ignore"):  # of the parallel edges
        W = sm.read(path)
    assert W.to_dense().tolist() == dense
    assert W.pattern.row_labels in [(1, 2), ("x & y", "two\n\nlines # ]"), ("Łódź", "b")]


@pytest.mark.parametrize(
    "text, message",
    [
        (graphml(PAIR + '<hyperedge><endpoint node="1"/></hyperedge>'), "hyperedge is not supported"),
        (graphml(PAIR + "</graph><graph>"), "the file has 2"),
        ("graph [ node [ id 1 ] ] graph [ node [ id 2 ] ]", "the file has 2"),
        ("graph [ node [ id 1 ] edge [ source 1 target 5 ] ]", "id '5'"),
        ("graph [ node [ id 1 ] edge [ source 1 target 1 weight 2 weight 3 ] ]", "'2; 3'"),
        ("graph [ node [ id 1 ] edge [ source 1 target 1 SUID 64 ] ]", "ids.*weight=False"),
    ],
)
def test_what_a_graph_file_cannot_give_is_named(tmp_path, text, message):
    (path := tmp_path / "a").write_text(text)
    with pytest.raises(ValueError, match=message) as caught:
        sm.read(path)
    assert "damaged" not in str(caught.value)


def test_flags_and_years_in_graphml_are_no_weights(tmp_path):
    nx.write_graphml(nx.DiGraph([(0, 1, {"oneway": False})]), path := tmp_path / "a.graphml")
    assert sm.read(path).theta.tolist() == [1]
    nx.write_graphml(nx.DiGraph([(0, 1, {"since": 2004})]), path)
    with pytest.raises(ValueError, match="times.*weight=False"):
        sm.read(path)


@pytest.mark.parametrize(
    "writer, graph",
    [(nx.write_multiline_adjlist, nx.path_graph(3)), (nx.write_adjlist, nx.grid_2d_graph(2, 2))],
)
def test_pieces_of_labels_and_attributes_are_no_neighbours(tmp_path, writer, graph):
    writer(graph, path := tmp_path / "a.adjlist")
    with pytest.raises(ValueError, match="no node.*GraphML"):
        sm.read(path, symmetric=True)


@pytest.mark.parametrize("labels", [("La Paz", "Lima"), ("Gene 1", "Gene 2")])
def test_labels_with_spaces_need_tabs_or_quotes_in_an_adjacency_list(tmp_path, labels):
    nx.write_adjlist(nx.Graph([labels]), path := tmp_path / "a.adjlist")
    with pytest.raises(ValueError, match="piece of a label.*tabs"):
        sm.read(path, symmetric=True)
    nx.write_adjlist(nx.Graph([labels]), path, delimiter="\t")
    assert sm.read(path, symmetric=True).pattern.row_labels == labels
    path.write_text('"{}" "{}"\n'.format(*labels))
    assert sm.read(path, symmetric=True).pattern.row_labels == labels


@pytest.mark.parametrize("writer", [nx.write_graphml, nx.write_gml])
def test_numbers_that_are_stored_as_strings_are_numbers(tmp_path, writer):
    writer(nx.DiGraph([(0, 1, {"km": "4.5", "kind": "road"})]), path := tmp_path / "a")
    assert sm.read(path).theta.tolist() == [4.5]
    writer(nx.DiGraph([(0, 1, {"km": "4.5", "lanes": 2})]), path)
    with pytest.raises(ValueError, match="'km', 'lanes'|'lanes', 'km'"):
        sm.read(path)
    assert sm.read(path, weight="km").theta.tolist() == [4.5]


@pytest.mark.parametrize("dtype", ["float32", "Float64", object])
def test_the_gaps_of_a_pivoted_dataframe_are_no_entries(dtype):
    edges = pd.DataFrame({"u": list("abc"), "v": list("bca"), "w": [1.5, 2, 3]}).astype({"w": dtype})
    W = sm.as_operator(edges.pivot(index="v", columns="u", values="w"))
    assert (W.to_dense().tolist(), W.pattern.nnz) == ([[0, 0, 3], [1.5, 0, 0], [0, 2, 0]], 3)


def test_an_adjacency_list_with_rows_of_one_length(tmp_path):
    (path := tmp_path / "ring.adjlist").write_text(
        "".join(f"{i} {(i + 1) % 6} {(i - 1) % 6}\n" for i in range(6))
    )
    assert np.array_equal(sm.read(path).to_dense(), nx.to_numpy_array(nx.cycle_graph(6)))
    path.write_text("a,C#\nC#,a\n")
    with pytest.raises(ValueError, match="sep="):
        sm.read(path)
    assert sm.read(path, sep=",").pattern.row_labels == ("a", "C#")


def test_gene_sets_are_a_layer_from_genes_to_sets(tmp_path):
    (path := tmp_path / "a.gmt").write_text(
        "Cell cycle\t\tTP53\tNA\t\nempty\tna\n\nrepair\thttp://x\tNA\tATM\n"
    )
    W = sm.read(path)
    assert (W.pattern.row_labels, W.pattern.col_labels) == (
        ("Cell cycle", "empty", "repair"),
        ("TP53", "NA", "ATM"),
    )
    assert W.to_dense().tolist() == [[1, 1, 0], [0, 0, 0], [0, 1, 1]]
    assert sm.read(path, sources=["ATM", "MYC"], unknown="drop").to_dense().tolist() == [
        [0, 0],
        [0, 0],
        [1, 0],
    ]
    path.write_text("a\tna\tx\na\tna\ty\n")
    with pytest.raises(ValueError, match="Line 2"):
        sm.read(path)


def test_a_metis_graph_is_named(tmp_path):
    (path := tmp_path / "a.graph").write_text("3 3\n2 3\n1 3\n1 2\n")
    with pytest.raises(ValueError, match="METIS"):
        sm.read(path)


def test_npy(tmp_path):
    np.save(path := tmp_path / "a.npy", np.asfortranarray(MATRIX, ">f4"))
    W = sm.read(path, nodes=NAMES)
    assert np.array_equal(W.to_dense(), MATRIX.astype("f4")) and W.dtype == torch.float32
    pairs = np.arange(10).reshape(2, 5)
    for array in (pairs, pairs.T, np.vstack([pairs, np.full(5, 0.5)]).T):
        np.save(path, array)
        with pytest.raises(ValueError, match="edges or a matrix.*format='npy'"):
            sm.read(path)
        assert np.array_equal(sm.read(path, format="npy").to_dense(), array)
    for array, message in ((np.ones(3), "2-D"), (np.array([[None]]), "pickled")):
        np.save(path, array)
        with pytest.raises(ValueError, match=message):
            sm.read(path)


@pytest.mark.parametrize(
    "layout, options", [(np.array, {"format": "4"}), (scipy.sparse.csc_array, {"do_compression": True})]
)
def test_mat(tmp_path, options, layout):
    scipy.io.savemat(path := tmp_path / "a.mat", {"n": 3, "A": layout(MATRIX), "name": "x"}, **options)
    assert sm.read(path).to_dense().tolist() == MATRIX.tolist()


def test_mat_with_several_matrices(tmp_path):
    problem = {"A": scipy.sparse.csc_array(MATRIX), "title": "x"}
    scipy.io.savemat(path := tmp_path / "a.mat", {"Problem": problem, "B": np.eye(2)})
    with pytest.raises(ValueError, match="'B', 'Problem.A'.*key="):
        sm.read(path)
    assert sm.read(path, key="Problem.A").to_dense().tolist() == MATRIX.tolist()


def test_a_damaged_mat_file_does_not_crash_the_interpreter(tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"A": MATRIX})
    path.write_bytes(path.read_bytes().replace(b"\x09\0\0\0\x48", b"\x13\0\0\0\x48"))  # no such type
    with pytest.raises(ValueError, match="damaged"):
        sm.read(path)


def saved(suffix, n):
    stream, zeros = io.BytesIO(), pd.DataFrame({"source": 0, "target": 0, "weight": np.zeros(n)})
    {
        "npy": lambda: np.save(stream, zeros.to_numpy()),
        "mat": lambda: scipy.io.savemat(stream, {"A": zeros.to_numpy()}, do_compression=True),
        "parquet": lambda: zeros.to_parquet(stream),
        "xlsx": lambda: zeros.to_excel(stream),
        "graphml": lambda: nx.write_graphml(nx.path_graph(n), stream),
        "gml": lambda: nx.write_gml(nx.path_graph(n), stream),
    }[suffix]()
    return stream.getvalue()


@pytest.mark.parametrize("suffix", ["npy", "mat", "parquet", "xlsx"])
def test_max_bytes_bounds_what_a_file_unpacks_to(tmp_path, suffix):
    content = saved(suffix, 1000)
    (path := tmp_path / "a").write_bytes(gzip.compress(content) if suffix == "npy" else content)
    assert path.stat().st_size < 22_000
    with pytest.raises(ValueError, match="max_bytes=22000"):
        sm.read(path, max_bytes=22_000)


@pytest.mark.parametrize("suffix", ["npy", "mat", "parquet", "xlsx", "graphml", "gml"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, suffix):
    content, path = saved(suffix, 3), tmp_path / f"a.{suffix}"
    for size in random.Random(0).sample(range(20, len(content) - 9), 2):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match=path.name):
            sm.read(path)
