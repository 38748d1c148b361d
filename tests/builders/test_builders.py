"""θ order and entries of the builders other than `grid`, against outside oracles."""

import itertools

import networkx as nx
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import torch
import torch.nn.functional as F

import structmat as sm
from tests.helpers import close, dense, leaf


def filled(pattern):
    theta = leaf(pattern.n_params).detach()
    return theta, dense(pattern, theta)


def ends(pattern):
    rows, cols = pattern.endpoints()
    return list(zip(cols.tolist(), rows.tolist(), strict=True))


def test_edges_are_arrows():
    theta = torch.tensor([5.0, 7.0], requires_grad=True)
    for edges in ([(2, 0), (0, 1)], torch.tensor([[2, 0], [0, 1]]), np.array([[2, 0], [0, 1]], np.uint8)):
        y = sm.Operator(sm.graph(edges), theta) @ torch.tensor([1.0, 10.0, 100.0])
        close((y, torch.autograd.grad(y.sum(), theta)[0]), ([500, 7, 0], [100, 1]))
    assert ends(sm.graph([[0, 1, 2], [1, 2, 0]])) == ends(sm.graph([[0, 1], [1, 2], [2, 0]]))
    assert sm.graph([], n_nodes=3).shape == (3, 3)


@pytest.mark.parametrize("directed", [False, True])
def test_networkx_graphs(directed):
    graph = nx.relabel_nodes(nx.gnm_random_graph(9, 14, seed=0, directed=directed), lambda k: f"n{9 - k}")
    graph.add_edges_from([("n1", "n1"), ((1, 2), "n3")])
    graph.add_node("alone")
    theta, W = filled(p := sm.graph(graph))
    nx.set_edge_attributes(graph, dict(zip(graph.edges, theta.tolist(), strict=True)), "weight")
    close(W, nx.to_numpy_array(graph).T)
    assert p.row_labels == p.col_labels == tuple(graph)
    order = list(graph)[::-1]
    close(dense(sm.graph(graph, nodes=order), theta), nx.to_numpy_array(graph, order).T)


def test_self_loops_count_once():
    W = sm.Operator(sm.graph([(0, 0), (0, 1)], symmetric=True), torch.tensor([5.0, 2.0]))
    close(W @ torch.tensor([1.0, 10.0]), [25, 2])


def test_both_directions_and_repeats():
    assert sm.graph([(2, 1), (0, 1), (1, 2), (1, 0)], symmetric=True).edge_params.tolist() == [0, 1, 0, 1]
    edges = [(0, 1), (1, 0), (0, 1), (1, 2), (1, 0)]
    with pytest.raises(ValueError, match=r"\(0, 1\) is repeated"):
        sm.graph(edges)
    for symmetric, duplicates, want, nnz in [
        (False, "merge", [0, 1, 0, 2, 1], 3),
        (False, "keep", [0, 1, 2, 3, 4], 3),
        (True, "merge", [0, 0, 0, 1, 0], 4),
        (True, "keep", [0, 0, 1, 2, 1], 4),
    ]:
        p = sm.graph(edges, symmetric=symmetric, duplicates=duplicates)
        assert (p.edge_params.tolist(), p.nnz) == (want, nnz)
    assert sm.graph(nx.MultiGraph(edges), duplicates="keep").n_params == 5


def test_bipartite_graphs():
    edges = [("TP53", "apoptosis"), ("XYZ", "repair"), ("BRCA1", "repair"), ("TP53", "repair")]
    names = {"sources": ["BRCA1", "EGFR", "TP53"], "targets": ["repair", "apoptosis"]}
    p = sm.graph(edges, **names, unknown="drop")
    assert p.index_map().tolist() == [[1, -1, 2], [-1, -1, 0]] and p.edge_params.tolist() == [0, -1, 1, 2]
    assert (p.row_labels, p.T.row_labels) == (tuple(names["targets"]), tuple(names["sources"]))
    assert torch.equal(
        sm.graph(nx.Graph(edges), **names, unknown="drop").index_map() >= 0, p.index_map() >= 0
    )
    assert sm.graph(edges, sources=["TP53", "XYZ", "BRCA1"]).row_labels == ("apoptosis", "repair")
    with pytest.raises(ValueError, match="'XYZ', which is not in sources"):
        sm.graph(edges, **names)


def test_integer_edges_with_named_nodes():
    assert (
        ends(sm.graph([(30, 10)], nodes=[10, 20, 30]))
        == ends(sm.graph([(2, 0)], nodes=list("abc")))
        == [(2, 0)]
    )
    assert sm.graph([(0, 1), (1, 7)], n_nodes=2, unknown="drop").edge_params.tolist() == [0, -1]


@pytest.mark.parametrize("shape", [(4, 4), (3, 6), (6, 3), (1, 1)])
def test_triangles_and_bands(shape):
    for upper, diagonal in itertools.product((False, True), range(-7, 8)):
        rows, cols = (torch.triu_indices if upper else torch.tril_indices)(*shape, diagonal)
        assert sm.triangular(shape, upper=upper, diagonal=diagonal) == sm.Pattern(shape, rows, cols)
    theta, W = filled(sm.triangular(shape, unit=True))
    close((W.triu(), W[tuple(torch.tril_indices(*shape, -1))]), (np.eye(*shape), theta))
    theta, W = filled(sm.banded(shape, 1, 9))
    close(torch.cat([W.diagonal(k) for k in range(-1, 10)]), theta)
    assert not W.tril(-2).any()
    theta, W = filled(sm.toeplitz(shape))
    close(W, scipy.linalg.toeplitz(theta[: shape[0]].flip(0), theta[shape[0] - 1 :]))


