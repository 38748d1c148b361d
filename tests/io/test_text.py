"""Edge lists and adjacency tables, as people publish and save them."""

import bz2
import csv
import gzip
import io
import lzma
import unicodedata
import warnings

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import structmat as sm
from structmat.io import sheet

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

EDGES = "source,target,weight\nAnn,Bob,1.5\nBob,Zoë,2\nZoë,Ann,1250.25\nAnn,Zoë,-3\n"
BODY = EDGES.partition("\n")[2]
TABLE = ",Ann,Bob,Zoë\nAnn,0,0,1250.25\nBob,1.5,,0\nZoë,-3,2,0.0\n"
NAMES = ("Ann", "Bob", "Zoë")
DENSE = [[0, 0, 1250.25], [1.5, 0, 0], [-3, 2, 0]]


@pytest.fixture
def read(tmp_path):
    def run(content, **arguments):
        path = tmp_path / "graph.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return sm.read(path, **arguments)

    return run


def arrows(W):
    """{(source, target): weight}, from the dense matrix."""
    rows, cols, _, _ = W.pattern.terms
    dense, p = W.to_dense(), W.pattern
    return {(p.col_labels[c], p.row_labels[r]): dense[r, c].item() for r, c in zip(rows, cols, strict=True)}


def each_line(text, change):
    return "".join(change(line) + "\n" for line in text.splitlines())


def european(text):
    return text.replace(",", ";").replace(".", ",")


