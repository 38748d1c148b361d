"""The rule of `auto`, preconditioners, null spaces, reports and repeated steps."""

import pickle

import pytest
import torch
from torch import func
from torch.linalg import LinAlgError
from torch.utils.checkpoint import checkpoint

import structmat as sm
from structmat.linalg import factorize, solve
from structmat.linalg.solvers import METHODS, direct, dissection, superlu
from tests.helpers import check_step, close, dense, leaf

F64 = torch.float64
GRID = sm.grid((5, 6))
# A triangle, a path, and a node on its own.
PARTS = sm.graph([(0, 1), (1, 2), (0, 2), (3, 4), (4, 5), (5, 6)], n_nodes=8, symmetric=True)


def heat(theta, grid=GRID, shift=0.1):
    return sm.Operator(grid, theta.exp()).laplacian().add_diagonal(shift)


def method_for(W, **options):
    b = torch.randn(W.shape[-1], dtype=F64)
    x, info = solve(W, b[:, None], return_info=True, **options)
    close(W @ x, b[:, None].expand_as(x), 1e-8)
    return info.method


def test_auto_weighs_time():
    def on(pattern, *batch):
        return heat(leaf(*batch, pattern.n_params), pattern, 1.0)

    assert method_for(on(sm.grid((70, 70)))) == method_for(on(sm.grid((70, 70)), 3)) == "direct"
    assert method_for(on(sm.grid((44, 44, 44)))) == "cg"
    assert method_for(on(sm.random(12_000, density=0.0007, symmetric=True, seed=0))) == "cg"
    assert method_for(on(sm.banded(90, 0, 1))) == "triangular"


def test_auto_falls_back(monkeypatch):
    W = heat(leaf(GRID.n_params))
    with monkeypatch.context() as patch:
        patch.setattr(direct, "MAX_FACTOR_ENTRIES", 10)
        assert method_for(W) == "cg"
    cheap = [row._replace(cost=lambda *_: 1e-9) if row.family == "iterative" else row for row in METHODS]
    monkeypatch.setattr("structmat.linalg.solvers.auto.METHODS", cheap)
    assert method_for(W) == "cg" and method_for(W, maxiter=2) == "direct"
    monkeypatch.setattr(direct, "MAX_FACTOR_ENTRIES", 10)
    with pytest.raises(LinAlgError, match="did not converge"):
        method_for(W, maxiter=2)


@pytest.mark.parametrize("dissect_from", [0, 10**9])
def test_a_batch_that_does_not_fit_is_taken_in_pieces(dissect_from, monkeypatch):
    monkeypatch.setattr(dissection, "DISSECT_FROM", dissect_from)
    for method in (dissection, superlu):
        monkeypatch.setattr(method, "memory_size", lambda: 300_000)
    theta = leaf(40, GRID.n_params)

    def ours(theta, b):
        factors = factorize(heat(theta))
        pieces = factors._equations.inverse.solver.factors
        assert isinstance(pieces, direct.Pieces) and len(pieces.kept) < len(pieces.parts)
        return factors.solve(b)[..., 0] * factors.logdet()[:, None] + factors.inverse_diagonal().detach()

    def theirs(theta, b):
        inverse = heat(theta).to_dense().inverse()
        return (inverse @ b)[..., 0] * -inverse.logdet()[:, None] + inverse.diagonal(0, 1, 2).detach()

    check_step(ours, theirs, theta, leaf(30, 1))
    with pytest.raises(LinAlgError, match="Matrix 37 of the batch"):
        solve(heat(theta, shift=(torch.arange(40) != 37)[:, None].double()), leaf(30))


@pytest.mark.parametrize("method", ["auto", "cg", "bicgstab", "gmres"])
@pytest.mark.parametrize(("shape", "dim"), [((30,), None), ((30, 2), None), ((2, 3, 30), -1)])
def test_a_callers_preconditioner(shape, dim, method, device):
    theta, b = leaf(GRID.n_params, device=device), leaf(*shape, device=device)
    exact = factorize(heat(theta))

    def precondition(r):
        assert (r.shape, r.dtype) == (b.shape, b.dtype)
        return exact.solve(r, dim)

    def ours(theta, b):
        x, info = solve(heat(theta), b, dim=dim, method=method, preconditioner=precondition, return_info=True)
        assert info.iterations == 1
        return x

    check_step(ours, lambda t, b: solve(heat(t), b, dim=dim), theta, b)
    if method == "cg":
        close(func.jacrev(ours, 1)(theta, b), func.jacrev(lambda b: solve(heat(theta), b, dim=dim))(b))


