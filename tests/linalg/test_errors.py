"""What cannot be solved raises, and names the cause."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.linalg import LinAlgError

import structmat as sm
from structmat.linalg import expm_multiply, factorize, logdet, solve
from tests.helpers import close, leaf, path

F64 = torch.float64
GRID = sm.grid((9, 10))
METHODS = ["direct", "cg", "bicgstab", "gmres"]
both_precisions = pytest.mark.parametrize("dtype", [torch.float32, F64])


def laplacian(dtype=F64, device="cpu", kind=None, pattern=GRID):
    return sm.Operator(pattern, torch.randn(pattern.n_params, dtype=dtype, device=device).exp()).laplacian(
        kind
    )


def full(matrix):
    return sm.Operator(sm.from_mask(np.ones(matrix.shape)), matrix.flatten())


@both_precisions
@pytest.mark.parametrize("method", METHODS)
def test_bare_laplacian(method, dtype, device):
    directed = laplacian(dtype, device, pattern=sm.grid((9, 10), symmetric=False))
    for L in (laplacian(dtype, device), laplacian(dtype, device, "rw"), directed.T):
        consistent = L @ torch.randn(90, dtype=dtype, device=device)
        with pytest.raises(LinAlgError, match="singular.*no fixed node"):
            solve(L, consistent, method=method)


@both_precisions
@pytest.mark.parametrize("method", METHODS)
def test_component_without_a_fixed_node(method, dtype, device):
    theta = torch.tensor([[0.3, 0.2, 0.7, 0.1], [0.3, 0, 0.7, 0.1]], dtype=dtype, device=device)
    L, b = sm.Operator(sm.grid(5), theta).laplacian(), torch.ones(5, dtype=dtype, device=device)
    with pytest.raises(LinAlgError, match="Matrix 1 .* component of node 2, of size 3, has no fixed node"):
        solve(L, b, fixed=torch.arange(5) == 0, method=method)


@both_precisions
@pytest.mark.parametrize("method", ["direct", "iterative"])
def test_singular_without_zero_sums(method, dtype, device):
    with pytest.raises(LinAlgError, match="singular"):
        solve(laplacian(dtype, device, "sym"), torch.ones(90, dtype=dtype, device=device), method=method)


@given(n=st.integers(2, 12), seed=st.integers(0, 999), symmetric=st.booleans())
def test_rank_lost_to_within_rounding(n, seed, symmetric):
    rng = np.random.default_rng(seed)
    left, right = rng.normal(size=(2, n, n - 1)) * 10 ** rng.uniform(-4, 4, size=(2, n, 1))
    with pytest.raises(LinAlgError, match="singular"):
        factorize(full(torch.tensor(left @ (left if symmetric else right).T)))


@pytest.mark.parametrize(
    ("W", "message"),
    [
        (full(torch.tensor([[1.0, 2], [2, 4]])), "pivot of exactly zero"),
        (sm.Operator(path(), torch.ones(2)), "too few non-zero entries"),
        (full(torch.zeros(2, 2)), "singular"),
        (sm.Operator(sm.triangular(2), torch.tensor([1.0, 1, 0])), "zero on the diagonal at node 1"),
        (sm.Operator(sm.diagonals(20, [1]), torch.ones(19)), "zero on the diagonal at node 0"),
    ],
)
def test_exactly_singular(W, message):
    for function in (factorize, logdet, lambda W: solve(W, torch.ones(W.shape[0]))):
        with pytest.raises(LinAlgError, match=message):
            function(W)


def test_growth_in_the_factors_is_caught():
    """Wilkinson's matrix is well conditioned, but partial pivoting doubles its last column at each step."""
    matrix = torch.eye(80, dtype=F64) - 0.99 * torch.ones(80, 80, dtype=F64).tril(-1)
    matrix += 1e-40
    matrix[:, -1] = 1
    b = torch.randn(80, dtype=F64)
    with pytest.raises(LinAlgError, match="no stable factorisation.*residual"):
        solve(full(matrix), b, method="direct")
    for method in ("gmres", "auto"):
        close(matrix @ solve(full(matrix), b, method=method), b, 1e-8)


@pytest.mark.parametrize(
    ("matrix", "for_logdet", "for_cg"),
    [
        ([[1.0, 2], [2, 1]], "not positive definite", "indefinite"),
        ([[-2.0, 1], [1, -2]], "not positive definite", "indefinite"),
        ([[2.0, 1], [0.5, 2]], "not symmetric", "not symmetric"),
    ],
)
def test_definiteness_is_needed(matrix, for_logdet, for_cg, device):
    W = full(torch.tensor(matrix, device=device))
    with pytest.raises(LinAlgError, match=for_logdet):
        logdet(W)
    with pytest.raises(LinAlgError, match=for_cg):
        solve(W, torch.tensor([1.0, 0], device=device), method="cg")


def test_negative_determinant():
    with pytest.raises(LinAlgError, match="negative"):
        logdet(sm.Operator(sm.triangular(2), torch.tensor([1.0, 1, -1])))


@pytest.mark.parametrize("method", METHODS[1:])
def test_no_convergence(method, device):
    W, b = laplacian(device=device).add_diagonal(0.1), leaf(90, device=device)
    with pytest.raises(
        LinAlgError, match=r"did not converge: after 2 iterations the relative residual is \d"
    ):
        solve(W, b, method=method, maxiter=2)
    with pytest.raises(LinAlgError, match="stopped falling"):
        solve(W, b, method=method, rtol=1e-30, maxiter=10**6)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("pattern", [sm.symmetric(2), sm.triangular(2)])