SAVED = {
    "as it is": lambda t: t,
    "crlf": lambda t: t.replace("\n", "\r\n"),
    "cr": lambda t: t.replace("\n", "\r"),
    "no final newline": str.rstrip,
    "blank lines": lambda t: "\n" + t.replace("\n", "\n  \n"),
    "rows of separators": lambda t: t + ",,\n,,\n",
    "trailing separator": lambda t: t.replace("\n", ",\n"),
    "tabs": lambda t: t.replace(",", "\t"),
    "bars": lambda t: t.replace(",", "|"),
    "semicolons": lambda t: t.replace(",", ";"),
    "decimal commas": european,
    "thousands points": lambda t: european(t).replace("1250", "1.250"),
    "thousands spaces": lambda t: european(t).replace("1250", "1\xa0250"),
    "thousands commas": lambda t: t.replace("1250.25", '"1,250.25"'),
    "typographic": lambda t: t.replace("-", "−").replace("1.5", "１．５"),
    "exponents": lambda t: t.replace("1250.25", "1.25025E+03"),
    "padding": lambda t: t.replace(",", "  , "),
    "quotes": lambda t: each_line(t, lambda line: '"' + line.replace(",", '","') + '"'),
    "padded quotes": lambda t: each_line(t, lambda line: '"' + line.replace(",", '" , "') + '" '),
    "comments": lambda t: "# Exported: today, at noon\n% more\n" + t + "# end\n",
    "title": lambda t: "Who calls whom,,\n,,\n" + t,
    "empty row and column": lambda t: ",,,\n" + each_line(t, lambda line: "," + line),
    "title with a comma": lambda t: "Calls,2021\n\n" + t,
    "excel hint": lambda t: "sep=;\n" + t.replace(",", ";"),
    "code fence": lambda t: f"```csv\n{t}```\n",
    "decomposed accent": lambda t: t.replace("Zoë", unicodedata.normalize("NFD", "Zoë"), 1),
    **{name: lambda t, name=name: t.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    **{module.__name__: lambda t, m=module: m.compress(t.encode()) for module in (gzip, bz2, lzma)},
}


@pytest.mark.parametrize("text", [EDGES, BODY, TABLE], ids=["edges", "no header", "table"])
@pytest.mark.parametrize("saved", SAVED)
def test_an_ordinary_variation_gives_the_same_matrix(read, text, saved):
    W = read(SAVED[saved](text))
    assert W.to_dense().tolist() == DENSE
    assert W.pattern.row_labels == W.pattern.col_labels == NAMES
    assert W.theta.tolist() == ([1250.25, 1.5, -3, 2] if text is TABLE else [1.5, 2, 1250.25, -3])
    assert W.dtype == torch.float64


@pytest.mark.parametrize(
    "text",
    [
        "1 2 0.5\n10  1\t3\n",
        "1 2\t0.5\n10 1\t3\n",
        "1 2 0,5\n10 1 3,0\n",
        "1;2;0,5\n10;1;3\n",
        "1,2,0.5 # first\n10,1,3\n",
        "1 2 0.5 # first\n10 1 3\n",
        "% asym weighted\n% 2 3 3\n1 2 .5 \n10 1 +3e0 \n",
        "#FromNodeId\tToNodeId\tWeight\n1\t2\t0.5\n10\t1\t3\n",
        "# weight target source\n0.5 2 1\n3 1 10\n",
        "Weight (km),Target,Source\n0.5,2,1\n3,1,10\n",
        "i,j,v\n1,2,0.5\n10,1,3\n",
        "source,target,0\n1,2,0.5\n10,1,3\n",
        ",from,to,0\n0,1,2,0.5\n1,10,1,3\n",
        "1 2 {'old': {'weight': 9}, 'weight': 0.5}\n10 1 {'weight': 3}\n",
        "row,col,value\n2,1,0.5\n1,10,3\n",
        "Source,Target,Id,Weight\n1,2,0,0.5\n10,1,1,3\n",
        "from,to,travel_time\n1,2,0.5\n10,1,3\n",
        ",bodyId_pre,bodyId_post,weight\n3,1,2,0.5\n7,10,1,3\n",
        "Unnamed: 0,pre_root_id,post_root_id,syn_count\n3,1,2,0.5\n7,10,1,3\n",
        ",user,item,stars\n3,1,2,0.5\n7,10,1,3\n",
        "#node1\tnode2\tcombined_score\n1\t2\t0.5\n10\t1\t3\n",
        "targetnode,sourcenode,km\n2,1,0.5\n1,10,3\n",
        "a,b,score,source\n1,2,0.5,lab\n10,1,3,paper\n",
        ",source,target,weight\n0,1,2,0.5\n1,10,1,3\n",
        '"from" "to" "weight"\n"1" 1 2 0.5\n"2" 10 1 3\n',
        ",a,b,weight\n0,1,2,0.5\n1,10,1,3\n",
        "Details,,Values\nsource,target,weight\n1,2,0.5\n10,1,3\n",
        "source,target,weight\n1,2,0.5\nsource,target,weight\n10,1,3\n",
        "source,from,to,km\nlab,1,2,0.5\npaper,10,1,3\n",
        "km,origin_airport_id,dest_airport_id\n0.5,1,2\n3,10,1\n",
        "km,from_id,to\n0.5,1,2\n3,10,1\n",
        "No.,a,b,km\n1,1,2,0.5\n2,10,1,3\n",
        "edge,a,b,km\n8,1,2,0.5\n9,10,1,3\n",
        "id,a,b,km\n1,1,2,0.5\n2,10,1,3\n",
        "Dest Zone,Origin Zone,km\n2,1,0.5\n1,10,3\n",
        "start_date,end_date,from_zone,to_zone,km\n2020-01-02,2020-01-03,1,2,0.5\n2020-01-02,2020-01-04,10,1,3\n",
        "from_id,to_id,from_name,to_name,km\n1,2,a,b,0.5\n10,1,c,a,3\n",
        "node1,node2,start,end,weight\n1,2,5,6,0.5\n10,1,7,8,3\n",
        "1 2 {'capacity': 0.5}\n10 1 {'capacity': 3}\n",
        "1 2 {'km': '0.5'}\n10 1 {'km': '3'}\n",
        "| from | to | w |\n|---|:--|---|\n| 1 | 2 | 0.5 |\n| 10 | 1 | 3 |\n",
        "from to km\n---- -- ---\n1    2  0.5\n10   1  3\n",
        "1,2,road,0.5\n10,1,rail,3\n",
        "1,2,0.5,2021-03-04\n10,1,3,2021-03-05\n",
        "1 2 {'weight': 0.5, 'kind': 'x'}\n10 1 {'weight': 3}\n",
    ],
)
def test_columns_are_found(read, text):
    W = read(text)
    assert arrows(W) == {(1, 2): 0.5, (10, 1): 3}
    assert W.pattern.row_labels == (1, 2, 10)


@pytest.mark.parametrize(
    "header",
    ["", "My graph,\nsource,target\n", "from,to\n", "gene1,gene2\n", "Regulator,Gene\n", "pre_id,post_id\n"],
)
def test_a_header_above_names_is_recognised(read, header):
    assert arrows(read(header + "b,a\na,c\n")) == {("b", "a"): 1, ("a", "c"): 1}


@pytest.mark.parametrize("text", ["node1,node2\nnode2,node3\n", "u,v\nv,w\n", "of,the\nfrom,to\nto,the\n"])
def test_nodes_may_have_the_names_of_columns(read, text):
    assert list(arrows(read(text))) == [tuple(line.split(",")) for line in text.split()]


def test_a_label_is_text(read):
    names = [
        "NA",
        "007",
        "7",
        "1e5",
        "TRUE",
        "null",
        "nan",
        "1.10",
        "'s-Hertogenbosch",
        "'90",
        "a#b",
        "Dr. X, Jr",
    ]
    W = read("source,target\n" + "".join(f'hub,"{name}"\n' for name in names))
    assert W.pattern.row_labels == ("hub", *names)
    assert read("=x '=x\n").pattern.row_labels == ("=x", "'=x")
    assert read("010 9\n9 10\n").pattern.row_labels == ("9", "010", "10")
    assert read("10.0 9.0\n9.0 2.0\n").pattern.row_labels == ("2.0", "9.0", "10.0")
    assert read(f"{2**70} -4\n").pattern.row_labels == ("-4", str(2**70))
    assert read(f"{2**53 + 1} {2**53}\n-4 0\n").pattern.row_labels == (-4, 0, 2**53, 2**53 + 1)
    assert arrows(read("from,to\n#a,#b\n#b,#c\n# a remark\n")) == {("#a", "#b"): 1, ("#b", "#c"): 1}


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "empty"),
        (",,\n,,\n", "empty"),
        ("# nothing\n", "only comments"),
        ("source,target\n", "no edges"),
        ("city,Oslo,Bergen,Voss\n", "may not be the edges' ends"),
        ("c a comment\np edge 3 2\ne 1 2\ne 2 3\n", "DIMACS"),
        ("2, 3, 2\n0 1 2 \n0 2 \n", "smtx"),
        ("*Vertices 2\n*Arcs\n1 2\n", "Pajek"),
        pytest.param("1,2\n" * 300 + "1\n", "Line 301 has 1 cells", id="short row far down"),
        pytest.param("1,2\n" * 300 + "1,2,,3\n", "Line 301 has 4 cells", id="long row far down"),
        pytest.param("1,2\n" * 300 + '1,"2\n3,4\n', "Line 301 has a quote", id="quote far down"),
        ("from,to\n,a\n,b\nc,a\n", "line 2 has no source"),
        ("a\nb\n", "source and a target"),
        ("source,target\n,a\n,b\n", "line 2 has no source"),
        ("Target,Type,Weight\na,Directed,2\n", "may not be the edges' ends"),
        ("target,weight\na,1\n", "source and a target"),
        ("1,2,3\n2,3,1e999\n", "line 2 is '1e999'"),
        ("a,b,1\nb,c,nan\n", "line 2 is 'nan'"),
        ("a,b,1\nb,c,1_0\n", "line 2 is '1_0'"),
        ("a;b;1.5\nb;c;2,5\n", "line 2.*decimal mark"),
        ("source,target,weight\na,b,1,5\nb,c,2,5\n", "Line 2 has 4 cells"),
        ('a,b\nb,"c\nc,d\n', "Line 2 has a quote"),
        ('a,b\nb,"c"d\n', "Line 2 has a quote"),
        ("(0, 1) (0, 2) {}\n", "hold spaces"),
        ('from,to,w\n"two\nlines",b,1\n\nb,c,x\n', "line 5 is 'x'"),
        ("a,b\nb,c\0\n" + "c,d\n" * 9, "Line 2 has a NUL"),
        (",a,b\na,0,1\na,1,0\n", "line 3 repeats the label 'a'"),
        (",a,b\na,0,1\nb,1\n", "Line 3 has 2 cells"),
        (",a,b\na,0,1\nb,x,0\n", "line 3, column 'a' is 'x'"),
        (",a,b\n0,5,6\n1,6,7\n2,7,5\n3,5,7\n", "format='edges'"),
        ("0 1 1\n1 0 0\n1 0 0\n", "format='table'"),
        ("<!DOCTYPE html>\n<p>a, b</p>", "web page"),
        ('{"nodes": [1, 2]}', "JSON"),
        (gzip.compress(EDGES.encode(), mtime=0)[:-9], "cut short"),
    ],
)
def test_a_broken_file_is_an_error_that_names_it(read, text, message):
    with pytest.raises(ValueError, match=f"graph.csv: .*{message}"):
        read(text)


