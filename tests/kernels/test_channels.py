"""Kronecker products of two patterns: each method, in every arrangement of the data, against an einsum."""

import itertools

import numpy as np
import pytest
import torch

import structmat as sm
from structmat.kernels import scatter
from structmat.kernels.layouts import channels
from structmat.kernels.layouts.channels import factors
from structmat.kernels.layouts.channels.choice import SideChooser
from structmat.kernels.numba_backend import transposition
from structmat.pattern.terms.kronecker import Kronecker
from tests.helpers import check_step, chooser, close, dense, leaf


def typed_edges(shape, n_terms, n_params):
    """With repeated terms, a hub, and a row, a column and a parameter that have no terms."""
    rng = np.random.default_rng(0)
    rows, cols, kinds = rng.integers([[shape[0] - 1], [shape[1] - 1], [n_params - 1]], size=(3, n_terms))
    rows[: n_terms // 4] = 0
    return sm.Pattern(shape, rows, cols, kinds, rng.integers(1, 4, n_terms) / 2, n_params=n_params)


def on_sets(n):
    return sm.from_index_map(1 - torch.eye(n, dtype=torch.long))


#: For each method, nodes that it applies to.
NODES = {
    "tiles": lambda: typed_edges((40, 33), 300, 4),
    "blocks": lambda: typed_edges((7, 5), 16, 12),
    "ranges": lambda: on_sets(70),
    "fourier": lambda: sm.toeplitz((60, 70)),
}


def only(method, monkeypatch):
    """At a test's sizes, costs would pick the same method throughout. Returns the list of those that are picked."""
    picked = []

    def method_for(self, workload):
        is_inner = method == "ranges" and channels.METHODS[method].cost(self, workload) is None
        picked.append("tiles" if is_inner else method)
        return picked[-1]

    monkeypatch.setattr(SideChooser, "method_for", method_for)
    monkeypatch.setattr(factors, "SMALL", 1)
    monkeypatch.setattr(Kronecker, "explicit", lambda _: pytest.fail("terms × channels were listed"))
    return picked


def check_method(method, backend, device, monkeypatch, shape=(7, 6), forms=slice(None), dtype=torch.float64):
    nodes, picked = NODES[method](), only(method, monkeypatch)
    (n_rows, n_cols), count, (n_out, n_in) = nodes.shape, nodes.n_params, shape
    basis = dense(nodes, torch.eye(count, dtype=dtype, device=device))
    last, first = sm.kron(nodes, sm.dense(shape)), sm.kron(sm.dense(shape[::-1]).T, nodes)

    def whole(pattern, theta):
        if pattern is last:
            W = torch.einsum("prc,...poi->...roci", basis, theta.unflatten(-1, (count, n_out, n_in)))
        else:
            W = torch.einsum("prc,...iop->...oric", basis, theta.unflatten(-1, (n_in, n_out, count)))
        return W.reshape(*theta.shape[:-1], n_rows * n_out, n_cols * n_in)

    # The pattern, whether it is transposed, θ's batch, x's further batch, and the features.
    for pattern, transpose, matrices, batch, features in [
        (last, False, (), (), 1),
        (first, True, (2,), (3,), 2),
        (last, True, (), (17,), 1),
        (first, False, (), (), 5),
        (last, False, (2,), (), 3),
    ][forms]:
        theta = leaf(*matrices, *[1] * len(batch), pattern.n_params, device=device, dtype=dtype)
        x = leaf(*matrices, *batch, pattern.shape[not transpose], features, device=device, dtype=dtype)

        def ours(theta, x, pattern=pattern, transpose=transpose):
            W = sm.Operator(pattern, theta, backend=backend)
            return (W.T if transpose else W) @ x

        def theirs(theta, x, pattern=pattern, transpose=transpose):
            return (whole(pattern, theta).mT if transpose else whole(pattern, theta)) @ x

        check_step(ours, theirs, theta, x)
        check_step(ours, theirs, theta, x.detach())
    assert method in picked


@pytest.mark.parametrize("method", NODES)
def test_methods(method, backend, device, monkeypatch):
    if method == "blocks" and backend not in ("numba", "triton"):
        method = "tiles"
        monkeypatch.setitem(scatter.CHUNK_ELEMENTS, "cpu", 1)  # the reference backends' tiles, in many chunks
    check_method(method, backend, device, monkeypatch)


def test_a_wide_stencil_on_an_image(backend, device, monkeypatch):
    options = {"radius": 4, "connectivity": 2, "share": True, "periodic": (False, True)}
    monkeypatch.setitem(NODES, "fourier", lambda: sm.grid((8, 11), **options))
    check_method("fourier", backend, device, monkeypatch, forms=slice(2))


def test_more_channels_than_a_tile_has_lanes(monkeypatch):
    check_method("tiles", "numba", "cpu", monkeypatch, (70, 70), slice(1), torch.float32)


@pytest.mark.parametrize(
    ("make", "size", "method"),
    [
        (lambda: typed_edges((900, 900), 9000, 8), 16, "tiles"),
        (lambda: sm.random(900, fan_in=5, seed=0), 4, "blocks"),
        (lambda: on_sets(100), 16, "ranges"),
        (lambda: sm.circulant(128), 16, "fourier"),
        (lambda: sm.grid((40, 40), share=True), 16, "tiles"),
    ],
)
def test_choice(make, size, method):
    side = chooser(sm.kron(make(), sm.dense(size))).plan_named("channels").by_row
    rates = side.nodes.kernels.rates(torch.float32)
    assert side.method_for(channels.choice.Workload(16, torch.float32, False, rates)) == method


def test_a_value_reaches_only_the_rows_that_it_is_joined_to(backend, device):
    """A sum over the whole set, less the element itself, would lose the small values and spread the infinity."""
    options = {"bias": False, "backend": backend, "device": device, "dtype": torch.float64}
    others = sm.nn.Conv(on_sets(80), 6, 7, **options).requires_grad_(False)
    causal = sm.nn.Conv(sm.triangular(200).tie([0] * 20100), 6, 7, **options).requires_grad_(False)
    others.weight[...], causal.weight[...] = torch.tensor([0, 1]), 1
    x = others.weight.new_ones(200, 6)
    x[5] = 1e30
    assert others(x[:80])[5, 0] == 79 * 6
    x[5], x[150] = 1, torch.inf
    y = causal(x)[:, 0]
    assert y[:150].tolist() == list(range(6, 906, 6)) and y[150:].isinf().all()


def test_kron_numbers_the_pairs_of_parameters():
    p, q = typed_edges((4, 3), 9, 3), sm.symmetric(3, skew=True)
    a, b = leaf(p.n_params), leaf(q.n_params)
    close(dense(sm.kron(p, q), torch.outer(a, b).flatten()), torch.kron(dense(p, a), dense(q, b)))
    fixed = q.freeze([True] * q.n_params, 2.0)
    assert sm.kron(p, fixed) == sm.kron(p, dense(fixed, torch.empty(0)))
    blocks = dense(sm.kron(sm.graph([(0, 1)], symmetric=True), sm.dense(2)), torch.arange(4.0))
    assert blocks[:2, 2:].tolist() == blocks[2:, :2].tolist() == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match="second mixes parameters with constants"):
        sm.kron(p, sm.triangular(2, unit=True))


def test_transposing_copies():
    source = torch.randn(3, 2, 37, 45, dtype=torch.complex64)
    for data in (source, source.view(torch.float64)[..., 1:]):
        for order in itertools.permutations(range(4)):
            view = data.permute(order)
            room = view.new_zeros([size + 1 for size in view.shape])
            want = room.clone()
            want[1:, 1:, 1:, :-1] = view
            transposition.copy(room[1:, 1:, 1:, :-1], view)
            assert torch.equal(room, want)
