"""Higher derivatives, torch.func and the compiler: right, or an error."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import structmat as sm
from structmat.linalg import expm_multiply, factorize, logdet, solve
from tests.helpers import close, dense, leaf

EYE = sm.diagonals(4, [0]).freeze([True] * 4, 3.0)
DEFINITE = sm.grid((2, 2)).laplacian() + EYE
GENERAL = sm.diagonals(4, [-2, 2]) + EYE
LOWER = sm.diagonals(4, [0]) + sm.diagonals(4, [-1]).freeze([True] * 3, 1.0) + EYE
FIXED = torch.tensor([False, True, False, False])


def with_identity_rows(matrix, fixed):
    return torch.where(fixed.to(matrix.device)[..., None], torch.eye(4).to(matrix), matrix)


def factored(theta, b):
    factors = factorize(sm.Operator(DEFINITE, theta), fixed=FIXED)
    return factors.solve(factors.solve(b)) * factors.logdet()


def dense_factored(theta, b):
    matrix = with_identity_rows(dense(DEFINITE, theta), FIXED)
    return torch.linalg.inv(matrix @ matrix) @ b * dense_logdet(matrix)


def dense_logdet(matrix):
    """By elimination in plain arithmetic, whose derivatives of every order and mode can be trusted."""
    if not len(matrix):
        return 0
    return matrix[0, 0].log() + dense_logdet(matrix[1:, 1:] - matrix[1:, :1] * matrix[:1, 1:] / matrix[0, 0])


def dense_exp(matrix):
    """Likewise: the second derivative of `torch.linalg.matrix_exp` loses digits."""
    term = total = torch.eye(4).to(matrix)
    for k in range(1, 16):
        term = term @ matrix / (32 * k)
        total = total + term
    return torch.linalg.matrix_power(total, 32)


CASES = {
    "direct": (
        lambda t, b: solve(sm.Operator(GENERAL, t), b, method="direct"),
        lambda t, b: torch.linalg.inv(dense(GENERAL, t)) @ b,
    ),
    "cg": (
        lambda t, b: solve(sm.Operator(DEFINITE, t), b, method="cg", rtol=1e-13, x0=b),
        lambda t, b: torch.linalg.inv(dense(DEFINITE, t)) @ b,
    ),
    "factorize": (factored, dense_factored),
    "triangular": (
        lambda t, b: solve(sm.Operator(LOWER, t), b) * logdet(sm.Operator(LOWER, t)),
        lambda t, b: torch.linalg.inv(dense(LOWER, t)) @ b * dense_logdet(dense(LOWER, t)),
    ),
    "expm": (
        lambda t, b: expm_multiply(sm.Operator(GENERAL, t), b),
        lambda t, b: dense_exp(dense(GENERAL, t)) @ b,
    ),
}


def forward_mode(f):
    def tangent(t, b):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(t, b), forward_ad.make_dual(b, t))).tangent

    return tangent


def second_order(f):
    def gradient(t, b):
        grads = torch.autograd.grad(f(t, b).square().sum(), (t, b), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in grads), (t, b))

    return gradient


def stacked(x):
    return torch.stack([x, x.flip(0), x / 2], 1)


def summed(f):
    return lambda t, b: f(t, b).square().sum()


TRANSFORMS = {
    "forward mode": forward_mode,
    "second order": second_order,
    "jacrev": lambda f: func.jacrev(f, (0, 1)),
    "hessian": lambda f: func.hessian(summed(f)),
    "jacfwd twice": lambda f: func.jacfwd(func.jacfwd(f)),
    "jacrev of jacfwd": lambda f: func.jacrev(func.jacfwd(f), 1),
    "vmap of theta": lambda f: lambda t, b: func.vmap(f, (1, None))(stacked(t), b),
    "per-sample gradients": lambda f: lambda t, b: func.vmap(func.grad(summed(f)), (None, 1))(t, stacked(b)),
    "grad of vmap": lambda f: lambda t, b: func.grad(summed(func.vmap(f, 1)))(stacked(t), stacked(b)),
    "vmap twice": lambda f: (
        lambda t, b: func.vmap(func.vmap(f, (1, None)), (None, 1))(stacked(t), stacked(b))
    ),
}


def inputs(device):
    return torch.rand(4, dtype=torch.float64, device=device, requires_grad=True), leaf(4, device=device)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("case", CASES)
def test_transform(case, transform, device):
    theta, b = inputs(device)
    close(*(TRANSFORMS[transform](f)(theta, b) for f in CASES[case]), 1e-10)


def test_second_order_through_recomputed_steps(device):
    theta, b = inputs(device)
    close(*(second_order(f)(9 * theta, b) for f in CASES["expm"]))


def test_vmap_over_masks(device):
    (theta, b), masks = inputs(device), torch.rand(3, 4, device=device) < 0.5
    x = func.vmap(lambda fixed: solve(sm.Operator(GENERAL, theta), b, fixed=fixed))(masks)
    close(x, torch.linalg.inv(with_identity_rows(dense(GENERAL, theta), masks)) @ b)


def test_autocast_changes_nothing(device):
    theta, b = (t.float() for t in inputs(device))
    with torch.autocast(device.type, torch.bfloat16):
        x = solve(sm.Operator(GENERAL, theta), b, method="gmres")
    close(x, CASES["direct"][1](theta, b))


@pytest.mark.parametrize("case", ["factorize", "triangular", "expm"])
def test_compiled_code_solves_with_each_calls_values(case, device):
    ours, theirs = CASES[case]
    compiled = torch.compile(summed(ours), backend="aot_eager")
    for _ in range(2):
        theta, b = inputs(device)
        close(*(torch.autograd.grad(f(theta, b), (theta, b)) for f in (compiled, summed(theirs))))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("case", ["direct", "expm"])
def test_recording_raises(case):
    class Model(torch.nn.Module):
        def forward(self, theta, b):
            return CASES[case][0](theta, b)

    tracers = [torch.jit.trace] if hasattr(torch.jit, "trace") else []  # torch 2.16 has no TorchScript
    for record in (*tracers, torch.export.export, lambda f, args: make_fx(f)(*args)):
        with pytest.raises(NotImplementedError, match="structmat.linalg"):
            record(Model(), inputs("cpu"))


def test_legacy_batched_gradients_raise():
    with pytest.raises(NotImplementedError, match="torch.func"):
        torch.autograd.functional.jacobian(CASES["direct"][0], inputs("cpu"), vectorize=True)
