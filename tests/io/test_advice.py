"""A file that could mean two things is refused, and the message's advice gives the right matrix."""

import re

import numpy as np
import pandas as pd
import pytest

import structmat as sm

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ENDS = {"source": 0, "target": 1}
TIMES = "1 2 1100000961\n2 3 1100005839\n"
JOBS = "person,company,start,end\nann,acme,2001,2005\nbob,acme,2003,2010\n"
INDEXED = ",x,y\n0,5,6\n1,6,7\n2,7,5\n3,5,7\n"

# The file; the arguments first tried; what the message says; and for each piece of advice, the edges that result.
REFUSED = [
    ("a;b;1,250\n", {}, "could be 1250 or 1.25", [({"decimal": ","}, "a b 1.25"), ({"decimal": "."}, "a b 1250")]),
    ("a;b;1.250\n", {}, "line 1 could be", [({"decimal": ","}, "a b 1250")]),
    ("a,b,1\nb,c,NA\n", {}, "line 2 is 'NA'", [({"missing": ["NA"]}, "a b"), ({"weight": False}, "a b, b c")]),
    ("a,b,1\nb,c,\nc,a,2\n", {}, "line 2 is ''", [({"missing": [""]}, "a b, c a 2")]),
    ("a,b,n/a\nb,c,1\n", {}, "line 1 is 'n/a'", [({"weight": False}, "a b, b c")]),
    ("1 2 5 1999\n", {}, "columns [2, 3]", [({"weight": 2}, "1 2 5"), ({"weight": False}, "1 2")]),
    ("a,b,x,y\nc,d,1,2\n", {}, "['x', 'y']", [({"weight": "Y"}, "c d 2")]),
    ("a,b,c,d\n0,4,0,1\n0,0,7,0\n", {}, "['c', 'd']", [({"format": "table"}, "b 0 4, d 0, c 1 7")]),
    ("1 2\n2 3 4\n3 1\n", {}, "Line 2 has 3 cells", [({"skip_rows": [2]}, "1 2, 3 1")]),
    ("1 2\n2 3 1\n3 2\n", {"symmetric": False}, "Line 2", [({"format": "adjlist"}, "1 2, 2 3, 2 1, 3 2")]),
    ("a/b\nb c/a\nc/a\n", {}, "Line 3 has 1 cells", [({"sep": "/"}, "a b, b_c a, c a")]),
    ("3 2\n1 2 5\n2 3 6\n", {}, "Line 1 has 2 cells", [({"skip_rows": [1]}, "1 2 5, 2 3 6")]),
    ("from,to\na,\nb,c\n", {}, "line 2 has no target", [({"skip_rows": [2]}, "b c")]),
    ("a:b\nb:c\n", {}, "source and a target", [({"sep": ":"}, "a b, b c")]),
    ("a|x,b|y\n", {}, "Both", [({"sep": ","}, "a|x b|y")]),
    ("a,b\n#b,a\n", {}, "Line 2 could be a comment", [({"comment": "#"}, "a b"), ({"comment": ""}, "a b, #b a")]),
    ("#a #b\n", {}, "only comments", [({"comment": ""}, "#a #b")]),
    ("a pp b\nb pp c\n", {}, "may not be the edges' ends", [({"source": 0, "target": 2}, "a b, b c")]),
    ("km,j,i\n1.5,2,1\n3,1,2\n", {}, "'1.5'", [({"source": "i", "target": "j"}, "1 2 1.5, 2 1 3")]),
    (JOBS, {"weight": False}, "['person', 'company']", [(ENDS, "ann acme, bob acme")]),
    ("x,y,z\na,b,c\nb,a,d\n", {"source": "w"}, "one column", [({"header": True, "source": "y"}, "b a, a b")]),
    ("user,film,stars\nx,7,5\n", {}, "edges or a table",
     [({"format": "edges"}, "x 7 5"), ({"format": "table"}, "film x 7, stars x 5")]),
    (INDEXED, {}, "edges or a table", [({"format": "edges"}, "5 6, 6 7, 7 5, 5 7")]),
    ("0 1 1\n1 0 0\n0 0 0\n", {}, "or a matrix", [({"format": "table"}, "1 0, 2 0, 0 1")]),
    ("id,a,b\n0,1,0\n0,0,2\n", {"format": "table"}, "repeats the label", [({"index": False}, "a 0, b 1 2")]),
    ("a,b,binds\n", ENDS, "is a header", [({"header": False}, "a b")]),
    ("Wer,Wen\na,b\nb,c\nc,a\n", {}, "Line 1",
     [({"header": True}, "a b, b c, c a"), ({"header": False}, "Wer Wen, a b, b c, c a")]),
    ("from,to\n", {}, "no edges", [({"nodes": ["a"]}, "")]),
    ("a,b\nb,c\n", {"nodes": ["a", "b"]}, "'c' at line 2", [({"unknown": "drop"}, "a b")]),
    ("a,b,1\nb,a,2\n", {"symmetric": True}, "line 2 gives 2", [({"symmetric": False}, "a b, b a 2")]),
    ("3 2\n2 1\n3 1\n", {"format": "mtx"}, "%%MatrixMarket", [({"format": "edges", "skip_rows": 1}, "2 1, 3 1")]),
    ("a,b\n", {"max_bytes": 3}, "limit", [({"max_bytes": 4}, "a b")]),
    ("Гена,Вера\n".encode("cp1251"), {}, "not UTF-8", [({"encoding": "cp1251"}, "Гена Вера")]),
    ("from,to\nPozna\xf1,Oslo\n".encode("latin-1"), {}, "'cp1252'", [({"encoding": "cp1250"}, "Poznań Oslo")]),
    # Which columns are the ends
    ("day,who,what,kg\nMon,a,x,2\nTue,b,x,3\n", {}, "['what']", [({"source": 1, "target": 2}, "a x 2, b x 3")]),
    ("a,b,c\nb,c,a\nc,a,b\n", {}, "[2] could be", [({"source": 1, "target": 2}, "b c, c a, a b")]),
    ("pipe,x,y\n1,7,8\n2,8,9\n3,9,7\n4,7,9\n", {}, "['y']",
     [({"source": "x", "target": "y", "weight": False}, "7 8, 8 9, 9 7, 7 9")]),
    ("Ticket ID,a,b\n51,1,2\n57,3,4\n58,5,6\n60,7,8\n", {}, "['b']",
     [({"source": "a", "target": "b", "weight": False}, "1 2, 3 4, 5 6, 7 8")]),
    ("year,a,b\n2001,4,8\n2002,5,9\n2002,6,7\n2003,6,8\n", {}, "['b']",
     [({"source": "a", "target": "b", "weight": False}, "4 8, 5 9, 6 7, 6 8")]),
    ("host,guest,start,end\nx,y,09:00,10:30\n", {}, "['host', 'guest']", [(ENDS, "x y")]),
    ("0.5 1.5\n2.5 0.5\n", {}, "'0.5'",
     [(ENDS, "0.5 1.5, 2.5 0.5"), ({"format": "table"}, "0 0 .5, 1 0 1.5, 0 1 2.5, 1 1 .5")]),
    ("101 70 95\n102 31 42\n105 98 80\n107 55 28\n", {}, "[2] could be",
     [({"source": 1, "target": 2, "weight": False}, "70 95, 31 42, 98 80, 55 28")]),
    ("2 0 1\n0 1 3\n3 3 2\n1 1 0\n", {}, "[2] could be",
     [({"source": 1, "target": 2, "weight": False}, "0 1, 1 3, 3 2, 1 0"), (ENDS, "2 0 1, 0 1 3, 3 3 2, 1 1 0")]),
    ("9041 31 2\n127 58 2\n5530 44 1\n78 31 1\n", {}, "never repeats",
     [({"source": 1, "target": 2, "weight": False}, "31 2, 58 2, 44 1, 31 1"),
      (ENDS, "9041 31 2, 127 58 2, 5530 44 1, 78 31 1")]),
    ("e9 31 2\ne1 58 2\ne5 44 1\n", {}, "never repeats", [({"source": 1, "target": 2}, "31 2, 58 2, 44 1")]),
    ("904 31 x\n127 58 x\n553 44 y\n", {}, "never repeats",
     [({"source": 1, "target": 2, "weight": False}, "31 x, 58 x, 44 y")]),
    # A header with one cell fewer than the rows
    ("from,to,weight\n1,2,1,000\n", {}, "Line 2 has 4 cells", [({"index": True}, "2 1 0")]),
    ("from,to,km\n1,2,1,500\n2,3,2,250\n3,1,1,200\n", {}, "Line 2 has 4 cells",
     [({"index": True}, "2 1 500, 3 2 250, 1 1 200")]),
    ("from\tto\n4\t2\t5\n3\t1\t6\n", {}, "Line 2 has 3 cells", [({"index": True}, "2 5, 1 6")]),
    ("gene,s1\nx,0,5\ny,1,5\n", {}, "Line 2 has 3 cells", [({"index": True}, "s1 x 5, gene y, s1 y 5")]),
    ("buyer seller\nann bob 7\ncy bob 6\n", {}, "Line 1 has 2 cells", [({"skip_rows": [1]}, "ann bob 7, cy bob 6")]),
    # Which is the weight
    ("Nr,from,to\n1,a,b\n2,b,c\n", {}, "ids", [({"weight": False}, "a b, b c")]),
    ("row,from,to\n4,a,b\n7,b,c\n", {}, "ids", [({"weight": False}, "a b, b c")]),
    (",Unnamed: 0,source,target\n0,4,x,y\n1,7,y,z\n", {}, "ids", [({"weight": False}, "x y, y z")]),
    ("from,to,month\na,b,3\n", {}, "times", [({"weight": False}, "a b")]),
    ("source,target,key\na,b,0\nb,c,0\n", {}, "ids", [({"weight": False}, "a b, b c")]),
    ("from,to,zip\na,b,02134\nb,c,10001\n", {}, "ids", [({"weight": False}, "a b, b c")]),
    ("a,b,20200101\nb,c,20201231\n", {}, "times", [({"weight": False}, "a b, b c")]),
    ("Id,a,b,year,km\n0,1,2,1999,0.5\n1,2,7,2001,3\n", {}, "['year', 'km']", [({"weight": "km"}, "1 2 .5, 2 7 3")]),
    ("from,to,time\na,b,7\n", {}, "or times", [({"weight": "time"}, "a b 7"), ({"weight": False}, "a b")]),
    ("from,to,start_time\na,b,830\n", {}, "or times", [({"weight": False}, "a b")]),
    ("from,to,OSMID\na,b,830\n", {}, "ids", [({"weight": False}, "a b")]),
    ("from,to,type\na,b,4\n", {}, "kinds", [({"weight": False}, "a b")]),
    (TIMES, {}, "times", [({"weight": False}, "1 2, 2 3"), ({"weight": 2}, "1 2 1100000961, 2 3 1100005839")]),
    ("a b {'km': 4, 'lanes': 2}\n", {}, "['km', 'lanes']", [({"weight": "km"}, "a b 4"), ({"weight": False}, "a b")]),
    # The first row
    ("drug,disease,0\na,x,3\nb,x,0\n", {}, "is a header", [({"header": True}, "a x 3, b x 0")]),
    ("buyer,seller,2020\n1,2,3\n2,5,4\n", {}, "is a header", [({"header": True}, "1 2 3, 2 5 4")]),
    ("3 2\n2 1\n3 1\n", {}, "numbers of nodes", [({"skip_rows": 1}, "2 1, 3 1"), ({"header": False}, "3 2, 2 1, 3 1")]),
    ("3 3 2\n2 1 5\n3 1 6\n", {"format": "edges"}, "numbers of nodes", [({"skip_rows": 1}, "2 1 5, 3 1 6")]),
    ("3 2\n0 1\n1 0\n1 2\n2 1\n", {}, "numbers of nodes", [({"skip_rows": 1}, "0 1, 1 0, 1 2, 2 1")]),
    ("2 2\na b\nb a\nb b\n", {}, "numbers of nodes", [({"skip_rows": 1}, "a b, b a, b b")]),
    ("3 4\n0 1\n1 2\n", {}, "numbers of nodes", [({"skip_rows": 1}, "0 1, 1 2"), ({"header": False}, "3 4, 0 1, 1 2")]),
    ("3 2 1\n1 2 5\n2 3 6\n", {"format": "edges"}, "numbers of nodes", [({"skip_rows": 1}, "1 2 5, 2 3 6")]),
    ("3 2\n0 1 2\n1 0\n2 0\n", {"format": "adjlist", "symmetric": False}, "count the nodes",
     [({"skip_rows": 1}, "0 1, 0 2, 1 0, 2 0"), ({"skip_rows": 0}, "3 2, 0 1, 0 2, 1 0, 2 0")]),
    ("2\n0 1\n1 0\n", {"format": "adjlist"}, "count the nodes", [({"skip_rows": 1}, "0 1, 1 0")]),
    ("0,1\na,b\n", {}, "is a header", [({"header": True}, "a b"), ({"header": False}, "0 1, a b")]),
    ("0,1,2\n4,5,0.5\n", {}, "is a header", [({"header": True}, "4 5 .5")]),
    ("Wer,Wen\na,b\n", {}, "is a header", [({"header": True}, "a b")]),
    ("#x,y\na,b\nb,a\n", {}, "could be a comment",
     [({"comment": "", "header": False}, "#x y, a b, b a"), ({"comment": "#"}, "a b, b a")]),
    ("#x a\n#y b\na b\n", {}, "could be a comment", [({"comment": ""}, "#x a, #y b, a b")]),
    ("from,to\na,b\nTotal,\n", {}, "line 3 has no target", [({"skip_rows": [3]}, "a b")]),
    ('"Roads" of Oslo\nfrom,to\na,b\n', {}, "Line 1 has a quote", [({"skip_rows": [1]}, "a b")]),
    # Edges or a matrix
    ("1 0\n0 1\n0 0\n0 1\n", {}, "or a matrix", [({"format": "table"}, "0 0, 1 1, 1 3")]),
    ("0,2,0\n2,0,1\n0,1,0\n", {}, "or a matrix",
     [({"format": "table"}, "1 0 2, 0 1 2, 2 1, 1 2"), ({"format": "edges"}, "0 2 0, 2 0, 0 1 0")]),
    (",x,y\n3,5,6\n8,6,7\n", {}, "edges or a table",
     [({"format": "edges"}, "5 6, 6 7"), ({"format": "table"}, "x 3 5, y 3 6, x 8 6, y 8 7")]),
    ("a,b\n0,4\n2,0\n", {"format": "table"}, "labels or values",
     [({"index": False}, "b a 4, a b 2"), ({"index": True}, "b 0 4")]),
    ("0,1\n0,4\n2,0\n", {"format": "table"}, "number the columns",
     [({"header": True}, "1 0 4, 0 1 2"), ({"header": False}, "1 0, 1 1 4, 0 2 2")]),
    (",source,target\n0,1.0,2.0\n1,2.0,3.0\n", {}, "edges or a table",
     [({"format": "edges"}, "1.0 2.0, 2.0 3.0"),
      ({"format": "table"}, "source 0, target 0 2, source 1 2, target 1 3")]),
    # Labels
    ("from,to\n1,2\n2,#REF!\n", {}, "'#REF!' among integers", [({"missing": ["#REF!"]}, "1 2")]),
    ("La Paz,Lima\nLima,La Paz\n", {"format": "adjlist"}, "piece of a label",
     [({"sep": ","}, "La_Paz Lima, Lima La_Paz")]),
    ("Ann Bob Cy\nBob Cy\n", {"format": "adjlist", "symmetric": False}, "'Cy' could be a node",
     [({"sep": " "}, "Ann Bob, Ann Cy, Bob Cy")]),
    ("Lima La Paz\nQuito Lima\n", {"format": "adjlist", "symmetric": False}, "'La' could be a node",
     [({"sep": " "}, "Lima La, Lima Paz, Quito Lima")]),
    ("Lima: La Paz, Quito\nLa Paz:\n", {"format": "adjlist", "symmetric": False}, "piece of a label",
     [({"sep": ","}, "Lima La_Paz, Lima Quito")]),
    ("1\t2 3\n2\t1\n3\t1\n", {"format": "adjlist"}, "several", [({"sep": " "}, "1 2, 1 3, 2 1, 3 1")]),
    ("1 2 0.5\n2 1\n", {"format": "adjlist", "symmetric": False}, "'0.5'", [({"sep": " "}, "1 2, 1 0.5, 2 1")]),
    ("a: b\nb: c\na: c\n", {}, "colon", [({"sep": ":"}, "a b, b c, a c"), ({"sep": " "}, "a: b, b: c, a: c")]),
    ("(1, 2)\n(1, 3)\n", {}, "bracket", [({"sep": ","}, "(1 2), (1 3)")]),
    ('a b\n"b c\nb a\n', {"format": "adjlist"}, "Line 2 has a quote", [({"skip_rows": [2]}, "a b, b a")]),
    ("from,to\na,9 % fat\n", {}, "a remark", [({"comment": ""}, "a 9_%_fat"), ({"comment": "%"}, "a 9")]),
    ("from,to\na,b # first\n", {}, "a remark", [({"comment": "#"}, "a b"), ({"comment": ""}, "a b_#_first")]),
    ("1 2\n2 n/a\nn/a 3\n", {}, "'n/a' among integers",
     [({"missing": ["n/a"]}, "1 2"), ({"nodes": [1, 2, 3, "n/a"]}, "1 2, 2 n/a, n/a 3")]),
    ("1,2.0\n2,1\n", {}, "'2.0' and '2'",
     [({"nodes": [1, 2]}, "1 2, 2 1"), ({"nodes": ["1", "2", "2.0"]}, "1 2.0, 2 1")]),
    (",1.0,2.0\n1,0,3\n2,4,0\n", {}, "could be one node",
     [({"nodes": [1, 2]}, "2 1 3, 1 2 4"), ({"bipartite": True}, "2.0 1 3, 1.0 2 4")]),
    # Directions
    ("a b\nb c\n", {"format": "adjlist"}, "undirected",
     [({"symmetric": True}, "a b, b a, b c, c b"), ({"symmetric": False}, "a b, b c")]),
    ("Source,Target,Type\na,b,Undirected\nb,c,Directed\n", {}, "Only some",
     [({"symmetric": True}, "a b, b a, b c, c b"), ({"symmetric": False}, "a b, b c")]),
]  # fmt: skip