@pytest.mark.parametrize(
    "text, message, dense",
    [
        (
            "gene,s1,s2,Note\nx,1,2.5,fine\ny,0,4,\nz,1,0,fine\n",
            "'Note' holds text",
            [[1, 2.5], [0, 4], [1, 0]],
        ),
        ("My,graph\nsource,target\nb,a\n", "Line 1.*skipped as a title", [[0, 0], [1, 0]]),
        (",b,c\na,1,0\nb,0,2\n", "share only some labels", [[1, 0], [0, 2]]),
        (
            ",a,b,New York\na,1,0,0\nb,0,2,0\nNew York City,0,0,3\n",
            "'New York' was taken",
            np.diag([1, 2, 3]).tolist(),
        ),
        (",a,b,Total\na,1,2,3\nb,0,4,4\nTotal,1,6,7\n", "totals", [[1, 2], [0, 4]]),
        (",a,b,Note\na,1,2,fine\nb,0,4,checked\n", "'Note' holds text", [[1, 2], [0, 4]]),
        ('"East.Asia" "X1"\n"East Asia" 1 2\n"1" 0 4\n', "'East.Asia' was taken", [[1, 2], [0, 4]]),
        ("a,b,1\nb,a,5\na,b,2\na,b,4\n", "2 repeated entries were summed.*line 3", [[0, 5], [7, 0]]),
        ("1 2\n\n1 2\n", "1 repeated entries were merged.*line 3", [[0, 0], [1, 0]]),
        ("1 2\n3 x\n", "'x' is no integer", [[0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0], [0, 0, 1, 0]]),
        ("Ann,ANN\n", "two nodes", [[0, 0], [1, 0]]),
    ],
)
def test_what_is_certain_is_reported(read, text, message, dense):
    with pytest.warns(UserWarning, match=message) as caught:
        assert read(text).to_dense().tolist() == dense
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "column, row",
    [("Austria", "Australia"), ("Dominican", "Dominica"), ("1.5", "15"), ("T 1", "T 1 2"), ("CD4+", "CD4-")],
)
def test_labels_that_only_look_alike_are_two_nodes(read, column, row):
    with pytest.warns(UserWarning, match="share only some labels"):
        W = read(f",a,b,{column}\na,1,0,0\nb,0,2,0\n{row},0,0,3\n")
    assert (W.pattern.row_labels, W.pattern.col_labels) == (("a", "b", row), ("a", "b", column))


