"""`eigsh` with a mass matrix, fixed nodes, `sigma` and Hermitian matrices, against dense torch and SciPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse.linalg
import threadpoolctl
import torch
from torch import func

import structmat as sm
from structmat.linalg import eigsh, pencil
from tests.helpers import check_step, close, leaf

F64, C128 = torch.float64, torch.complex128
GRID = sm.grid((6, 7))
N, EDGES = GRID.shape[0], GRID.n_params
ARROWS = sm.Pattern(N, *GRID.endpoints())


@pytest.fixture(params=["dense", "factors"])
def way(request, monkeypatch):
    if request.param == "factors":
        monkeypatch.setattr(pencil, "DENSE_ROWS", 0)


def stiffness(t):
    """A Laplacian, which is magnetic if t is complex."""
    if not t.is_complex():
        return sm.Operator(GRID, t.exp()).laplacian()
    links = sm.Operator(ARROWS, -t.exp()) + sm.Operator(ARROWS, -t.exp().conj()).T
    return links.add_diagonal(sm.Operator(GRID, t.real.exp()).degree().to(t.dtype))


def consistent_mass(m):
    links = sm.Operator(GRID, 1 + m.square())
    return links.add_diagonal(1.2 * links.degree())


def dense_pairs(W, k, which="smallest", mass=None, fixed=None, sigma=None):
    identity = torch.eye(W.shape[-1], dtype=W.dtype, device=W.device)
    spread = identity if fixed is None else identity[:, ~fixed]
    M = identity if mass is None else mass.to_dense() if isinstance(mass, sm.Operator) else mass.diag()
    change = spread @ torch.linalg.cholesky(spread.T @ M.to(W.dtype) @ spread).inverse().mH
    values, vectors = torch.linalg.eigh(change.mH @ W.to_dense() @ change)
    ranks = (values - sigma).abs() if sigma is not None else -values if which == "largest" else values
    chosen = ranks.argsort()[:k].sort().values
    vectors = change @ vectors[:, chosen]
    first = (vectors.abs() >= vectors.abs().amax(0) / 2).byte().argmax(0, keepdim=True)
    return values[chosen], vectors * vectors.gather(0, first).sgn().conj()


def joined(pairs):
    return torch.cat([pairs[0][..., None, :], pairs[1]], -2)


@pytest.mark.parametrize("dtype", [F64, C128])
@pytest.mark.parametrize(
    ("mass", "options"),
    [
        (consistent_mass, {}),
        (consistent_mass, {"which": "largest", "fixed": torch.arange(N) < 7}),
        (consistent_mass, {"sigma": 0.4}),
        (lambda m: m[:N].exp(), {"sigma": 2.5, "fixed": torch.arange(N) % 9 == 0}),
        (lambda m: None, {}),
    ],
)
def test_values_vectors_and_gradients(mass, options, dtype, way, device):
    options = {name: value.to(device) if name == "fixed" else value for name, value in options.items()}
    check_step(
        lambda t, m: joined(eigsh(stiffness(t), 3, mass=mass(m), **options)),
        lambda t, m: joined(dense_pairs(stiffness(t), 3, mass=mass(m), **options)),
        *(leaf(EDGES, dtype=dtype, device=device), leaf(EDGES, device=device)),
        tolerance=1e-7,
    )


@pytest.mark.parametrize(("dtype", "which"), [(F64, "smallest"), (C128, "largest")])
def test_a_mass_matrix_where_only_products_fit(dtype, which, monkeypatch, device):
    monkeypatch.setattr(pencil, "DENSE_ROWS", 0)
    monkeypatch.setattr(pencil, "_FACTOR_SECONDS", 0)
    test_values_vectors_and_gradients(consistent_mass, {"which": which}, dtype, None, device)


@pytest.mark.parametrize("dtype", [F64, C128])
def test_forward_mode(dtype, way):
    inputs, tangents = ((torch.randn(EDGES, dtype=dtype), torch.randn(EDGES, dtype=F64)) for _ in range(2))

    def using(pairs):
        fixed = torch.arange(N) < 5
        return lambda t, m: joined(pairs(stiffness(t), 2, mass=consistent_mass(m), fixed=fixed, sigma=0.3))

    close(func.jvp(using(eigsh), inputs, tangents), func.jvp(using(dense_pairs), inputs, tangents), 1e-7)


@pytest.mark.parametrize("place", [0, 20])
def test_sigma_on_an_eigenvalue(place, way):
    theta = leaf(EDGES)
    sigma = place and torch.linalg.eigvalsh(stiffness(theta).to_dense())[place].item()
    check_step(
        lambda t: joined(eigsh(stiffness(t), 4, sigma=sigma)),
        lambda t: joined(dense_pairs(stiffness(t), 4, sigma=sigma)),
        theta,
        tolerance=1e-7,
    )


@pytest.mark.parametrize("dtype", [F64, C128])
@pytest.mark.parametrize(("sigma", "k"), [(4.0, 7), (4.01, 7), (None, 3)])
def test_every_copy_is_found(sigma, k, dtype, way):
    """An evenly weighted square has the eigenvalue 4 once for each row but one."""
    L = sm.Operator(sm.grid((8, 8)), torch.ones(112, dtype=dtype)).laplacian()
    values, vectors = eigsh(L, k, sigma=sigma)
    close(values, dense_pairs(L, k, sigma=sigma)[0])
    close((vectors.mH @ vectors, L @ vectors), (torch.eye(k, dtype=dtype), vectors * values), 1e-8)


def test_a_mask_for_each_sample_and_no_mass_where_it_is_set():
    W, fixed = stiffness(leaf(EDGES, dtype=torch.float32)), torch.rand(2, N) < 0.3
    values, vectors = eigsh(W, 2, fixed=fixed, mass=1.0 * ~fixed)
    for sample in range(2):
        want = dense_pairs(W.to(F64), 2, fixed=fixed[sample])
        close((values[sample], vectors[sample]), tuple(part.float() for part in want))
    assert not vectors[fixed].any()


@pytest.mark.parametrize("options", [{"which": "largest"}, {"sigma": 1.0}])
def test_mhd1280b(options, data):
    W = sm.read(data / "mhd1280b.mtx", dtype=C128)
    theirs = {"which": "LA"} if "which" in options else options
    want = scipy.sparse.linalg.eigsh(W.to_scipy().tocsc(), 5, return_eigenvectors=False, **theirs)
    close(eigsh(W, 5, **options)[0], np.sort(want), 1e-9)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"mass": sm.Operator(GRID, torch.ones(EDGES)).add_diagonal(1.0)}, ValueError, "positive definite"),
        ({"mass": sm.Operator(ARROWS, torch.ones(EDGES)).add_diagonal(9.0)}, ValueError, "mass must be symm"),
        ({"mass": sm.as_operator(torch.eye(3))}, ValueError, "mass has shape"),
        ({"mass": 1.0 * (torch.arange(N) != 9), "fixed": torch.arange(N) < 4}, ValueError, "at node 9"),
        ({"mass": 2.0}, TypeError, "mass must be"),
        ({"fixed": torch.arange(N) > 0}, ValueError, "1 free rows"),
        ({"fixed": torch.ones(N, dtype=torch.bool)}, ValueError, "0 free rows"),
        ({"fixed": [0, 1]}, TypeError, "bool mask"),
        ({"sigma": 1j}, ValueError, "finite real"),
        ({"sigma": 1, "which": "largest"}, ValueError, "only one"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        eigsh(stiffness(torch.zeros(EDGES)), 2, **arguments)


@pytest.mark.parametrize("sigma", [-1e7, 1e7])
def test_a_sigma_far_outside_the_spectrum(sigma, way):
    check_step(
        lambda t: joined(eigsh(stiffness(t), 3, sigma=sigma)),
        lambda t: joined(dense_pairs(stiffness(t), 3, sigma=sigma)),
        leaf(EDGES),
        tolerance=1e-7,
    )


@pytest.mark.parametrize("seed", [6, 8, 9])
@pytest.mark.parametrize(("copies", "sigma"), [(4, 1e5), (2, 1e6)])
def test_no_copy_is_missed_from_a_sigma_in_a_wide_gap(copies, sigma, seed):
    """Seen from there, the eigenvalues of the lower band differ by 10⁻⁵ or less."""
    values = torch.cat([torch.arange(256) // copies, torch.tensor([10 * sigma])]).double()
    order = torch.randperm(257, generator=torch.Generator().manual_seed(seed))
    found = eigsh(sm.Operator(sm.diagonals(257, [0]), values[order]), 6, sigma=sigma)[0]
    close(found, values[-7:-1], 1e-9)


def test_scipys_threads_rest_during_the_iterations_and_are_then_restored(monkeypatch):
    def counts():
        pools = threadpoolctl.threadpool_info()
        return {pool["num_threads"] for pool in pools if pool.get("threading_layer") == "pthreads"}

    seen, real = [], scipy.sparse.linalg.eigsh
    monkeypatch.setattr(scipy.sparse.linalg, "eigsh", lambda *a, **k: seen.append(counts()) or real(*a, **k))
    L, before = sm.Operator(sm.grid(300), torch.ones(299).double()).laplacian(), counts()
    eigsh(L, 3)
    assert seen and all(found <= {1} for found in seen)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda k: eigsh(L, k), range(2, 8)))
    assert counts() == before
