"""A device without float64 hands its problems to the CPU. Here the tests' own device is said to be one."""

import pytest
import torch

import structmat as sm
from structmat.linalg import host, system
from tests.helpers import close

GRID = sm.grid((4, 5))


def draws(A):
    return sm.linalg.factorize(A).sample(2, generator=torch.Generator().manual_seed(0))


CALLS = {
    "solve": lambda A, b: sm.linalg.solve(A, b, fixed=[True] + [False] * 19, return_info=True)[0],
    "by name": lambda A, b: sm.linalg.solve(W=A, b=b, method="cg", x0=b, preconditioner=lambda r: r + 0 * b),
    "lstsq": lambda A, b: sm.linalg.lstsq(A, b, penalty=A),
    "slogdet": lambda A, b: sm.linalg.slogdet(A).logabsdet,
    "eigsh": lambda A, b: sm.linalg.eigsh(A, 2, mass=b.exp())[0],
    "factors": lambda A, b: (f := sm.linalg.factorize(A)).solve(b) + f.inverse_diagonal() + f.logdet(),
    "sample": lambda A, b: sm.linalg.logdet(A) * draws(A).detach(),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients_come_back(name, device, monkeypatch):
    weights, b = torch.rand(GRID.n_params) + 0.5, torch.randn(20)

    def results(place):
        w = weights.to(place).requires_grad_()
        shift = torch.full((20,), 1e-6, device=place)  # which rounding to float32 would spoil
        y = CALLS[name](sm.Operator(GRID, w).laplacian("sym").add_diagonal(shift), b.to(place))
        assert (y.device, y.dtype) == (w.device, torch.float32)
        return y.detach().cpu(), torch.autograd.grad(y.square().sum(), w)[0].cpu()

    want, seen, open_system = results("cpu"), set(), system.System.__init__

    def spy(self, *args, **kwargs):
        open_system(self, *args, **kwargs)
        seen.add(self.device.type)

    monkeypatch.setattr(host, "lacks_double", lambda _: True)
    monkeypatch.setattr(system.System, "__init__", spy)
    close(results(device), want, 1e-5)
    assert seen == {"cpu"}


def test_an_argument_from_another_device_is_refused(monkeypatch):
    monkeypatch.setattr(host, "lacks_double", lambda _: True)
    with pytest.raises(ValueError, match="on meta but theta is on cpu"):
        sm.linalg.solve(sm.Operator(GRID, torch.ones(GRID.n_params)), torch.ones(20, device="meta"))
