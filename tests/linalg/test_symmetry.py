"""A matrix is symmetric if it is so to the rounding of its rows' scale. Results are those of the matrix as given."""

import pytest
import torch
from torch.linalg import LinAlgError

import structmat as sm
from structmat.linalg import eigsh, factorize, logdet, solve
from structmat.linalg.solvers import dissection
from tests.helpers import close

F32, F64 = torch.float32, torch.float64
both_precisions = pytest.mark.parametrize("dtype", [F32, F64])


def kernel(dtype):
    points = torch.randn(60, 3, dtype=dtype) + 1
    squares = points.square().sum(1)
    return (-2 * (squares[:, None] - 2 * points @ points.T + squares)).exp()


def gram(dtype):
    """Centred features in different units, and an intercept: some entries are only what cancellation left."""
    X, weights = torch.randn(200, 5, dtype=dtype) * 10 ** torch.arange(5), torch.rand(200, 1, dtype=dtype)
    X -= (weights * X).sum(0) / weights.sum()
    X[:, 0] = 1
    return X.T @ (weights * X)


ROUNDED = {
    "kernel": lambda dtype: sm.as_operator(kernel(dtype)).add_diagonal(0.1),
    "laplacian": lambda dtype: sm.as_operator(kernel(dtype)).laplacian().add_diagonal(0.1),
    "gram": lambda dtype: sm.as_operator(gram(dtype)),
}


@both_precisions
@pytest.mark.parametrize("name", ROUNDED)
def test_whatever_needs_symmetry_takes_a_rounded_matrix(name, dtype):
    W = ROUNDED[name](dtype)
    A, b, tolerance = (
        W.to(F64).to_dense(),
        torch.rand(W.shape[0], dtype=dtype),
        1e-5 if dtype == F32 else 1e-8,
    )
    assert not torch.equal(A, A.T)
    close(logdet(W).double(), A.logdet(), tolerance)
    close(factorize(W).inverse_diagonal().double(), A.inverse().diagonal(), tolerance)
    close(solve(W, b, method="cg").double(), torch.linalg.solve(A, b.double()), tolerance)
    close(eigsh(W, 2, which="largest")[0].double(), torch.linalg.eigvalsh(A)[-2:], tolerance)


@both_precisions
def test_more_than_rounding_is_not_symmetric(dtype):
    A = kernel(dtype) + torch.eye(60)
    A[3, 4] += 3000 * torch.finfo(dtype).eps
    A[0, 0] = 1e12  # another row's scale is no excuse
    with pytest.raises(LinAlgError, match="not symmetric"):
        logdet(sm.as_operator(A))


@both_precisions
@pytest.mark.parametrize("dissect_from", [0, 10**9])
@pytest.mark.parametrize("hops", [1, 2])
def test_a_tiny_one_way_coupling_counts(hops, dissect_from, dtype, device, monkeypatch):
    monkeypatch.setattr(dissection, "DISSECT_FROM", dissect_from)
    grid, tiny = sm.grid(3, symmetric=False), torch.finfo(dtype).eps
    rows, cols = grid.endpoints(device)
    W = sm.Operator(grid, -tiny * (cols > rows).to(dtype)).add_diagonal(1.0)
    b = (torch.arange(3, device=device) == hops).to(dtype) / tiny**hops
    close(solve(W, b)[0], 1.0, 1e-6)
    close(torch.autograd.grad(solve(W.T, b.requires_grad_()), b, b)[0][0], 1.0, 1e-6)


@pytest.mark.parametrize("dissect_from", [0, 10**9])
def test_weak_directed_edges_decide_a_determinant(dissect_from, monkeypatch):
    monkeypatch.setattr(dissection, "DISSECT_FROM", dissect_from)
    grid = sm.grid(6, symmetric=False)
    rows, cols = grid.endpoints()
    weights = torch.where(torch.minimum(rows, cols) % 2 == 0, 1, 1e-9 * (1 + 2 * (rows < cols)))
    L, fixed = sm.Operator(grid, weights).laplacian(), torch.arange(6) % 5 == 0
    A = sm.Operator(grid, weights.double()).laplacian().to_dense()[1:5, 1:5]
    close(factorize(L, fixed=fixed).logdet(), A.logdet().float(), 1e-6)
    for method in ("direct", "iterative"):
        x = solve(L, torch.eye(6)[0], fixed=fixed, method=method)
        close(x[1:5], A.inverse()[:, 0].float(), 1e-6)
