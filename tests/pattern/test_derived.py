"""A tied, scaled or frozen pattern keeps its source's layout, and holds no list of terms."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import structmat as sm
from structmat.pattern import orbits
from structmat.pattern.terms import Listed, runs, storage
from tests.helpers import check_step, chooser, close, dense, leaf
from tests.pattern.test_terms import peak_megabytes


def scattered(p):
    return np.random.default_rng(0).random(p.n_params)


DERIVATIONS = {
    "tie": lambda p: p.tie((scattered(p) * 9).astype(int)),
    "scale": lambda p: p.scale(scattered(p)),
    "freeze": lambda p: p.freeze(scattered(p) < 0.3, 0.5),
    "in turn": lambda p: DERIVATIONS["tie"](DERIVATIONS["freeze"](p.scale(scattered(p)).scale(scattered(p)))),
    "after a transpose": lambda p: DERIVATIONS["tie"](p.T).T,
    "in a pickle": lambda p: pickle.loads(pickle.dumps(DERIVATIONS["freeze"](p))),
}
SOURCES = {
    "convolution": lambda: sm.convolution((224, 224), 128, 128, 3),
    "fourier": lambda: sm.circulant(50_000),
    "runs": lambda: sm.grid((300, 300)),
    "kronecker": lambda: sm.kron(np.random.default_rng(0).random((300, 300)), sm.triangular(300)),
}


@pytest.mark.parametrize("layout", SOURCES)
@pytest.mark.parametrize("how", DERIVATIONS)
def test_the_layout_is_kept(layout, how, monkeypatch):
    source = SOURCES[layout]()
    monkeypatch.setattr(runs.Runs, "listed", None)
    pattern = DERIVATIONS[how](source)
    assert not isinstance(pattern._structure.terms, Listed)
    found = chooser(pattern).layout_for(16).removeprefix("mapped ")
    assert found == layout


def test_sums_and_multiples_keep_it_too():
    grid, conv = (
        DERIVATIONS["freeze"](sm.grid((300, 300))),
        DERIVATIONS["freeze"](sm.convolution(9000, 8, 8, 3, padding=1)),
    )
    for pattern, layout in ((grid, "mapped runs"), (conv, "parts")):
        W = sm.Operator(pattern, torch.ones(pattern.n_params))
        for V in (2 * W.add_diagonal(1.0), W.laplacian(), W + W.T):
            assert chooser(V._matrix()[0]).layout_for(16) == layout


def test_a_regular_map_is_taken_into_the_runs():
    grid = sm.grid((300, 300))
    few = np.arange(grid.n_params) % 5000 == 0
    for pattern in (
        grid.tie(np.arange(grid.n_params) // (300 * 299)),
        grid.freeze(few, 2.0),
        grid.scale(3.0),
    ):
        assert chooser(pattern).layout_for(16) == "runs"


def test_a_large_tied_convolution_against_torch():
    conv, labels = sm.convolution((64, 64), 64, 64, 3), torch.arange(64 * 64 * 9) % 999
    sm.Operator(sm.grid(3), torch.ones(2)).degree()  # loads the backend
    theta, x = leaf(999, dtype=torch.float32), leaf(1, 64, 64, 64, dtype=torch.float32)

    def step():
        check_step(
            lambda t, x: sm.Operator(conv.tie(labels), t).matvec(x.flatten(1)),
            lambda t, x: F.conv2d(x, t[labels].view(64, 64, 3, 3)).flatten(1),
            theta,
            x,
        )

    step()
    assert peak_megabytes(step) < 10


def test_a_layer_on_a_tied_convolution_draws_as_its_list_does():
    pattern = DERIVATIONS["in turn"](sm.convolution((9, 40), 3, 4, 3, padding=1))
    weights = []
    for p in (pattern, sm.Pattern(pattern.shape, *pattern.terms)):
        torch.manual_seed(0)
        weights.append(sm.nn.Linear(p).theta)
    close(*weights)


def test_an_overflow_is_refused():
    with pytest.raises(ValueError, match="finite"):
        sm.grid(5).scale(1e200).scale(1e200)
    assert sm.grid(3).scale([1e200, 1]).scale([1, 1e200]).terms.coefs.max() == 1e200


def equivariant_dimension(pattern, permutations):
    """By the rank of the constraints."""
    basis = dense(pattern, torch.eye(pattern.n_params, dtype=torch.float64))
    constraints = torch.cat([(basis[:, g][:, :, g] - basis).flatten(1) for g in permutations], 1)
    return pattern.n_params - int(torch.linalg.matrix_rank(constraints))


IMAGES = torch.arange(2 * 25).view(2, 5, 5)


@pytest.mark.parametrize(
    ("pattern", "permutations"),
    [
        (sm.symmetric(5, skew=True), [torch.arange(5).roll(1)]),
        (sm.symmetric(6, skew=True), [torch.arange(6).roll(1)]),
        (sm.symmetric(6, skew=True), [torch.arange(6).flip(0)]),
        (sm.symmetric(4, skew=True), [torch.arange(4).roll(1), torch.tensor([1, 0, 2, 3])]),
        (sm.grid((5, 5)), sm.grid((5, 5)).symmetries()),
        (sm.grid((5, 5)).laplacian(), sm.grid((5, 5)).symmetries()),
        (sm.convolution((5, 5), 2, 2, 3, padding=1), [IMAGES.rot90(1, (1, 2)).flip(0).flatten()]),
        (sm.kron(np.ones((2, 2)), sm.grid((5, 5))), [IMAGES.flip(1).flatten(), IMAGES.flip(0).flatten()]),
    ],
)
def test_orbits_span_the_equivariant_matrices(pattern, permutations, monkeypatch):
    for module in (orbits, storage, runs):
        monkeypatch.setattr(module, "CHUNK", 16)
    tied = pattern.tie_orbits(permutations)
    assert tied.n_params == equivariant_dimension(pattern, permutations)
    W = dense(tied, torch.randn(tied.n_params, dtype=torch.float64))
    for g in permutations:
        close(W[g][:, g], W)
    close(dense(pattern, pattern.params_from(W)), W)


def test_orbits_of_a_convolution_keep_its_layout():
    conv = sm.convolution((24, 24), 16, 16, 3, padding=1)
    turn = torch.arange(16 * 24 * 24).view(16, 24, 24).rot90(1, (1, 2)).flatten()
    sm.grid(2).tie_orbits([[1, 0]])  # loads SciPy
    found = []
    assert peak_megabytes(lambda: found.append(conv.tie_orbits([turn]))) < 70
    assert found[0].n_params == 16 * 16 * 3 and chooser(found[0]).layout_for(16) == "mapped convolution"
