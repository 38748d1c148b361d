"""The CPU's plan for listed terms, and the graphs used once that it serves."""

import pytest
import torch

import structmat as sm
from structmat.kernels import gathered
from structmat.kernels.numba_backend import rows
from structmat.kernels.numba_backend.terms import TermPlan, _Sums
from tests.helpers import check_step, chooser, dense, leaf

N = 40_000


def nearly_once(size):
    """Most values occur once, some never, and some several times."""
    return torch.where(torch.rand(N) < 0.05, torch.randint(size, (N,)), torch.randperm(N) % size)


#: Each gives a range and the terms' indices in it.
INDICES = {
    "once": lambda: (N, torch.randperm(N)),
    "once or never": lambda: (N + 900, torch.randperm(N + 900)[:N]),
    "nearly once": lambda: (N, nearly_once(N)),
    "scattered": lambda: (N, torch.randint(N, (N,))),
    "few": lambda: (N // 9, torch.randint(N // 9, (N,))),
    "twice, in order": lambda: (N // 2, torch.arange(N) % (N // 2)),
    "one": lambda: (1, torch.zeros(N, dtype=torch.long)),
}


@pytest.mark.parametrize("has_constants", [False, True])
@pytest.mark.parametrize("first", range(len(INDICES)))
def test_every_way_of_sharing_out_terms(first, has_constants):
    makers = list(INDICES.values())
    (m, target), (n, source), (k, params) = (makers[(first + step) % len(makers)]() for step in range(3))
    params = params.masked_fill(torch.rand(N) < 0.03 * has_constants, -1)
    coefs = torch.randn(N, dtype=torch.float64) if has_constants else torch.ones(N, dtype=torch.float64)
    pattern = sm.Pattern((m, n), target, source, params, coefs, n_params=k)
    chooser(pattern).layout_for = lambda *_: "listed"

    def by_hand(theta, x):
        terms = torch.nn.functional.pad(theta, (0, 1), value=1)[:, params] * coefs * x[:, source]
        return x.new_zeros(3, m).index_add(1, target, terms)

    def ours(theta, x):
        return sm.Operator(pattern, theta, backend="numba").matvec(x)

    theta, x = leaf(3, k), leaf(3, n)
    check_step(ours, by_hand, theta, x)
    # A tangent of θ leaves the constants out.
    check_step(
        *(lambda t, f=f: torch.func.jvp(f, (theta, x), (t, x))[1] for f in (ours, by_hand)), leaf(3, k)
    )
    assert isinstance(chooser(pattern).plans["listed"], TermPlan)


@pytest.mark.parametrize(("n", "m"), [(30_000, 300_000), (600, 30_000)], ids=["large", "long rows"])
def test_a_graph_is_normalised_without_tables(n, m, monkeypatch):
    monkeypatch.setattr(rows, "compress", None)
    edges = torch.randint(n, (2, m))  # with some loops and repeated edges

    def step(backend):
        def values(theta):
            W = sm.Operator(sm.graph(edges, n_nodes=n, duplicates="keep"), theta.exp(), backend=backend)
            parts = (
                W.add_diagonal(1.0).normalize("sym"),
                W.normalize("edge_softmax"),
                (W + W.T).normalize("col"),
            )
            return torch.cat([W.degree(), *(part.theta for part in parts)])

        return values

    check_step(step("numba"), step("scatter"), leaf(m))


@pytest.mark.parametrize("is_local", [False, True])
def test_sums_do_not_depend_on_the_thread_count(is_local):
    edges, theta, results = torch.randint(9000, (2, 300_000)), torch.rand(300_000), []
    edges = edges % 9 + torch.arange(300_000) // 4 if is_local else edges
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            graph = sm.graph(edges, duplicates="keep")
            results.append(sm.Operator(graph, theta, backend="numba").normalize("sym").theta)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


def test_a_large_batch_goes_in_groups(monkeypatch):
    monkeypatch.setattr(gathered, "GROUP_ELEMENTS", 2000)
    target, source, params = torch.randint(200, (N,)), torch.randint(200, (N,)), torch.randint(8, (N,))
    pattern, batches, run = sm.Pattern(200, target, source, params), [], _Sums._run
    monkeypatch.setattr(_Sums, "_run", lambda *args: batches.append(args[5].matrices) or run(*args))
    check_step(
        lambda theta: sm.Operator(pattern, theta, backend="numba").degree(),
        lambda theta: dense(pattern, theta).sum(-1),
        leaf(5, 8),
    )
    assert batches[:3] == [2, 2, 1]


def test_one_compiled_graph_sums_short_and_long_rows():
    graphs = []
    torch.compiler.reset()
    degree = torch.compile(lambda W: W.degree(), backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    for n, m in ((50, 300), (60, 400), (300, 9000), (310, 9500)):
        edges = torch.randint(n, (2, m))
        W = sm.Operator(sm.graph(edges, n_nodes=n, duplicates="keep"), torch.ones(m))
        assert torch.equal(degree(W), torch.bincount(edges[1], minlength=n).float())
    assert len(graphs) == 2


@pytest.mark.parametrize("is_sorted", [False, True])
def test_long_rows_in_order_are_summed_by_the_tables_of_their_product(is_sorted):
    source, target = torch.randint(600, (2, 30_000))
    target = target.sort().values if is_sorted else target
    graph = sm.graph(torch.stack([source, target]), n_nodes=600, duplicates="keep")
    degrees = sm.Operator(graph, torch.ones(30_000), backend="numba").degree()
    assert torch.equal(degrees, target.bincount(minlength=600).float())
    assert bool(chooser(graph).plans) == is_sorted
