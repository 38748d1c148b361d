"""A tied, scaled or frozen pattern keeps its source's layout, and holds no list of terms."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import structmat as sm
from structmat.pattern.terms import Listed, runs
from tests.helpers import check_step, chooser, close, leaf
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
