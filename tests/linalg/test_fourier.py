"""Circulants and Toeplitz matrices, against dense torch and SciPy, and without their entries."""

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import torch
from torch.linalg import LinAlgError

import structmat as sm
from structmat.linalg import factorize, filters, logdet, slogdet, solve
from structmat.linalg.solvers import fourier, toeplitz
from structmat.linalg.solvers.fourier import causal
from structmat.linalg.system import System
from tests.helpers import check_step, close, dense, leaf

F64, C128 = torch.float64, torch.complex128


@pytest.fixture(autouse=True)
def unlisted(monkeypatch):
    """Small matrices go the way of large ones."""
    monkeypatch.setattr(filters, "FEW_TAPS", 0)
    monkeypatch.setattr(filters, "LARGE_FROM", 0)
    monkeypatch.setattr(causal, "BLOCK", 4)
    monkeypatch.setattr(System, "values", property(lambda _: pytest.fail("The entries were listed.")))


def solved_by(name, W, b, **options):
    x, info = solve(W, b, return_info=True, **options)
    assert info.method == name, info
    return x


CIRCULANTS = {
    "even": lambda: sm.circulant(10),
    "odd": lambda: sm.circulant(9, [4, -1, 0, 2]),
    "image": lambda: sm.grid((4, 5), connectivity=2, periodic=True, share=True, symmetric=False),
    "laplacian": lambda: sm.grid((4, 6), periodic=True, share=True).laplacian(),
    "sum": lambda: sm.circulant(8).T + sm.circulant(8, [1]).freeze([True], torch.tensor([0.5])),
}


@pytest.mark.parametrize("dtype", [F64, C128])
@pytest.mark.parametrize("name", CIRCULANTS)
def test_circulants(name, dtype, device):
    pattern = CIRCULANTS[name]()
    n, theta = pattern.shape[0], leaf(3, pattern.n_params, dtype=dtype, device=device)

    def matrix(t):
        return dense(pattern, t) + 0.3 * torch.eye(n, device=device).double()

    check_step(
        lambda t, b: solved_by("fourier", sm.Operator(pattern, t).add_diagonal(0.3), b),
        lambda t, b: torch.linalg.solve(matrix(t), b),
        *(theta, leaf(3, n, 2, dtype=dtype, device=device)),
        tolerance=1e-9,
    )
    check_step(
        lambda t: torch.stack(
            [part.to(dtype) for part in slogdet(sm.Operator(pattern, t).add_diagonal(0.3))]
        ),
        lambda t: torch.stack([part.to(dtype) for part in torch.linalg.slogdet(matrix(t))]),
        theta,
        tolerance=1e-9,
    )


def test_a_periodic_field(device):
    grid = sm.grid((4, 6), periodic=True, share=True)

    def precision(t):
        return sm.Operator(grid, t.exp()).laplacian().add_diagonal(0.2)

    def ours(t):
        field = factorize(precision(t))
        return torch.cat([field.logdet()[None], field.inverse_diagonal()])

    def theirs(t):
        return torch.cat([precision(t).to_dense().logdet()[None], precision(t).to_dense().inverse().diag()])

    check_step(ours, theirs, theta := leaf(2, device=device))
    draws = factorize(precision(theta)).sample(20_000)
    close(draws.T.cov(), precision(theta).to_dense().inverse(), 0.05)
    for values, obstacle in ([3.0, 1, 0, 0], "not symmetric"), ([1.0, 2, 0, 2], "not positive definite"):
        with pytest.raises(LinAlgError, match=obstacle):
            logdet(sm.Operator(sm.circulant(4), torch.tensor(values)))


def test_a_singular_circulant(monkeypatch):
    monkeypatch.undo()
    blur = torch.rand(40)
    for taps in torch.ones(40, dtype=F64), torch.zeros(40), blur - blur.mean():
        with pytest.raises(LinAlgError, match="singular"):
            solve(sm.Operator(sm.circulant(40), taps), torch.ones_like(taps))


