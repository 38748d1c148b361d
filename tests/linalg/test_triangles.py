"""Patterns that are triangular only in another order of their nodes, against dense torch.linalg."""

import numpy as np
import pytest
import torch
from torch.linalg import LinAlgError

import structmat as sm
from structmat.linalg import factorize, logdet, slogdet, solve
from structmat.linalg.solvers import triangular
from tests.helpers import check_step, close, dense, leaf

F64 = torch.float64


def shuffled(n, density):
    rng = np.random.default_rng(n)
    mask, order = np.tril(rng.random((n, n)) < density) | np.eye(n, dtype=bool), rng.permutation(n)
    return sm.from_mask(mask[order][:, order])


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("pattern", [shuffled(9, 1), shuffled(40, 0.1)], ids=["dense", "sparse"])
def test_solves_and_determinants(pattern, masked, device):
    n = pattern.shape[0]
    theta = (1 + torch.rand(2, pattern.n_params, dtype=F64, device=device)).requires_grad_()
    fixed, b = torch.rand(2, n, device=device) < 0.3 * masked, leaf(n, 3, device=device)
    options = {"fixed": fixed} if masked else {}

    def matrix(t):
        return torch.where(fixed[..., None], torch.eye(n).to(t), dense(pattern, t))

    assert solve(sm.Operator(pattern, theta), b, return_info=True, **options)[1].method == "triangular"
    check_step(
        lambda t, b: solve(sm.Operator(pattern, t), b, **options),
        lambda t, b: matrix(t).inverse() @ b,
        theta,
        b,
        tolerance=1e-9,
    )
    check_step(
        lambda t: factorize(sm.Operator(pattern, t), **options).logdet(), lambda t: matrix(t).logdet(), theta
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_signed_and_complex(dtype):
    pattern = shuffled(9, 1)
    W = sm.Operator(pattern, leaf(pattern.n_params, dtype=dtype)).add_diagonal(torch.arange(9).to(dtype) - 4)
    close(tuple(slogdet(W)), tuple(torch.linalg.slogdet(W.to_dense())), 1e-4)
    b = leaf(9, dtype=dtype)
    close(solve(W, b, method="triangular"), torch.linalg.solve(W.to_dense(), b), 1e-4)


def test_an_ill_conditioned_masked_convolution_has_its_exact_determinant():
    mask = torch.ones(3, 3, 9, dtype=torch.bool)
    mask[..., 4], mask[..., 5:] = mask[..., 4].tril(), False
    kernel = 3 * torch.randn(mask.shape, dtype=F64)
    kernel[..., 4].fill_diagonal_(2)
    W = sm.Operator(sm.convolution((20, 20), 3, 3, 3, padding=1).prune(~mask.flatten()), kernel[mask])
    close((logdet(W), *slogdet(W)), (1200 * np.log(2), 1.0, 1200 * np.log(2)))


def test_a_long_cycle_is_no_triangle():
    W = sm.Operator(sm.circulant(5, [0, 1]), torch.tensor([2.0, 1.0]))
    close(slogdet(W).logabsdet, np.log(33), 1e-6)
    with pytest.raises(ValueError, match="every order"):
        solve(W, torch.ones(5), method="triangular")


def test_a_zero_pivot_is_named_in_the_callers_order():
    pattern = shuffled(9, 1)
    matrix = dense(pattern, torch.ones(pattern.n_params))
    matrix[3, 3] = 0
    for call in (logdet, factorize):
        with pytest.raises(LinAlgError, match="at node 3"):
            call(sm.Operator(pattern, pattern.params_from(matrix)))


def test_the_order_is_sought_once_and_not_for_symmetric_patterns(monkeypatch):
    sought, indices_of = [], triangular.indices_of
    monkeypatch.setattr(triangular, "indices_of", lambda p: sought.append(p) or indices_of(p))
    pattern = shuffled(30, 0.1)
    for _ in range(2):
        W = sm.Operator(pattern, 1 + torch.rand(pattern.n_params))
        logdet(W), solve(W, torch.ones(30))
    for other in (
        sm.grid((9, 7)).laplacian(),
        sm.grid((4, 5, 6), symmetric=False),
        sm.toeplitz(50),
        sm.circulant(50),
        sm.convolution((8, 8), 2, 2, 3, padding=1),
    ):
        assert not triangular.triangle(other)
    assert sought == [pattern]


@pytest.mark.parametrize(("matrices", "columns"), [(65_536, 1), (1, 524_281)])
def test_a_dense_triangle_keeps_to_the_limits_of_gpu_libraries(matrices, columns, device, monkeypatch):
    shapes, routine = [], torch.linalg.solve_triangular
    monkeypatch.setattr(
        torch.linalg,
        "solve_triangular",
        lambda a, b, upper: shapes.append(b.shape) or routine(a, b, upper=upper),
    )
    W = sm.Operator(sm.triangular(2), 1 + torch.rand(matrices, 3, device=device))
    b = torch.randn(matrices, 2, columns, device=device)
    close(W.to_dense() @ solve(W, b), b)
    assert len(shapes) == 2 and all(count <= 65_535 and k <= 524_280 for count, _, k in shapes)
