"""A file that could mean two things is refused or warned of, and the message's advice gives the right matrix."""

import re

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
    ("from_id,to_id,from_name,to_name\n1,2,a,b\n", {}, "any of",
     [({"source": 2, "target": 3, "weight": False}, "a b")]),
    (JOBS, {"weight": False}, "years", [(ENDS, "ann acme, bob acme")]),
    ("x,y,z\na,b,c\nb,a,d\n", {"source": "w"}, "one column", [({"source": "y", "header": True}, "b a, a b")]),
    ("user,film,stars\nx,7,5\n", {}, "edges or a table",
     [({"format": "edges"}, "x 7 5"), ({"format": "table"}, "film x 7, stars x 5")]),
    (INDEXED, {}, "edges or a table", [({"format": "edges"}, "5 6, 6 7, 7 5, 5 7")]),
    ("0 1 1\n1 0 0\n0 0 0\n", {}, "or a matrix", [({"format": "table"}, "1 0, 2 0, 0 1")]),
    ("id,a,b\n0,1,0\n0,0,2\n", {"format": "table"}, "repeats the label", [({"index": False}, "a 0, b 1 2")]),
    ("a,b,binds\n", {}, "looks like a header", [({"header": False, **ENDS}, "a b")]),
    ("Wer,Wen\na,b\nb,c\nc,a\n", {}, "Line 1",
     [({"header": True}, "a b, b c, c a"), ({"header": False}, "Wer Wen, a b, b c, c a")]),
    ("from,to\n", {}, "no edges", [({"nodes": ["a"]}, "")]),
    ("a,b\nb,c\n", {"nodes": ["a", "b"]}, "'c' at line 2", [({"unknown": "drop"}, "a b")]),
    ("a,b,1\nb,a,2\n", {"symmetric": True}, "line 2 gives 2", [({"symmetric": False}, "a b, b a 2")]),
    ("3 2\n2 1\n3 1\n", {"format": "mtx"}, "%%MatrixMarket", [({"format": "edges", "skip_rows": 1}, "2 1, 3 1")]),
    ("a,b\n", {"max_bytes": 3}, "limit", [({"max_bytes": 4}, "a b")]),
    ("Гена,Вера\n".encode("cp1251"), {}, "not UTF-8", [({"encoding": "cp1251"}, "Гена Вера")]),
]  # fmt: skip
WARNED = [
    ("Id,a,b,year,km\n0,1,2,1999,0.5\n1,7,1,2001,3\n", {}, "['Id', 'year']", [({"weight": "km"}, "1 2 .5, 7 1 3")]),
    ("node1,node2,start,end,weight\n1,2,5,6,3\n", {}, "['start', 'end']", [({"weight": "weight"}, "1 2 3")]),
    ("from,to,time\na,b,7\n", {}, "left out", [({"weight": "time"}, "a b 7")]),
    ("from,to,start_time\na,b,830\n", {}, "could hold times", [({"weight": False}, "a b")]),
    (TIMES, {}, "times", [({"weight": False}, "1 2, 2 3"), ({"weight": 2}, "1 2 1100000961, 2 3 1100005839")]),
    ("a b {'capacity': 4}\n", {}, "['capacity']", [({"weight": "capacity"}, "a b 4")]),
    ("day,line,from,to\nMon,U1,a,b\n", {}, "come first", [({"source": "from", "target": "to"}, "a b")]),
    ("day,who,what,kg\nMon,a,x,2\nTue,b,x,3\n", {}, "share no node", [({"source": 1, "target": 2}, "a x 2, b x 3")]),
    ("My,graph\nsource,target\nb,a\n", {}, "Line 1", [({"skip_rows": 1}, "b a")]),
    ("3 2\n2 1\n3 1\n", {}, "numbers of nodes", [({"skip_rows": 1}, "2 1, 3 1"), ({"header": False}, "3 2, 2 1, 3 1")]),
    ("3 3 2\n2 1 5\n3 1 6\n", {"format": "edges"}, "numbers of nodes", [({"skip_rows": 1}, "2 1 5, 3 1 6")]),
    ("0,2,0\n2,0,1\n0,1,0\n", {}, "or a matrix",
     [({"format": "table"}, "1 0 2, 0 1 2, 2 1, 1 2"), ({"format": "edges"}, "0 2 0, 2 0, 0 1 0")]),
    (",x,y\n3,5,6\n8,6,7\n", {}, "edges or a table", [({"format": "edges"}, "5 6, 6 7")]),
    ("a,b\n0,4\n2,0\n", {"format": "table"}, "'a' was read as values",
     [({"index": False}, "b a 4, a b 2"), ({"index": True}, "b 0 4")]),
    ("0,1\n0,4\n2,0\n", {"format": "table"}, "number the columns", [({"header": True}, "1 0 4, 0 1 2")]),
    (",b,c\na,1,0\nb,0,2\n", {}, "Only 1 labels",
     [({"bipartite": True}, "b a, c b 2"), ({"bipartite": False}, "b a, c b 2")]),
    (",A.x,b\nA x,0,1\nb,2,0\n", {}, "'A.x' was taken", [({"bipartite": True}, "b A_x, A.x b 2")]),
    ("0,1\na,b\n", {}, "or a header", [({"header": True}, "a b")]),
    ("from,to\na,9 % fat\n", {}, "read as a remark", [({"comment": ""}, "a 9_%_fat")]),
    ("n1,n2 # first\nn2,n1\n", {}, "read as a remark", [({"comment": "", "header": False}, "n1 n2_#_first, n2 n1")]),
    ("Wer,Wen\na,b\n", {}, "or a header", [({"header": True}, "a b")]),
    ("#x,y\na,b\n", {}, "could be a comment", [({"comment": "", "header": False}, "#x y, a b")]),
    ("from,to\na,b # first\n", {}, "part of a cell", [({"comment": "#"}, "a b")]),
    ("1 2\n2 3\n3 x\n", {}, "'x' is not",
     [({"skip_rows": [3]}, "1 2, 2 3"), ({"nodes": [1, 2, 3, "x"]}, "1 2, 2 3, 3 x")]),
    ("from,to\nPozna\xf1,Oslo\n".encode("latin-1"), {}, "Windows-1252", [({"encoding": "cp1250"}, "Poznań Oslo")]),
    ("a b\nb c\n", {"format": "adjlist"}, "undirected", [({"symmetric": True}, "a b, b a, b c, c b")]),
]  # fmt: skip


