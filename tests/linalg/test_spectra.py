"""Eigenpairs, signed determinants, variances, samples and SciPy's operators, against dense torch.linalg."""

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import func
from torch.linalg import LinAlgError

import structmat as sm
from structmat.linalg import eigsh, factorize, pencil, slogdet
from structmat.linalg.solvers import dissection
from tests.helpers import check_step, close, dense, leaf

F64 = torch.float64
GRID = sm.grid((7, 8))


@pytest.fixture(params=["dense", "factors", "products"])
def way(request, monkeypatch):
    if request.param != "dense":
        monkeypatch.setattr(pencil, "DENSE_ROWS", 0)
    if request.param == "products":
        monkeypatch.setattr(pencil, "_FACTOR_SECONDS", 0)


def dense_pairs(W, k, which="smallest", mass=None):
    roots = torch.ones_like(W.diagonal()) if mass is None else mass.rsqrt()
    values, vectors = torch.linalg.eigh(roots[..., None] * W.to_dense() * roots[..., None, :])
    part = slice(k) if which == "smallest" else slice(-k, None)
    vectors = (roots[..., None] * vectors)[..., part]
    first = (vectors.abs() >= vectors.abs().amax(-2, keepdim=True) / 2).byte().argmax(-2, keepdim=True)
    return values[..., part], vectors * vectors.gather(-2, first).sign()


def joined(pairs):
    return torch.cat([pairs[0][..., None, :], pairs[1]], -2)


KINDS = {
    "laplacian": lambda t: sm.Operator(GRID, t.exp()).laplacian(),
    "normalised": lambda t: sm.Operator(GRID, t.exp()).laplacian("sym"),
    "indefinite": lambda t: sm.Operator(GRID, t).add_diagonal(t[..., :56]),
}


@pytest.mark.parametrize("which", ["smallest", "largest"])
@pytest.mark.parametrize("kind", KINDS)
def test_values_vectors_and_gradients(kind, which, way, device):
    make = KINDS[kind]
    check_step(
        lambda t, m: joined(eigsh(make(t), 3, which=which, mass=m.exp())),
        lambda t, m: joined(dense_pairs(make(t), 3, which, m.exp())),
        leaf(2, GRID.n_params, device=device),
        leaf(56, device=device),
        tolerance=1e-7,
    )


def test_single_precision(way, device):
    theta = leaf(GRID.n_params, dtype=torch.float32, device=device)
    make = KINDS["laplacian"]
    check_step(
        lambda t: joined(eigsh(make(t), 4)), lambda t: joined(dense_pairs(make(t.double()), 4)).float(), theta
    )


@pytest.mark.parametrize("k", [3, 6])
def test_repeated_eigenvalues(k, way, device):
    """The loss sees only the space that the vectors span, so differences can check its gradient."""
    grid = sm.grid((8, 8))
    theta, mass = (
        torch.ones(size, dtype=F64, device=device, requires_grad=True) for size in (grid.n_params, 64)
    )
    weights = leaf(64, 64, device=device).detach()

    def loss(pairs, theta, mass):
        values, vectors = pairs(sm.Operator(grid, theta).laplacian(), k, mass=mass)
        return values.sum() + (weights * (vectors @ vectors.T)).sum()

    grads = torch.autograd.grad(loss(eigsh, theta, mass), (theta, mass))
    u, v = torch.randn_like(theta), torch.randn_like(mass)
    ends = [loss(dense_pairs, theta + h * u, mass + h * v) for h in (1e-6, -1e-6)]
    close(grads[0] @ u + grads[1] @ v, (ends[0] - ends[1]) / 2e-6, 1e-6)


def test_k_that_cuts_through_a_repeated_eigenvalue(way, device):
    grid = sm.grid((8, 8))
    theta = torch.ones(grid.n_params, dtype=F64, device=device, requires_grad=True)
    values, vectors = eigsh(sm.Operator(grid, theta).laplacian(), 2)
    with pytest.raises(LinAlgError, match="repeated.*Raise k"):
        torch.autograd.grad(vectors[:20, 1].sum(), theta, retain_graph=True)
    # The value alone has a subgradient.
    i, j = grid.endpoints(device)
    close(torch.autograd.grad(values[1], theta)[0], (vectors[i, 1] - vectors[j, 1]) ** 2)


