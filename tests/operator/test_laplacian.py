"""A Laplacian keeps the θ of its weights, and gives solvers what was summed or normalised in double precision."""

import copy
import pickle
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import structmat as sm
from structmat.operator import degrees
from tests.helpers import check_step, close, dense, leaf

PATTERNS = {
    "grid": sm.grid((3, 4)),
    "graph": sm.graph([(0, 1), (2, 1), (3, 3), (1, 0), (4, 0)], n_nodes=12),
    "constants": sm.triangular(12, unit=True),
    "frozen grid": sm.grid((3, 4)).freeze(torch.arange(17) % 5 == 0, 0.5),
}


def laplacian(A):
    return torch.diag_embed(A.sum(-1)) - A


EYE = torch.eye(12, dtype=torch.float64)
STEPS = {
    "itself": (lambda W: W.laplacian(), laplacian),
    "heat": (lambda W: (0.3 * W.laplacian()).add_diagonal(1.0), lambda A: 0.3 * laplacian(A) + EYE),
    "sum": (
        lambda W: -(W + W.laplacian().T) / 3 + 2 * W.T.laplacian(),
        lambda A: -(A + laplacian(A).mT) / 3 + 2 * laplacian(A.mT),
    ),
    "part": (
        lambda W: W.laplacian().select([3, 0, 1], slice(1, 4)),
        lambda A: laplacian(A)[..., [3, 0, 1], 1:4],
    ),
    "twice": (lambda W: W.laplacian().T.laplacian(), lambda A: laplacian(laplacian(A).mT)),
    "square": (lambda W: W.laplacian() @ W.laplacian(), lambda A: laplacian(A) @ laplacian(A)),
    "prepared": (lambda W: W.laplacian().prepared().T, lambda A: laplacian(A).mT),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_theta_is_the_weights(name):
    p = PATTERNS[name]
    L = sm.Operator(p, theta := leaf(p.n_params)).laplacian()
    assert L.theta is theta and L.pattern == p.laplacian()
    close(sm.Operator(L.pattern, 2 * theta).to_dense(), laplacian(dense(p, 2 * theta)))


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("step", STEPS)
def test_against_dense(name, step, device):
    p, (ours, theirs) = PATTERNS[name], STEPS[step]
    theta = leaf(2, p.n_params, device=device)
    V = ours(sm.Operator(p, theta))
    want = theirs(dense(p, theta.cpu())).to(device)
    for same in (V, pickle.loads(pickle.dumps(V.detach()))):
        close((same.to_dense(), dense(same.pattern, same.theta)), (want, want))
    x = leaf(V.shape[-1], 3, device=device)
    check_step(
        lambda t, x: ours(sm.Operator(p, t)) @ x,
        lambda t, x: theirs(dense(p, t.cpu())).to(device) @ x,
        theta,
        x,
    )


@pytest.mark.parametrize("name", ["grid", "constants"])
def test_transforms_and_compilation(name):
    p, (ours, _) = PATTERNS[name], STEPS["sum"]

    def f(theta, x):
        V = ours(sm.Operator(p, theta))
        return V @ (V.T @ x) + sm.Operator(p, theta.abs()).laplacian("sym").add_diagonal(1.0) @ x

    inputs = leaf(p.n_params), leaf(12)
    assert torch.autograd.gradcheck(f, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    check_step(torch.compile(f, fullgraph=True, backend="aot_eager"), f, *inputs)
    thetas = leaf(3, p.n_params)
    close(torch.vmap(f, (0, None))(thetas, inputs[1]), torch.stack([f(t, inputs[1]) for t in thetas]))


def test_a_loop_sums_the_degrees_once(monkeypatch):
    calls, real = [], degrees.RowSums.apply
    monkeypatch.setattr(degrees.RowSums, "apply", lambda *args: calls.append(1) or real(*args))
    p, x = PATTERNS["grid"], leaf(12)

    def loop(L):
        with torch.no_grad():
            L @ x
        return L.T @ (L @ (L @ x))

    check_step(
        lambda t: loop(sm.Operator(p, t).laplacian()), lambda t: loop(laplacian(dense(p, t))), leaf(17)
    )
    assert len(calls) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_first_use_inside_a_checkpoint(reentrant):
    p, theta, x = PATTERNS["grid"], leaf(17), leaf(12)
    L = sm.Operator(p, theta).laplacian()
    checkpoint(
        L.matvec, checkpoint(L.matvec, x, use_reentrant=reentrant), use_reentrant=reentrant
    ).sum().backward()
    A = laplacian(dense(p, theta))
    close(theta.grad, torch.autograd.grad((A @ A @ x).sum(), theta)[0])


def test_several_backward_passes():
    p, theta, x = PATTERNS["constants"], leaf(66), leaf(12)
    L = sm.Operator(p, theta).laplacian().add_diagonal(1.0)
    for _ in range(2):
        (L @ x).sum().backward()
    close(theta.grad, 2 * torch.autograd.grad((laplacian(dense(p, theta)) @ x).sum(), theta)[0])
    assert torch.autograd.gradgradcheck(
        lambda t: sm.Operator(p, t).laplacian() @ x.square(), theta, fast_mode=True
    )


def test_what_is_kept_follows_the_operator_s_own_theta():
    V, x = 2 * sm.Operator(PATTERNS["grid"], torch.rand(17)).laplacian(), torch.randn(12)
    with torch.inference_mode():
        y = V @ x
    V.theta.mul_(2)
    close(V @ x, 2 * y)
    V.theta.requires_grad_()
    assert (V @ x).requires_grad


def test_derived_without_gradients_it_passes_none_on():
    with torch.no_grad():
        L = sm.Operator(PATTERNS["grid"], leaf(17)).laplacian()
    assert not (L @ torch.ones(12, dtype=torch.float64)).requires_grad


def test_a_layer_stays_a_laplacian_as_it_trains():
    layer = sm.nn.Linear.from_operator(sm.Operator(PATTERNS["grid"], torch.rand(17)).laplacian())
    layer(torch.randn(5, 12)).square().sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    assert layer.theta.shape == (17,) and layer(torch.ones(12)).abs().max() < 1e-4


CHAINS = {
    "shift": lambda L, a: (a * L).add_diagonal(1e-6),
    "sum": lambda L, a: sm.Operator(L.pattern.T, torch.zeros_like(L.theta)) + L.T / a - L.detach(),
    "view": lambda L, a: L.select(slice(1, None), slice(1, None)).prepared()[torch.tensor([1, 0])][0],
    "cast": lambda L, a: L.to(torch.float64).to(L.dtype),
    "more": lambda L, a: (L @ L).rescale(rows=a.expand(12)),
}


@pytest.mark.parametrize("kind", [None, "sym", "rw"])
@pytest.mark.parametrize("chain", CHAINS)
def test_double_precision_is_that_of_casting_the_weights_first(kind, chain):
    p, theta, a = PATTERNS["grid"], (torch.rand(2, 17) + 0.1).requires_grad_(), torch.tensor(4.0)
    if kind is None and chain == "more":
        chain = "shift"  # a product's entries are its own θ

    def matrix(theta):
        return dense(*CHAINS[chain](sm.Operator(p, theta).laplacian(kind), a.to(theta.dtype))._in_double())

    got, want = matrix(theta), matrix(theta.double())
    close(got, want, 1e-12)
    g = torch.randn_like(want)
    close(*(torch.autograd.grad(A, theta, g)[0] for A in (got, want)), 1e-6)


def test_history_yields_to_the_operator_s_own_theta():
    make = lambda: sm.Operator(PATTERNS["grid"], torch.rand(17)).laplacian("sym")  # noqa: E731
    L = make()
    L.theta.mul_(2)
    for V in (L, L.add_diagonal(1.0), copy.deepcopy(L)):
        close(V._in_double()[1].float(), V.theta)
    (L := make()).theta.requires_grad_()
    L._in_double()[1].sum().backward()
    assert L.theta.grad is not None


def test_history_passes_no_gradient_that_the_operator_would_not():
    theta, a = torch.rand(17, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    with torch.no_grad():
        L = sm.Operator(PATTERNS["grid"], theta).laplacian("rw")
    (a * L)._in_double()[1].sum().backward()
    assert theta.grad is None and a.grad is not None


@pytest.mark.parametrize("step", [lambda L, A: 1.0 * L, lambda L, A: A + L, lambda L, A: L + A])
def test_history_is_bounded(step):
    theta = torch.rand(17)
    L, A = (sm.Operator(PATTERNS["grid"], t).laplacian("sym") for t in (theta, torch.rand(17)))
    gone = weakref.ref(theta)
    del theta
    for _ in range(40):
        L = step(L, A)
    assert gone() is None


@pytest.mark.parametrize(
    "weights", [sm.grid(1), sm.grid((2, 2), mask=[[1, 0], [0, 1]]), sm.diagonals(4, [2])]
)
def test_a_pattern_derived_from_a_laplacian_counts_the_entries_that_it_has(weights):
    """A node without edges has no term on the diagonal."""
    pattern = sm.Operator(weights, torch.ones(weights.n_params)).laplacian().pattern.scale(2.0)
    entries = set(zip(pattern.terms.rows.tolist(), pattern.terms.cols.tolist(), strict=True))
    assert pattern.nnz == pattern.untie().nnz == len(entries)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["grid", "frozen grid"])
def test_a_traced_laplacian_follows_its_inputs(name):
    p = PATTERNS[name]

    class Heat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.theta = torch.nn.Parameter(leaf(p.n_params))

        def forward(self, x):
            return (2 * sm.Operator(p, self.theta).laplacian()).add_diagonal(1.0) @ x

    model, x = Heat(), leaf(p.shape[0])
    traced = torch.jit.trace(model, torch.ones_like(x))
    model.theta.data.mul_(3)
    close(traced(x), x + 2 * laplacian(dense(p, model.theta)) @ x)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda L: pickle.loads(pickle.dumps(L))])
@pytest.mark.parametrize("kind", ["sym", "rw"])
def test_a_copy_of_a_normalised_laplacian_solves_as_accurately(kind, duplicate):
    p, theta, b = (
        PATTERNS["grid"],
        torch.rand(17, dtype=torch.float32) + 0.5,
        torch.ones(12, dtype=torch.float32),
    )
    L = duplicate(sm.Operator(p, theta).laplacian(kind))
    A = dense(p, theta.double())
    d = A.sum(1)
    want = laplacian(A) / (d[:, None] if kind == "rw" else (d[:, None] * d).sqrt())
    x = sm.linalg.solve(L.add_diagonal(1e-6), b)
    torch.testing.assert_close(
        x, torch.linalg.solve(want + 1e-6 * EYE, b.double()).float(), rtol=1e-5, atol=0
    )
