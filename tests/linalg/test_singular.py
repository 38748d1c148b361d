"""Every method means the same by singular, and `nullspace` takes what is a Laplacian to its dtype's rounding."""

import pytest
import torch
from torch.linalg import LinAlgError

import structmat as sm
from structmat.linalg import factorize, logdet, solve
from tests.helpers import close

F32, F64 = torch.float32, torch.float64
GRID = sm.grid((7, 8))
WAYS = {
    "auto": {},
    "cg": {"method": "iterative"},
    "jacobi": {"method": "iterative", "preconditioner": "jacobi"},
    "gmres": {"method": "gmres"},
}


def stored(W):
    """Each entry rounded on its own, as in a file."""
    return sm.as_operator(W.to_sparse())


def centred(n, dtype=F32):
    b = torch.randn(n, dtype=dtype)
    return b - b.mean()


ROUNDED = {
    "uneven": lambda W: stored(W.laplacian()),
    "even": lambda W: stored(sm.Operator(GRID, torch.full_like(W.theta, 0.1)).laplacian()),
    "by hand": lambda W: (-W).add_diagonal(W.degree()),
    "symmetric": lambda W: stored(W.laplacian("sym")),
    "random walk": lambda W: stored(W.laplacian("rw")),
    "signless": lambda W: W.add_diagonal(W.degree()),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ROUNDED)
def test_singular_to_the_rounding_of_theta(name, way):
    L = ROUNDED[name](sm.Operator(GRID, torch.rand(GRID.n_params) + 0.1))
    for b in (torch.rand(56), L @ torch.rand(56)):
        with pytest.raises(LinAlgError, match="singular"):
            solve(L, b, **WAYS[way])
    close(solve(A := L.add_diagonal(1e-3), b, **WAYS[way]), A.to(F64).to_dense().inverse().float() @ b, 1e-3)


@pytest.mark.parametrize("way", ["auto", "cg", "jacobi"])
@pytest.mark.parametrize(("dtype", "shift"), [(F32, 2.0**-27 * 1.1), (F64, 3e-12)])
@pytest.mark.parametrize("symmetric", [True, False])
def test_a_laplacian_stays_one_however_its_weights_are_rounded(symmetric, dtype, shift, way):
    grid = sm.grid((7, 8), symmetric=symmetric)
    L = sm.Operator(grid, torch.rand(grid.n_params, dtype=dtype) + 0.1).laplacian().add_diagonal(shift)
    b = torch.ones(56, dtype=dtype)
    close(factorize(L, method="direct" if way == "auto" else "iterative").solve(b) * shift, b, 1e-3)
    close(solve(L, b, rtol=1e-2, **WAYS[way]) * shift, b, 0.1)


def test_a_complex_laplacian_does_too():
    weights = torch.rand(GRID.n_params, dtype=torch.complex64) + 0.1
    b = torch.ones(56, dtype=weights.dtype)
    close(solve(sm.Operator(GRID, weights).laplacian().add_diagonal(1e-8), b) * 1e-8, b, 1e-5)


@pytest.mark.parametrize("method", ["direct", "iterative"])
def test_nullspace_takes_rounded_degrees_as_exact(method):
    """On a long path their errors would outweigh the lowest eigenvalue."""
    W = sm.Operator(sm.grid(5000), torch.rand(4999) + 0.1)
    b, L = centred(5000), stored(W.laplacian())
    flows = b.double().sub(b.double().mean()).cumsum(0)[:-1]
    want = torch.cat([flows.new_zeros(1), -(flows / W.theta).cumsum(0)])
    factors = factorize(L, nullspace="constant", method=method)
    for x in (solve(L, b, nullspace="constant", method=method), factors.solve(b)):
        close(x, (want - want.mean()).float(), 1e-6)
    with pytest.raises(LinAlgError, match="singular"):
        logdet(L)


def test_gradients_through_rounded_degrees(device):
    weights, b = torch.rand(GRID.n_params, device=device).add(0.1).requires_grad_(), centred(56).to(device)
    W, results = sm.Operator(GRID, weights), []
    for L in (W.laplacian(), (-W).add_diagonal(W.degree())):
        factors = factorize(L, nullspace="constant")
        loss = b @ factors.solve(b) + factors.logdet() + factors.inverse_diagonal().sum()
        results.append((loss, *torch.autograd.grad(loss, weights)))
    close(*results)


@pytest.mark.parametrize(
    ("dtype", "mean", "unit"), [(F32, 20, 1), (F32, 300, 3), (F32, 1e4, 1), (F64, 1e7, 1)]
)
def test_nullspace_takes_b_that_was_centred_in_its_own_dtype(dtype, mean, unit, device):
    L = sm.Operator(GRID, torch.ones(GRID.n_params, dtype=dtype, device=device)).laplacian()
    b = mean + torch.randn(56, 20, dtype=dtype, device=device)
    b = (b - b.mean(0)) / unit
    for function in (lambda b: solve(L, b, nullspace="constant"), factorize(L, nullspace="constant").solve):
        close(L @ function(b), b - b.mean(0))
        for unbalanced in (b + 0.1, torch.eye(56, dtype=dtype, device=device)[0]):
            with pytest.raises(ValueError, match="sum to zero"):
                function(unbalanced)


@pytest.mark.parametrize("way", WAYS)
def test_negative_weights_are_no_obstacle(way):
    weights = torch.rand(GRID.n_params, dtype=F64) + 1
    weights[[20, 70]] = -0.2
    L, b = sm.Operator(GRID, weights).laplacian(), centred(56, F64)
    close(solve(L, b, nullspace="constant", **WAYS[way]), L.to_dense().pinverse(1e-10) @ b, 1e-7)


@pytest.mark.parametrize("way", ["auto", "jacobi"])
def test_a_free_mesh_whose_cells_were_rounded_to_single_precision(way, device):
    cells, sides = torch.arange(20)[:, None] + torch.arange(3), torch.randn(20, 3, 2)
    sides -= sides.mean(1, keepdim=True)
    W, b = (
        sm.Operator(sm.elements(cells, sides @ sides.mT), torch.ones(20, device=device)),
        torch.ones(22, device=device),
    )
    with pytest.raises(LinAlgError):
        solve(W, b, **WAYS[way])
    held = W.to_dense().cpu().double()[1:, 1:]
    x = solve(W, b, fixed=torch.arange(22) == 0, **WAYS[way])
    close((x[1:] - 1).cpu(), torch.linalg.solve(held, torch.ones(21, dtype=F64)).float(), 1e-2)


def test_rounded_springs_stay_a_laplacian():
    stiffness = 1 + torch.rand(9, 1, 1)
    cells = torch.arange(9)[:, None] + torch.arange(2)
    springs = sm.elements(cells, stiffness * torch.tensor([[1.0, -1], [-1, 1]]))
    close(solve(sm.Operator(springs, torch.rand(9) + 1).add_diagonal(1e-9), torch.ones(10)), [1e9] * 10, 1e-4)
