"""Every row of the table of solvers against dense float64, in value and gradient. A new row joins by itself."""

import itertools
import random

import pytest
import torch

import structmat as sm
from structmat.linalg import filters, solve
from structmat.linalg.solver import Options
from structmat.linalg.solvers import METHODS, auto, dissection
from structmat.linalg.system import System
from tests.helpers import dense

PATTERNS = {
    "path": lambda n: sm.grid(n),
    "image": lambda n: sm.grid((n, 3)).laplacian(),
    "directed": lambda n: sm.grid((2, n), symmetric=False),
    "graph": lambda n: sm.random(n, density=0.3, symmetric=True, seed=n).laplacian(),
    "scattered": lambda n: sm.random(n, density=0.3, seed=n),
    "tied": lambda n: sm.circulant(n),
    "lower": lambda n: sm.triangular(n),
    "upper": lambda n: sm.banded(n, 0, min(1, n - 1)),
    "circulant": lambda n: sm.circulant(n + 6),
    "toeplitz": lambda n: sm.toeplitz(n + 6),
}
# These get an even diagonal and no fixed nodes, so that they stay one filter.
FILTERS = ("circulant", "toeplitz")
SIZES = [1, 2, 3, 7, 24]
DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


def cases(device):
    """Each pattern at each size. The rest is drawn."""
    draw = random.Random(0).choice
    for name, size in itertools.product(PATTERNS, SIZES):
        pattern, dtype, batch = PATTERNS[name](size), draw(DTYPES + DTYPES[:2]), draw([(), (), (2,)])
        n, scale, b_scale = pattern.shape[0], draw([1e-12, 1, 1e12]), draw([1e-6, 1, 1e6])
        theta = scale * torch.rand(*batch, pattern.n_params, dtype=dtype, device=device)
        sizes = dense(pattern, theta).abs().sum(-1)
        shift = ((draw([0.01, 1.1]) if name in ("image", "graph") else 1.1) * sizes + scale / 10).to(dtype)
        b = b_scale * torch.randn(*batch, n, draw([1, 2, 5]), dtype=dtype, device=device)
        fixed = torch.rand(*batch, n, device=device) < draw([0, 0, 0.3, 0.3, 1])
        if name in FILTERS:
            shift, fixed = shift.real.amax(-1, keepdim=True) + 0 * shift, torch.zeros_like(fixed)
        label = f"{name}({size}), {dtype}, batch {batch}, scale {scale}, {int(fixed.sum())} fixed"
        yield label, pattern, [t.requires_grad_() for t in (theta, shift, b)], fixed if fixed.any() else None


def by_torch(pattern, theta, shift, b, fixed):
    wide = torch.promote_types(b.dtype, torch.float64)
    matrix, b = dense(pattern, theta.to(wide)) + shift.to(wide).diag_embed(), b.to(wide)
    if fixed is None:
        return torch.linalg.solve(matrix, b)
    fixed = fixed[..., None]
    free = torch.where(fixed | fixed.mT, torch.eye(b.shape[-2], device=b.device), matrix)
    return torch.linalg.solve(free, torch.where(fixed, b, b - matrix @ (b * fixed)))


class NotApplicable(Exception):
    pass


@pytest.mark.parametrize("row", METHODS, ids=lambda row: row.make.__module__.rpartition(".")[2])
def test_against_dense(row, device, monkeypatch):
    def make(system: System, options: Options):
        if not row.applies(system, options):
            raise NotApplicable
        return row.make(system, options)

    monkeypatch.setattr(auto, "METHODS", [row._replace(make=make)])
    monkeypatch.setattr(dissection, "DISSECT_FROM", 0)
    if row.name in ("fourier", "toeplitz", "levinson"):
        monkeypatch.setattr(filters, "FEW_TAPS", 0)
        monkeypatch.setattr(filters, "LARGE_FROM", 0)
    solved = 0
    for label, pattern, inputs, fixed in cases(device):
        theta, shift, b = inputs
        try:
            x = solve(sm.Operator(pattern, theta).add_diagonal(shift), b, fixed=fixed)
        except NotApplicable:
            continue
        want, g = by_torch(pattern, *inputs, fixed), torch.randn_like(x)
        ours, theirs = ([y, *torch.autograd.grad(y, inputs, g.to(y.dtype))] for y in (x, want))
        tolerance = 1e-6 + 10 * torch.finfo(x.dtype).eps
        # A weight's gradient is a difference of terms as large as the diagonal's, and may cancel to nothing.
        floors = 0, theirs[2].norm(), 0, 0
        for got, expected, floor in zip(ours, theirs, floors, strict=True):
            gap = (got.to(want.dtype) - expected).norm()
            assert got.dtype == b.dtype and gap <= tolerance * max(expected.to(want.dtype).norm(), floor), (
                label
            )
        solved += 1
    assert solved >= len(SIZES)
