"""dot, products of operators, reductions and the rest of the algebra, against dense torch."""

import numpy as np
import pytest
import torch

import structmat as sm
from structmat.pattern.terms import Runs
from tests.helpers import PATTERNS, check_step, chooser, close, dense, leaf, path, pattern_named


def dense_dot(pattern, a, b):
    rows, cols, params, coefs = (t.to(a.device) for t in pattern.terms)
    scores = ((a @ b.mT)[..., rows, cols] * coefs)[..., params >= 0]
    return scores.new_zeros(*scores.shape[:-1], pattern.n_params).index_add(-1, params[params >= 0], scores)


def present(pattern, device="cpu"):
    mask = torch.zeros(pattern.shape, dtype=torch.bool)
    mask[pattern.terms[:2]] = True
    return mask.to(device)


def dense_reduce(pattern, theta, x, kind):
    mask, terms = present(pattern, x.device)[..., None], dense(pattern, theta)[..., None] * x[..., None, :, :]
    if kind in ("sum", "mean"):
        return terms.sum(-2) / (mask.sum(-2).clamp(min=1) if kind == "mean" else 1)
    sign = 1 if kind == "max" else -1
    return torch.where(mask.any(-2), sign * torch.where(mask, sign * terms, -torch.inf).max(-2).values, 0)


SMALL = [name for name in PATTERNS if np.prod(pattern_named(name).shape) < 200_000]


@pytest.mark.parametrize("name", SMALL)
def test_contract(name, backend, device):
    p = pattern_named(name)
    theta, other = leaf(2, p.n_params, device=device), leaf(p.n_params, device=device)
    a, b = leaf(p.shape[0], 2, 8, device=device), leaf(p.shape[1], 2, 8, device=device)
    check_step(
        lambda a, b: p.dot(a.transpose(0, 1), b.transpose(0, 1), backend=backend),
        lambda a, b: dense_dot(p, a.transpose(0, 1), b.transpose(0, 1)),
        a,
        b,
    )
    for kind in ("mean", "max"):
        check_step(
            lambda t, x, k=kind: sm.Operator(p, t, backend=backend).reduce(x[:, 0, :3], k),
            lambda t, x, k=kind: dense_reduce(p, t, x[:, 0, :3], k),
            theta,
            b,
        )
    check_step(
        lambda t, r, c: sm.Operator(p, t, backend=backend).rescale(r[:, 0, 0], c[..., 0].T).to_dense(),
        lambda t, r, c: r[:, 0, :1] * dense(p, t) * c[..., 0].T[:, None],
        other,
        a,
        b,
    )
    if p.nnz < 3000:
        check_step(
            lambda t, u: (sm.Operator(p, t, backend=backend).T @ sm.Operator(p, u)).to_dense(),
            lambda t, u: dense(p, t).mT @ dense(p, u),
            theta,
            other,
        )


def test_dot_does_not_conjugate():
    p, a, b = pattern_named("general"), leaf(9, 3, dtype=torch.cdouble), leaf(2, 7, 3, dtype=torch.cdouble)
    check_step(p.dot, lambda a, b: dense_dot(p, a, b), a, b)


def test_products_on_grids_and_bands_stay_in_runs():
    grid = sm.grid((20, 70))
    W, G = sm.Operator(grid, leaf(grid.n_params)), sm.Operator(grid.incidence(), leaf(0))
    band, stencil = (
        sm.Operator(sm.banded(1400, 2, 1), leaf(5596)),
        sm.Operator(sm.grid((20, 70), share=True), leaf(2)),
    )
    for A, B in [(W, W.laplacian()), (band, band.T), (stencil, stencil), (G.T, G.rescale(W.theta))]:
        C = A @ B
        assert (
            isinstance(C.pattern._structure.terms.explicit(), Runs)
            and chooser(C.pattern).layout_for(8) == "runs"
        )
        assert (A @ B).pattern is C.pattern
        close(C.to_dense(), A.to_dense() @ B.to_dense())
    close(C.to_dense(), W.laplacian().to_dense())
    close(C.to_fields()[1], W.laplacian().to_fields()[1])
    b = leaf(1400)
    A = (G.T @ G).add_diagonal(1.0)
    close(A @ sm.linalg.solve(A, b), b, 1e-8)


def test_a_product_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr("structmat._util.memory._machine_size", lambda: 10**9)
    for p in (
        sm.toeplitz(10**5),
        sm.triangular(1000),
        sm.graph(torch.stack([torch.arange(10**6), torch.zeros(10**6).long()])),
    ):
        W = sm.Operator(p, torch.empty(p.n_params, device="meta"))
        with pytest.raises(MemoryError, match=r"A @ \(B @ x\)"):
            W.T @ W