def test_a_narrow_circulant_keeps_its_tails(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(fourier, "NARROW_FROM", 0)
    W = sm.Operator(sm.circulant(60, [-1, 0, 1]), torch.tensor([-1, 50, -1], dtype=F64))
    source = torch.eye(60, dtype=F64)[0]
    solved_by("fourier", W, source + 1)
    torch.testing.assert_close(solved_by("direct", W, source), W.to_dense().inverse()[0], rtol=1e-9, atol=0)


def decaying(offsets, *batch, dtype=F64, device="cpu"):
    offsets = torch.as_tensor(offsets, device=device)
    noise = torch.randn(*batch, len(offsets), dtype=dtype, device=device)
    return (noise / (1 + offsets.abs()) ** 2 + 4 * (offsets == 0)).requires_grad_()


@pytest.mark.parametrize("dtype", [F64, C128])
@pytest.mark.parametrize(
    ("offsets", "method", "name"),
    [
        (range(-36, 1), "auto", "fourier"),
        (range(37), "auto", "fourier"),
        (range(-5, 1), "auto", "fourier"),
        (range(-36, 37), "auto", "gmres"),
        (range(-3, 30), "bicgstab", "bicgstab"),
        (range(-36, 20), "levinson", "levinson"),
    ],
)
def test_toeplitz_matrices(offsets, method, name, dtype, device):
    pattern = sm.toeplitz(37, list(offsets))
    check_step(
        lambda t, b: solved_by(name, sm.Operator(pattern, t), b, method=method),
        lambda t, b: torch.linalg.solve(dense(pattern, t), b),
        *(decaying(offsets, 2, dtype=dtype, device=device), leaf(2, 37, 3, dtype=dtype, device=device)),
        tolerance=1e-8,
    )


def covariance(n, length):
    lags = torch.arange(1 - n, n, dtype=F64)
    return sm.Operator(sm.toeplitz(n), (-((lags / length) ** 2)).exp())


def test_a_gaussian_process_with_uneven_noise_and_gaps():
    W, b = covariance(300, 8.0).add_diagonal(1e-4 * (1 + torch.rand(300, dtype=F64))), leaf(300)
    x, info = solve(W, b, return_info=True)
    close(x, torch.linalg.solve(W.to_dense(), b), 1e-8)
    assert info.method == "cg" and info.iterations < 60
    free = torch.arange(300) < 250
    close(solve(W, b * free, fixed=~free)[free], torch.linalg.solve(W.to_dense()[:250, :250], b[:250]), 1e-8)


def test_taps_that_do_not_decay_go_on_to_the_recursion():
    n, taps = 1200, torch.randn(2399, dtype=F64)
    taps[n - 1] = 0
    x = solved_by("levinson", sm.Operator(sm.toeplitz(n), taps), b := torch.randn(n, dtype=F64))
    close(x, scipy.linalg.solve(scipy.linalg.toeplitz(taps[:n].flip(0), taps[n - 1 :]), b), 1e-8)


@pytest.mark.parametrize("length", [20.0, torch.inf])
def test_a_singular_toeplitz_matrix(length, monkeypatch):
    monkeypatch.setattr(toeplitz, "_DENSE_ROWS", 0)
    with pytest.raises(LinAlgError, match="singular"):
        solve(covariance(60, length), leaf(60))


def test_an_ill_conditioned_filter_is_right_or_refused():
    taps, b = np.array([1, -1.3, 0.1]), np.random.default_rng(0).standard_normal(300)
    W = sm.Operator(sm.toeplitz(300, [0, -1, -2]), torch.tensor(taps))
    growing = solved_by("fourier", W, torch.tensor(b))
    np.testing.assert_allclose(growing, scipy.signal.lfilter([1], taps, b), rtol=1e-9)
    with pytest.raises(LinAlgError, match="ill-conditioned.*lstsq"):
        solve(W, W @ torch.tensor(b))
    with pytest.raises(LinAlgError, match="zero on the diagonal"):
        solve(sm.Operator(W.pattern, torch.tensor([0.0, 1, 1])), torch.ones(300))


@pytest.mark.parametrize(
    "options", [{"method": "fourier"}, {"method": "levinson"}, {"preconditioner": "circulant"}]
)
def test_other_patterns_are_refused_by_name(options, monkeypatch):
    monkeypatch.undo()
    with pytest.raises(ValueError, match="needs .*(Toeplitz|toeplitz)"):
        solve(sm.Operator(sm.grid(5), torch.ones(4)).add_diagonal(3.0), torch.ones(5), **options)
