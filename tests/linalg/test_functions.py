"""logdet and expm_multiply against dense torch.linalg."""

import math

import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import given
from hypothesis import strategies as st

import structmat as sm
from structmat.linalg import expm_multiply, factorize, logdet
from tests.helpers import check_step, close, dense, leaf, path, pattern_named

F64 = torch.float64


def test_logdet_of_a_path(backend, device):
    theta = torch.tensor([2.0, 3], device=device, requires_grad=True)
    value = logdet(sm.Operator(path(), theta, backend=backend).laplacian().add_diagonal(1.0))
    close((value, *torch.autograd.grad(value, theta)), (math.log(29), [11 / 29, 8 / 29]))


@given(n=st.integers(1, 25), density=st.floats(0, 0.5), seed=st.integers(0, 999), tied=st.booleans())
def test_logdet_with_stored_zeros_and_fixed_nodes(n, density, seed, tied):
    """A zero weight still has a gradient, though the factor's entries that carry it are zero."""
    rng = np.random.default_rng(seed)
    mask = rng.random((n, n)) < density
    mask = mask | mask.T | np.eye(n, dtype=bool)
    values = rng.normal(size=(2, n, n)) * (rng.random((2, n, n)) < 0.3) * mask
    values += values.transpose(0, 2, 1)
    values += np.eye(n) * (1 + np.abs(values).sum(-1, keepdims=True))
    pattern = sm.from_mask(mask | (rng.random((n, n)) < 0.1 * (not tied)), symmetric=tied)
    theta = torch.stack([pattern.params_from(matrix) for matrix in values]).requires_grad_()
    fixed = torch.tensor(rng.random((2, n)) < 0.2)
    check_step(
        lambda t: factorize(sm.Operator(pattern, t), fixed=fixed).logdet(),
        lambda t: torch.where(fixed[..., None], torch.eye(n), dense(pattern, t)).logdet(),
        theta,
    )


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_logdet_of_a_normalised_grid(dtype, device):
    """Normalising leaves the matrix symmetric only to within rounding."""
    grid = sm.grid((13, 14), connectivity=2)
    check_step(
        lambda t: logdet(sm.Operator(grid, t.exp()).laplacian("sym").add_diagonal(0.1)),
        lambda t: sm.Operator(grid, t.exp()).laplacian("sym").add_diagonal(0.1).to_dense().logdet(),
        leaf(grid.n_params, dtype=dtype, device=device),
    )


@pytest.mark.parametrize("pattern", [sm.triangular(4), sm.banded(4, 0, 1), sm.triangular(4, unit=True)])
@pytest.mark.parametrize("dtype", [F64, torch.complex128])
def test_logdet_of_a_triangle(pattern, dtype, device):
    theta = (-1 - torch.rand(2, pattern.n_params, dtype=dtype, device=device)).requires_grad_()
    check_step(lambda t: logdet(sm.Operator(pattern, t)), lambda t: dense(pattern, t).logdet(), theta)
    fixed = torch.tensor([True, True, False, False])
    close(
        factorize(sm.Operator(pattern, theta), fixed=fixed).logdet(),
        dense(pattern, theta)[:, 2:, 2:].logdet(),
    )


def test_logdet_of_a_hermitian_matrix(device):
    root, pattern = leaf(5, 5, dtype=torch.complex128, device=device), sm.from_mask(np.ones((5, 5)))
    check_step(
        lambda r: logdet(sm.Operator(pattern, (r @ r.mH).flatten())), lambda r: (r @ r.mH).logdet().real, root
    )


def test_logdet_of_a_stiffness_matrix(data):
    matrix = scipy.io.mmread(data / "bcsstk13.mtx")
    pattern = sm.from_mask(matrix)
    theta = pattern.params_from(matrix).requires_grad_()
    value, root = logdet(sm.Operator(pattern, theta)), torch.linalg.cholesky(torch.tensor(matrix.toarray()))
    close(value, 2 * root.diagonal().log().sum())
    inverse = torch.cholesky_inverse(root)[pattern.terms.rows, pattern.terms.cols]
    close(torch.autograd.grad(value, theta)[0], inverse, 1e-8)


@pytest.mark.parametrize("name", ["grid laplacian", "small triangle", "circulant", "multigraph", "grid 1x1"])
@pytest.mark.parametrize(("scale", "dtype"), [(0, F64), (3, F64), (1, torch.float32), (1, torch.complex128)])
def test_expm_multiply(name, scale, dtype, device):
    pattern = pattern_named(name)
    check_step(
        lambda t, x: expm_multiply(sm.Operator(pattern, t), x),
        lambda t, x: torch.linalg.matrix_exp(dense(pattern, t)) @ x,
        (scale * leaf(pattern.n_params, dtype=dtype, device=device)).detach().requires_grad_(),
        leaf(pattern.shape[0], 2, dtype=dtype, device=device),
    )


def test_expm_multiply_with_batches(backend, device):
    pattern = sm.grid((2, 3)).laplacian()
    check_step(
        lambda t, x: expm_multiply(sm.Operator(pattern, t, backend=backend), x, dim=-1),
        lambda t, x: (torch.linalg.matrix_exp(dense(pattern, t)) @ x[..., None])[..., 0],
        leaf(1, 3, 7, device=device),
        leaf(2, 3, 6, device=device),
    )


def test_long_diffusion_keeps_a_few_vectors_a_step():
    theta, saved = torch.full((2,), 100.0, dtype=F64, requires_grad=True), []
    W = -sm.Operator(path(), theta).laplacian()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = expm_multiply(W, torch.tensor([3.0, 0, 0], dtype=F64))
    close(y, [1, 1, 1])
    assert len(saved) < 300  # of more than 2,000 products


@pytest.mark.parametrize(
    "make",
    [
        lambda: sm.circulant(4096),
        lambda: sm.toeplitz(4096),
        lambda: sm.convolution((32, 32), 24, 24, 3, padding=1),
        lambda: sm.kron(torch.ones(48, 48), sm.from_mask(np.ones((48, 48)))),
    ],
    ids=["circulant", "toeplitz", "convolution", "kronecker"],
)
def test_the_exponential_lists_no_entries(make, monkeypatch):
    pattern = make()
    W = sm.Operator(pattern, torch.randn(pattern.n_params, dtype=F64) / (pattern.nnz / pattern.shape[0]))
    term = want = x = torch.rand(pattern.shape[0], dtype=F64)
    for k in range(1, 25):
        term = W @ term / k
        want = want + term
    monkeypatch.setattr("structmat._util.memory.memory_size", lambda: 48 << 20)
    close(expm_multiply(W, x), want)
