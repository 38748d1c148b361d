"""`lstsq` against the dense pseudo-inverse and SciPy, by each row of its table."""

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from torch import func
from torch.linalg import LinAlgError

import structmat as sm
from structmat.linalg import least_squares, lstsq
from structmat.linalg.solvers.least_squares import METHODS, cg
from tests.helpers import check_step, close, leaf

F64, C128 = torch.float64, torch.complex128


@pytest.fixture
def only(monkeypatch):
    """Leaves one row in the table."""
    return lambda name: monkeypatch.setattr(least_squares, "METHODS", [r for r in METHODS if r.name == name])


def full(matrix):
    rows, cols = matrix.shape[-2:]
    return sm.Operator(sm.from_mask(torch.ones(rows, cols, dtype=torch.bool)), matrix.flatten(-2))


def smoothness(weights):
    return sm.Operator(sm.grid(weights.shape[-1] + 1), weights.exp()).laplacian()


def penalised(A, b, P):
    return torch.linalg.solve(A.mH @ A + P, A.mH @ b)


def with_singular_values(m, n, values):
    left, right = (torch.linalg.qr(torch.randn(size, len(values), dtype=F64))[0] for size in (m, n))
    return left * values @ right.T


@pytest.mark.parametrize("row", ["lsqr", "svd", "direct"])
@pytest.mark.parametrize(
    ("shape", "batch", "dtype"),
    [((9, 5), (), F64), ((5, 9), (2,), F64), ((6, 4), (2,), C128), ((3, 5), (), C128)],
)
def test_without_a_penalty(row, shape, batch, dtype, only, device):
    only(row)
    check_step(
        lambda A, b: lstsq(full(A), b),
        lambda A, b: torch.linalg.pinv(A) @ b,
        leaf(*batch, *shape, dtype=dtype, device=device),
        leaf(shape[0], 2, dtype=dtype, device=device),
        tolerance=1e-9,
    )


@pytest.mark.parametrize("row", ["cg", "svd", "direct"])
@pytest.mark.parametrize(
    ("m", "matrices", "priors", "dtype"), [(9, (), (), F64), (3, (), (2,), F64), (4, (3, 1), (2,), C128)]
)
@pytest.mark.parametrize("trains_A", [False, True])
def test_with_a_penalty(row, m, matrices, priors, dtype, trains_A, only, device):
    only(row)
    A = leaf(*matrices, m, 6, dtype=dtype, device=device).requires_grad_(trains_A)
    b, weights, ridge = (
        leaf(m, 2, dtype=dtype, device=device),
        leaf(*priors, 5, device=device),
        leaf(device=device),
    )
    check_step(
        lambda A, b, w: lstsq(full(A), b, penalty=smoothness(w)),
        lambda A, b, w: penalised(A, b, smoothness(w).to_dense()),
        *(A, b, weights),
        tolerance=1e-7,
    )
    check_step(
        lambda A, b, t: lstsq(full(A), b, penalty=t.exp()),
        lambda A, b, t: penalised(A, b, t.exp() * torch.eye(6, device=device).double()),
        *(A, b, ridge),
        tolerance=1e-7,
    )


@pytest.mark.parametrize("row", ["lsqr", "svd"])
@pytest.mark.parametrize("shape", [(7, 5), (4, 6)])
def test_the_shortest_minimiser_and_its_derivatives_at_a_lower_rank(row, shape, only):
    only(row)
    inputs = leaf(shape[0], 3), leaf(3, shape[1]), leaf(shape[0])

    def ours(U, V, b):
        return lstsq(full(U @ V), b)

    def theirs(U, V, b):
        return torch.linalg.pinv(V) @ (torch.linalg.pinv(U) @ b)

    def gradient(f):
        return lambda *inputs: torch.autograd.grad(f(*inputs).sin().sum(), inputs[1], create_graph=True)[0]

    check_step(ours, theirs, *inputs, tolerance=1e-9)
    check_step(gradient(ours), gradient(theirs), *inputs, tolerance=1e-8)
    close(func.jacfwd(ours, 1)(*inputs), func.jacfwd(theirs, 1)(*inputs), 1e-9)


@pytest.mark.parametrize("row", ["lsqr", "svd"])
def test_a_rank_that_single_precision_has_blurred(row, only):
    only(row)
    A, b = with_singular_values(30, 12, torch.linspace(1, 2, 5)), torch.randn(30, dtype=F64)
    close(lstsq(full(A.float()), b.float()), (torch.linalg.pinv(A) @ b).float())


@pytest.mark.parametrize("method", ["auto", "iterative"])
def test_the_condition_number_is_not_squared(method):
    A, x = with_singular_values(30, 6, torch.logspace(0, -9, 6, dtype=F64)), torch.randn(6, dtype=F64)
    close(lstsq(full(A), A @ x, method=method), x, 1e-5)


