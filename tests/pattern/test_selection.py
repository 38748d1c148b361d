"""`select` gives what indexing a dense matrix gives, and reads only the terms that it needs."""

import numpy as np
import pandas as pd
import pytest
import torch

import structmat as sm
from structmat.pattern import submatrix
from tests.helpers import PATTERNS, close, dense, pattern_named
from tests.pattern.test_terms import peak_megabytes


@pytest.mark.parametrize("name", PATTERNS)
def test_few_and_many_rows_and_columns(name, monkeypatch):
    monkeypatch.setattr(submatrix, "CHUNK", 500)
    p = pattern_named(name)
    theta = torch.randn(p.n_params, dtype=torch.float64)
    W = dense(p, theta)

    def picks(size):
        scattered = torch.randint(size, (min(size, 6),)).tolist() if size else []
        return slice(None), slice(size // 2, size // 2 + 3), scattered, slice(None, None, -3), slice(5, 2)

    rows, cols = picks(p.shape[0]), picks(p.shape[1])
    for i, j in [(1, 0), (2, 0), (0, 1), (0, 2), (1, 1), (2, 3), (3, 2), (3, 3), (4, 2)]:
        want = W[np.arange(p.shape[0])[rows[i]].copy()][:, np.arange(p.shape[1])[cols[j]].copy()]
        close(dense(p.select(rows[i], cols[j]), theta), want)


LARGE = {
    "graph": lambda: sm.graph(torch.randint(50_000, (2, 300_000)), n_nodes=50_000, duplicates="keep"),
    "compressed": lambda: sm.random(50_000, fan_in=6, seed=0),
    "volume": lambda: sm.grid((120, 120, 10)),
    "tied grid": lambda: sm.grid((300, 300)).tie(np.arange(179_400) % 7),
    "Laplacian": lambda: sm.grid((300, 300)).laplacian(),
    "convolution": lambda: sm.convolution((64, 64), 8, 8, 3, padding=1),
    "labelled": lambda: sm.banded(50_000, 1, 1).with_labels([f"n{i}" for i in range(50_000)]),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_selection_touches_nothing_of_the_size_of_its_source(name):
    p = LARGE[name]()

    def select(first):
        for pick in ([first, 900, 7], slice(first, first + 2)):
            p.select(pick, None), p.select(None, pick)

    select(100)
    assert peak_megabytes(lambda: select(200)) < 0.2


def test_labels_select_and_integers_stay_positions():
    p = sm.graph([("a", 0), (0, (1, 2)), ((1, 2), "b")])
    want = p.select([3, 0], [2, 1])
    assert (want.row_labels, want.col_labels) == (("b", "a"), ((1, 2), 0))
    for rows in (
        ["b", "a"],
        ("b", 0),
        np.array(["b", "a"]),
        pd.Index(["b", "a"]),
        pd.Series(["b", "a"], [5, 6]),
    ):
        assert p.select(rows, [(1, 2), 1]) == want
    W = sm.Operator(
        sm.graph([("u", "x"), ("v", "y")], sources=["u", "v"], targets=["x", "y"]), torch.arange(2.0)
    )
    compiled = torch.compile(
        lambda W: W.select(["y"], ["v", "u"]) @ W.theta.cos(), backend="eager", fullgraph=True
    )
    assert compiled(W).tolist() == [1]


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        (["a", "z"], ValueError, "'z', which is neither"),
        ("a", ValueError, r"Pass \['a'\]"),
        (slice("a", "b"), TypeError, "List the labels"),
        ([0.5], TypeError, "integers"),
        (["a", 2], ValueError, "out of range"),
    ],
)
def test_bad_labels(rows, error, message):
    with pytest.raises(error, match=message):
        sm.graph([("a", "b")]).select(rows, None)


def test_labels_need_a_labelled_pattern():
    with pytest.raises(ValueError, match="with_labels"):
        sm.grid(3).select(None, ["a"])