@pytest.mark.parametrize("scale", [1, 1e-20, 0])
def test_every_copy_of_an_eigenvalue_is_found(scale, way, device):
    pattern = sm.block_diag(*[sm.grid(6)] * 7, sm.Pattern(3, [], []))
    L = sm.Operator(pattern, torch.full((35,), scale, dtype=F64, device=device)).laplacian()
    values, vectors = eigsh(L, 13)
    close(values / (scale or 1), dense_pairs(L, 13)[0] / (scale or 1))
    close((vectors.T @ vectors, L @ vectors), (torch.eye(13).to(vectors), vectors * values), 1e-8)
    assert torch.equal(eigsh(L, 13)[1], vectors) or device.type != "cpu"


def test_transforms(device):
    theta, make = leaf(2, GRID.n_params, device=device).detach(), KINDS["laplacian"]

    def using(pairs):
        return lambda t: joined(pairs(make(t), 2, mass=1 + t[:56] ** 2))[:5]

    for transform in (func.jacrev, func.jacfwd):
        close(*(func.vmap(transform(using(pairs)))(theta) for pairs in (eigsh, dense_pairs)), 1e-8)
    for second in (
        func.hessian,
        lambda f: func.jacrev(func.jacrev(f)),
        lambda f: func.jacfwd(func.jacfwd(f)),
    ):
        with pytest.raises(NotImplementedError, match="first derivatives"):
            second(lambda t: eigsh(make(t), 2)[0].sum())(theta[0])


def test_eigsh_names_the_cause(monkeypatch):
    L = KINDS["laplacian"](leaf(GRID.n_params))
    for arguments, error, message in [
        ({"W": L.normalize("abs")}, ValueError, "not symmetric"),
        ({"W": L * 1j}, ValueError, "not Hermitian"),
        ({"k": 57}, ValueError, "k is 57"),
        ({"k": 0}, ValueError, "k must"),
        ({"which": "SM"}, ValueError, "which must be"),
        ({"mass": torch.arange(56.0, dtype=F64)}, ValueError, "mass must be positive.*node 0"),
        ({"mass": torch.ones(5, dtype=F64)}, ValueError, "mass has shape"),
    ]:
        with pytest.raises(error, match=message):
            eigsh(**{"W": L, "k": 2, **arguments})
    for name, value in {"DENSE_ROWS": 0, "_FACTOR_SECONDS": 0, "MAX_RESTARTS": 1}.items():
        monkeypatch.setattr(pencil, name, value)
    with pytest.raises(LinAlgError, match="did not converge"):
        eigsh(sm.Operator(sm.grid(400), torch.ones(399)).laplacian(), 2)


@settings(max_examples=30)
@given(n=st.integers(1, 12), density=st.floats(0, 0.5), seed=st.integers(0, 999), is_complex=st.booleans())
def test_slogdet_with_pivoting(n, density, seed, is_complex):
    rng = np.random.default_rng(seed)
    pattern = sm.from_mask((rng.random((n, n)) < density) | np.eye(n, dtype=bool)[rng.permutation(n)])
    real, imaginary = torch.tensor(rng.normal(size=(2, 2, pattern.n_params)))
    check_step(
        lambda t: torch.stack(slogdet(sm.Operator(pattern, t))),
        lambda t: torch.stack(torch.linalg.slogdet(dense(pattern, t))),
        (torch.complex(real, imaginary) if is_complex else real).requires_grad_(),
        tolerance=1e-8,
    )


def test_slogdet_has_second_derivatives_and_refuses_a_singular_matrix(device):
    pattern = sm.grid((2, 3), symmetric=False, self_loops=True)
    theta = leaf(pattern.n_params, device=device)
    inverse = dense(pattern, theta).inverse()
    along = func.jacrev(lambda t: dense(pattern, t))(theta)
    want = -torch.einsum("ij,jkp,kl,liq->pq", inverse, along, inverse, along)
    close(func.hessian(lambda t: slogdet(sm.Operator(pattern, t)).logabsdet)(theta), want, 1e-9)
    with pytest.raises(LinAlgError, match="singular"):
        slogdet(sm.Operator(pattern, theta).laplacian())


