"""Results and gradients in float32 are those of float64 on the same θ, rounded."""

import pytest
import torch
from torch.linalg import LinAlgError

import structmat as sm
from structmat.linalg import eigsh, expm_multiply, factorize, logdet, slogdet, solve
from tests.helpers import dense

F32, F64 = torch.float32, torch.float64
GRID = sm.grid((9, 8))
N = GRID.shape[0]


def laplacian(weights, kind=None):
    """In float64, by torch alone."""
    A = dense(GRID, weights.double())
    degrees = A.sum(-1)
    L = degrees.diag() - A
    return {None: L, "rw": L / degrees[:, None], "sym": L / (degrees * degrees[:, None]).sqrt()}[kind]


def near(got, want, tolerance=2e-7):
    assert got.dtype == F32 and (got.double() - want).norm() <= tolerance * want.double().norm()


def check(ours, theirs, weights, tolerance=2e-7):
    got, want = ours(weights), theirs(weights)
    near(got, want, tolerance)
    g = torch.rand_like(got)
    near(torch.autograd.grad(got, weights, g)[0], torch.autograd.grad(want, weights, g)[0], 10 * tolerance)


def stiff(device, scale=3e3):
    return (scale * (0.5 + torch.rand(GRID.n_params, device=device))).requires_grad_()


def shifted(matrix, shift):
    return matrix + (torch.ones(N, device=matrix.device) * shift).double().diag()


@pytest.mark.parametrize("method", ["direct", "cg", "gmres"])
@pytest.mark.parametrize("per_node", [False, True])
def test_a_small_diagonal_under_stiff_edges(per_node, method, device):
    b, shift = torch.rand(N, device=device), 0.1 * torch.rand(N if per_node else (), device=device) + 0.05
    check(
        lambda w: solve(sm.Operator(GRID, w).laplacian().add_diagonal(shift), b, method=method),
        lambda w: torch.linalg.solve(shifted(laplacian(w), shift), b.double()),
        stiff(device),
        1e-5,  # the gradient takes differences of x, whose error is that of a condition number of 1e6 in float64
    )


@pytest.mark.parametrize("kind", ["sym", "rw"])
def test_normalised_laplacians(kind, device):
    b = torch.rand(N, device=device)
    check(
        lambda w: solve(sm.Operator(GRID, w).laplacian(kind).add_diagonal(2**-17), b),
        lambda w: torch.linalg.solve(shifted(laplacian(w, kind), 2**-17), b.double()),
        stiff(device),
    )


def test_fixed_nodes_and_several_steps(device):
    b, fixed = torch.rand(N, device=device), torch.arange(N, device=device) == 5

    def theirs(w):
        matrix = torch.where(fixed[:, None], torch.eye(N, device=device), shifted(laplacian(w), 1.0))
        return torch.linalg.matrix_power(matrix.inverse(), 3) @ b.double()

    def ours(w):
        return factorize(sm.Operator(GRID, w).laplacian().add_diagonal(1.0), fixed=fixed).solve(b, steps=3)

    check(ours, theirs, stiff(device))


FUNCTIONS = {
    "logdet": (logdet, torch.logdet),
    "slogdet": (lambda W: slogdet(W)[1], torch.logdet),
    "variances": (lambda W: factorize(W).inverse_diagonal(), lambda A: A.inverse().diagonal()),
    "eigenvalues": (lambda W: eigsh(W, 3)[0], lambda A: torch.linalg.eigvalsh(A)[:3]),
    "eigenvector": (lambda W: eigsh(W, 2)[1][:, 1] ** 2, lambda A: torch.linalg.eigh(A)[1][:, 1] ** 2),
}


@pytest.mark.parametrize("kind", [None, "sym"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_a_nearly_singular_laplacian(name, kind, device):
    (ours, theirs), shift = FUNCTIONS[name], 2**-12 if kind else 2**-1
    check(
        lambda w: ours(sm.Operator(GRID, w).laplacian(kind).add_diagonal(shift)),
        lambda w: theirs(shifted(laplacian(w, kind), shift)),
        stiff(device),
        1e-6,
    )


def test_long_diffusion_keeps_its_mass(device):
    x = torch.rand(N, device=device)
    check(
        lambda w: expm_multiply(-sm.Operator(GRID, w).laplacian(), x),
        lambda w: torch.linalg.matrix_exp(-laplacian(w)) @ x.double(),
        stiff(device, 30),
        1e-6,
    )


def test_draws_have_the_variance_of_a_tiny_shift():
    """Rounded degrees would leak more than the shift does. The mean has the variance 1 / (n · shift)."""
    Q = sm.Operator(GRID, stiff("cpu").detach()).laplacian().add_diagonal(1e-5)
    draws = factorize(Q).sample(4000, generator=torch.Generator().manual_seed(0))
    assert draws.dtype == F32 and draws.mean(1).var() * N * 1e-5 == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("method", ["direct", "cg"])
def test_a_matrix_is_singular_as_it_would_be_in_double(method):
    """Second differences on 6,000 points have the condition number 1.5e7, and entries that no rounding touched."""
    W, points = (
        sm.Operator(sm.toeplitz(6000, [-1, 0, 1]), torch.tensor([-1.0, 2, -1])),
        torch.arange(1.0, 6001),
    )
    near(solve(W, torch.ones(6000), method=method), points.double() * (6001 - points) / 2)
    with pytest.raises(LinAlgError, match="singular"):
        solve(sm.as_operator(torch.tensor([[1.0, 3], [3, 9]])), torch.ones(2), method=method)


@pytest.mark.parametrize("shape", [(9, 8), (46, 45)])
@pytest.mark.parametrize("shift", [1e-2, 1e-6])
def test_a_matrix_that_is_symmetric_only_to_rounding_is_solved_as_given(shift, shape, device):
    grid = sm.grid(shape)
    S = sm.Operator(grid, torch.rand(grid.n_params, device=device) + 0.1).normalize("sym")
    noise = torch.randint(-2, 3, S.theta.shape, device=device) * 2.0**-23
    A = sm.Operator(S.pattern, -S.theta * (1 + noise)).add_diagonal(1.0).add_diagonal(shift)
    b = torch.randn(grid.shape[0], device=device, requires_grad=True)
    x, matrix = solve(A, b, method="direct"), dense(A.pattern, A.theta.double())
    near(x, torch.linalg.solve(matrix, b.double()))
    near(torch.autograd.grad(x, b, b)[0], torch.linalg.solve(matrix.T, b.double()))


def test_iterations_that_run_out_settle_for_single_precision():
    W, b = sm.Operator(GRID, torch.rand(GRID.n_params)).laplacian().add_diagonal(0.5), torch.rand(N)
    _, full = solve(W, b, method="cg", return_info=True)
    _, short = solve(W, b, method="cg", maxiter=full.iterations - 8, return_info=True)
    assert full.residual <= 1e-10 < short.residual <= 1e-6
    with pytest.raises(LinAlgError, match="rtol is 1e-06"):
        solve(W, b, method="cg", maxiter=3)
