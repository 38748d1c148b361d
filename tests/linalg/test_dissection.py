"""Nested dissection off the grid, its LU, and systems whose nodes are mostly fixed, against dense algebra."""

import networkx as nx
import pytest
import torch
from torch.linalg import LinAlgError

import structmat as sm
from benchmarks import direct_solve_jobs, solve_jobs
from structmat.linalg import factorize, slogdet, solve
from structmat.linalg.solvers import dissection, free_nodes, superlu
from structmat.linalg.solvers.dissection import factors, fronts
from structmat.linalg.solvers.dissection.cholesky import Cholesky
from structmat.linalg.solvers.dissection.lu import LU
from tests.helpers import check_step, close, leaf
from tests.linalg.test_grids import check_everything, dissected, heat, one_by_one  # noqa: F401

F64, C128 = torch.float64, torch.complex128
needs_metis = pytest.mark.skipif(not dissection.has_metis(), reason="could not import 'pymetis'")


def mesh(n=120, symmetric=True):
    points = torch.rand(n, 2, generator=torch.Generator().manual_seed(0))
    return sm.neighbors(points, 4, symmetric=symmetric)


def solver_of(W, **options):
    return factorize(W, **options)._equations.inverse.solver.factors


GRAPHS = {
    "mesh": mesh,
    "components": lambda: sm.block_diag(mesh(40), sm.Pattern(30, [], []), sm.grid(9), mesh(50)),
    "star": lambda: sm.graph(nx.star_graph(60)),
    "clique": lambda: sm.symmetric(35),
    "wide fronts": lambda: sm.kron(sm.grid(7, self_loops=True), torch.ones(75, 75)),
    "blocks": lambda: sm.kron(mesh(30), torch.ones(3, 3)),
}


@needs_metis
@pytest.mark.parametrize("name", GRAPHS)
def test_any_graph(name, dissected, device):  # noqa: F811
    graph, batch = GRAPHS[name](), (2,) if name in ("mesh", "star") else ()
    fixed = torch.rand(*batch, graph.shape[0], device=device) < 0.1
    check_everything(lambda t: heat(graph, t), leaf(*batch, graph.n_params, device=device), fixed)


def test_a_graph_without_edges_is_kept_from_metis():
    from structmat.linalg.solvers.dissection.graph_cuts import cut_graph

    tree, pivots, rings = cut_graph(sm.diagonals(5, [0]))
    assert len(set(tree.boxes)) == pivots.sum() == 5 and not rings.any()


@pytest.mark.parametrize("dtype", [F64, C128])
@pytest.mark.parametrize("name", ["grid", pytest.param("one-way", marks=needs_metis)])
def test_lu(name, dtype, dissected, device, monkeypatch):  # noqa: F811
    """Far from dominant, so that rows are exchanged. Wider fronts go to BLAS."""
    monkeypatch.setattr(LU, "kernel_pivots", 10)
    pattern = sm.grid((11, 12), symmetric=False) if name == "grid" else mesh(symmetric=False)
    n, batch = pattern.shape[0], (2,) if dtype is F64 else ()
    inputs = [
        leaf(*shape, dtype=dtype, device=device) for shape in ((*batch, pattern.n_params), (n,), (n, 1))
    ]

    def ours(theta, shift, b):
        W = sm.Operator(pattern, theta).add_diagonal(shift)
        (x, info), (sign, log) = solve(W, b, return_info=True), slogdet(W)
        assert isinstance(solver_of(W), LU) and not info.attempts
        return x * (sign * log)[..., None, None]

    def theirs(theta, shift, b):
        def one(matrix):
            return torch.linalg.solve(matrix, b) * torch.mul(*matrix.slogdet())

        return one_by_one(one, sm.Operator(pattern, theta).to_dense() + shift.diag())

    check_step(ours, theirs, *inputs, tolerance=1e-8)


def test_a_hermitian_matrix_is_factored_as_complex(dissected, device):  # noqa: F811
    grid = sm.grid((9, 10), symmetric=False)
    half = sm.Operator(grid, leaf(grid.n_params, dtype=C128, device=device).detach())
    W, b = (
        (half + sm.Operator(grid, half.theta.conj()).T).add_diagonal(12.0),
        leaf(90, dtype=C128, device=device),
    )
    kept, matrix = factorize(W), W.to_dense()
    assert isinstance(solver_of(W), Cholesky) and solver_of(W).diagonal.is_complex()
    close((matrix @ kept.solve(b), kept.logdet()), (b, matrix.slogdet()[1]))
    close(kept.inverse_diagonal(), matrix.inverse().diagonal().real)


def test_superlu_takes_over_where_a_front_has_no_pivot(dissected, device):  # noqa: F811
    """Each row's one large entry lies outside the row's own front, somewhere."""
    ring = sm.grid(900, periodic=True, symmetric=False)
    rows, cols = ring.endpoints()
    for small in (0, 1e-13):
        W = sm.Operator(ring, torch.where((rows + 1) % 900 == cols, 1, small).to(device, F64))
        x, info = solve(W, b := leaf(900, device=device), method="direct", return_info=True)
        close(W @ x, b)
        assert [attempt.method for attempt in info.attempts] == ["direct"]


def test_a_singular_directed_laplacian_is_refused(dissected, device):  # noqa: F811
    grid = sm.grid((9, 11), symmetric=False)
    for _ in range(3):
        L = sm.Operator(grid, leaf(grid.n_params, device=device).exp()).laplacian()
        for W in (L, L @ sm.Operator(sm.diagonals(99, [0]), leaf(99, device=device)) @ L.T):
            with pytest.raises(LinAlgError, match="singular"):
                factorize(W, method="direct")