def test_approximate_cholesky_saves_iterations(device):
    pytest.importorskip("approx_chol")
    grid = sm.grid((12, 12, 12))
    W, b = heat(2 * leaf(grid.n_params, device=device), grid, 1e-3), leaf(12**3, device=device)
    counts = [
        solve(W, b, method="cg", preconditioner=name, return_info=True)[1].iterations
        for name in ("auto", "laplacian", "jacobi")
    ]
    assert counts[0] == counts[1] < counts[2] / 4


@pytest.mark.parametrize("method", ["cg", "bicgstab", "gmres"])
def test_iterations_seldom_wait(method, monkeypatch):
    grid, waits = sm.grid((30, 30)), []
    W, b = heat(leaf(grid.n_params), grid, 0.02).detach(), torch.randn(900, dtype=F64)
    for name in ("__bool__", "item", "tolist", "__float__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda t, read=read: waits.append(1) or read(t))
    _, info = solve(W, b, method=method, preconditioner="jacobi", return_info=True)
    assert len(waits) < 30 + info.iterations / 8 < info.iterations / 2


@pytest.mark.parametrize("method", ["direct", "gmres"])
def test_info(method, device):
    W, b = heat(leaf(GRID.n_params, device=device)).detach(), leaf(30, 2, device=device).detach()
    fixed = torch.arange(30, device=device) < 4
    x, info = solve(W, b, fixed=fixed, method=method, rtol=1e-4, return_info=True)
    sizes = (b - W @ (b * fixed[:, None]))[4:].norm(dim=0)
    assert info.residual == pytest.approx(float(((b - W @ x)[4:].norm(dim=0) / sizes).max()), abs=1e-14)
    assert (info.method, info.iterations == 0) == (method, method == "direct") and info.residual <= 1e-4


def pseudo_inverse(theta):
    """Adding the projector on the null space, and taking it away again, keeps the gradient simple."""
    blocks = torch.block_diag(*(theta.new_ones(size, size) / size for size in (3, 4, 1)))
    return (sm.Operator(PARTS, theta.exp()).laplacian().to_dense() + blocks).inverse() - blocks, blocks


@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize("method", ["direct", "cg", "factorize"])
def test_nullspace(method, dtype, device):
    theta = leaf(2, 6, dtype=dtype, device=device)
    b = leaf(8, 3, dtype=dtype, device=device)
    b = (b - pseudo_inverse(theta)[1] @ b).detach().requires_grad_()

    def ours(theta, b):
        L = sm.Operator(PARTS, theta.exp()).laplacian()
        if method == "factorize":
            return factorize(L, nullspace="constant").solve(b)
        return solve(L, b, nullspace="constant", method=method, x0=b.detach())

    check_step(
        ours, lambda t, b: pseudo_inverse(t)[0] @ b, theta, b, tolerance=1e-4 if dtype != F64 else 1e-9
    )
    with pytest.raises(ValueError, match="sum to zero.*node 3.*of size 4"):
        ours(theta, b + 1e-3 * torch.tensor([0, 0, 0, 1, 0, 0, 0, 0], device=device)[:, None])


def test_nullspace_follows_the_values_and_the_fixed_nodes(device):
    L = sm.Operator(sm.grid(4), torch.tensor([2.0, 0, 1], device=device)).laplacian()
    b = torch.tensor([2.0, -2, 3, -3], device=device)
    close(solve(L, b, nullspace="constant"), [0.5, -0.5, 1.5, -1.5])
    close(solve(L, b, nullspace="constant", fixed=[True, False, False, False]), [2, 1, 1.5, -1.5])
    directed = sm.Operator(sm.grid(2, symmetric=False), torch.tensor([1.0, 2], device=device)).laplacian()
    with pytest.raises(ValueError, match="not symmetric"):
        solve(directed, b[:2], nullspace="constant")


def test_an_intrinsic_field(device):
    def ours(theta):
        factors = factorize(sm.Operator(PARTS, theta.exp()).laplacian(), nullspace="constant")
        return factors.logdet() + factors.inverse_diagonal()

    def theirs(theta):
        inverse, blocks = pseudo_inverse(theta)
        return inverse.diagonal() - (inverse + blocks).logdet()

    check_step(ours, theirs, leaf(6, device=device))


@pytest.mark.parametrize("method", ["direct", "iterative"])
@pytest.mark.parametrize("masked", [False, True])
def test_steps(masked, method, device):
    grid = sm.grid((2, 3), symmetric=False)
    fixed = torch.arange(6, device=device) == 2 if masked else None

    def run(theta, b, at_once):
        factors = factorize(heat(theta, grid, 1.0), fixed=fixed, method=method)
        if at_once:
            return factors.solve(b, -1, steps=3)
        return factors.solve(factors.solve(factors.solve(b, -1), -1), -1)

    def gradients(theta, b, at_once):
        grads = torch.autograd.grad(run(theta, b, at_once).square().sum(), (theta, b), create_graph=True)
        return torch.cat([grad.flatten() for grad in grads])

    inputs = leaf(2, 1, grid.n_params, device=device), leaf(1, 2, 6, device=device)
    for f in (run, gradients, func.jacfwd(run)):
        check_step(lambda t, b, f=f: f(t, b, True), lambda t, b, f=f: f(t, b, False), *inputs, tolerance=1e-7)


def test_steps_are_one_node():
    W, b = heat(leaf(GRID.n_params)), leaf(30)
    factors = factorize(W)
    x = factors.solve(b, steps=50)  # in torch 2.11, its node goes with it
    inputs = [node for node, _ in x.grad_fn.next_functions if node]
    assert len(inputs) == 2 and inputs[1].variable is b
    close(factors.solve(b, steps=0), b)
    with pytest.raises(ValueError, match="steps"):
        factors.solve(b, steps=-1)


def test_an_iterative_factorisation_keeps_its_options_and_factors_on_demand():
    theta = leaf(6).detach()
    factors = factorize(sm.Operator(PARTS, theta.exp()).laplacian(), method="iterative", nullspace="constant")
    inverse, twin = pseudo_inverse(theta)[0], pickle.loads(pickle.dumps(factors))
    close((twin.solve(inverse), twin.inverse_diagonal()), (inverse @ inverse, inverse.diagonal()), 1e-8)
    assert twin._equations.inverse.solver.info.method == "cg"
    with pytest.raises(ValueError, match="method must be one of"):
        factorize(heat(leaf(GRID.n_params)), method="lu")


@pytest.mark.parametrize(
    "pattern", [sm.grid((46, 45)), sm.grid((4, 5), symmetric=False), sm.banded(50, 0, 1)]
)
@pytest.mark.parametrize(("before", "after", "dim"), [((), (), None), ((1,), (), -1), ((), (3,), None)])
def test_a_loop_of_solves_gathers_its_gradient_once(pattern, before, after, dim):
    def loop(theta, b, reuses):
        W = heat(theta, pattern, 1.0)
        factors = factorize(W)
        for _ in range(4):
            b = (factors.solve(b, dim) if reuses else solve(W, b, dim=dim)).sin()
        return b

    def gradients(theta, b, reuses):
        y = loop(theta, b, reuses).sum()
        torch.autograd.grad(y, b, retain_graph=True)  # a pass that does not reach theta leaves nothing behind
        first = torch.autograd.grad(y, theta, retain_graph=True)[0]
        return first + torch.autograd.grad(y, theta, create_graph=True)[0]

    inputs = leaf(pattern.n_params), leaf(*before, pattern.shape[0], *after)
    check_step(lambda t, b: gradients(t, b, True), lambda t, b: gradients(t, b, False), *inputs)


def test_later_solves_check_as_much_as_the_first():
    theta, b = torch.randn(GRID.n_params, requires_grad=True), torch.ones(30)
    factors = factorize(heat(theta))
    with torch.no_grad():
        want = factors.solve(b)
    close(x := factors.solve(b), want)
    assert torch.autograd.grad(x[0] ** 2, theta)[0].isfinite().all()
    for bad, error in (
        (b / 0, ValueError),
        (b.double(), TypeError),
        (b.tolist(), TypeError),
        (b[1:], ValueError),
    ):
        with pytest.raises(error):
            factors.solve(bad)


ON_A_LEAF = {
    "plain": GRID + sm.diagonals(30, [0]).freeze([True] * 30, 5.0),
    "tied": GRID.tie(torch.arange(GRID.n_params) % 3) + sm.diagonals(30, [0]).freeze([True] * 30, 5.0),
    "laplacian": GRID.laplacian() + sm.diagonals(30, [0]).freeze([True] * 30, 1.0),
}


@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize("name", ON_A_LEAF)
def test_one_factorisation_serves_many_backward_passes(name, dtype):
    pattern, b = ON_A_LEAF[name], torch.rand(3, 30, dtype=dtype)
    theta = torch.rand(pattern.n_params, dtype=dtype, requires_grad=True)
    with torch.no_grad():
        factors = factorize(sm.Operator(pattern, theta))
    for x in [factors.solve(b[0]), factors.solve(b[1])]:
        x[0].backward()
    factors.solve(b[2])[0].backward()
    close(theta.grad, torch.autograd.grad(torch.linalg.solve(dense(pattern, theta), b.T)[0].sum(), theta)[0])


@pytest.mark.parametrize("way", ["hook", "checkpoint"])
def test_a_loop_of_solves_with_hooks_and_checkpoints(way):
    def loop(step, x):
        for _ in range(3):
            x = checkpoint(step, x, use_reentrant=False) if way == "checkpoint" else step(x)
            x.register_hook(lambda g: g.neg_() if way == "hook" else g)
        return 2 * x

    check_step(
        lambda t, b: loop(factorize(heat(t)).solve, b),
        lambda t, b: loop(heat(t).to_dense().inverse().matmul, b),
        leaf(GRID.n_params),
        leaf(30),
    )


@pytest.mark.parametrize("side", [70, 170])
def test_auto_keeps_the_smallest_values_on_a_mesh(side):
    """Heat from one corner falls by dozens of orders of magnitude. A graph does not know that it is a grid."""
    graph = sm.graph(torch.stack(tuple(sm.grid((side, side)).endpoints())), symmetric=True)
    W = heat(torch.zeros(graph.n_params, dtype=F64), graph, 1.0)
    x, info = solve(W, (torch.arange(side**2) == 0).double(), return_info=True)
    assert (info.method, info.attempts) == ("direct", ())
    assert (x > 0).all() and ((W @ x) / x)[1:].abs().max() < 1e-12


@pytest.mark.parametrize("nullspace", [None, "constant"])
def test_info_lists_the_methods_that_were_left(nullspace):
    W, b = heat(leaf(GRID.n_params), shift=0.0 if nullspace else 0.1), torch.arange(30.0).double() - 14.5
    _, info = solve(W, b, preconditioner="jacobi", maxiter=1, nullspace=nullspace, return_info=True)
    method, iterations, residual = info
    assert (method, iterations) == ("direct", 0) and residual < 1e-10
    ((left, reason),) = pickle.loads(pickle.dumps(info)).attempts
    assert left == "cg" and "did not converge" in reason and reason in repr(info)


@pytest.mark.parametrize("method", ["auto", "cg", "bicgstab", "gmres"])
def test_without_strict_both_passes_stop_at_maxiter(method, device):
    W = (
        sm.Operator(sm.grid(50), torch.ones(49, dtype=torch.float64, device=device))
        .laplacian()
        .add_diagonal(0.01)
    )
    b, calls = leaf(50, device=device), []

    def unchanged(r):
        calls.append(r)
        return r

    x, info = solve(W, b, method=method, maxiter=3, preconditioner=unchanged, strict=False, return_info=True)
    assert info.iterations == 3 and info.residual == pytest.approx(((b - W @ x).norm() / b.norm()).item())
    close(torch.autograd.grad(x, b, b)[0], x)
    assert len(calls) <= 12
    if method == "cg":
        krylov = torch.stack([b, W @ b, W @ (W @ b)], 1)
        close(x, krylov @ torch.linalg.solve(krylov.T @ (W @ krylov), krylov.T @ b), 1e-9)
    assert solve(W, b, method=method, maxiter=1, strict=False, return_info=True)[1].iterations == 1
