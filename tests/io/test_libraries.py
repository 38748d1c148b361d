"""Files that networkx, NumPy, SciPy and pandas write, gene sets, and DataFrames of edges."""

import gzip
import io
import random
import sys

import networkx as nx
import numpy as np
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
    with pytest.warns(UserWarning, match="'year'"):
        W = through(path, numbered)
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
    assert sm.as_operator(pd.DataFrame({"u": [(0, 1)], "v": [(1, 1)]})).pattern.row_labels == ((0, 1), (1, 1))
    assert sm.as_operator(pd.DataFrame({"u": [2**60 + 1], "v": [2.0]})).pattern.row_labels == (2, 2**60 + 1)
    assert sm.as_operator(pd.DataFrame({"u": [0.5, 1], "v": [2.5, 3]})).theta.tolist() == [0.5, 2.5, 1, 3]
    unnamed = pd.DataFrame({"x": [0, 1, 2, 3], "y": [1, 2, 3, 0]})
    with pytest.warns(UserWarning, match="source and target"):
        assert sm.as_operator(unnamed).shape == (4, 2)
    assert sm.as_operator(unnamed.set_axis(["source", "target"], axis=1)).shape == (4, 4)
    with pytest.raises(ValueError, match="name those source, target and weight"):
        sm.as_operator(pd.DataFrame({"x": ["a", "b"], "how": "binds", "y": ["b", "c"]}))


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
    with pytest.warns(UserWarning, match="'lanes'"):
        assert sm.read(path).theta.tolist() == [2, 3]
    assert sm.read(path, weight="lanes", sources=[7, 1], targets=[5]).to_dense().tolist() == [[1, 4]]
    W = sm.read(path, weight=False, symmetric=False)
    assert (W.pattern.row_labels, W.theta.tolist()) == ((5, 1, 7), [1] * 4)
    path.write_text('Creator "x"\ngraph\n[\n node [ id 3 ]\n node [ id 1 ]\n edge [ source 1 target 3 ]\n]\n')
    assert sm.read(path).pattern.row_labels == (3, 1)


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
    np.save(path, np.arange(10).reshape(2, 5))
    with pytest.warns(UserWarning, match="format='npy'"):
        sm.read(path)
    assert sm.read(path, format="npy").theta.tolist() == list(range(1, 10))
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