def edges_of(W):
    matrix, p = W.to_scipy().tocoo(), W.pattern
    rows, cols = p.row_labels or range(p.shape[0]), p.col_labels or range(p.shape[1])
    found = zip(matrix.row, matrix.col, matrix.data, strict=True)
    return {(str(cols[j]).replace(" ", "_"), str(rows[i]).replace(" ", "_")): w for i, j, w in found}


@pytest.mark.parametrize("case", REFUSED, ids=lambda case: ascii(case[0][:24]))
def test_the_advice_gives_the_right_matrix(tmp_path, case):
    content, first, says, remedies = case
    path = tmp_path / "graph.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=re.escape(says)) as caught:
        sm.read(path, **first)
    for arguments, expected in remedies:
        assert f"{next(iter(arguments))}=" in str(caught.value)
        edges = [(*edge.split(), 1)[:3] for edge in expected.split(", ") if edge]
        assert edges_of(sm.read(path, **first | arguments)) == {(u, v): float(w) for u, v, w in edges}


def test_no_label_is_cut_and_no_row_is_taken_for_a_title(tmp_path):
    path = tmp_path / "graph.csv"
    path.write_text('source,target\nHall,"Gate 1 # north"\nHall,C#\n')
    assert sm.read(path).pattern.row_labels == ("Hall", "Gate 1 # north", "C#")
    path.write_text("a,b\nb,c\n\nstart,end\nend,a\nc,a\n")
    assert sm.read(path).pattern.nnz == 5
    path.write_text("a,b\nsource,target\ntarget,a\n")
    assert sm.read(path).pattern.nnz == 3
    path.write_text("a,b\n\nb,c,1\nc,a,2\n")
    with pytest.raises(ValueError, match="Line 1 has 2 cells"):
        sm.read(path)