def test_a_table_may_have_a_node_without_a_name(read):
    assert arrows(read(",,a,b\n,0,1,0\na,2,0,0\nb,0,3,0\n")) == {("a", ""): 1, ("", "a"): 2, ("a", "b"): 3}


def test_gephi_says_which_way_edges_go(read):
    text = "Source,Target,Type,Id,Label\nx,y,{0},0,\ny,z,{0},1,\n"
    assert read(text.format("Undirected")).pattern == sm.graph([("x", "y"), ("y", "z")], symmetric=True)
    assert list(arrows(read(text.format("Directed")))) == [("x", "y"), ("y", "z")]


@pytest.mark.parametrize("sep", [",", ";", "\t", " "])
@pytest.mark.parametrize(
    "note", ["a, b;\nc\td", "\n" * 9, 'say "x"\n# y\n% z', "sep=|\n```\n", "x" * 200_000], ids=len
)
def test_quotes_come_before_lines_comments_and_separators(read, sep, note):
    cell = '"' + note.replace('"', '""') + '"'
    text = '# 5" disks\nfrom to w note\nx y 2 {0}\ny {0} 3 ok\n'.replace(" ", sep).format(cell)
    if note.strip():
        assert arrows(read(text)) == {("x", "y"): 2, ("y", note.strip()): 3}
    line = text.count("\n") + 1
    with pytest.raises(ValueError, match=f"Line {line} has 1 cells"):
        read(text + "z\n")
    assert arrows(read(text, skip_rows=[4 + note.count("\n")])) == {("x", "y"): 2}