@pytest.mark.parametrize("dissect_from", [0, 10**9])
@pytest.mark.parametrize("method", ["direct", "iterative"])
def test_variances_and_samples(method, dissect_from, monkeypatch, device):
    monkeypatch.setattr(dissection, "DISSECT_FROM", dissect_from)
    theta, fixed = leaf(2, GRID.n_params, device=device), torch.rand(56, device=device) < 0.1

    def field(theta):
        return factorize(KINDS["laplacian"](theta).add_diagonal(0.2), fixed=fixed, method=method)

    def covariance(theta):
        Q = KINDS["laplacian"](theta).add_diagonal(0.2).to_dense()
        return torch.where(fixed[:, None] | fixed, torch.eye(56).to(Q), Q).inverse() * ~fixed

    check_step(
        lambda t: field(t).inverse_diagonal(),
        lambda t: covariance(t).diagonal(0, 1, 2),
        theta,
        tolerance=1e-8,
    )
    draws = field(theta).sample(20_000, generator=torch.Generator().manual_seed(1))
    assert torch.equal(draws, field(theta).sample(20_000, generator=torch.Generator().manual_seed(1)))
    assert draws.shape == (2, 20_000, 56) and not draws[..., fixed].any()
    close(draws.mT @ draws / 20_000, covariance(theta), 0.04)
    with pytest.raises(NotImplementedError, match="no derivative"):
        draws.sum().backward()


def test_fields_that_are_diagonal_complex_or_indefinite(device):
    factors = factorize(sm.Operator(sm.diagonals(2, [0]), torch.tensor([4.0, 0.25], device=device)))
    close((factors.inverse_diagonal(), factors.sample(9000).std(0)), ([0.25, 4], [0.5, 2]), 0.03)
    matrix = torch.tensor([[2, 1j], [-1j, 1]], device=device)
    factors = factorize(sm.as_operator(matrix))
    draws = factors.sample(9000)
    close((factors.inverse_diagonal(), draws.T @ draws.conj() / 9000), ([1, 2], matrix.inverse()), 0.04)
    factors = factorize(KINDS["indefinite"](leaf(GRID.n_params, device=device)))
    for call in (factors.inverse_diagonal, lambda: factors.sample(1)):
        with pytest.raises(LinAlgError, match="not positive definite"):
            call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("masked", [False, True])
def test_a_factorisation_as_scipys_operator(masked, dtype, device):
    pattern, fixed = sm.grid((2, 3), symmetric=False), torch.arange(6, device=device) == (2 if masked else 9)
    W = sm.Operator(pattern, leaf(pattern.n_params, dtype=dtype, device=device)).add_diagonal(5.0)
    inverse = (
        torch.where(fixed[:, None], torch.eye(6, device=device), W.to_dense()).inverse().numpy(force=True)
    )
    operator = factorize(W, fixed=fixed if masked else None).to_linear_operator()
    np.testing.assert_allclose(operator @ (1j * np.eye(6)), 1j * inverse, atol=1e-6)
    np.testing.assert_allclose(operator.H @ np.arange(6), inverse.conj().T @ np.arange(6), atol=1e-6)


def test_other_libraries_work_or_point_to_the_right_call():
    W, b = KINDS["laplacian"](leaf(GRID.n_params)).add_diagonal(1.0), leaf(56).detach()
    inverse = factorize(W).to_linear_operator()
    values = scipy.sparse.linalg.eigsh(W.to_linear_operator(), 3, sigma=0, OPinv=inverse)[0]
    close(eigsh(W, 3)[0], np.sort(values))
    for call, name in [
        (lambda: torch.linalg.solve(W, b), "sm.linalg.solve"),
        (lambda: torch.linalg.eigh(W), "sm.linalg.eigsh"),
        (lambda: torch.logdet(W), "sm.linalg.logdet"),
        (lambda: torch.linalg.svdvals(W), "to_dense"),
        (lambda: scipy.sparse.linalg.cg(W, b.numpy()), "to_linear_operator"),
        (lambda: scipy.sparse.linalg.lsqr(W, b.numpy()), "to_linear_operator"),
    ]:
        with pytest.raises(TypeError, match=name):
            call()
