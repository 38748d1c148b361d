"""Checkpoints, hooks and reference counts, for every function that solves or keeps factors."""

import contextlib
import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import structmat as sm
from structmat.linalg import expm_multiply, factorize, solve
from structmat.linalg.solver import Solver
from structmat.linalg.solvers import dissection
from structmat.linalg.system import System
from tests.helpers import close, leaf

GRID = sm.grid((3, 4))
FIXED = torch.arange(12) == 5


def laplacian(theta):
    return sm.Operator(GRID, theta.exp()).laplacian()


def heat(theta):
    return laplacian(theta).add_diagonal(0.5)


def field(theta, b):
    factors = factorize(heat(theta), fixed=FIXED)
    draws = factorize(heat(theta.detach())).sample(1, generator=torch.Generator().manual_seed(0))
    return factors.solve(b) * factors.logdet() + factors.inverse_diagonal() * draws[0]


FUNCTIONS = {
    "solve": lambda t, b: solve(heat(t), b),
    "fixed": lambda t, b: solve(laplacian(t), b, fixed=FIXED, method="cg", return_info=True)[0],
    "nullspace": lambda t, b: solve(laplacian(t), b - b.mean(), nullspace="constant"),
    "fallback": lambda t, b: solve(heat(t), b, preconditioner=torch.clone, maxiter=1),
    "indefinite": lambda t, b: solve(sm.Operator(GRID, 2 + t.exp()).add_diagonal(0.1), b),
    "steps": lambda t, b: factorize(heat(t), method="iterative").solve(b, steps=2),
    "field": field,
    "exponential": lambda t, b: expm_multiply(-laplacian(t), b),
}


@pytest.fixture(autouse=True)
def small_grids_are_dissected(monkeypatch):
    monkeypatch.setattr(dissection, "DISSECT_FROM", 0)


def gradients(step, theta, x, hook=None):
    """Of two steps. Reentrant checkpoints need `backward`."""
    theta, x = inputs = [t.detach().requires_grad_() for t in (theta, x)]
    for _ in range(2):
        x = step(theta, x)
        if hook:
            x.register_hook(hook)
    x.square().sum().backward()
    return tuple(t.grad for t in inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_checkpoints_and_hooks(name, dtype):
    f, inputs = FUNCTIONS[name], (leaf(GRID.n_params, dtype=dtype), leaf(12, dtype=dtype))
    want = gradients(f, *inputs)
    for reentrant in (False, True):
        close(gradients(lambda t, x, r=reentrant: checkpoint(f, t, x, use_reentrant=r), *inputs), want)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        close(gradients(f, *inputs), want)
    close(gradients(f, *inputs, lambda g: g.mul_(0.5)), gradients(f, *inputs, lambda g: g * 0.5))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("masked", [False, True])
def test_one_factorisation_serves_many_checkpoints(masked, dtype, reentrant):
    pattern = GRID.laplacian() + sm.diagonals(12, [0])

    def run(wrap):
        theta, x = (t.clone().requires_grad_() for t in inputs)
        factors = factorize(sm.Operator(pattern, theta), fixed=FIXED if masked else None)
        y = x
        for _ in range(3):
            y = wrap(lambda y: factors.solve(y) + factors.logdet() * factors.inverse_diagonal(), y)
        y.square().sum().backward()
        return theta.grad, x.grad

    inputs = torch.rand(pattern.n_params, dtype=dtype) + 0.5, torch.rand(12, dtype=dtype)
    close(run(lambda f, y: checkpoint(f, y, use_reentrant=reentrant)), run(lambda f, y: f(y)))


def test_solvers_are_freed_with_their_last_reference():
    def alive():
        return sum(issubclass(type(item), (Solver, System)) for item in gc.get_objects(0))

    inputs = leaf(GRID.n_params), leaf(12)
    for f in FUNCTIONS.values():  # an import or a compilation may keep its callers' frames
        gradients(f, *inputs)
    gc.collect(0)
    gc.disable()
    try:
        for name, f in FUNCTIONS.items():
            gradients(f, *inputs)
            f(*inputs)
            assert not alive(), name
        for method in ("auto", "iterative"):
            for W in (laplacian(inputs[0]), heat(inputs[0])):
                with contextlib.suppress(torch.linalg.LinAlgError):
                    solve(W, inputs[1], method=method, maxiter=1)
            assert not alive(), method
    finally:
        gc.enable()