def edges_of(W):
    matrix, p = W.to_scipy().tocoo(), W.pattern
    rows, cols = p.row_labels or range(p.shape[0]), p.col_labels or range(p.shape[1])
    found = zip(matrix.row, matrix.col, matrix.data, strict=True)
    return {(str(cols[j]).replace(" ", "_"), str(rows[i]).replace(" ", "_")): w for i, j, w in found}


@pytest.mark.parametrize("case", REFUSED + WARNED, ids=lambda case: ascii(case[0][:24]))
def test_the_advice_gives_the_right_matrix(tmp_path, case):
    content, first, says, remedies = case
    path = tmp_path / "graph.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    if case in REFUSED:
        with pytest.raises(ValueError, match=re.escape(says)) as caught:
            sm.read(path, **first)
        message = str(caught.value)
    else:
        with pytest.warns(UserWarning, match=re.escape(says)) as caught:
            sm.read(path, **first)
        message = str(caught[0].message)
    for arguments, expected in remedies:
        assert f"{next(iter(arguments))}=" in message
        edges = [(*edge.split(), 1)[:3] for edge in expected.split(", ") if edge]
        assert edges_of(sm.read(path, **first | arguments)) == {(u, v): float(w) for u, v, w in edges}


def test_no_label_is_cut_and_no_row_is_taken_for_a_title(tmp_path):
    path = tmp_path / "graph.csv"
    path.write_text("source,target\nHall,Gate 1 # north\nHall,C#\n")
    with pytest.warns(UserWarning, match="part of a cell"):
        assert sm.read(path).pattern.row_labels == ("Hall", "Gate 1 # north", "C#")
    path.write_text("a,b\nb,c\n\nstart,end\nend,a\nc,a\n")
    assert sm.read(path).pattern.nnz == 5
