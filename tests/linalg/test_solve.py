"""Solves: values and gradients against dense torch.linalg and SciPy."""

import math
import pickle

import numpy as np
import pytest
import scipy.io
import scipy.sparse.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import structmat as sm
from benchmarks import solve_jobs
from structmat.linalg import factorize, inverse, solve
from structmat.linalg.solvers import fill
from tests.helpers import check_step, close, dense, leaf, path, run_python

F64 = torch.float64
GRID = sm.grid((3, 4))
# Each is added to a diagonal.
FAMILIES = {
    "definite": GRID.laplacian(),
    "general": sm.random(12, density=0.3, seed=0).freeze(np.arange(43) < 3, 0.5),
    "sparse lower": sm.diagonals(40, [-3, -1]),
    "sparse upper": sm.diagonals(40, [2]),
    "dense lower": sm.triangular(6, unit=True),
    "dense upper": sm.triangular(6, upper=True),
}
SOLVABLE = [(name, "auto") for name in FAMILIES] + [
    ("definite", "cg"),
    ("definite", "iterative"),
    ("general", "bicgstab"),
    ("general", "gmres"),
    ("general", "iterative"),
    ("sparse lower", "direct"),
]


def weights(pattern, *batch, device="cpu", dtype=F64):
    return torch.rand(*batch, pattern.n_params, device=device, dtype=dtype, requires_grad=True)


def shifted(pattern, theta, backend="auto"):
    return sm.Operator(pattern, theta, backend=backend).add_diagonal(3.0)


def dense_solve(pattern, theta, b, fixed=None):
    """b is `(..., n, k)`."""
    eye = torch.eye(pattern.shape[0], dtype=theta.dtype, device=theta.device)
    matrix = dense(pattern, theta) + 3 * eye
    matrix = matrix if fixed is None else torch.where(fixed[..., None], eye, matrix)
    return torch.linalg.inv(matrix) @ b


def test_two_by_two(device):
    theta = torch.tensor([2.0, 1, 4], device=device, requires_grad=True)
    b = torch.tensor([4.0, 8], device=device, requires_grad=True)
    x = solve(sm.Operator(sm.triangular(2, upper=True), theta), b)
    close((x, *torch.autograd.grad(x.sum(), (theta, b))), ([1, 2], [-1 / 2, -1, -1 / 4], [1 / 2, 1 / 8]))


@pytest.mark.parametrize("method", ["auto", "direct", "cg", "bicgstab", "gmres"])
def test_diffusion_and_boundary_values(method, device):
    w = torch.ones(1, device=device, requires_grad=True)
    A = sm.Operator(sm.grid(2), w).laplacian().add_diagonal(1.0)
    u = solve(A, torch.tensor([1.0, 0], device=device), method=method)
    close((u, *torch.autograd.grad(u[0], w)), ([2 / 3, 1 / 3], [-1 / 9]))

    w = torch.tensor([1.0, 3], device=device, requires_grad=True)
    ends = torch.tensor([1.0, 0, 0], device=device)
    u = solve(sm.Operator(path(), w).laplacian(), ends, fixed=[True, False, True], method=method)
    close((u, *torch.autograd.grad(u[1], w)), ([1, 1 / 4, 0], [3 / 16, -1 / 16]))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("name", "method"), SOLVABLE)
