"""Hard systems are solved, whatever the method, or refused. None is quietly wrong."""

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch
from torch.linalg import LinAlgError

import structmat as sm
from structmat.linalg import expm_multiply, factorize, solve
from structmat.linalg.preconditioners import approximate_cholesky
from tests.helpers import close

F32, F64 = torch.float32, torch.float64
both_precisions = pytest.mark.parametrize("dtype", [F32, F64])
WAYS = {
    "direct": {"method": "direct"},
    "laplacian": {"method": "cg", "preconditioner": "laplacian"},
    "jacobi": {"method": "cg", "preconditioner": "jacobi"},
    "merged": {"method": "cg"},
}


@pytest.fixture(autouse=True)
def small_graphs_merge_too(monkeypatch):
    monkeypatch.setattr(approximate_cholesky, "MERGE_FROM", 0)


def options_for(way):
    if way in ("laplacian", "merged"):
        pytest.importorskip("approx_chol")
    return WAYS[way]


def scipy_laplacian(grid, weights):
    (i, j), n = (index.numpy() for index in grid.endpoints()), grid.shape[0]
    W = scipy.sparse.csr_array((weights.double().numpy(force=True), (i, j)), (n, n))
    return (scipy.sparse.diags_array((W + W.T).sum(1)) - W - W.T).tocsr(), i, j


@both_precisions
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("shape", [(46, 45), (7, 8, 9)])
def test_random_walker_with_weights_down_to_1e_10(shape, way, dtype, device):
    grid = sm.grid(shape)
    weights = (10 ** (-10 * torch.rand(grid.n_params, device=device) ** 3)).to(dtype).requires_grad_()
    fixed, b = torch.rand(2, grid.shape[0], device=device) < torch.tensor([[0.02], [0.5]], device=device)
    x = solve(sm.Operator(grid, weights).laplacian(), (b & fixed).to(dtype), fixed=fixed, **options_for(way))
    (gradient,) = torch.autograd.grad(x.sum(), weights)

    (L, i, j), free = scipy_laplacian(grid, weights), ~fixed.numpy(force=True)
    lu, want, adjoint = scipy.sparse.linalg.splu(L[free][:, free].tocsc()), *np.zeros((2, len(free)))
    want[~free] = b.numpy(force=True)[~free]
    want[free], adjoint[free] = lu.solve(-(L @ want)[free]), lu.solve(np.ones(free.sum()))
    close(x, want, 2e-6 if dtype == F32 else 1e-7)
    if dtype == F64:
        close(
            gradient * weights,
            -(adjoint[i] - adjoint[j]) * (want[i] - want[j]) * weights.numpy(force=True),
            1e-5,
        )


@both_precisions
@pytest.mark.parametrize("way", WAYS)
def test_island_that_hangs_by_a_thread(way, dtype, device):
    """One face is held at 1, so all is 1. The adjoint is 1e10 times its right-hand side."""
    grid, block = sm.grid((12, 12, 12)), torch.zeros(12, 12, 12, device=device)
    block[4:9, 3:8, 5:9] = 1
    i, j = grid.endpoints(device)
    weights = torch.where(block.flatten()[i] == block.flatten()[j], 0.7, 1e-10).to(dtype)
    fixed = torch.arange(12**3, device=device) < 144
    b = fixed.to(dtype).requires_grad_()
    x = solve(sm.Operator(grid, weights).laplacian(), b, fixed=fixed, **options_for(way))
    close(x, torch.ones_like(x), 1e-4)
    close(torch.autograd.grad(x.sum(), b)[0][fixed].sum(), 12**3, 1e-4)


@pytest.mark.parametrize("method", ["cg", "bicgstab", "gmres"])
@pytest.mark.parametrize("signs", [1, -1])
def test_weak_middle_of_a_path(method, signs, device):
    """Changing the signs off the diagonal changes only those of x, but leaves no Laplacian."""
    weights = torch.tensor([1, 1e-12, 1, 1e-12, 1], dtype=F64, device=device)
    W = sm.Operator(sm.grid(6), weights)
    A, b = (-signs * W).add_diagonal(W.degree()), torch.eye(6, dtype=F64, device=device)[0]
    x = solve(A, b, fixed=[True, *[False] * 4, True], method=method, preconditioner=torch.clone)
    close(x.abs(), [1, 1, 0.5, 0.5, 0, 0], 1e-3)


def test_an_answer_that_cannot_be_vouched_for_raises():
    L = sm.Operator(sm.grid(6), torch.tensor([1, 1e-7, 1, 1e-7, 1])).laplacian()
    with pytest.raises(LinAlgError, match="vouched"):
        solve(L, torch.eye(6)[0], fixed=[True, *[False] * 4, True], maxiter=1, **WAYS["jacobi"])


@pytest.mark.parametrize("way", WAYS)
def test_attachment_below_rounding_is_singular(way):
    L = sm.Operator(sm.grid(7), torch.tensor([1, 1e-17, 0.3, 0.7, 1e-17, 1], dtype=F64)).laplacian()
    with pytest.raises(LinAlgError, match="singular"):
        solve(L, torch.eye(7, dtype=F64)[0], fixed=[True, *[False] * 5, True], **options_for(way))