def test_refinement_mends_what_forming_the_matrix_loses(only):
    only("direct")
    A, x = with_singular_values(30, 6, torch.logspace(0, -5, 6, dtype=F64)), torch.randn(6, dtype=F64)
    close(lstsq(full(A), A @ x), x, 1e-10)
    b = torch.randn(6, dtype=F64)
    close(lstsq(full(A.T), b), torch.linalg.pinv(A.T) @ b, 1e-9)


def test_columns_in_other_units_keep_their_rank():
    A, b, units = torch.randn(20, 3), torch.randn(20), torch.tensor([1e-9, 1, 1e9])
    close(lstsq(full(A * units), b) * units, torch.linalg.pinv(A) @ b)


def test_a_graph_of_lower_rank_moves_on_from_the_factors():
    D = sm.Operator(sm.grid((20, 20)).incidence(), torch.ones(0, dtype=F64))
    heights = torch.randn(400, dtype=F64)
    x, info = lstsq(D, D @ heights, return_info=True)
    close(x, heights - heights.mean())
    assert info.attempts[0].method == "direct" and info.residual < 1e-12


@pytest.mark.parametrize("method", ["auto", "iterative"])
def test_illc1033(method, data):
    A = sm.read(data / "illc1033.mtx.gz").to(F64)
    b = torch.randn(1033, dtype=F64)
    want = scipy.sparse.linalg.lsmr(A.to_scipy(), b.numpy(), atol=1e-15, btol=1e-15, maxiter=20_000)[0]
    close(lstsq(A, b, method=method), want, 1e-7)


def test_transforms_and_shapes():
    A, b, w = torch.randn(3, 4, 6, dtype=F64), torch.randn(3, 4, dtype=F64), torch.randn(5, dtype=F64)

    def ours(A, b, w):
        return lstsq(full(A), b, penalty=smoothness(w))

    def theirs(A, b, w):
        return penalised(A, b, smoothness(w).to_dense())

    for transform in (
        lambda f: func.vmap(f, (0, 0, None))(A, b, w),
        lambda f: func.vmap(f, (None, 0, None))(A[0], b, w),
        lambda f: func.hessian(lambda w: f(A[0], b[0], w).square().sum())(w),
        lambda f: func.jacrev(f)(A[0], b[0], w),
    ):
        close(transform(ours), transform(theirs), 1e-9)
    close(lstsq(full(A), b, dim=-1), (torch.linalg.pinv(A) @ b[..., None])[..., 0])
    close(lstsq(full(A[0]), b, dim=-1, penalty=0), b @ torch.linalg.pinv(A[0]).T)
    for m, n, k in (0, 3, 2), (3, 0, 2), (3, 2, 0):
        assert torch.equal(lstsq(full(torch.ones(m, n)), torch.ones(m, k)), torch.zeros(n, k))
    assert not lstsq(full(torch.zeros(3, 2)), torch.ones(3), method="iterative").any()


def test_a_penalty_with_a_parameter_per_entry_stays_symmetric():
    P = torch.eye(4, dtype=F64).requires_grad_()
    lstsq(full(leaf(5, 4)), leaf(5), penalty=full(P)).sum().backward()
    assert P.grad.any() and torch.allclose(P.grad, P.grad.T)


@pytest.mark.parametrize(("scale", "least"), [(1, 0.3), (1, 1e-4), (1e30, 0.3), (1e-30, 0.3)])
def test_products_in_single_precision_leave_no_trace(scale, least, monkeypatch):
    monkeypatch.setattr(cg, "MIXED_FROM", 0)
    A, ridge = (
        scale * with_singular_values(30, 12, least ** torch.linspace(0, 1, 12, dtype=F64)),
        1e-8 * scale**2,
    )
    check_step(
        lambda b: scale * lstsq(full(A), b, penalty=ridge, method="iterative"),
        lambda b: scale * penalised(A, b, ridge * torch.eye(12, dtype=F64)),
        leaf(30, 2),
        tolerance=1e-7,
    )


def test_deblurring_takes_a_circulant_preconditioner(device):
    blur = sm.grid((10, 12), radius=2, connectivity=2, self_loops=True, periodic=True, share=True)
    taps = torch.tensor([0.5 ** (i * i + j * j) for i, j in blur.offsets], dtype=F64, device=device)
    A, grid = sm.Operator(blur, taps), sm.grid((10, 12), periodic=True)

    def prior(w):
        return sm.Operator(grid, 0.01 * (w / 10).exp()).laplacian()

    def ours(b, w):
        x, info = lstsq(A, b, penalty=prior(w), method="iterative", return_info=True)
        assert info.iterations < 20
        return x

    check_step(
        ours,
        lambda b, w: penalised(A.to_dense(), b, prior(w).to_dense()),
        *(leaf(120, 2, device=device), leaf(2, 240, device=device)),
        tolerance=1e-8,
    )