def test_against_dense(name, method, masked, backend, device):
    pattern = FAMILIES[name]
    n = pattern.shape[0]
    fixed = torch.rand(2, n, device=device) < 0.3 if masked else None
    check_step(
        lambda t, b: solve(shifted(pattern, t, backend), b, fixed=fixed, method=method),
        lambda t, b: dense_solve(pattern, t, b, fixed),
        weights(pattern, 2, device=device),
        leaf(2, n, 3, device=device),
        tolerance=1e-8,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize(
    ("name", "method"), [("general", "direct"), ("general", "iterative"), ("dense lower", "triangular")]
)
def test_other_dtypes(name, method, dtype, device):
    pattern = FAMILIES[name]
    fixed = torch.arange(pattern.shape[0], device=device) == 1
    check_step(
        lambda t, b: solve(shifted(pattern, t), b, fixed=fixed, method=method),
        lambda t, b: dense_solve(pattern, t, b, fixed),
        weights(pattern, device=device, dtype=dtype),
        leaf(pattern.shape[0], 2, device=device, dtype=dtype),
        tolerance=3e-5 if dtype == torch.float32 else 1e-8,
    )


@settings(max_examples=60)
@given(st.data())
def test_shapes_broadcast_as_in_the_product(data):
    batch = data.draw(st.lists(st.integers(0, 3), max_size=2))
    dim = data.draw(st.sampled_from([None, -1]))

    def some_axes():
        skip = data.draw(st.sampled_from([0, len(batch)] if dim else range(len(batch) + 1)))
        return [data.draw(st.sampled_from([size, 1])) for size in batch[skip:]]

    theta, fixed = weights(path(), *some_axes()), torch.rand(*some_axes(), 3) < 0.3
    pattern, outer = path().laplacian(), some_axes()
    vector = dim is not None or (not outer and data.draw(st.booleans()))
    b = leaf(*outer, 3) if vector else leaf(*outer, 3, data.draw(st.integers(0, 2)))
    check_step(
        lambda t, b: solve(shifted(pattern, t), b, fixed=fixed, dim=dim),
        lambda t, b: (
            dense_solve(pattern, t, b[..., None], fixed)[..., 0]
            if vector
            else dense_solve(pattern, t, b, fixed)
        ),
        theta,
        b,
    )


@settings(max_examples=60)
@given(n=st.integers(1, 14), density=st.floats(0, 0.6), seed=st.integers(0, 999), symmetric=st.booleans())
def test_matrices_that_need_pivoting(n, density, seed, symmetric):
    rng = np.random.default_rng(seed)
    mask = (rng.random((n, n)) < density) | np.eye(n, dtype=bool)[rng.permutation(n)]
    pattern = sm.from_mask(mask | mask.T if symmetric else mask, symmetric=symmetric)
    theta = torch.tensor(rng.normal(size=pattern.n_params), requires_grad=True)
    check_step(
        lambda t, b: solve(sm.Operator(pattern, t), b),
        lambda t, b: torch.linalg.solve(dense(pattern, t), b),
        theta,
        leaf(n, 2),
        tolerance=1e-7,
    )


@pytest.mark.parametrize("count", [1, 3, 7, 16, 37])
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("symmetric", [False, True])
def test_any_number_of_right_hand_sides(count, threads, symmetric):
    pattern, before = sm.grid((16, 16), symmetric=symmetric).laplacian(), torch.get_num_threads()
    theta, b = weights(pattern), leaf(count, 256).mT
    torch.set_num_threads(threads)
    try:
        x = factorize(shifted(pattern, theta)).solve(b)
        (adjoint,) = torch.autograd.grad(x, b, b)
    finally:
        torch.set_num_threads(before)
    close((shifted(pattern, theta) @ x, shifted(pattern, theta).T @ adjoint), (b, b))


@pytest.mark.parametrize("method", ["direct", "iterative"])
def test_nothing_to_solve(method, device):
    L, b = sm.Operator(GRID, weights(GRID, device=device)).laplacian(), leaf(12, device=device)
    close(solve(L, b, fixed=[True] * 12, method=method), b)
    close(solve(L.add_diagonal(1.0), 0 * b, method=method), 0 * b)
    assert solve(sm.Operator(sm.Pattern(0, [], []), b[:0]), b[:0], method=method).shape == (0,)


def test_one_factorisation_serves_every_step(monkeypatch, device):
    calls, make = [], inverse.make_solver
    monkeypatch.setattr(inverse, "make_solver", lambda *args: calls.append(1) or make(*args))
    pattern = FAMILIES["definite"]

    def ours(theta, u):
        step = factorize(shifted(pattern, theta))
        return step.solve(step.solve(step.solve(u).mT, dim=-1).mT)

    def theirs(theta, u):
        return dense_solve(pattern, theta, dense_solve(pattern, theta, dense_solve(pattern, theta, u)))

    check_step(ours, theirs, weights(pattern, device=device), leaf(12, 5, device=device))
    assert len(calls) == 1


@pytest.mark.parametrize("method", ["direct", "cg"])
def test_inputs_are_kept_and_the_result_can_be_changed(method):
    W, b, x0 = shifted(GRID.laplacian(), weights(GRID).detach()), leaf(12, 1), torch.ones(12, 1, dtype=F64)
    before = b.detach().clone()
    x = solve(W, b, method=method, x0=x0).mul_(2)
    close(torch.autograd.grad(x.sum(), b)[0], 2 * torch.linalg.inv(W.to_dense()).sum(0)[:, None], 1e-8)
    assert torch.equal(b, before) and (x0 == 1).all()


@pytest.mark.parametrize("method", ["cg", "bicgstab", "gmres"])
def test_tolerance_and_starting_guess(method, device):
    grid = sm.grid((12, 12))
    W = sm.Operator(grid, weights(grid, device=device).detach()).laplacian().add_diagonal(0.1)
    b = torch.randn(144, 3, dtype=F64, device=device) * torch.tensor(
        [1e-200, 1, 1e200], dtype=F64, device=device
    )
    for rtol in (1e-3, 1e-9):
        x = solve(W, b, method=method, rtol=rtol)
        error = ((W @ x - b) / b[0]).norm(dim=0) / (b / b[0]).norm(dim=0)
        assert (error <= rtol).all() and (error > 1e-4 * rtol).all()
    close(solve(W, b, method=method, rtol=1e-8, maxiter=1, x0=x) / b[0], x / b[0])


def test_iterations_leave_nothing_in_the_graph():
    saved, W, b = [], shifted(GRID.laplacian(), weights(GRID)), leaf(12)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        solve(W, b, method="cg")
    assert sorted(saved) == [12, W.pattern.n_params]


def test_single_precision_iterates_below_its_own_rounding(device):
    grid = sm.grid((40, 40))
    W = sm.Operator(grid.laplacian(), torch.ones(grid.n_params, device=device))
    fixed, b = torch.arange(1600, device=device) < 40, torch.ones(1600, device=device)
    close(solve(W, b, fixed=fixed, method="cg").double(), solve(W.to(F64), b.double(), fixed=fixed), 1e-6)


def test_iterative_moves_on_from_an_indefinite_matrix(device):
    pattern, theta = sm.symmetric(2), torch.tensor([1.0, 2, 1], dtype=F64, device=device)
    close(solve(sm.Operator(pattern, theta), theta[:2] - 1, method="iterative"), [2 / 3, -1 / 3])


def test_scaling_does_not_make_a_matrix_singular():
    pattern = sm.grid((5, 5), symmetric=False, self_loops=True)
    matrix, x = dense(pattern, leaf(pattern.n_params).detach()), torch.randn(25, dtype=F64)
    rows, cols = 10 ** torch.empty(2, 25, dtype=F64).uniform_(-20, 20)
    for r, c in ((rows, torch.ones_like(cols)), (torch.ones_like(rows), cols)):
        W = sm.Operator(pattern, pattern.params_from(r[:, None] * matrix * c))
        close(solve(W, r * (matrix @ x)) * c, x, 1e-8)


def test_a_copied_factorisation_stands_alone():
    W, b = shifted(GRID.laplacian(), weights(GRID).detach()), leaf(12)
    factors = factorize(W)
    factors.solve(b)
    twin = pickle.loads(pickle.dumps(factors))
    factors._equations.inverse.solver.factors.lu.reciprocals[:] = 0
    close(W @ twin.solve(b), b)


def test_triangle_whose_columns_end_alike():
    rows, cols = np.indices((120, 120))
    mask = (rows >= cols) & ((rows // 5 == cols // 5) | (rows > 115))
    pattern = sm.from_mask(mask)
    check_step(
        lambda t, b: solve(shifted(pattern, t), b),
        lambda t, b: dense_solve(pattern, t, b),
        weights(pattern),
        leaf(120, 2),
    )


def test_hub(device):
    leaves = np.arange(1, 20_000)
    star = sm.graph(np.stack([0 * leaves, leaves]), symmetric=True)
    W, b = shifted(star.laplacian(), weights(star, device=device)), leaf(20_000, device=device)
    close(W @ solve(W, b), b, 1e-9)


@pytest.mark.parametrize(
    ("name", "method", "dtype", "tolerance"),
    [
        ("bcsstk13", "auto", F64, 1e-8),
        ("bcsstk13", "direct", torch.float32, 1e-6),
        ("bcsstk13", "cg", F64, 1e-5),
        ("west0067", "auto", F64, 1e-9),
        ("west0067", "gmres", F64, 1e-7),
        ("west0067", "iterative", F64, 1e-7),
        ("mhd1280b", "direct", torch.complex128, 1e-8),
    ],
)
def test_public_matrices(name, method, dtype, tolerance, data, device):
    pattern = sm.from_mask(matrix := scipy.io.mmread(data / f"{name}.mtx").tocsc())
    W = sm.Operator(pattern, pattern.params_from(matrix).to(device, dtype))
    b = leaf(matrix.shape[0], dtype=dtype, device=device)
    g, x = torch.randn_like(b), solve(W, b, method=method, rtol=1e-9)
    matrix = W.to_scipy().astype(matrix.dtype).tocsc()
    close(x, scipy.sparse.linalg.spsolve(matrix, b.numpy(force=True)), tolerance)
    close(
        torch.autograd.grad(x, b, g)[0],
        scipy.sparse.linalg.spsolve(matrix.T.conj(), g.numpy(force=True)),
        tolerance,
    )


@pytest.mark.parametrize("shape", [(2000,), (80, 80), (12, 12, 12)])
def test_estimate_of_the_factor(shape):
    grid = sm.grid(shape)
    W = shifted(grid.laplacian(), weights(grid))
    lu = scipy.sparse.linalg.splu(W.to_scipy().tocsc(), "MMD_AT_PLUS_A", options={"SymmetricMode": True})
    assert 0 <= math.log2(fill.factor_entries(W.pattern) / lu.L.nnz) < 2


def test_solving_loads_no_compiler():
    code = """
        import sys, torch, structmat as sm
        assert not {"scipy", "numba"} & set(sys.modules)
        theta = torch.ones(3, requires_grad=True)
        sm.linalg.solve(sm.Operator(sm.grid(4), theta, backend="scatter"), torch.ones(4)).sum().backward()
        print("torch._dynamo" in sys.modules)
    """
    assert run_python(code).strip() == "False"


@pytest.mark.parametrize("job", solve_jobs.JOBS)
def test_benchmark_jobs_run_at_toy_sizes(job, capsys):
    solve_jobs.race(solve_jobs.TARGETS[job], solve_jobs.JOBS[job]("cpu", F64, True), 0)
    assert "target" in capsys.readouterr().out
