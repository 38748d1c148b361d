"""Eigenpairs where they are hard: nodes of little mass, many components, and repeated eigenvalues."""

import gc
import weakref

import pytest
import torch
from torch import func
from torch.linalg import LinAlgError
from torch.utils.checkpoint import checkpoint

import structmat as sm
from structmat.linalg import eigsh, logdet, pencil, slogdet
from structmat.linalg.solver import Factored
from tests.helpers import check_step, close, leaf

F64 = torch.float64
SQUARE = sm.grid((5, 5))


@pytest.fixture(params=["dense", "factors"])
def way(request, monkeypatch):
    if request.param == "factors":
        monkeypatch.setattr(pencil, "DENSE_ROWS", 0)


def laplacian(pattern, weights):
    return sm.Operator(pattern, weights).laplacian()


def condensed_pairs(matrix, mass, keep, k):
    """The limit in which the other nodes have no mass, so that they follow the kept ones statically."""
    follow = -torch.linalg.solve(matrix[~keep][:, ~keep], matrix[~keep][:, keep])
    spread = torch.eye(len(keep)).to(matrix)[:, keep].index_put((~keep,), follow)
    roots = mass[keep].rsqrt()
    values, vectors = torch.linalg.eigh(roots[:, None] * (spread.T @ matrix @ spread) * roots)
    return values[:k], spread @ (roots[:, None] * vectors[:, :k])


def squared(pairs):
    return torch.cat([pairs[0][None], pairs[1].square()])


@pytest.mark.parametrize(("small", "shift"), [(1e-12, 0.1), (1e-30, 0.1), (1e-16, -1.0)])
def test_nearly_massless_nodes(small, shift, way, device):
    grid, keep = sm.grid((4, 5)), torch.arange(20, device=device) % 2 == 0
    mass = torch.where(keep, 1 + leaf(20, device=device).detach().abs(), small)

    def stiffness(t):
        return laplacian(grid, 1 + t.square()).add_diagonal(shift * keep.double())

    check_step(
        lambda t: squared(eigsh(stiffness(t), 3, mass=mass)),
        lambda t: squared(condensed_pairs(stiffness(t).to_dense(), mass, keep, 3)),
        leaf(grid.n_params, device=device),
        tolerance=1e-7,
    )


@pytest.mark.parametrize("weak", [1e-30, 1e-90])
def test_an_outlier_has_its_own_entry_and_gradient(weak, way, device):
    """In a normalised cut it does not move the other nodes, and follows them as the random walk does."""
    grid = sm.grid((4, 5))
    i, j = grid.endpoints(device)
    scales = torch.where((i == 7) | (j == 7), weak, torch.ones(len(i), dtype=F64, device=device))

    def ours(t):
        W = sm.Operator(grid, scales * (1 + t.square()))
        vector = eigsh(W.laplacian(), 2, mass=W.degree())[1][:, 1]
        return vector / vector[0]

    def by_the_walk(t):
        A = sm.Operator(grid, scales * (1 + t.square())).to_dense()
        rest, degrees = torch.arange(20, device=device) != 7, A.sum(1)
        roots = degrees[rest].rsqrt()
        values, vectors = torch.linalg.eigh(roots[:, None] * A[rest][:, rest] * roots)
        vector = torch.zeros_like(degrees).index_put((rest,), roots * vectors[:, -2])
        vector = A @ vector / degrees / values[-2]
        return vector / vector[0]

    check_step(ours, by_the_walk, leaf(grid.n_params, device=device), tolerance=1e-7)


def test_a_wrong_pair_is_refused(monkeypatch):
    eigh = torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda A: eigh(A + 1e-5 * torch.ones_like(A).tril(-3)))
    with pytest.raises(LinAlgError, match="cannot vouch.*at node"):
        eigsh(laplacian(SQUARE, leaf(40).exp()), 3)


@pytest.mark.parametrize("bridge", [0, 1e-14])
def test_thousands_of_components_give_the_same_vectors_twice(bridge):
    weights = 0.5 + torch.rand(3999, dtype=F64)
    weights[1::2] *= bridge
    L = laplacian(sm.grid(4000), weights)
    values, vectors = eigsh(L, 4)
    assert values.abs().max() < 1e-13 and (L @ vectors).abs().max() < 1e-13
    close(vectors.T @ vectors, torch.eye(4, dtype=F64))
    assert torch.equal(eigsh(L, 4)[1], vectors)


def test_a_matrix_that_is_symmetric_to_single_precision(way):
    X = torch.randn(60, 20)
    matrix = X.T @ (torch.rand(60, 1) * X)
    close(eigsh(sm.as_operator(matrix), 3)[0], torch.linalg.eigvalsh(matrix)[:3], 1e-5)


def heat(pairs, time):
    return (pairs[1] * (-time * pairs[0]).exp()) @ pairs[1].T


@pytest.mark.parametrize(
    ("dtype", "noise", "tolerance"), [(F64, 0, 1e-9), (F64, 1e-11, 1e-6), (torch.float32, 0, 1e-3)]
)
def test_a_heat_kernel_at_repeated_eigenvalues(dtype, noise, tolerance, device):
    theta, mass = (
        (1 + noise * torch.randn(size, dtype=dtype, device=device)).requires_grad_() for size in (40, 25)
    )
    check_step(
        lambda t, m: heat(eigsh(laplacian(SQUARE, t), 25, mass=m), 0.7),
        lambda t, m: torch.matrix_exp(-0.7 * laplacian(SQUARE, t).to_dense() / m[:, None]) / m,
        theta,
        mass,
        tolerance=tolerance,
    )