@pytest.mark.parametrize("penalty", [None, 0.5])
def test_a_few_unchecked_steps(penalty, device):
    A, b = full(leaf(40, 30, device=device)), leaf(40, device=device)
    exact = lstsq(A, b, penalty=penalty)
    with pytest.raises(LinAlgError, match="did not converge: after 3"):
        lstsq(A, b, penalty=penalty, maxiter=3, method="iterative")
    x, info = lstsq(A, b, penalty=penalty, maxiter=3, strict=False, return_info=True)
    residual = A.T @ (b - A @ x) - (penalty or 0) * x
    assert info.iterations == 3 and np.isclose(info.residual, (residual.norm() / (A.T @ b).norm()).item())
    assert torch.autograd.grad(x.sum(), b)[0].isfinite().all()
    close(lstsq(A, b, penalty=penalty, maxiter=1, strict=False, x0=exact), exact, 1e-9)


@pytest.mark.parametrize("penalty", [None, 0.5])
def test_rtol_saves_iterations(penalty):
    A, b = full(torch.randn(300, 80, dtype=F64)), torch.randn(300, dtype=F64)
    (x, tight), (y, loose) = (
        lstsq(A, b, penalty=penalty, method="iterative", rtol=rtol, return_info=True) for rtol in (None, 1e-3)
    )
    assert loose.iterations < tight.iterations and loose.residual <= 1e-3 and tight.residual <= 1e-10
    close(y, x, 1e-2)


def test_a_guess_does_not_lengthen_x():
    A, b = torch.randn(3, 8, dtype=F64), torch.randn(3, dtype=F64)
    close(lstsq(full(A), b, x0=torch.randn(8, dtype=F64), method="iterative"), torch.linalg.pinv(A) @ b)


@pytest.mark.parametrize("row", ["cg", "svd", "direct"])
def test_a_penalty_that_leaves_x_open_is_refused(row, only):
    only(row)
    D = sm.Operator(sm.grid(6).incidence(), torch.ones(0, dtype=F64))
    with pytest.raises(LinAlgError, match="singular|vouched"):
        lstsq(D, leaf(5), penalty=smoothness(leaf(5)))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"penalty": -1}, ValueError, "semidefinite, but its diagonal holds -1"),
        ({"penalty": float("nan")}, ValueError, "penalty must be finite"),
        ({"penalty": torch.ones(2)}, TypeError, "0-d tensor"),
        ({"penalty": sm.as_operator(torch.eye(3))}, ValueError, "A has 2 columns"),
        ({"penalty": sm.as_operator(torch.eye(2).double())}, TypeError, "penalty has dtype"),
        ({"penalty": sm.as_operator(torch.ones(2, 2).tril())}, ValueError, "must be symmetric"),
        ({"penalty": sm.as_operator(torch.tensor([[1.0, 9], [9, 1]]))}, LinAlgError, "definite"),
        ({"b": torch.ones(2)}, ValueError, "has 3 rows"),
        ({"b": torch.tensor([1, 1, torch.nan])}, ValueError, "b must be finite"),
        ({"x0": torch.ones(3)}, ValueError, r"the solution has \(2,\)"),
        ({"method": "cg"}, ValueError, "method"),
        ({"A": torch.eye(3, 2)}, TypeError, "needs an Operator"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        lstsq(**{"A": sm.as_operator(torch.eye(3, 2)), "b": torch.ones(3), **arguments})


@pytest.mark.parametrize(("row", "ridge"), [("svd", 1e-16), ("direct", 1e-11)])
def test_gradients_of_a_wide_matrix_under_a_tiny_ridge(row, ridge, only):
    """b − A x is as small as the ridge, and the gradient divides it by that."""
    only(row)
    check_step(
        lambda A, b: lstsq(full(A), b, penalty=ridge),
        lambda A, b: A.T @ torch.linalg.solve(A @ A.T + ridge * torch.eye(4, dtype=F64), b),
        *(leaf(4, 9), leaf(4, 2)),
        tolerance=1e-8,
    )


@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_iterations_refuse_entries_whose_squares_are_out_of_range(scale):
    with pytest.raises(LinAlgError, match="Scale A"):
        lstsq(full(scale * torch.eye(3, 2, dtype=F64)), torch.ones(3, dtype=F64), method="iterative")


@pytest.mark.parametrize("method", ["auto", "direct", "iterative"])
def test_an_indefinite_penalty_is_named_by_every_method(method):
    penalty = sm.Operator(sm.grid(9), torch.ones(8, dtype=F64)).add_diagonal(0.5)
    with pytest.raises(LinAlgError, match="semidefinite"):
        lstsq(full(torch.randn(2, 9, dtype=F64)), torch.ones(2, dtype=F64), penalty=penalty, method=method)