@given(st.lists(st.text('a,; \t\n"#', max_size=6), min_size=1, max_size=4), st.sampled_from(",;\t "))
def test_cells_are_those_that_the_csv_module_wrote(read, notes, sep):
    rows = [[note, f"x{note}y", "hub", i + 1] for i, note in enumerate(dict.fromkeys(notes))]
    text = io.StringIO()
    csv.writer(text, delimiter=sep, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [["note", "from", "to", "w"], *rows]
    )
    assert arrows(read(text.getvalue())) == {(u, v): w for _, u, v, w in rows}


@pytest.mark.parametrize(
    "text",
    [
        "from,to\n" + "1,2\n" * 3000 + "2,1" + "," * 3000 + "\n",
        "from,to\n2,1" + ',""' * 3000 + "\n" + "1,2\n" * 3000,
        "from,to,"
        + ",".join(f"n{i}" for i in range(3000))
        + "\n1,2"
        + ",x" * 3000
        + "\n" * 3000
        + "2,1"
        + ",x" * 3000,
    ],
    ids=["wide last row", "wide first row", "blank lines in a wide file"],
)
def test_odd_rows_do_not_fill_a_rectangle(read, monkeypatch, text):
    sizes, read_csv = [], pd.read_csv
    monkeypatch.setattr(pd, "read_csv", lambda *a, **k: (sizes.append((f := read_csv(*a, **k)).size), f)[1])
    with warnings.catch_warnings(action="ignore"):  # of the repeats
        assert set(arrows(read(text))) == {(1, 2), (2, 1)}
    assert 0 < sum(sizes) < 2 * len(text)


def test_symmetric(read):
    W = read("b,a,2\na,a,5\nc,a,0\na,b,2\n", symmetric=True)
    assert W.theta.tolist() == [2, 5, 0]
    assert W.pattern.index_map().tolist() == [[-1, 0, -1], [0, 1, 2], [-1, 2, -1]]
    assert read(",a,b\na,1,\nb,2,3\n", symmetric=True).to_dense().tolist() == [[1, 2], [2, 3]]
    with pytest.raises(ValueError, match="line 1 gives 2.0 and line 3 gives 3.0"):
        read("a,b,2\nb,c,1\nb,a,3\n", symmetric=True)


@pytest.mark.parametrize("text", ["5 7 2\n6 5 3\n9 7 4\n5 5 0\n", ",5,6,9\n5,0,3,0\n7,2,0,4\n"])
def test_given_names_fix_the_order(read, text):
    W = read(text, bipartite=True)
    assert (W.pattern.row_labels, W.pattern.col_labels) == ((5, 7), (5, 6, 9))
    assert W.to_dense().tolist() == [[0, 3, 0], [2, 0, 4]]
    W = read(text, sources=["6", "8", "5"], targets=np.array([7, 5]), unknown="drop")
    assert W.to_dense().tolist() == [[0, 0, 2], [3, 0, 0]]
    assert W.pattern.col_labels == ("6", "8", "5")
    assert read(text, nodes=[7, 5], unknown="drop").to_dense().tolist() == [[0, 2], [0, 0]]
    with pytest.raises(ValueError, match="node 9 at line [13] is not in nodes.*unknown='drop'"):
        read(text, nodes=[5, 6, 7])


def test_tables(read):
    assert read("to/from,b,a\na,1,2\nb,3,0\n").to_dense().tolist() == [[2, 1], [0, 3]]
    assert read("b,a,\n1,2,a\n3,0,b\n").to_dense().tolist() == [[2, 1], [0, 3]]
    assert read("id,2,1\n2,0,5\n1,6,0\n").pattern.row_labels == (2, 1)
    assert read("0 1 2\n3 0 0\n", format="table").to_dense().tolist() == [[0, 1, 2], [3, 0, 0]]
    W = read("gene,s1,s2,s3\nx,1,0,2\ny,0,3,0\n")
    assert arrows(W) == {("s1", "x"): 1, ("s3", "x"): 2, ("s2", "y"): 3}
    assert read(",b,c\na,1,0\nb,0,2\n", bipartite=False).to_dense().tolist() == [
        [0, 1, 0],
        [0, 0, 2],
        [0, 0, 0],
    ]


