"""Counting sorts, and what stands on them."""

import numpy as np
import pytest
import torch

import structmat as sm
from structmat import simd
from structmat._util import arrays
from structmat.simd.counting import number_pairs
from structmat.simd.launch import address


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize(
    ("count", "sizes"), [(1, (1, 1)), (1, (9, 2)), (500, (3, 7)), (500, (900, 40)), (90, (1, 300))]
)
def test_pairs_are_numbered_as_numpy_does(count, sizes, is_wide, monkeypatch):
    if is_wide:
        monkeypatch.setattr(arrays, "NARROW_INDICES", 0)
    keys = np.random.default_rng(count).integers(sizes, size=(count, 2))
    groups, found = number_pairs(*keys.T, sizes)
    pairs, inverse = np.unique(keys, axis=0, return_inverse=True)
    assert np.array_equal(groups, inverse.ravel())
    assert np.array_equal(found, [*pairs.T, np.arange(len(pairs))])


@pytest.mark.parametrize("kind", ["row", "col", "sym", "softmax"])
def test_a_normalised_theta_has_one_order_with_and_without_kernels(kind, monkeypatch):
    edges, theta, results = torch.randint(40, (2, 300)), torch.rand(300), []
    for is_running in (False, True):
        monkeypatch.setattr(simd, "is_running", is_running)
        graph = sm.graph(edges, n_nodes=41, duplicates="keep")
        results.append(sm.Operator(graph, theta, backend="scatter").add_diagonal(1.0).normalize(kind))
    assert results[0].pattern == results[1].pattern and torch.equal(results[0].theta, results[1].theta)


def test_an_address_is_the_one_that_numpy_gives():
    table = np.arange(24, dtype=np.int32).reshape(4, 6)
    for array in (
        table,
        table[2],
        table[1, 3:],
        np.empty(0),
        np.frombuffer(bytes(16)),
        torch.ones(3).numpy(),
    ):
        assert address(array) == array.ctypes.data
