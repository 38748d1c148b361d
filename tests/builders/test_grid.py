"""Grids against scikit-image, networkx, SciPy and their definition."""

import itertools
import pickle

import networkx as nx
import numpy as np
import pytest
import skimage.graph
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.linalg import LaplacianNd

import structmat as sm
from tests.helpers import close, dense, leaf


def unit(pattern):
    return dense(pattern, torch.ones(pattern.n_params, dtype=torch.float64))


def test_pixel_adjacency():
    p = sm.grid((4, 4))
    W = dense(p, torch.arange(1.0, 25))
    assert (p.nnz, p.n_params, p.offsets) == (48, 24, ((0, 1), (1, 0)))
    assert [W[0, 1], W[4, 5], W[0, 4], W[11, 15], W[3, 4]] == [1, 4, 13, 24, 0] and torch.equal(W, W.T)


def test_known_counts():
    assert [sm.grid((2, 3), connectivity=c).n_params for c in (1, 4, 2, 8)] == [7, 7, 11, 11]
    assert [len(sm.grid((3, 3, 3), connectivity=c).offsets) for c in (6, 18, 26)] == [3, 9, 13]
    assert [sm.grid((3, 3), periodic=p).n_params for p in ((True, False), True)] == [15, 18]
    assert sm.grid((1, 1)).nnz == sm.grid((0, 3)).nnz == sm.grid(4, offsets=[]).nnz == 0
    close(torch.linalg.eigvalsh(unit(sm.grid(2, periodic=True).laplacian())), [0, 4])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_known_mask(dtype):
    p = sm.grid((2, 3), mask=torch.tensor([[1, 0, 1], [0, 0, 1]], dtype=dtype))
    assert p.shape == (3, 3) and [end.tolist() for end in p.endpoints()] == [[1], [2]]
    image = p.laplacian().unflatten(torch.tensor([7, 8, 9]))
    assert image.tolist() == [[7, 0, 8], [0, 0, 9]] and p.flatten(image).tolist() == [7, 8, 9]


@pytest.mark.parametrize(
    ("shape", "connectivity"), [((5, 7), 1), ((5, 7), 2), ((3, 4, 5), 2), ((3, 4, 5), 3)]
)
def test_against_scikit_image(shape, connectivity):
    mask = np.random.default_rng(0).random(shape) < 0.8
    want = skimage.graph.pixel_graph(mask, connectivity=connectivity, sparse_type="array")[0].toarray() != 0
    close(unit(sm.grid(shape, connectivity=connectivity, mask=mask)), want)


@pytest.mark.parametrize("periodic", [False, True, (True, False)])
def test_against_networkx(periodic):
    graph = nx.grid_2d_graph(4, 5, periodic=periodic)
    close(unit(sm.grid((4, 5), periodic=periodic)), nx.to_numpy_array(graph, sorted(graph)))


@pytest.mark.parametrize("shape", [(5,), (2, 3), (3, 2, 4)])
@pytest.mark.parametrize("boundary", ["neumann", "periodic"])
def test_laplacian_against_scipy(shape, boundary):
    want = LaplacianNd(shape, boundary_conditions=boundary).toarray()
    close(-unit(sm.grid(shape, periodic=boundary == "periodic").laplacian()), want)


@settings(max_examples=150)
@given(st.data())
def test_against_the_definition(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)))
    periodic = [data.draw(st.booleans()) for _ in shape]
    symmetric, share, loops, masked = (data.draw(st.booleans()) for _ in range(4))
    offsets = data.draw(st.lists(st.tuples(*[st.integers(-3, 3)] * len(shape)), max_size=4, unique=True))
    mask = np.random.default_rng(data.draw(st.integers(0, 9))).random(shape) < (0.7 if masked else 1)
    options = {"symmetric": symmetric, "share": share, "self_loops": loops, "periodic": periodic}
    p = sm.grid(shape, offsets=offsets, mask=mask if masked else None, **options)
    nodes = {pixel: k for k, pixel in enumerate(map(tuple, np.argwhere(mask)))}
    theta = leaf(p.n_params)
    W, fields = np.zeros(p.shape), np.full((len(p.offsets), *shape), -9.0)
    numbers = itertools.count()
    for (k, offset), pixel in itertools.product(enumerate(p.offsets), nodes):
        moved = np.add(pixel, offset)
        other = tuple(np.where(periodic, moved % shape, moved))
        if other in nodes:
            fields[k][pixel] = value = theta[k if share else next(numbers)].item()
            W[nodes[pixel], nodes[other]] += value
            W[nodes[other], nodes[pixel]] += value * (symmetric and any(offset))
    close(dense(p, theta), W)
    close(sm.Operator(p, theta).degree(), W.sum(1))
    close(p.to_fields(theta, -9), fields)
    assert p.nnz == np.count_nonzero(W) and pickle.loads(pickle.dumps(p)) == p
    if not share:
        close(torch.autograd.grad(p.from_fields(p.to_fields(theta)), theta, theta)[0], theta)


def test_given_offsets_keep_their_order():
    assert sm.grid((3, 3), offsets=[(1, 0), (0, -1), (0, 1)]).offsets == ((1, 0), (0, 1))
    assert sm.grid(5, offsets=[2, -1], symmetric=False, self_loops=True).offsets == ((0,), (2,), (-1,))
    assert sm.grid(5, radius=2, symmetric=False).offsets == ((-2,), (-1,), (1,), (2,))


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda: sm.grid((4, 4), connectivity=2), 8),
        (lambda: sm.grid((3, 5), symmetric=False), 4),
        (lambda: sm.grid((3, 3, 3)), 48),
        (lambda: sm.grid((4, 4), periodic=(True, False)), 4),
        (lambda: sm.grid((2, 2), periodic=True), 8),
        (lambda: sm.grid((4, 4), mask=np.tri(4)), 2),
        (lambda: sm.grid((4, 4), offsets=[(0, 1)], symmetric=False), 2),
        (lambda: sm.grid((4, 4)).laplacian(), 8),
    ],
)
def test_orbit_tied_grids_commute_with_their_symmetries(make, count):
    grid = make()
    tied = grid.tie_orbits(grid.symmetries())
    W = dense(tied, leaf(tied.n_params))
    assert len(grid.symmetries()) == count and 0 < tied.n_params < grid.n_params
    for permutation in grid.symmetries():
        close(W[permutation][:, permutation], W)


def test_orbit_tied_grid_commutes_with_image_rotation():
    grid = sm.grid((5, 5))
    tied = grid.tie_orbits(grid.symmetries())
    assert tied.n_params == grid.laplacian().tie_orbits(grid.symmetries()).n_params == 6
    W, image = sm.Operator(tied, leaf(6)), leaf(5, 5)
    close(tied.unflatten(W @ tied.flatten(image.rot90())), tied.unflatten(W @ tied.flatten(image)).rot90())
    with pytest.raises(AttributeError, match="grid's order"):
        tied.to_fields(W.theta)


def test_a_huge_grid_is_small_and_refuses_what_cannot_fit():
    p = sm.grid((4096, 4096))
    assert p.nnz == 4 * 4096 * 4095 and p.laplacian().nnz == p.nnz + 4096**2
    assert len(pickle.dumps(p)) < 10**6
    W = sm.Operator(p, torch.zeros(1).expand(p.n_params))
    for request in (W.to_dense, p.index_map, lambda: sm.toeplitz(10**6).terms):
        with pytest.raises(MemoryError, match=r"would need [\d.]+ [TP]B"):
            request()