@pytest.mark.parametrize("writer", [nx.write_edgelist, nx.write_weighted_edgelist])
def test_files_that_networkx_writes(tmp_path, writer):
    graph = nx.karate_club_graph()
    writer(graph, tmp_path / "karate.txt")
    W = sm.read(tmp_path / "karate.txt", symmetric=True, dtype=torch.float32)
    assert (W.dtype, W.pattern.n_params) == (torch.float32, 78)
    assert np.array_equal(W.to_dense(), nx.to_numpy_array(graph))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"sep": "::"}, "one character"),
        ({"encoding": "klingon"}, "text encoding"),
        ({"format": "xls"}, "format must be"),
        ({"dtype": torch.int64}, "dtype must be"),
        ({"source": ["Ann"]}, "sources="),
        ({"source": "sender"}, "must pick one column"),
        ({"source": 0, "target": 0}, "different columns"),
        ({"sources": ["Ann"], "symmetric": True}, "bipartite"),
        ({"missing": [0]}, "strings"),
        ({"max_bytes": 10}, "max_bytes=10"),
    ],
)
def test_bad_arguments(read, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read(EDGES, **arguments)


@given(
    st.dictionaries(
        st.tuples(st.integers(-3, 10**6), st.integers(0, 5)),
        st.floats(allow_nan=False, allow_infinity=False),
        min_size=1,
    ),
    st.sampled_from([" ", "\t", ",", " , "]),
    st.sampled_from(["{}", '"{}"']),
)
def test_numbered_edges_are_read_exactly_with_and_without_quotes(read, edges, sep, cell):
    rows = [("source", "target", "weight"), *((u, v, w) for (u, v), w in edges.items())]
    W = read("".join(sep.join(map(cell.format, row)) + "\n" for row in rows))
    assert arrows(W) == edges
    assert W.theta.tolist() == list(edges.values())
    assert list(W.pattern.row_labels) == sorted({node for edge in edges for node in edge})


_TEXT = (
    st.text(max_size=6)
    | st.text("=+-@'~\"#%,;| \t\n01a.`{}", max_size=5)
    | st.sampled_from(["Total", "source"])
)
_LABELS = st.one_of(
    st.lists(kind, min_size=1, max_size=4, unique=True)
    for kind in (
        _TEXT,
        st.integers(),
        st.integers(-9, 9).map(str),
        st.sampled_from(["1", "2", "2.0", "NA"]),
        _TEXT | st.integers() | st.tuples(st.integers(), _TEXT),
    )
)


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=150)
@given(_LABELS, st.none() | _LABELS, st.integers(0, 99), st.sampled_from([".csv", ".tsv"]), st.booleans())
def test_a_written_file_reads_back_and_holds_no_formula(tmp_path, rows, cols, seed, suffix, as_table):
    rng = np.random.default_rng(seed)
    shape = len(rows), len(cols or rows)
    dense = rng.normal(size=shape) * (rng.random(shape) < 0.6)
    W = sm.Operator(sm.from_mask(dense).with_labels(rows, cols), torch.tensor(dense[dense != 0]))
    path = tmp_path / f"graph{suffix}"
    sm.write(path, W, format="table" if as_table else None)
    back = sm.read(path, bipartite=True if as_table and cols else None)
    assert (back.pattern.row_labels, back.pattern.col_labels) == (tuple(rows), tuple(cols or rows))
    assert np.array_equal(back.to_dense(), dense)
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.reader(file, delimiter="," if suffix == ".csv" else "\t"):
            for cell in row:
                assert not cell.lstrip().startswith(("=", "+", "@"))
                assert not cell.startswith("-") or float(cell) < 0


def test_a_written_edge_list_is_plain(tmp_path):
    W = sm.Operator(sm.graph([("a", "=1+1"), ("=1+1", "b c")]), torch.tensor([0.0, -2.5]))
    sm.write(tmp_path / "a.csv.gz", W)
    text = gzip.decompress((tmp_path / "a.csv.gz").read_bytes()).decode()
    assert text == "source,target,weight\na,'=1+1,0.0\n'=1+1,\"b c\",-2.5\n"
    assert arrows(sm.read(tmp_path / "a.csv.gz")) == {("a", "=1+1"): 0, ("=1+1", "b c"): -2.5}


