"""Nested dissection, with the CPU's kernels and as the plain torch that a GPU runs, against dense algebra."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.linalg import LinAlgError
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import structmat as sm
from structmat.linalg import factorize, logdet, solve
from structmat.linalg.solvers import METHODS, auto, dissection, triangular
from structmat.linalg.solvers.dissection import factors, fronts
from structmat.linalg.solvers.dissection.cpu import schedule
from tests.helpers import check_step, close, leaf

F64 = torch.float64


@pytest.fixture(params=["kernels", "plain"])
def dissected(request, monkeypatch):
    """Small patterns are dissected too, their levels fall into several groups, and their trees into pieces."""
    monkeypatch.setattr(dissection, "DISSECT_FROM", 0)
    rows = [row._replace(cost=lambda *_: 1e-9) if row is dissection.METHOD else row for row in METHODS]
    monkeypatch.setattr(auto, "METHODS", rows)
    monkeypatch.setattr(fronts, "limits", lambda device: fronts.Limits(3000, 20, 200))
    monkeypatch.setattr(schedule, "_LEAST_WORK", 0)
    monkeypatch.setattr(schedule, "_LEAST_VALUES", 0)
    if request.param == "plain":
        monkeypatch.setattr(factors, "has_kernels", lambda device: False)


def heat(grid, theta):
    return sm.Operator(grid, theta.exp()).laplacian().add_diagonal(0.5)


def one_by_one(f, matrices):
    """torch's batched LU fails on MKL once any test has called `set_num_threads`."""
    return f(matrices) if matrices.dim() == 2 else torch.stack([f(matrix) for matrix in matrices])


def check_everything(make, theta, fixed, kind=factors.Dissection):
    n = fixed.shape[-1]
    eye = torch.eye(n, dtype=F64, device=theta.device)

    def ours(theta, b):
        kept = factorize(make(theta), fixed=fixed)
        assert isinstance(kept._equations.inverse.solver.factors, kind)
        return kept.solve(b) * kept.logdet()[..., None, None]

    def theirs(theta, b):
        matrix = torch.where(fixed[..., None], eye, make(theta).to_dense())
        return one_by_one(torch.inverse, matrix) @ b * one_by_one(torch.logdet, matrix)[..., None, None]

    check_step(ours, theirs, theta, leaf(*theta.shape[:-1], n, 1, device=theta.device), tolerance=1e-9)
    inverse = one_by_one(torch.inverse, torch.where(fixed[..., None], eye, make(theta).to_dense()))
    close(factorize(make(theta), fixed=fixed).inverse_diagonal(), inverse.diagonal(0, -2, -1) * ~fixed)


@settings(max_examples=25)
@given(data=st.data())
def test_any_grid(data, dissected, device):
    axes = data.draw(st.integers(1, 3))
    shape = [data.draw(st.integers(1, [90, 19, 6][axes - 1])) for _ in range(axes)]
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    mask = rng.random(shape) < data.draw(st.sampled_from([1, 0.8, 0.3]))
    mask.flat[:2] = True
    grid = sm.grid(
        shape,
        connectivity=data.draw(st.integers(1, axes)),
        radius=data.draw(st.sampled_from([1, 1, 2])),
        periodic=[data.draw(st.booleans()) for _ in shape],
        mask=None if mask.all() else mask,
    )
    batch = data.draw(st.sampled_from([(), (3,)]))
    fixed = torch.tensor(rng.random((*batch, grid.shape[0])) < data.draw(st.sampled_from([0, 0.2])))
    if not triangular.triangle(grid):
        check_everything(
            lambda t: heat(grid, t), leaf(*batch, grid.n_params, device=device), fixed.to(device)
        )


@pytest.mark.parametrize(("shape", "periodic"), [((17, 23), False), ((16, 18), True), ((16, 17, 2), False)])
def test_slanted_cuts(shape, periodic, dissected, device):
    grid = sm.grid(shape, periodic=periodic)
    fixed = torch.rand(grid.shape[0], device=device) < 0.1
    check_everything(lambda t: heat(grid, t), leaf(grid.n_params, device=device), fixed)


@pytest.mark.parametrize("name", ["square", "far entries", "one-sided zeros"])
def test_entries_beyond_the_grids_offsets(name, dissected, device):
    grid = sm.grid((17, 16))
    far = sm.random(272, density=0.002, symmetric=name == "far entries", seed=0)

    def make(theta):
        A, ones = heat(grid, theta), theta.new_ones(far.n_params)
        if name == "square":
            return A @ A
        return A + (
            sm.Operator(far, ones).laplacian() if name == "far entries" else sm.Operator(far, 0 * ones)
        )

    check_everything(
        make, leaf(grid.n_params, device=device), torch.zeros(272, dtype=torch.bool, device=device)
    )


@pytest.mark.parametrize("count", [3, 19])
def test_many_right_hand_sides(count, dissected, device):
    grid = sm.grid((18, 20))
    W, b = heat(grid, leaf(2, grid.n_params, device=device)), leaf(2, 360, count, device=device)
    close(W @ solve(W, b), b)


def test_matrices_that_are_not_definite(dissected, device):
    grid, directed = sm.grid((6, 7)), sm.grid((6, 7), symmetric=False)
    indefinite = sm.Operator(grid, leaf(grid.n_params, device=device)).add_diagonal(0.3)
    for W in (indefinite, heat(directed, leaf(directed.n_params, device=device))):
        b = leaf(42, device=device)
        close(W @ solve(W, b), b, 1e-9)
    with pytest.raises(LinAlgError, match="not positive definite"):
        logdet(indefinite)


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_singular(dtype, dissected, device):
    grid = sm.grid((9, 11))
    for _ in range(5):  # the last pivot is noise of either sign
        W = sm.Operator(grid, torch.rand(grid.n_params, dtype=dtype, device=device))
        with pytest.raises(LinAlgError, match="singular.*no fixed node"):
            factorize(W.laplacian())
        with pytest.raises(LinAlgError, match="singular"):
            factorize(W.laplacian("sym"))


def test_a_step_stays_on_its_device():
    """On the meta device, reading a value back would raise."""
    grid, operations = sm.grid((64, 64)), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert all(t.is_meta for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)), (
                function
            )
            operations.append(function)
            return function(*args, **(kwargs or {}))

    def step(batch):
        theta = torch.empty(batch, grid.n_params, device="meta", requires_grad=True)
        factors = factorize(heat(grid, theta), fixed=torch.empty(4096, dtype=torch.bool, device="meta"))
        loss = factors.solve(theta.new_empty(4096, 2)).sum() + factors.logdet().sum()
        assert torch.autograd.grad(loss, theta)[0].shape == theta.shape
        return len(operations)

    step(2)
    with Watch():
        few = step(2)
        assert step(8) == 2 * few
