"""Operator: known products, layouts, and algebra against dense torch and networkx."""

import copy

import networkx as nx
import numpy as np
import pytest
import torch

import structmat as sm
from structmat.kernels import gathered, scatter
from tests.helpers import LAYOUTS, check_step, chooser, close, dense, leaf, path, pattern_named


def test_known_batches_zeros_and_nan(backend, device):
    x = torch.tensor([1.0, 10.0, 100.0], device=device)
    theta = torch.tensor([[2.0, 3], [-1, 1], [0, 3]], device=device, requires_grad=True)
    y = sm.Operator(path(), theta, backend=backend) @ x
    close((y[:2], torch.autograd.grad(y.sum(), theta)[0][2]), ([[20, 302, 30], [-10, 99, 10]], [11, 110]))
    for p in (path(), sm.grid(3)):
        assert (sm.Operator(p, theta[0], backend=backend) @ x.where(x > 1, torch.nan)).isnan().tolist() == [
            0,
            1,
            0,
        ]


def test_one_entry_in_a_huge_matrix(backend, device):
    theta, x = leaf(1, device=device), leaf(10**6, device=device)
    (sm.Operator(sm.Pattern(10**6, [5], [999_999]), theta, backend=backend) @ x).sum().backward()
    close((theta.grad, x.grad[-1:], x.grad.sum()), (x[-1:], theta, theta[0]))


def layout_of(pattern, width=64):
    return chooser(pattern).layout_for(width)


def test_layout_follows_structure_not_builder():
    assert all(
        layout_of(make(), width) == name
        for name, make in LAYOUTS.items()
        if name != "panels"
        for width in (8, 64)
    )
    grid = sm.grid((60, 70))
    as_graph = sm.graph(torch.stack(grid.endpoints())[:, torch.randperm(grid.n_params)], symmetric=True)
    for p in (
        grid,
        as_graph,
        pattern_named("band mask"),
        pattern_named("grid orbits"),
        pattern_named("grid masked"),
    ):
        assert layout_of(p) in ("runs", "mapped runs")
    for p in (sm.triangular(500), sm.from_mask(torch.ones(500, 500).triu()), sm.banded(500, 200, 200)):
        assert layout_of(p, 256) == "panels"
    assert layout_of(sm.random(2000, density=0.02, seed=0)) == "rows"


def test_derived_operators_keep_their_layout_and_plans():
    p = sm.grid((60, 70))
    for derive in (
        sm.Operator.laplacian,
        lambda W: W.normalize("abs"),
        lambda W: 2 * W.T + W.normalize("sym"),
    ):
        first, second = (derive(sm.Operator(p, torch.rand(p.n_params))).pattern for _ in range(2))
        assert first is second and layout_of(first) == "runs"


@pytest.mark.parametrize("name", ["general", "grid frozen", "symmetric"])
def test_work_done_in_pieces(name, backend, device, monkeypatch):
    monkeypatch.setattr(gathered, "GROUP_ELEMENTS", 100)
    monkeypatch.setitem(scatter.CHUNK_ELEMENTS, "cpu", 200)
    p = unplanned(pattern_named(name))
    theta, x = leaf(5, p.n_params, device=device), leaf(p.shape[1], 2, device=device)
    check_step(lambda t, x: sm.Operator(p, t, backend=backend) @ x, lambda t, x: dense(p, t) @ x, theta, x)


def unplanned(p):
    return sm.Pattern(p.shape, *p.terms, n_params=p.n_params)


def inverse(sums, power=1.0):
    return torch.where(sums == 0, 0, sums.where(sums != 0, 1) ** -power)


def degrees(W):
    return W.sum(-1).diag_embed()


def symmetrically(M, W):
    scale = inverse(W.sum(-1), 0.5)
    return scale[..., None] * M * scale[..., None, :]


def softmax(W):
    return W.exp() * (W != 0) * inverse((W.exp() * (W != 0)).sum(-1, keepdim=True))


# Each is (on an Operator, on a dense matrix), with `a` a tensor of one value per matrix and node.
ALGEBRA = {
    "laplacian": (lambda W, a: W.laplacian(), lambda W, a: degrees(W) - W),
    "laplacian sym": (lambda W, a: W.laplacian("sym"), lambda W, a: symmetrically(degrees(W) - W, W)),
    "laplacian rw": (
        lambda W, a: W.laplacian("rw"),
        lambda W, a: inverse(W.sum(-1))[..., None] * (degrees(W) - W),
    ),
    "row": (lambda W, a: W.normalize("row"), lambda W, a: W * inverse(W.sum(-1, keepdim=True))),
    "col": (lambda W, a: W.normalize("col"), lambda W, a: W * inverse(W.sum(-2, keepdim=True))),
    "sym": (lambda W, a: W.normalize("sym"), lambda W, a: symmetrically(W, W)),
    "abs": (lambda W, a: (-W).normalize("abs"), lambda W, a: -W * inverse(W.abs().sum(-1, keepdim=True))),
    "abs of a sum": (
        lambda W, a: (W - 0.7 * W.T).normalize("abs"),
        lambda W, a: (V := W - 0.7 * W.mT) * inverse(V.abs().sum(-1, keepdim=True)),
    ),
    "softmax": (lambda W, a: W.normalize("softmax"), lambda W, a: softmax(W)),
    "add_diagonal": (
        lambda W, a: W.add_diagonal(a).add_diagonal(a[0, 0]).add_diagonal(2),
        lambda W, a: W + (a + a[0, 0] + 2).diag_embed(),
    ),
    "scalars": (
        lambda W, a: a[:, :1, None] * W / a[0, 1] * np.float64(3),
        lambda W, a: a[:, :1, None] * W / a[0, 1] * 3,
    ),
    "tensors": (
        lambda W, a: W.add_diagonal(W.diagonal() * W.degree()),
        lambda W, a: W + (W.diagonal(0, -2, -1) * W.sum(-1)).diag_embed(),
    ),
}
SQUARE = {
    "grid": lambda: sm.grid((2, 12), symmetric=False, self_loops=True, periodic=(True, False)),
    "graph": lambda: sm.graph([(0, 1), (0, 1), (2, 2), (1, 0), (1, 2)], n_nodes=4, duplicates="keep"),
    "triangle": lambda: sm.triangular(100, unit=True),
    "symmetric": lambda: sm.symmetric(4),
}


