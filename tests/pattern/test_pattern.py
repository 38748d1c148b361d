"""Pattern: identity, index maps and algebra."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

import structmat as sm
from tests.helpers import PATTERNS, close, dense, leaf, path, pattern_named


@pytest.mark.parametrize("name", PATTERNS)
def test_identity_ignores_order_and_storage(name):
    p = pattern_named(name)
    rows, cols, params, coefs = p.terms
    order = torch.randperm(len(rows))
    listed = sm.Pattern(p.shape, rows[order], cols[order], params[order], coefs[order], n_params=p.n_params)
    assert listed.fingerprint == p.fingerprint and hash(listed) == hash(p) and listed.nnz == p.nnz
    assert pickle.loads(pickle.dumps(p)) == p == p.T.T


def test_identity_of_a_pattern_hashed_in_pieces():
    p = sm.grid((300, 400)).laplacian()
    assert sm.Pattern(p.shape, *(t.flip(0) for t in p.terms)) == p


def test_what_makes_patterns_differ():
    p = sm.Pattern(2, [0], [1])
    assert p == sm.Pattern(2, [0, 0], [1, 1], [0, 0], [0.25, 0.75])
    others = [
        p.T,
        p.scale([1 + 1e-12]),
        sm.Pattern(3, [0], [1]),
        sm.Pattern(2, [0], [1], n_params=2),
        p.with_labels([1, 2]),
    ]
    assert all(p != other for other in others) and p.fingerprint == others[-1].fingerprint
    assert repr(others[-1]) == "Pattern(shape=(2, 2), nnz=1, n_params=1, labelled)"


def test_immutable():
    rows, mask = torch.tensor([0, 1]), np.ones((2, 2), dtype=bool)
    p, grid = sm.Pattern(2, rows, rows), sm.grid((2, 2), mask=mask)
    for tensor in (rows, p.terms.rows, p.endpoints()[0], mask):
        tensor[:] = 0
    assert p.endpoints()[0].tolist() == [0, 1] and grid.flatten(torch.ones(2, 2)).shape == (4,)
    assert p.endpoints()[0] is p.endpoints("cpu")[0] and p.T is p.T and p.laplacian() is p.laplacian()
    with pytest.raises(AttributeError, match="immutable"):
        p.shape = (3, 3)


def test_large_indices_stay_distinct():
    p = sm.Pattern(
        (65537, 65536), torch.tensor([0, 65536], dtype=torch.int32), torch.zeros(2, dtype=torch.int32)
    )
    y = sm.Operator(p, torch.tensor([2.0, 3.0])) @ torch.ones(65536)
    assert (p.nnz, y[0], y[-1]) == (2, 2, 3)
    assert sm.Pattern(2**40, [0, 2**24], [0, 0]).nnz == 2


def test_endpoints():
    assert [end.tolist() for end in sm.graph([(0, 2), (1, 0), (1, 1)], symmetric=True).endpoints()] == [
        [0, 0, 1],
        [2, 1, 1],
    ]
    assert [end.tolist() for end in sm.triangular(2, unit=True).endpoints()] == [[1], [0]]


@pytest.mark.parametrize(
    "name", ["general", "karate", "grid periodic", "small triangle", "kron", "sum", "empty"]
)
def test_params_from_is_least_squares(name):
    p = pattern_named(name)
    matrix, zero = leaf(*p.shape).detach(), dense(p, torch.zeros(p.n_params, dtype=torch.float64))
    design = (dense(p, torch.eye(p.n_params, dtype=torch.float64)) - zero).flatten(1).T
    matrix[0] = 0
    want = torch.linalg.pinv(design) @ (matrix - zero).flatten()
    for kind in (matrix, matrix.numpy(), matrix.to_sparse(), scipy.sparse.csc_array(matrix.numpy())):
        close(p.params_from(kind), want, 1e-9)
    assert p.params_from(matrix.float()).dtype == p.params_from(matrix.long()).dtype == torch.float32


@pytest.mark.parametrize("name", ["general", "grid shared", "unit upper", "skew", "band", "multigraph"])
def test_algebra_against_dense(name):
    p = pattern_named(name)
    theta = leaf(p.n_params).detach()
    W, factors, frozen = dense(p, theta), leaf(p.n_params).detach(), torch.rand(p.n_params) < 0.5
    close(dense(p.scale(factors), theta), dense(p, factors * theta))
    close(dense(p.freeze(frozen, theta[frozen]), theta[~frozen]), W)
    labels = torch.arange(p.n_params) % 3
    close(dense(p.tie([["b", "c", "a"][k] for k in labels]), theta[:3]), dense(p, theta[(labels + 1) % 3]))
    close(dense(p + p.scale(2), torch.cat([theta, factors])), W + dense(p, 2 * factors))
    rows, keep = [2, 0, 2], torch.arange(p.shape[1]) % 2 == 0
    close(dense(p.select(rows, keep), theta), W[rows][:, keep])
    close(dense(p.select(slice(1, 3), None), theta), W[1:3])
    assert p.select([], [0]).shape == (0, 1)
    assert p.untie() == sm.from_mask(W != 0).with_labels(p.row_labels)
    if p.shape[0] == p.shape[1]:
        close(dense(p.laplacian(), theta), W.sum(1).diag() - W)


def test_known_tying():
    x = torch.tensor([1.0, 10.0, 100.0])
    for p, want, grad in [(path(), [20, 202, 20], 121), (path().scale([3, -1]), [60, -194, -20], -77)]:
        theta = torch.tensor([2.0], requires_grad=True)
        y = sm.Operator(p.tie([7, 7]), theta) @ x
        close((y, torch.autograd.grad(y.sum(), theta)[0]), (want, [grad]))


def test_orbits_are_numbered_by_their_lowest_parameter():
    tied = sm.grid(6).tie_orbits([[5, 4, 3, 2, 1, 0]])
    assert tied.index_map().diagonal(1).tolist() == [0, 1, 2, 1, 0]


def test_labels_are_carried():
    p = path().with_labels(["a", "b", "c"])
    for q in (
        p.T,
        p.laplacian(),
        p.tie([0, 0]),
        p.untie(),
        p.scale(2),
        p.freeze([True, False], 1),
        path() + p,
    ):
        assert q.row_labels == q.col_labels == ("a", "b", "c")
    assert (p.select([2, 0], [1]).row_labels, p.select([2, 0], [1]).col_labels) == (("c", "a"), ("b",))
    assert p.freeze([True, False], 1).edge_params.tolist() == [-1, 0]