def test_known_triangle():
    close(sm.Operator(sm.triangular(3), torch.arange(1.0, 7)) @ torch.ones(3), [1, 5, 15])


def test_diagonals_and_circulants():
    theta, W = filled(sm.diagonals((4, 5), [2, -1]))
    close(W, scipy.sparse.diags_array([theta[:3], theta[3:]], offsets=[2, -1], shape=(4, 5)).toarray())
    theta, W = filled(sm.diagonals(3, [-1, 0, 1], symmetric=True))
    close(W, theta[:2].diag(1) + theta[:2].diag(-1) + theta[2:].diag())
    theta, W = filled(sm.circulant(5))
    close(W, scipy.linalg.circulant(theta.numpy()).T)
    theta, W = filled(sm.circulant(4, [-1, 1]))
    close(W, scipy.linalg.circulant([0, theta[1], 0, theta[0]]).T)


@pytest.mark.parametrize("skew", [False, True])
def test_symmetric(skew):
    theta, W = filled(sm.symmetric(5, skew=skew))
    close((W[tuple(torch.triu_indices(5, 5, int(skew)))], W.T), (theta, -W if skew else W))


def test_masks_of_every_kind():
    mask = torch.rand(100, 100) < 0.2
    stored_zero = scipy.sparse.coo_array(np.ones((100, 100)))
    stored_zero.data = mask.flatten().numpy().astype(float)
    kinds = [
        mask,
        mask.numpy(),
        mask.tolist(),
        mask.float().to_sparse(),
        mask.double().to_sparse_csr(),
        stored_zero,
    ]
    assert all(sm.from_mask(kind) == sm.Pattern(100, *mask.nonzero().T) for kind in kinds)
    theta, W = filled(sm.from_mask(mask | mask.T, symmetric=True))
    close((W[(mask | mask.T).triu()], W.T), (theta, W))
    ids = torch.randint(-1, 5, (4, 6))
    assert torch.equal(sm.from_index_map(ids).index_map(), ids)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((9,), (3,), {"stride": 2, "padding": 4}),
        ((5, 8), (2, 3), {"stride": (1, 3), "padding": (1, 0), "dilation": 2}),
        ((5, 6), (4, 2), {"padding": "same"}),
        ((3, 4, 5), (2, 3, 1), {"padding": 1}),
    ],
)
def test_convolution(shape, kernel, options):
    weight, x = leaf(3, 2, *kernel), leaf(4, 2, *shape)
    p = sm.convolution(shape, 2, 3, kernel, **options)
    want = getattr(F, f"conv{len(shape)}d")(x, weight, **options)
    close(sm.Operator(p, weight.flatten()).matvec(x.flatten(1)), want.flatten(1))
    assert sm.convolution(shape, 2, 3, kernel, share=False, **options) == sm.from_mask(p.index_map() >= 0)


def test_random():
    for density in (0, 0.1, 0.8, 1):
        p = sm.random((20, 30), density=density, seed=3)
        assert p.nnz == 600 * density and p == sm.from_mask(p.index_map() >= 0)
        p = sm.random(20, density=density, symmetric=True, seed=3)
        assert p.n_params == 210 * density and p == sm.from_mask(p.index_map() >= 0, symmetric=True)
    for fan_in in (1, 4, 9):
        present = sm.random((4000, 10), fan_in=fan_in, seed=0).index_map() >= 0
        assert (present.sum(1) == fan_in).all() and (present.float().mean(0) - fan_in / 10).abs().max() < 0.03
    assert sm.random(10**7, density=1e-11, seed=0).nnz == 1000


def test_a_seed_gives_the_same_pattern_in_every_release():
    options = [{"density": 0.3}, {"density": 0.7, "symmetric": True}, {"fan_in": 5}]
    assert [sm.random(40, **option, seed=7).fingerprint[:12] for option in options] == [
        "a1c7576910d1",
        "a6e30061e881",
        "a60d4a8d142c",
    ]


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (5, 1), (7, 3), (3, 7), (20, 17)])
def test_dense(shape):
    p = sm.dense(shape)
    assert p == sm.from_mask(np.ones(shape))
    assert torch.equal(p.index_map(), torch.arange(p.n_params).view(shape))


def test_kron_and_blocks():
    a, b, fixed = (
        sm.triangular((3, 2), unit=True),
        sm.toeplitz((3, 4)),
        torch.tensor([[1.0, 0], [2, -3]]).double(),
    )
    (ta, A), (tb, B) = filled(a), filled(b)
    close(
        (dense(sm.kron(a, fixed), ta), dense(sm.kron(fixed, a), ta)), (np.kron(A, fixed), np.kron(fixed, A))
    )
    close(dense(sm.block_diag(a, b), torch.cat([ta, tb])), scipy.linalg.block_diag(A, B))
    close(
        dense(sm.block([[a, b], [None, b]]), torch.cat([ta, tb, tb])),
        torch.cat([torch.cat([A, B], 1), torch.cat([0 * A, B], 1)]),
    )
    named = sm.block_diag(sm.graph([("a", "b")]), sm.graph([("c", "d")]))
    assert named.row_labels == tuple("abcd") and sm.block_diag(named, named).row_labels is None