def test_input_that_is_not_finite(pattern, bad):
    W, b = sm.Operator(pattern, torch.tensor([2.0, 1, 2])), torch.ones(2)
    spoilt_W, spoilt_b = sm.Operator(pattern, torch.tensor([2, bad, 2])), torch.tensor([1, bad])
    for call in (
        lambda: solve(spoilt_W, b),
        lambda: solve(spoilt_W, b, method="gmres"),
        lambda: solve(W, spoilt_b),
        lambda: solve(W, spoilt_b, fixed=[False, True]),
        lambda: solve(W, b, method="gmres", x0=spoilt_b),
        lambda: logdet(spoilt_W),
        lambda: expm_multiply(spoilt_W, b),
        lambda: expm_multiply(W, spoilt_b),
    ):
        with pytest.raises(ValueError, match="NaN or infinite"):
            call()


@pytest.mark.parametrize("method", ["direct", "cg"])
def test_an_overflowed_gradient_is_passed_on(method):
    b = leaf(90, 2)
    x = solve(laplacian().add_diagonal(1.0), b, method=method)
    (grad,) = torch.autograd.grad(x, b, torch.tensor([1, torch.inf]).expand(90, 2))
    assert grad[:, 0].isfinite().all() and not grad[:, 1].isfinite().any()


def test_overflow():
    with pytest.raises(LinAlgError, match="overflows"):
        solve(sm.Operator(sm.toeplitz(200, [-1, 0]), torch.tensor([2.0, 1])), torch.ones(200))
    with pytest.raises(OverflowError, match="overflows"):
        expm_multiply(full(torch.full((2, 2), 60.0)), torch.ones(2))
    with pytest.raises(ValueError, match="implicit steps"):
        expm_multiply(-1e9 * laplacian(), leaf(90))


@pytest.mark.parametrize("derived", [False, True])
def test_stale_factors(derived):
    theta, b = torch.tensor([2.0, 1, 2], dtype=F64, requires_grad=True), torch.ones(2, dtype=F64)
    W = sm.Operator(sm.symmetric(2), theta)
    factors = factorize(W.add_diagonal(1.0) if derived else W)
    x = solve(W, b)
    with torch.no_grad():
        theta += 1
    for call in (lambda: factors.solve(b), factors.logdet, x.sum().backward):
        with pytest.raises(RuntimeError, match="in ?place"):
            call()


def test_replaced_data():
    theta = torch.nn.Parameter(torch.tensor([[2.0, 1, 2]] * 3))
    factors = factorize(sm.Operator(sm.symmetric(2), theta))
    theta.data = theta.data[:1]
    with pytest.raises(RuntimeError, match="replaced"):
        factors.solve(torch.ones(2))


def test_a_factorisation_keeps_its_own_mask():
    fixed = torch.tensor([True, False, True])
    factors = factorize(sm.Operator(path(), torch.tensor([1.0, 3])).laplacian(), fixed=fixed)
    fixed[:] = False
    close(factors.solve(torch.tensor([1.0, 0, 0])), [1, 1 / 4, 0])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"W": torch.eye(3)}, TypeError, "needs an Operator"),
        ({"W": full(torch.ones(3, 2))}, ValueError, "square"),
        ({"W": full(torch.eye(3).half())}, TypeError, "single or double"),
        ({"W": full(torch.eye(3)).to("meta")}, ValueError, "device"),
        (
            {"W": full(torch.eye(3)).to("meta"), "b": torch.ones(3, device="meta"), "method": "cg"},
            NotImplementedError,
            "meta",
        ),
        ({"b": [1.0, 2, 3]}, TypeError, "dense tensor"),
        ({"b": torch.ones(3, dtype=F64)}, TypeError, "dtype"),
        ({"b": torch.ones(2, 3)}, ValueError, "dim=-1"),
        ({"b": torch.tensor(1.0)}, ValueError, "3 nodes"),
        ({"dim": 0}, ValueError, "dim must be"),
        ({"fixed": [0, 1, 2]}, TypeError, "not indices"),
        ({"fixed": [True]}, ValueError, "3 nodes"),
        (
            {"fixed": torch.ones(2, 3).bool(), "b": torch.ones(2, 2, 3), "dim": -1},
            ValueError,
            r"fixed\[:, None",
        ),
        ({"fixed": torch.ones(2, 3).bool(), "b": torch.ones(4, 3, 1)}, ValueError, "broadcast"),
        ({"method": "lu"}, ValueError, "method must be one of"),
        ({"method": "triangular"}, ValueError, "both sides"),
        ({"rtol": 0}, ValueError, "rtol"),
        ({"rtol": float("nan")}, ValueError, "rtol"),
        ({"maxiter": -1}, ValueError, "maxiter"),
        ({"x0": torch.ones(4)}, ValueError, "x0 has shape"),
        ({"preconditioner": "ilu"}, ValueError, "preconditioner must be one of"),
        ({"W": full(torch.eye(3) + 0.1), "preconditioner": "laplacian"}, ValueError, "no positive entry"),
        ({"preconditioner": lambda r: r[:2]}, ValueError, "like the residual"),
        ({"nullspace": True}, ValueError, "nullspace must be one of"),
        ({"nullspace": "constant"}, ValueError, "row 0 sums to 1"),
        ({"return_info": "yes"}, TypeError, "return_info"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        solve(**{"W": full(torch.eye(3)), "b": torch.ones(3), **changes})