@pytest.mark.parametrize("which", ["smallest", "largest"])
def test_a_truncated_heat_kernel_against_differences(which, way):
    theta, weights, u = torch.ones(40, dtype=F64, requires_grad=True), leaf(25, 25), leaf(40)

    def loss(t):
        return (weights * heat(eigsh(laplacian(SQUARE, t), 3, which=which), 0.3)).sum()

    slope = (loss(theta + 1e-5 * u) - loss(theta - 1e-5 * u)) / 2e-5
    close(torch.autograd.grad(loss(theta), theta)[0] @ u, slope, 1e-6)


def ring_gradient_error(kernels, exact, noise, shift=0.0):
    """In float32, on a ring whose pairs of eigenvalues the noise only just parts."""
    ring, seeded = sm.grid(12, periodic=True), torch.Generator().manual_seed(0)
    errors = []
    for theta in 1 + noise * torch.randn(8, 12, generator=seeded):
        single, double = theta.clone().requires_grad_(), theta.double().requires_grad_()
        values, vectors = eigsh(laplacian(ring, single).add_diagonal(shift), 12)
        ours, theirs = kernels((values - shift, vectors)), exact(laplacian(ring, double).to_dense())
        weights = torch.randn(ours.shape, generator=seeded)
        (weights * (ours + theirs)).sum().backward()
        errors.append((single.grad - double.grad).abs().max() / double.grad.abs().max())
    return max(errors)


def test_heat_kernels_of_several_times_need_only_a_little_noise():
    error = ring_gradient_error(
        lambda pairs: torch.stack([heat(pairs, time) for time in (1, 3, 9)]),
        lambda L: torch.stack([torch.matrix_exp(-time * L) for time in (1, 3, 9)]),
        2e-3,
    )
    assert error < 1e-3


@pytest.mark.parametrize("shift", [0.0, 1.0])
@pytest.mark.parametrize("noise", [1e-6, 1e-5])
def test_a_late_heat_kernel_whose_constant_part_dwarfs_the_rest(noise, shift):
    error = ring_gradient_error(
        lambda pairs: heat(pairs, 30), lambda L: torch.matrix_exp(-30 * L), noise, shift
    )
    assert error < 1e-3


def test_a_loss_that_a_tidy_basis_would_hide():
    """Of the identity matrix, whose eigenvalues get no gradient in the standard basis."""
    pattern = sm.symmetric(3)
    check_step(
        lambda t: heat(eigsh(sm.Operator(pattern, t), 3), 1)[0, 1],
        lambda t: torch.matrix_exp(-sm.Operator(pattern, t).to_dense())[0, 1],
        pattern.params_from(torch.eye(3, dtype=F64)).requires_grad_(),
    )


def test_derivatives_that_cannot_be_had_are_refused():
    theta, (a, b) = torch.ones(40, dtype=F64), leaf(2, 25, 25).detach()

    def pairs(t):
        return eigsh(laplacian(SQUARE, t), 3)

    with pytest.raises(LinAlgError, match="repeated.*depends on the basis"):
        func.grad(lambda t: a[0] @ pairs(t)[1][:, 1])(theta)
    with pytest.raises(LinAlgError, match="repeated.*do not determine"):
        func.grad(lambda t: (a * heat(both := pairs(t), 1) + b * heat(both, 3)).sum())(theta)
    with pytest.raises(LinAlgError, match="repeated.*reverse mode"):
        func.jvp(lambda t: heat(pairs(t), 1), (theta,), (torch.randn_like(theta),))
    # A direction that keeps the symmetry splits nothing.
    close(func.jvp(lambda t: pairs(t)[0], (theta,), (theta,))[1], pairs(theta)[0])


JOBS = {
    "eigsh": lambda W: squared(eigsh(W, 2)),
    "logdet": logdet,
    "slogdet": lambda W: slogdet(W.add_diagonal(-2.0))[1],
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("job", JOBS)
def test_checkpoints_and_hooks(job, reentrant, way):
    def plain(t):
        return JOBS[job](laplacian(SQUARE, t.exp()).add_diagonal(1.0))

    def hooked(t):
        result = plain(t)
        if result.requires_grad:
            result.register_hook(lambda g: g.mul_(0.5))
        return result

    theta = leaf(40)
    want = torch.autograd.grad(plain(theta).square().sum(), theta)[0]
    with torch.autograd.graph.save_on_cpu():
        checkpoint(hooked, theta, use_reentrant=reentrant).square().sum().backward()
    close(theta.grad, want / 2, 1e-8)


@pytest.mark.parametrize("side", [16, 48], ids=["superlu", "dissection"])
@pytest.mark.parametrize("job", JOBS)
def test_factors_go_with_the_result(job, side, monkeypatch):
    made, grid = [], sm.grid((side, side))

    def recording(self, name, value):
        made.append(weakref.ref(self))
        object.__setattr__(self, name, value)

    monkeypatch.setattr(Factored, "__setattr__", recording)
    gc.disable()
    try:
        JOBS[job](laplacian(grid, leaf(grid.n_params).exp()).add_diagonal(1.0)).sum().backward()
        assert made and not any(factors() for factors in made)
    finally:
        gc.enable()