@pytest.mark.parametrize("odd", ["007", "+7", "777.0", "1e3", "True", str(10**18), str(2**64)])
def test_an_odd_spelling_far_down_among_integers_stays_text(read, odd):
    with warnings.catch_warnings(action="ignore"):
        W = read("".join(f"{i},{i + 1}\n" for i in range(300)) + f"0,{odd}\n")
    assert set(W.pattern.row_labels) == {*map(str, range(301)), odd}


@pytest.mark.parametrize("late", ["7;x;1", "007;7;2,5", '"two\nlines";7;3', "7;1;1.000,5;;", "\n\n7;1;2"])
def test_pieces_of_a_long_file_agree(read, monkeypatch, late):
    text = "".join(f"{i};{i + 1};{i},5\n" for i in range(220)) + f"{late}\n9;1;4\n"
    with warnings.catch_warnings(action="ignore"):
        whole = read(text)
        for size in (len(text) - len(late) - 9, 300):
            monkeypatch.setattr(sheet, "_PIECE", size)
            assert list(arrows(read(text)).items()) == list(arrows(whole).items())
    assert whole.theta[:2].tolist() == [0.5, 1.5] and len(whole.theta) == 222
    with pytest.raises(ValueError, match=f"line {text.count(chr(10)) + 1} is 'x'"):
        read(text + "1;5;x\n")


@pytest.mark.parametrize("names", ["éèà", "+-*", ["+47", "+48", "+49"], ["Đặng Hữu", "Thọ", "Ánh"], "αβγ"])
def test_utf8_is_utf8_however_odd_its_labels(read, names):
    a, b, c = names
    assert read(f"{a},{b}\n{b},{c}\n{c},{a}\n").pattern.row_labels == (a, b, c)


@pytest.mark.parametrize("ids", [(99999, "1e+05", 100001), ("9.9999e+04", "1.00000e+05", "100001.0")])
def test_whole_numbers_match_given_nodes_in_any_spelling(read, ids):
    W = read("from,to\n{0},{1}\n{1},{2}\n".format(*ids), nodes=[100001, 100000, 99999])
    assert W.to_dense().tolist() == [[0, 1, 0], [0, 0, 1], [0, 0, 0]]


def test_konect_says_what_its_columns_mean(read):
    assert read("% bip unweighted\n% 3 3 2\n1 1\n2 2\n3 1\n").to_dense().tolist() == [[1, 0, 1], [0, 1, 0]]
    W = read("% sym posweighted\n1 2 4 1200000000\n3 2 5 1200000007\n")
    assert (W.theta.tolist(), W.to_dense().tolist()) == ([4, 5], [[0, 4, 0], [4, 0, 5], [0, 5, 0]])
    with pytest.warns(UserWarning, match="summed"):
        assert read("% sym positive\n1 2 3\n2 1 4\n").to_dense().tolist() == [[0, 7], [7, 0]]
    assert arrows(read("% sym unweighted\n1 2\n", symmetric=False)) == {(1, 2): 1}


def test_a_header_may_start_with_a_hash(read):
    biogrid = "#Interaction ID\tGene A\tGene B\tSymbol A\tSymbol B\n7\t10\t11\tx\ty\n9\t11\t12\ty\tz\n"
    assert list(arrows(read(biogrid, weight=False))) == [(10, 11), (11, 12)]
    assert list(arrows(read(biogrid, source="Symbol A", target="Symbol B", weight=False))) == [
        ("x", "y"),
        ("y", "z"),
    ]
    string = "#node1\tnode2\thomology\tcombined_score\nA\tB\t0\t0.9\nB\tC\t0.2\t0.7\n"
    for header in (None, True):
        assert arrows(read(string, header=header, weight="combined_score")) == {
            ("A", "B"): 0.9,
            ("B", "C"): 0.7,
        }
    assert arrows(read("#OTU ID\ts1\ts2\ts3\no1\t0\t2\t0\no2\t1\t0\t0\n")) == {
        ("s2", "o1"): 2,
        ("s1", "o2"): 1,
    }


@pytest.mark.parametrize("length", [8, 200])
def test_a_long_label_far_down_is_whole(read, length):
    names = [f"n{i}" for i in range(300)] + ["x" * (length - 1) + end for end in "ab"] + ["é" * length]
    W = read("".join(f"{name},n0,1\n" for name in names))
    assert W.pattern.row_labels == tuple(names)


