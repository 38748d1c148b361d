"""Under `torch.use_deterministic_algorithms`, which also fills new tensors with NaN."""

import pytest
import torch

import structmat as sm
from tests.helpers import LAYOUTS, check_step, dense, leaf

PATTERNS = {
    **LAYOUTS,
    "small and full": lambda: sm.triangular(70, unit=True),
    "repeated entries": lambda: sm.symmetric(66).laplacian(),
}


@pytest.fixture(autouse=True)
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("prepared", [False, True])
def test_repeated_products_in_deterministic_mode(name, prepared, backend):
    p = PATTERNS[name]()

    def twice(W, x):
        return W.T @ (W @ x).tanh()

    def ours(theta, x):
        W = sm.Operator(p, theta, backend=backend)
        return twice(W.prepared() if prepared else W, x)

    check_step(ours, lambda theta, x: twice(dense(p, theta), x), leaf(p.n_params), leaf(p.shape[1], 2))
