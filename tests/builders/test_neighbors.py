"""Each way of searching finds exactly the neighbours that the definition gives."""

import functools
import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import structmat as sm
from structmat.builders.neighbors import chunks, search, trees
from tests.helpers import check_step, leaf


@pytest.fixture(params=["scan", "trees", "chunks"])
def way(request, monkeypatch):
    """On a CPU, all clouds go this way, in several blocks."""
    monkeypatch.setattr(search, "TREE_FROM", dict.fromkeys(range(99), 0) if request.param == "trees" else {})
    monkeypatch.setattr(search, "LONGEST_SCAN", 0 if request.param == "chunks" else 10**6)
    monkeypatch.setattr(trees, "_BLOCK", 1 << 12)
    monkeypatch.setattr(chunks, "ON_CPU", 1 << 16)


def lists(pattern):
    """Each row's columns, in θ's order."""
    rows, cols, params, _ = pattern.terms
    assert torch.equal(params, torch.arange(pattern.n_params)) and (rows.diff() >= 0).all()
    return [part.tolist() for part in cols.split(rows.bincount(minlength=pattern.shape[0]).tolist())]


def by_definition(points, k=None, radius=math.inf, batch=None, self_loops=False):
    points = points.cpu().double()
    distances, found = cdist(points, points), []
    batch = np.zeros(len(points)) if batch is None else np.asarray(batch)
    for i, row in enumerate(distances):
        order = row.argsort(kind="stable")
        order = order[(order != i) & (batch[order] == batch[i]) & (row[order] <= radius)]
        found.append([i] * self_loops + order[:k].tolist())
    return found


def lattice(side, dims):
    points = torch.cartesian_prod(*[torch.arange(side)] * dims)
    return points[torch.randperm(len(points))]


def clusters(spread, dtype):
    centres = 100 * torch.randn(4, 48, dtype=dtype)
    return centres[torch.randint(4, (200,))] + spread * torch.randn(200, 48, dtype=dtype)


#: Points, and a radius at which some have many neighbours or lie on the boundary.
CLOUDS = {
    "uniform": (lambda: torch.rand(1100, 3), 0.1),
    "far from the origin": (lambda: torch.rand(200, 3) + 1e5, 0.25),
    "with an outlier": (lambda: torch.cat([torch.full((1, 2), 1e30), torch.rand(200, 2)]), 0.3),
    "equal": (lambda: torch.rand(5, 3)[torch.randint(5, (300,))], 0),
    "all equal": (lambda: torch.zeros(150, 2), 1),
    "equal in two blocks": (lambda: torch.randint(20, (1100, 1)).float(), 0),
    "lattice": (lambda: lattice(6, 3).float(), math.sqrt(3)),
    "integers": (lambda: lattice(15, 2), 5),
    "corners": (lambda: lattice(2, 8).bool(), math.sqrt(2)),
    "all equally far": (lambda: torch.eye(70), math.sqrt(2)),
    "sorted": (lambda: torch.arange(1100.0)[:, None] / 10, 0.3),
    "float16": (lambda: (300 * torch.randn(200, 3)).half(), 300),
    "bfloat16": (lambda: torch.rand(200, 2).bfloat16(), 0.125),
    "tight clusters": (lambda: clusters(1e-4, torch.float32), 1e-3),
    "tighter in float64": (lambda: clusters(1e-11, torch.float64), 1e-10),
    "ties in float32 alone": (lambda: torch.eye(60) + 1e-6 * torch.randn(60, 60), math.sqrt(2)),
    "squares overflow": (lambda: 3e38 * (2 * torch.rand(100, 2) - 1), 1e38),
    "squares vanish": (lambda: 1e-30 * torch.rand(100, 2), 3e-31),
    "not contiguous": (lambda: torch.rand(6, 100, requires_grad=True).T[:, ::2], 0.4),
}


@pytest.mark.parametrize("name", CLOUDS)
def test_the_neighbours_are_exact(name, way, device):
    points, radius = CLOUDS[name][0]().to(device), CLOUDS[name][1]
    for options in ({"k": 7}, {"radius": radius}, {"k": 40, "radius": radius}):
        assert lists(sm.neighbors(points, **options)) == by_definition(points.detach(), **options)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_clouds_of_every_size_in_any_order(is_sorted, way, device):
    batch = torch.tensor([9, -4, 0, 10**12, 3, 5, 6]).repeat_interleave(
        torch.tensor([1, 2, 5, 6, 33, 50, 140])
    )
    batch = batch.sort().values if is_sorted else batch[torch.randperm(len(batch))]
    points = torch.randint(9, (len(batch), 2), device=device).float()
    for options in (
        {"k": 5},
        {"radius": 4},
        {"k": 10**9},
        {"k": 3, "radius": 1, "self_loops": True},
        {"k": 0},
    ):
        found = sm.neighbors(points, batch=batch.to(device), **options)
        assert lists(found) == by_definition(points, batch=batch, **options)