def test_all_rows_decide_whether_the_first_column_could_hold_ids(tmp_path):
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.choice(10**6, (2, 400), replace=False).T, rng.integers(1, 4, 400)])
    np.savetxt(path := tmp_path / "graph.txt", rows, "%d")
    with pytest.raises(ValueError, match="source= and target="):
        sm.read(path)
    rows[-1, 0] = rows[0, 0]
    np.savetxt(path, rows, "%d")
    assert sm.read(path).theta.tolist() == rows[:, 2].tolist()


@pytest.mark.parametrize(
    ("content", "edges"),
    [
        ("a: b c\nb: c\nc:\n", "a b, a c, b c"),
        ("# note: by hand\n1 : 2 3\n2 : 3\n3\n", "1 2, 1 3, 2 3"),
        ("La Paz:\tLima\tSan José\nLima: Quito\n", "La_Paz Lima, La_Paz San_José, Lima Quito"),
        ("a: b:\nb:\n", "a: b:"),
        ('"in:" a\na\n', "in: a"),
        ("#\n# GMT Thu\nin: a\na\n", "in: a"),
        ("GO:1 GO:2\nGO:2\n", "GO:1 GO:2"),
        ("I: Sea\tLand\nLand\n", "I:_Sea Land"),
    ],
)
def test_a_colon_after_each_node_of_an_adjacency_list_is_no_part_of_it(tmp_path, content, edges):
    (path := tmp_path / "a.adjlist").write_text(content, encoding="utf-8")
    assert edges_of(sm.read(path, symmetric=False)) == {tuple(edge.split()): 1 for edge in edges.split(", ")}


@pytest.mark.parametrize("dtype", [bool, "boolean", object])
@pytest.mark.parametrize("columns", ["bca", "xyz", "xyx", [4, 5, 4]])
def test_a_pivoted_frame_of_booleans_with_gaps(dtype, columns):
    long = pd.DataFrame({"i": [*"abc"], "j": [*columns], "on": pd.Series([True, True, False], dtype=dtype)})
    W = sm.as_operator(long.pivot(index="i", columns="j", values="on"))
    assert edges_of(W) == {(str(columns[0]), "a"): 1, (str(columns[1]), "b"): 1}
