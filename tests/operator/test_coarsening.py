"""`W.coarsen(labels)` is P W Pᵀ."""

import pickle

import networkx as nx
import numpy as np
import pytest
import torch

import structmat as sm
from structmat.operator.coarsening import entries
from tests.helpers import PATTERNS, check_step, close, dense, leaf, pattern_named


def by_definition(W, labels, self_loops=True):
    labels = torch.as_tensor(labels, device=W.device)
    P = (labels == torch.arange(int(labels.max()) + 1, device=W.device)[:, None]).to(W.dtype)
    C = P @ W @ P.T
    return C if self_loops else C - C.diagonal(0, -2, -1).diag_embed()


@pytest.mark.parametrize("name", PATTERNS)
def test_values_and_gradients(name, device):
    p = pattern_named(name)
    if p.shape[0] != p.shape[1]:
        with pytest.raises(ValueError, match="square"):
            sm.Operator(p, leaf(p.n_params, device=device)).coarsen([0] * p.shape[0])
        return
    labels = torch.randint(-1, 6, (p.shape[0],)).repeat_interleave(2)[: p.shape[0]].to(device)
    labels[0] = 7
    for loops in (True, False):
        check_step(
            lambda theta, loops=loops: sm.Operator(p, theta).coarsen(labels, self_loops=loops).to_dense(),
            lambda theta, loops=loops: by_definition(dense(p, theta), labels, loops),
            leaf(*[2] * (p.shape[0] < 200), p.n_params, device=device),
        )


@pytest.mark.parametrize("kernels", ["numba", "scatter"])
def test_more_pairs_than_were_expected_and_a_machine_without_numba(kernels, monkeypatch):
    monkeypatch.setattr(entries, "resolve", lambda *_: kernels)
    p, labels = sm.symmetric(120, skew=True), torch.randint(-2, 60, (120,))
    theta = leaf(p.n_params)
    for loops in (True, False):
        coarse = sm.Operator(p, theta).coarsen(labels, self_loops=loops)
        close(coarse.to_dense(), by_definition(dense(p, theta), labels, loops))


def test_against_the_region_adjacency_graph_of_scikit_image():
    from skimage import data, graph, segmentation

    photo = data.astronaut()[::8, ::10]
    labels = segmentation.slic(photo, 60, start_label=0)
    for connectivity in (1, 2):
        grid = sm.grid(labels.shape, connectivity=connectivity)
        C = sm.Operator(grid, torch.ones(grid.n_params)).coarsen(labels.ravel(), self_loops=False)
        regions = graph.RAG(labels, connectivity=connectivity)
        assert C.pattern == sm.from_mask(nx.to_numpy_array(regions, range(labels.max() + 1)))


def test_it_has_the_pattern_of_the_product():
    W, labels = sm.Operator(sm.random(30, fan_in=2, seed=0), leaf(60)), torch.randint(12, (30,))
    P = sm.Operator(sm.Pattern((int(labels.max()) + 1, 30), labels, range(30)), torch.ones(30))
    assert W.coarsen(labels).pattern == (P @ W @ P.T).pattern


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_long_sums_are_accurate(dtype, device):
    grid = sm.grid((300, 300), share=True)
    theta = torch.full((2,), 0.1, dtype=dtype, device=device, requires_grad=True)
    C = sm.Operator(grid, theta).coarsen(np.zeros(90_000, np.uint8))
    torch.testing.assert_close(C.theta, theta[:1] * grid.nnz)
    (gradient,) = torch.autograd.grad(C.theta, theta, torch.full_like(C.theta, 0.1))
    torch.testing.assert_close(gradient, theta * (grid.nnz // 2))


def test_a_coarse_laplacian_keeps_a_weak_edge_in_single_precision():
    weights = torch.tensor([0.7, 1e-7, 0.3, 0.1, 0.9, 0.2, 0.6], requires_grad=True)
    labels, b = [0, 0, 1, 1, 2, 2, 3, 3], torch.tensor([0.0, 0, 0, 1e-7])

    def potentials(coarse):
        return sm.linalg.solve(coarse, b, fixed=[True, False, False, False])

    L = sm.Operator(sm.grid(8), weights).laplacian().coarsen(labels)
    torch.testing.assert_close(L.diagonal()[0], weights[1], rtol=1e-6, atol=0)
    check_step(
        lambda w: potentials(sm.Operator(sm.grid(8), w).laplacian().coarsen(labels)),
        lambda w: potentials(sm.Operator(sm.grid(4), w[1::2]).laplacian()),
        weights,
    )


def test_the_pattern_is_reused_only_while_the_labels_are_the_same():
    W, labels = sm.Operator(sm.grid(4), torch.tensor([1.0, 2, 3])), np.array([0, 0, 1, 1])
    with torch.inference_mode():
        first = W.coarsen(labels)
    assert sm.Operator(W.pattern, leaf(3)).coarsen(labels).pattern is first.pattern
    labels[1] = 1
    assert W.coarsen(labels).to_dense().tolist() == [[0, 1], [1, 10]]
    assert pickle.loads(pickle.dumps(W.coarsen(labels, self_loops=False))).theta.tolist() == [1, 1]


def test_transforms_and_staleness():
    p, labels, theta, x = sm.grid((2, 3)), torch.tensor([0, 1, 1, 2, -1, 0]), leaf(7), leaf(3)

    def ours(theta):
        return (sm.Operator(p, theta).laplacian().coarsen(labels) @ x).sin().sum()

    def theirs(theta):
        return (by_definition(dense(p.laplacian(), theta), labels) @ x).sin().sum()

    close(torch.func.hessian(ours)(theta), torch.func.hessian(theirs)(theta))
    check_step(torch.compile(ours, backend="eager"), theirs, theta)
    C = sm.Operator(p, theta).coarsen(labels)
    theta.detach().add_(1)
    with pytest.raises(RuntimeError, match="stale"):
        C @ x


def test_nothing_left_and_bad_labels():
    W = sm.Operator(sm.grid(3), torch.ones(2))
    assert W.coarsen([-1, -5, -1]).shape == sm.Operator(sm.grid(0), torch.ones(0)).coarsen([]).shape == (0, 0)
    assert W.coarsen([1, 1, 1], self_loops=False).to_dense().tolist() == [[0, 0], [0, 0]]
    assert W.to("meta").coarsen([0, 0, 10**12]).shape == (10**12 + 1,) * 2
    with pytest.raises(ValueError, match="one per node"):
        W.coarsen([0, 1])
    with pytest.raises(TypeError, match="integers"):
        W.coarsen([0.0, 1.0, 1.0])