def test_each_cloud_takes_its_own_way(monkeypatch):
    monkeypatch.setattr(search, "TREE_FROM", {2: 100})
    points, batch = torch.rand(400, 2), torch.rand(400).mul(2.2).long()
    assert lists(sm.neighbors(points, 4, batch=batch)) == by_definition(points, 4, batch=batch)


def test_values_beyond_what_float64_can_square_or_hold(way):
    points = torch.rand(50, 2, dtype=torch.float64)
    for scale in (2.0**1000, 2.0**-1000):
        assert sm.neighbors(points * scale, 9, radius=0.3 * scale) == sm.neighbors(points, 9, radius=0.3)
    times = torch.randint(1000, (50, 1))
    assert lists(sm.neighbors(times + 1_700_000_000 * 10**9, 3)) == by_definition(times, 3)


@pytest.mark.parametrize("dtype", [">f4", ">i2", np.longdouble])
def test_arrays_that_torch_does_not_take(dtype):
    points = torch.randint(99, (30, 2))
    assert lists(sm.neighbors(points.numpy().astype(dtype), 3)) == by_definition(points, 3)


@pytest.mark.parametrize("dims", [3, 20])
def test_against_scikit_learn(dims, way):
    from sklearn.neighbors import kneighbors_graph, radius_neighbors_graph

    points, radius = np.random.default_rng(0).random((300, dims)), 0.3 * math.sqrt(dims)
    for ours, theirs in [
        (sm.neighbors(points, 6), kneighbors_graph(points, 6)),
        (sm.neighbors(points, 6, self_loops=True), kneighbors_graph(points, 7, include_self=True)),
        (sm.neighbors(points, radius=radius), radius_neighbors_graph(points, radius)),
    ]:
        assert ours.untie() == sm.from_mask(theirs)
    assert sm.neighbors(points, 6).terms.cols.tolist() == kneighbors_graph(points, 6).indices.tolist()


@pytest.mark.parametrize("self_loops", [False, True])
def test_symmetric_has_one_parameter_per_pair(self_loops, device):
    build = functools.partial(sm.neighbors, torch.rand(60, 2, device=device), 3, self_loops=self_loops)
    chosen = build().index_map() >= 0
    assert build(symmetric=True) == sm.from_mask(chosen | chosen.T, symmetric=True)


def test_no_points_and_one_point(way):
    for n in (0, 1):
        for options in ({"k": 3}, {"radius": 1.0}, {"k": 3, "symmetric": True, "batch": [0] * n}):
            assert sm.neighbors(torch.zeros(n, 3), **options) == sm.Pattern(n, [], [])
    assert sm.neighbors([[1, 2]], 3, self_loops=True) == sm.Pattern(1, [0], [0])


def test_a_tree_keeps_few_of_many_equal_points():
    assert lists(sm.neighbors(torch.zeros(100_000, 3), 2))[1:4] == [[0, 2], [0, 1], [0, 1]]


def test_a_step_on_a_new_graph(device):
    def ours(points, x):
        p = sm.neighbors(points, 5)
        return sm.Operator(p, p.dot(points, points)).normalize("softmax") @ x

    def theirs(points, x):
        near = torch.tensor(by_definition(points.detach(), 5), device=device)
        return ((points[near] @ points[..., None]).softmax(1) * x[near]).sum(1)

    points, x = leaf(40, 3, device=device), leaf(40, 2, device=device)
    check_step(ours, theirs, points, x)
    with_func = torch.func.grad(lambda points: ours(points, x).square().sum())(points)
    torch.testing.assert_close(with_func, torch.autograd.grad(theirs(points, x).square().sum(), points)[0])


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_point_that_is_not_finite_is_named(value, device):
    points = torch.rand(9, 3, device=device)
    points[6, 1] = value
    with pytest.raises(ValueError, match=f"point 6 has {value}"):
        sm.neighbors(points, 2, batch=[1, 0, 2] * 3)


def test_a_graph_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr("structmat._util.memory._machine_size", lambda: 10**8)
    points = torch.rand(50_000, 2)
    for options in ({"k": 10**4}, {"radius": 5.0}):
        with pytest.raises(MemoryError, match="smaller k or radius"):
            sm.neighbors(points, **options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, "k or radius"),
        ({"k": -1}, ValueError, "at least 0"),
        ({"k": 0.5}, TypeError, "integer"),
        ({"radius": math.nan}, ValueError, "at least 0"),
        ({"radius": [1, 2]}, TypeError, "one real number"),
        ({"k": 1, "batch": [0, 1]}, ValueError, "one per point"),
        ({"k": 1, "batch": [0.5] * 4}, TypeError, "integers"),
        ({"k": 1, "points": torch.rand(2, 4, 3)}, ValueError, "batch="),
        ({"k": 1, "points": torch.rand(4, 2, dtype=torch.complex64)}, TypeError, "real numbers"),
        ({"k": 1, "points": torch.rand(4, 2, device="meta")}, ValueError, "meta"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        sm.neighbors(**{"points": torch.rand(4, 2)} | arguments)
