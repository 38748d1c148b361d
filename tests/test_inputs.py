"""Other libraries' values are read for what they mean."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import structmat as sm
from tests.helpers import close, leaf


def test_dataframe_columns_go_by_name():
    table = pd.DataFrame([[0.0, 5, 2], [2, 0, 0], [7, 0, 0]], index=list("pqr"), columns=list("prq"))
    want = [[0, 2, 5], [2, 0, 0], [7, 0, 0]]
    W = sm.as_operator(table)
    assert W.to_dense().tolist() == want and W.pattern.col_labels == tuple("pqr")
    close(sm.from_mask(np.ones((3, 3))).params_from(table).view(3, 3), want)
    close(W.pattern.params_from(table.iloc[::-1]), W.theta)
    assert sm.from_mask(table > 4).index_map().tolist() == [[-1, -1, 0], [-1, -1, -1], [1, -1, -1]]


@pytest.mark.parametrize("library", ["scipy", "torch"])
def test_small_integers_are_widened_before_they_are_added(library):
    counts = np.array([200, 56], np.uint8)
    matrix = scipy.sparse.coo_array((counts, ([0, 0], [1, 1])), shape=(2, 2))
    if library == "torch":
        matrix = torch.sparse_coo_tensor(
            [[0, 0], [1, 1]], torch.from_numpy(counts), (2, 2), check_invariants=True
        )
    assert sm.as_operator(matrix).theta.tolist() == sm.from_mask(matrix).params_from(matrix).tolist() == [256]
    assert sm.kron(matrix, sm.triangular(1)).terms.coefs.tolist() == [256]


@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse_csr, torch.Tensor.to_sparse_csc])
def test_gradient_reaches_a_batch_of_compressed_matrices(convert):
    A = convert(torch.tensor([[[2.0, 0], [0, 3]], [[0, 4], [5, 0]]])).requires_grad_()
    (grad,) = torch.autograd.grad((sm.as_operator(A) @ torch.tensor([[1.0], [10.0]])).sum(), A)
    assert grad.to_dense().tolist() == [[[1, 0], [0, 10]], [[0, 10], [1, 0]]]


@pytest.mark.parametrize(
    "build",
    [
        lambda t: sm.grid(3).scale(t),
        lambda t: sm.grid(3).scale(list(t)),
        lambda t: sm.grid(3).freeze([True, True], t),
        lambda t: sm.Pattern(2, [0, 1], [0, 1], coefs=t),
        lambda t: sm.kron(t[None], sm.grid(3)),
        lambda t: sm.as_operator([list(t)]),
        lambda t: sm.grid(3).params_from(t.sum().expand(3, 3).to_sparse()),
    ],
)
def test_constants_that_need_gradients_are_reported(build, recwarn):
    build(leaf(2).detach())
    assert not [w for w in recwarn if "gradient" in str(w.message)]
    with pytest.raises(ValueError, match="needs a gradient.*detach"):
        build(leaf(2))


def test_nineteen_digit_ids_are_labels():
    a, b = 1500000000000000001, 1500000000000000002
    for edges in ([(a, b)], np.array([[a], [b]]), np.array([[a], [b]], np.uint64)):
        assert sm.graph(edges, nodes=[a, b]).index_map().tolist() == [[-1, -1], [0, -1]]
        assert sm.graph(edges).row_labels == (a, b)


@pytest.mark.parametrize("options", [{}, {"mask": [[1, 0, 1], [1, 1, 1]]}, {"share": True, "periodic": True}])
def test_fields_of_a_transposed_grid(options):
    p = sm.grid((2, 3), offsets=[(0, 1), (1, -1)], symmetric=False, **options).T
    theta = leaf(p.n_params)
    W, fields, ids = (
        sm.Operator(p, theta).to_dense(),
        p.to_fields(theta),
        p.unflatten(torch.arange(p.shape[0]), -1),
    )
    for k, i, j in fields.nonzero().tolist():
        assert fields[k, i, j] == W[ids[i, j], ids[(i + p.offsets[k][0]) % 2, (j + p.offsets[k][1]) % 3]]
    assert fields.count_nonzero() == p.nnz


def test_fields_of_a_transposed_ring_are_refused():
    with pytest.raises(AttributeError, match="grid's order"):
        sm.grid(4, offsets=[1], symmetric=False, periodic=True).T.to_fields(torch.ones(4))


@pytest.mark.parametrize("blocked", [-torch.inf, -1e4, -1e9, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_additive_mask_is_refused_with_the_call_to_use(blocked, dtype):
    mask = torch.full((3, 3), blocked).triu(1).to(dtype)
    for build in (sm.from_mask, lambda m: sm.grid((3, 3), mask=m)):
        with pytest.raises(ValueError, match="additive.*mask == 0"):
            build(mask)
    assert sm.from_mask(mask == 0) == sm.triangular(3)


def test_negative_weights_are_entries_and_infinite_ones_are_refused():
    assert sm.from_mask([[-1.0, 0], [-2e4, 3]]).nnz == sm.from_mask([[-1, 0], [-1, -1]]).nnz == 3
    with pytest.raises(ValueError, match="isfinite"):
        sm.from_mask([[1, np.inf]])


def test_a_masked_cell_is_no_entry():
    matrix = np.ma.masked_invalid([[0.0, np.nan], [np.inf, 2.0]])
    W = sm.as_operator(matrix)
    assert W.pattern == sm.diagonals(2, [0]) and W.theta.tolist() == [0, 2]
    assert sm.from_mask(matrix).index_map().tolist() == [[-1, -1], [-1, 0]]
    for use in (lambda: sm.grid((2, 2), mask=matrix), lambda: sm.triangular(2).params_from(matrix)):
        with pytest.raises(ValueError, match="masked array.*filled"):
            use()


@pytest.mark.parametrize(("shape", "width"), [((4, 4), 4), ((3, 6), 4), ((6, 3), 9)])
def test_a_stored_diagonal_keeps_its_zeros(shape, width):
    data = np.arange(3.0 * width).reshape(3, width) % 2
    matrix = scipy.sparse.dia_array((data, [1, -2, 0]), shape=shape)
    W, ones = sm.as_operator(matrix), scipy.sparse.dia_array((data + 1, [1, -2, 0]), shape=shape)
    assert W.pattern == sm.from_mask(ones) and np.array_equal(W.to_dense(), matrix.toarray())