def test_superlu_keeps_small_graphs_hubs_and_all_without_metis(monkeypatch):
    def kind(graph):
        return type(solver_of(heat(graph, leaf(graph.n_params)))).__name__

    assert kind(mesh(2500)) == ("Cholesky" if dissection.has_metis() else "SuperLU")
    assert kind(mesh()) == kind(sm.graph(nx.star_graph(2500))) == "SuperLU"
    monkeypatch.setattr(dissection, "has_metis", lambda: False)
    assert kind(mesh(2500)) == "SuperLU"


def test_factors_that_cannot_fit_are_refused(monkeypatch):
    for method in (dissection, superlu):
        monkeypatch.setattr(method, "memory_size", lambda: 200_000)
    monkeypatch.setattr(dissection, "Plan", None)
    graph = mesh(2500)
    with pytest.raises(MemoryError, match="would need.*iterative"):
        factorize(heat(graph, leaf(graph.n_params)), method="direct")


def test_no_batched_routine_gets_more_matrices_than_its_limit(monkeypatch, device):
    """ROCm's take at most 65,535."""
    monkeypatch.setattr(fronts, "limits", lambda device: fronts.Limits(1 << 27, 5, 1 << 18))
    monkeypatch.setattr(factors, "has_kernels", lambda device: False)
    counts, cholesky = [], torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda a: counts.append(len(a)) or cholesky(a))
    grid = sm.grid((30, 30))
    W, b = heat(grid, leaf(3, grid.n_params, device=device)), leaf(3, 900, 1, device=device)
    close(W @ solve(W, b), b)
    assert 1 < max(counts) <= 5


def test_results_do_not_depend_on_the_threads(dissected):  # noqa: F811
    grid, threads = sm.grid((70, 80)), torch.get_num_threads()
    W, b, results = heat(grid, leaf(grid.n_params)), leaf(5600), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(solve(W, b))
    finally:
        torch.set_num_threads(threads)
    close(*results, 1e-13)
    close(W @ results[1], b)


@needs_metis
def test_a_graph_is_factored_on_its_device():
    """On the meta device, reading a value back would raise."""
    graph = mesh()
    theta = torch.empty(graph.n_params, device="meta", requires_grad=True)
    kept = factorize(heat(graph, theta))
    assert torch.autograd.grad(kept.solve(theta.new_empty(120)).sum() + kept.logdet(), theta)[0].is_meta


@pytest.mark.parametrize("name", ["grid", "graph"])
@pytest.mark.parametrize("batch", [(), (2,)], ids=["one mask", "a mask each"])
def test_mostly_fixed_nodes(name, batch, device, monkeypatch):
    monkeypatch.setattr(free_nodes, "RESTRICT_FROM", 0)
    monkeypatch.setattr(dissection, "DISSECT_FROM", 0)
    pattern = sm.grid((10, 12), connectivity=2) if name == "grid" else mesh()
    fixed = torch.rand(*batch, 120, device=device) < 0.8
    theta = leaf(*batch, pattern.n_params, device=device)
    check_everything(lambda t: heat(pattern, t), theta, fixed, free_nodes.FreeNodesSolver)
    first, again = (solver_of(heat(pattern, theta), fixed=fixed.clone()) for _ in range(2))
    assert first.selection is again.selection and first.inner.system.n == (~fixed.view(-1, 120)).any(0).sum()
    fixed[..., ::7] ^= True
    check_everything(lambda t: heat(pattern, t), theta, fixed, object)
    b = leaf(*batch, 120, 1, device=device)
    close(solve(heat(pattern, theta), b, fixed=fixed | True), b)


def test_a_singular_part_names_the_callers_node(monkeypatch):
    monkeypatch.setattr(free_nodes, "RESTRICT_FROM", 0)
    parts = sm.block_diag(sm.grid(20), sm.grid(3))
    with pytest.raises(LinAlgError, match="component of node 20, of size 3"):
        solve(sm.Operator(parts, torch.ones(21)).laplacian(), torch.ones(23), fixed=torch.arange(23) < 18)


@pytest.mark.parametrize("job", direct_solve_jobs.JOBS)
def test_benchmark_jobs_agree_with_their_peers(job):
    ours, theirs = (step() for step in direct_solve_jobs.JOBS[job]("cpu", F64, True).values())
    assert solve_jobs.error_of(ours, theirs) < 1e-9


@needs_metis
def test_a_few_small_pivots_in_a_large_matrix_do_not_spoil_the_determinants_gradient():
    """The constraints of a saddle point are eliminated first. A residual summed over all rows would not show that."""
    values, places = torch.rand(2, 40, 156, generator=torch.Generator().manual_seed(1))
    links, grid = torch.eye(40, 156, dtype=F64) + values * (places < 0.03), sm.grid((13, 12))
    stiffness = sm.Operator(grid, -torch.ones(grid.n_params, dtype=F64)).add_diagonal(4.0).to_dense()
    saddle = torch.block_diag(stiffness, -1e-7 * torch.eye(40, dtype=F64))
    saddle[156:, :156], saddle[:156, 156:] = links, links.T
    entries, grid = sm.from_mask(saddle != 0), sm.grid((100, 100), self_loops=True)
    rest = 5 * torch.eq(*grid.endpoints()).double() - 1
    check_step(
        lambda t: slogdet(sm.Operator(sm.block_diag(entries, grid), torch.cat([t, rest])))[1],
        lambda t: sm.Operator(entries, t).to_dense().slogdet()[1] + slogdet(sm.Operator(grid, rest))[1],
        saddle[saddle != 0].requires_grad_(),
        tolerance=1e-8,
    )