def test_incidence():
    D = sm.Operator(sm.graph([(2, 0), (1, 1)]).incidence(), torch.empty(0))
    assert D.to_dense().tolist() == [[-1, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize("features", [1, 5, 33, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_minimum_at_every_width(features, dtype, backend, device):
    p = sm.random((50, 40), density=0.05, seed=0)
    check_step(
        lambda t, x: sm.Operator(p, t, backend=backend).reduce(x, "min"),
        lambda t, x: dense_reduce(p, t, x, "min"),
        leaf(p.n_params, device=device, dtype=dtype),
        leaf(3, 40, features, device=device, dtype=dtype),
    )


def test_ties_nan_infinity_and_empty_rows(backend, device):
    p = sm.graph([(2, 0), (1, 0), (3, 1), (0, 1), (4, 2)], n_nodes=5)
    x = torch.tensor([1, 7, 7, torch.nan, -torch.inf], device=device, requires_grad=True)
    y = sm.Operator(p, torch.ones(5, device=device), backend=backend).reduce(x, "max")
    torch.testing.assert_close(y, x.new_tensor([7, torch.nan, -torch.inf, 0, 0]), equal_nan=True)
    assert torch.autograd.grad(y[0] + y[3], x)[0].tolist() == [0, 1, 0, 0, 0]


def test_half_precision_mean_does_not_overflow():
    W = sm.Operator(sm.from_mask(torch.ones(1, 4)), torch.ones(4).half())
    assert [W.reduce(torch.full((4,), 6e4).half(), kind).item() for kind in ("mean", "max")] == [6e4, 6e4]


@pytest.mark.parametrize("scale", [1, 1000])
def test_edge_softmax_counts_parallel_edges(scale, backend, device):
    p = sm.graph([(0, 1), (2, 0), (0, 1), (2, 1)], duplicates="keep")
    scores = scale * torch.tensor([1.0, 5, 1, 2], device=device)
    A = sm.Operator(p, scores, backend=backend).normalize("edge_softmax")
    assert A.pattern is p and A.theta[1] == 1
    close(A.theta[[0, 2, 3]], scores[[0, 2, 3]].softmax(0))


def test_indexing_selecting_and_sum():
    theta = leaf(2, 3, 2)
    W, D = sm.Operator(path(), theta), dense(path(), theta)
    for index in (1, (0, -1), slice(1, None), (slice(None), None), [1, 0], torch.tensor([True, False])):
        close(W[index].to_dense(), D[index])
    close(W[..., 0].to_dense(), D[:, 0])
    close(sum(W).to_dense(), D.sum(0))
    close(W.select([2, 0], slice(1, 3)).to_dense(), D[..., [2, 0], 1:])
    assert W.select([2, 0], None).pattern is W.select(torch.tensor([2, 0]), None).pattern
    with pytest.raises(IndexError, match="W.select"):
        W[0, 0, 0]


@pytest.mark.parametrize("options", [{}, {"periodic": True}, {"mask": np.arange(30).reshape(5, 6) % 7 > 0}])
def test_to_fields(options):
    grid = sm.grid((5, 6), symmetric=False, **options)
    W = sm.Operator(grid, leaf(2, grid.n_params))
    V = (W @ W.T.normalize("abs")).add_diagonal(1.0)
    offsets, fields = V.to_fields(fill=torch.nan)
    D, ids = V.to_dense(), grid.unflatten(torch.arange(grid.shape[0]), -1)
    assert list(offsets) == sorted(offsets) and (~fields[0].isnan()).sum() == V.pattern.nnz
    for k, i, j in (~fields[0].isnan()).nonzero().tolist():
        close(fields[:, k, i, j], D[:, ids[i, j], ids[(i + offsets[k][0]) % 5, (j + offsets[k][1]) % 6]])


GRID = sm.grid((2, 3), symmetric=False)
USES = {
    "attention": lambda W, x: sm.Operator(GRID, GRID.dot(x, x.sin()) * W.theta).normalize("edge_softmax") @ x,
    "product": lambda W, x: (W.T @ W.rescale(x[:, 0], x[:, 1]).add_diagonal(1.0)) @ x,
    "reduce": lambda W, x: W.reduce(x, "max") * W.laplacian().reduce(x, "min") + W.reduce(x, "mean"),
    "select": lambda W, x: sum([W, W.T]).select([4, 1], slice(1, 6)) @ x[1:],
    "index": lambda W, x: sm.Operator(GRID, torch.stack([W.theta, W.theta**2]))[1].to_fields()[1] * x[0, 0],
    "incidence": lambda W, x: sm.Operator(GRID.incidence(), W.theta[:0]).rescale(W.theta) @ x,
}


class Use(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.use = USES[name]

    def forward(self, theta, x):
        return self.use(sm.Operator(GRID, theta), x)


@pytest.mark.parametrize("name", USES)
def test_transforms_compile_and_export(name):
    f, inputs = Use(name), (leaf(GRID.n_params), leaf(6, 2))
    assert torch.autograd.gradcheck(f, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(f, inputs, fast_mode=True)
    thetas = leaf(3, GRID.n_params)
    check_step(
        torch.func.vmap(f, (0, None)), lambda t, x: torch.stack([f(u, x) for u in t]), thetas, inputs[1]
    )
    torch.compiler.reset()
    check_step(torch.compile(f, fullgraph=True, backend="aot_eager"), f, *inputs)
    program, fresh = torch.export.export(f, inputs), (leaf(GRID.n_params), leaf(6, 2))
    assert "structmat" not in " ".join(str(node.target) for node in program.graph.nodes)
    close(program.module()(*fresh), f(*fresh))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda W: W.pattern.dot(torch.ones(3, 2), torch.ones(3, 4)), r"b has shape \(3, 4\)"),
        (lambda W: W.pattern.dot(torch.ones(3), torch.ones(3)), "a has shape"),
        (lambda W: W.pattern.dot(torch.ones(2, 3, 1), torch.ones(4, 3, 1)), "broadcast"),
        (lambda W: W.reduce(torch.ones(4, 2), "max"), "needs size 3"),
        (lambda W: W.reduce(torch.ones(3), "median"), "must be one of"),
        (lambda W: W.rescale(cols=torch.ones(2)), "3 cols"),
        (lambda W: W.normalize("edge_softmax"), "own parameter"),
        (lambda W: sm.graph([(0, 5)], n_nodes=(1, 5)), "out of range"),
    ],
)
def test_mismatches(call, message):
    with pytest.raises(ValueError, match=message):
        call(sm.Operator(path(), torch.ones(2)))