@pytest.mark.parametrize(("dtype", "penalty"), [(F32, 1e13), (F64, 1e32)])
@pytest.mark.parametrize("method", ["direct", "iterative"])
def test_a_penalty_row_does_not_hide_asymmetry(method, dtype, penalty, device):
    matrix = sm.Operator(sm.grid(7), torch.ones(6, dtype=dtype, device=device)).laplacian().to_dense()
    b = torch.zeros_like(matrix[0])
    for node, value in ((0, 1), (6, 4)):
        matrix[node], matrix[node, node], b[node] = 0, penalty, value * penalty
    close(solve(sm.as_operator(matrix), b, method=method), np.linspace(1, 4, 7), 1e-6)


def test_weak_directed_edges_are_not_averaged():
    edges = [(0, 1), (1, 0), (1, 2), (2, 1), (2, 3), (3, 2), (3, 4), (4, 3), (4, 5), (5, 4)]
    W = sm.Operator(sm.graph(edges), torch.tensor([1, 1, 3e-9, 1e-9, 1, 1, 1e-9, 1e-9, 1, 1]))
    x = solve(W.laplacian(), torch.eye(6)[0], fixed=[True, *[False] * 4, True])
    close(x, [1, 1, 0.75, 0.75, 0, 0], 1e-6)


def test_regular_matrices_are_not_called_singular(device):
    swap = sm.Operator(sm.grid(2), torch.tensor([1e-9], device=device))
    close(solve(swap, torch.ones(2, device=device), method="iterative"), [1e9, 1e9])
    matrix = 200.001 * torch.eye(200, device=device) - 1
    want = torch.linalg.solve(matrix.double(), torch.ones(200, dtype=F64, device=device))
    for method in ("direct", "cg"):
        close(solve(sm.as_operator(matrix), torch.ones(200, device=device), method=method), want.float())


DERIVED = {
    "shifted": lambda L, M: L.add_diagonal(1e-5),
    "scaled": lambda L, M: (L * 0.3 / 7).add_diagonal(1e-6 * torch.ones_like(L.diagonal())),
    "sum": lambda L, M: L.add_diagonal(1e-5) + 3 * M,
    "transposed": lambda L, M: M.T.add_diagonal(1e-5),
}


@pytest.mark.parametrize("method", ["direct", "iterative"])
@pytest.mark.parametrize("name", DERIVED)
def test_rounded_degrees_cost_no_accuracy(name, method, device):
    grids = sm.grid((9, 10)), sm.grid((9, 10), symmetric=False)
    weights = [torch.rand(2, grid.n_params, device=device) + 0.5 for grid in grids]
    single, double = (
        DERIVED[name](
            *(sm.Operator(grid, w.to(dtype)).laplacian() for grid, w in zip(grids, weights, strict=True))
        )
        for dtype in (F32, F64)
    )
    b = torch.rand(90, 1, device=device)
    close(solve(single, b, method=method).double(), torch.linalg.solve(double.to_dense(), b.double()), 2e-6)


def test_a_diagonal_that_is_no_degree_is_kept():
    W = sm.Operator(sm.symmetric(40, skew=False), torch.ones(820))
    A = (-W).add_diagonal(torch.full((40,), 40.0002))
    want = torch.linalg.solve(A.to(F64).to_dense(), torch.ones(40, dtype=F64))
    close(solve(A, torch.ones(40)), want.float())


@pytest.mark.parametrize("function", [solve, expm_multiply, lambda W, b: sm.linalg.logdet(W)])
def test_backward_inside_a_compiled_step(function):
    pattern = sm.random(20, density=0.2, symmetric=True, seed=1)
    theta = torch.rand(pattern.n_params, dtype=F64, requires_grad=True)

    def step():
        W = sm.Operator(pattern, theta).laplacian().add_diagonal(1.0)
        function(W, torch.arange(20.0, dtype=F64)).square().sum().backward()

    step()
    eager, theta.grad = theta.grad, None
    torch.compiler.reset()
    torch.compile(step, backend="eager")()
    close(theta.grad, eager)


def test_high_derivatives_of_the_exponential_at_zero():
    def f(t):
        return expm_multiply(sm.Operator(sm.grid(2), t[None]), torch.ones(2, dtype=F64))[0]

    t = torch.zeros((), dtype=F64, requires_grad=True)
    nested, y = f, f(t)
    for _ in range(5):
        nested, (y,) = torch.func.grad(nested), torch.autograd.grad(y, t, create_graph=True)
    close((nested(t.detach()), y), (1, 1))


def test_without_approx_chol(monkeypatch):
    monkeypatch.setattr(approximate_cholesky, "is_installed", lambda: False)
    L, fixed = sm.Operator(sm.grid(5), torch.ones(4)).laplacian(), [True, False, False, False, True]
    close(factorize(L, fixed=fixed, method="iterative").solve(4 * torch.eye(5)[4]), [0, 1, 2, 3, 4])
    with pytest.raises(ImportError, match="pip install approx-chol"):
        solve(L, torch.ones(5), fixed=fixed, preconditioner="laplacian")


def test_one_grounded_node_holds_a_network():
    """Approximate factors can give negative potentials, which is no sign of a component that floats."""
    pytest.importorskip("approx_chol")
    grid = sm.grid((14, 15))
    L, b = (
        sm.Operator(grid, 1e-4 ** torch.rand(grid.n_params, dtype=F64)).laplacian(),
        torch.rand(210, dtype=F64),
    )
    masks = torch.eye(210, dtype=torch.bool)[::3]
    close(*(solve(L, b, fixed=masks, dim=-1, method=method, rtol=1e-8) for method in ("cg", "direct")), 1e-5)