@pytest.mark.parametrize("zero", ["-0", "-00", "+0", "00"])
@pytest.mark.parametrize("line", ["{},{},{}\n", '"{}";"{}";{}\n', "{} {} {}\n"])
def test_each_spelling_of_zero_is_its_own_node(read, zero, line):
    W = read(line.format("0", "1", "-0.5") + line.format("1", zero, "4"))
    assert arrows(W) == {("0", "1"): -0.5, ("1", zero): 4}


@pytest.mark.filterwarnings("ignore:All labels are read as text")
@pytest.mark.parametrize("odd", ["NA", "2.0", "-"])
def test_an_edge_list_that_was_written_without_declaring_its_nodes_opens(read, odd):
    rows = ["source,target,weight\n", "1,2,1.0\n", f"2,{odd},1e-05\n", f"{odd},1,2.5\n"]
    assert arrows(read("".join(rows))) == {("1", "2"): 1, ("2", odd): 1e-5, (odd, "1"): 2.5}
    for old, new in (
        ("1.0", "1"),
        ("2.5", "2.50"),
        ("source", '"source"'),
        (",", ";"),
        ("2.5", "2.5\n1,1,4.0"),
    ):
        with pytest.raises(ValueError, match="nodes="):
            read("".join(rows).replace(old, new))


def test_a_column_of_ids_that_pandas_made_floats_is_refused(read):
    with pytest.raises(ValueError, match="'2.0' and '2'"):
        read("source,target,weight\n1,2.0,0.5\n2,3.0,1.5\n")


def test_a_written_edge_list_keeps_the_order_of_labels_that_are_spelt_two_ways(read):
    assert read("source,target,weight\n2.0,2.0,1.0\n2.0,1,0.5\n").pattern.row_labels == ("2.0", "1")


def test_rising_ids_before_sorted_edges_are_no_sources(read):
    edges = [(i // 4, 1000 + 37 * i) for i in range(12)]
    text = "".join(f"{500 + 2 * n} {u} {v}\n" for n, (u, v) in enumerate(edges))
    with pytest.raises(ValueError, match="source= and target="):
        read(text)
    assert list(arrows(read(text, source=1, target=2, weight=False))) == edges


@pytest.mark.parametrize("n_nodes", [5, 40, 1000])
def test_shuffled_ids_within_the_range_of_the_nodes_are_no_sources(read, n_nodes):
    rng = np.random.default_rng(0)
    ids, (u, v) = rng.permutation(max(n_nodes, 40))[:40], rng.integers(0, n_nodes, (2, 40))
    for sources in u, np.sort(u):
        with pytest.raises(ValueError, match="source= and target="):
            read("".join(map("{} {} {}\n".format, ids, sources, v)))
    path = "".join(f"{i} {i + 1} {1 + i % 4}\n" for i in range(40))
    assert arrows(read(path)) == {(i, i + 1): 1 + i % 4 for i in range(40)}


@pytest.mark.parametrize("numbers", [(1, 2, 3), (4, 7, 9)])
def test_row_numbers_that_r_writes_without_quotes(read, numbers):
    W = read("from\tto\tweight\n{}\ta\tb\t0.5\n{}\tb\tc\t3\n{}\tc\ta\t2\n".format(*numbers))
    assert arrows(W) == {("a", "b"): 0.5, ("b", "c"): 3, ("c", "a"): 2}


@pytest.mark.parametrize(
    "cols", [("source", "target", "weight"), ("gene1", "gene2", "x"), ("a", "b", "Total")]
)
def test_a_written_table_may_have_any_labels(tmp_path, cols):
    dense = torch.tensor([[0.5, 1.25, 1.75], [0, 2.5, 2.5]])
    W = sm.Operator(sm.from_mask(dense).with_labels(["from", "to"], cols), dense[dense != 0])
    sm.write(tmp_path / "a.csv", W, format="table")
    assert arrows(sm.read(tmp_path / "a.csv")) == arrows(W)


def test_a_total_that_is_listed_is_a_node(read):
    assert read(",a,Total\nx,1,1\ny,2,2\n", sources=["Total", "a"]).to_dense().tolist() == [[1, 1], [2, 2]]