@pytest.mark.parametrize("operation", ALGEBRA)
@pytest.mark.parametrize("name", SQUARE)
def test_algebra(name, operation, backend, device):
    p, (ours, theirs) = SQUARE[name](), ALGEBRA[operation]
    inputs = (
        leaf(2, p.n_params, device=device),
        leaf(2, p.shape[0], device=device),
        leaf(p.shape[0], device=device),
    )
    check_step(
        lambda t, a, x: ours(sm.Operator(p, t.sigmoid(), backend=backend), a) @ x,
        lambda t, a, x: theirs(dense(p, t.sigmoid()), a) @ x,
        *inputs,
    )


@pytest.mark.parametrize("operation", ALGEBRA)
def test_algebra_under_transforms(operation, device):
    p, (ours, theirs) = sm.triangular(3, unit=True), ALGEBRA[operation]
    thetas, a = leaf(2, 3, device=device).detach(), leaf(2, 3, device=device).detach()
    results = [
        torch.func.vmap(torch.func.hessian(lambda t, f=f: (f(t.exp()) @ a[0]).sin().sum()))(thetas)
        for f in (lambda t: ours(sm.Operator(p, t), a), lambda t: theirs(dense(p, t), a))
    ]
    close(*results)


def test_laplacians_against_networkx():
    graph = nx.karate_club_graph()
    graph.add_edge(3, 3, weight=2)
    graph.add_node(34)
    W = sm.Operator(sm.graph(graph), torch.tensor([w for *_, w in graph.edges(data="weight")]).double())
    close(W.laplacian().to_dense(), nx.laplacian_matrix(graph).toarray())
    close(W.laplacian("sym").to_dense(), nx.normalized_laplacian_matrix(graph).toarray())


def test_known_normalisations():
    theta = torch.tensor([2.0, -1, 1, 0, 0, 0], requires_grad=True)
    V = sm.Operator(sm.from_mask(torch.ones(2, 3)), theta).normalize("abs").to_dense()
    close(V, [[0.5, -0.25, 0.25], [0, 0, 0]])
    assert torch.autograd.grad(V.sum(), theta)[0].isfinite().all()
    W = sm.Operator(sm.from_mask([[1, 1], [1, 0]]), torch.ones(3))
    close(W.laplacian().to_dense(), [[1, -1], [-1, 1]])
    close(W.laplacian("sym").to_dense(), [[0.5, -(0.5**0.5)], [-(0.5**0.5), 1]])
    with pytest.raises(ValueError, match="node 0 has the negative degree -2"):
        (-W).normalize("sym")
    extreme = sm.Operator(W.pattern, torch.tensor([1e4, 1e4, -1e4]))
    close(extreme.normalize("softmax").to_dense(), [[0.5, 0.5], [1, 0]])


def test_half_precision_normalises_without_overflow():
    W = sm.Operator(
        sm.from_mask(torch.ones(1, 4)), torch.tensor([[3e4] * 4, [1e-6] * 4], dtype=torch.float16)
    )
    close(W.normalize("row").to_dense(), [[[0.25] * 4]] * 2, 1e-3)


@pytest.mark.parametrize("fused", [False, True])
def test_derived_operators_never_go_stale_quietly(fused):
    theta, d, x = leaf(2), leaf(3), leaf(3)
    W = sm.Operator(path(), theta)
    views, derived = (
        [W.T, W.detach()],
        [W.add_diagonal(1.0), (2 * W).T.detach(), W.laplacian() + W, W.to(torch.float32)],
    )
    snapshot = copy.deepcopy(W.detach().laplacian())
    before = snapshot @ x
    (W @ x).sum().backward()
    torch.optim.Adam([theta], fused=fused).step()
    for V in derived:
        for use in (lambda V: V @ x.to(V.dtype), sm.Operator.to_dense, sm.Operator.degree, lambda V: -V):
            with pytest.raises(RuntimeError, match="changed in place"):
                use(V)
    for V in views:
        close(V @ x, dense(path(), theta) @ x)
    close(snapshot @ x, before)
    V = W.add_diagonal(d)
    d.detach().zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        V @ x
