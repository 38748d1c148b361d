"""Normalisations at extreme degrees, on complex values, and in the caller's order."""

import pytest
import torch

import structmat as sm
from tests.helpers import close, dense, leaf
from tests.operator.test_operator import ALGEBRA

KINDS = ["row", "col", "sym", "abs", "laplacian sym", "laplacian rw"]
PATTERNS = {
    "grid": sm.grid((3, 4)),
    "graph": sm.graph(torch.tensor([[2, 0, 1, 1, 0], [0, 1, 2, 0, 2]]), n_nodes=4),
    "runs": sm.grid((2, 12), symmetric=False, self_loops=True),
}


@pytest.mark.parametrize("scale", [1e-36, 1e-20, 1e20, 1e36])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["grid", "graph"])
def test_extreme_degrees(name, kind, scale, device):
    p, (ours, theirs) = PATTERNS[name], ALGEBRA[kind]
    theta = (scale * (0.5 + torch.rand(p.n_params, device=device))).requires_grad_()
    x = torch.randn(p.shape[0], device=device)
    y, want = ours(sm.Operator(p, theta), None) @ x, theirs(dense(p, theta.double()), None).float() @ x
    close(y, want)
    close(*(scale * torch.autograd.grad(out, theta, x)[0] for out in (y, want)), 1e-4)


@pytest.mark.parametrize("kind", ["row", "col", "sym", "abs"])
def test_subnormal_degrees(kind, device):
    theta = torch.full((4,), -95.0, device=device).exp()
    close(sm.Operator(sm.from_mask(torch.ones(2, 2)), theta).normalize(kind).theta, [0.5] * 4, 1e-3)


def test_a_degree_that_overflows():
    close(sm.Operator(sm.from_mask([[1, 1]]), torch.full((2,), 3e38)).normalize("row").theta, [0.5, 0.5])


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
@pytest.mark.parametrize("kind", KINDS)
def test_complex(kind, scale):
    p, (ours, theirs) = PATTERNS["grid"], ALGEBRA[kind]
    theta = scale * (0.5 + torch.rand(p.n_params, dtype=torch.complex64))
    close(ours(sm.Operator(p, theta), None).to_dense(), theirs(dense(p, theta.cdouble()), None).cfloat())


@pytest.mark.parametrize("kind", ["row", "col", "sym", "abs", "softmax"])
@pytest.mark.parametrize("name", ["graph", "runs"])
def test_theta_keeps_its_order(name, kind, backend, device):
    p = PATTERNS[name]
    W = sm.Operator(p, leaf(2, p.n_params, device=device).exp(), backend=backend)
    kept = W.normalize(kind)
    assert kept.pattern is p
    close(dense(p, kept.theta), sm.Operator(p.scale(0.5), 2 * W.theta).normalize(kind).to_dense())


def test_other_patterns_get_one_parameter_per_entry():
    graph = PATTERNS["graph"]
    twice = sm.graph([(0, 1), (0, 1)], duplicates="keep")
    for p in (PATTERNS["grid"], graph.scale(2.0), sm.triangular(3, unit=True), sm.toeplitz(3), twice):
        assert sm.Operator(p, torch.ones(p.n_params)).normalize("row").pattern.n_params == p.nnz
    part = sm.Operator(graph, torch.ones(graph.n_params)).select([0, 1], None)
    assert part.normalize("row").pattern == part.pattern.untie()
