"""The table of patterns that every backend must handle, and the dense oracle."""

import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import networkx as nx
import numpy as np
import torch

import structmat as sm
from structmat._util.cache import cached
from structmat.kernels.backends import chooser_for
from structmat.kernels.choice import Chooser

ROOT = Path(__file__).resolve().parent.parent


def dense(pattern, theta):
    """W, from the definition and in plain torch."""
    rows, cols, params, coefs = (t.to(theta.device) for t in pattern.terms)
    padded = torch.cat([theta, theta.new_ones(*theta.shape[:-1], 1)], -1)
    values = padded[..., params] * coefs.to(theta.dtype)
    flat = theta.new_zeros(*theta.shape[:-1], pattern.shape[0] * pattern.shape[1])
    return flat.index_add(-1, rows * pattern.shape[1] + cols, values).unflatten(-1, pattern.shape)


def close(actual, expected, tolerance=None):
    """Equal up to rounding, relative to the largest value."""
    if isinstance(expected, tuple):
        for a, b in zip(actual, expected, strict=True):
            close(a, b, tolerance)
        return
    if not isinstance(expected, torch.Tensor):
        expected = torch.tensor(np.asarray(expected), dtype=actual.dtype, device=actual.device)
    if tolerance is None:
        tolerance = 1e-11 if actual.dtype in (torch.float64, torch.complex128) else 3e-5
    scale = float(expected.detach().abs().max()) if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * max(scale, 1e-3))


def leaf(*shape, device="cpu", dtype=torch.float64):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def check_step(ours, theirs, *inputs, tolerance=None):
    """Two functions agree in value and in every gradient."""
    y, want = ours(*inputs), theirs(*inputs)
    close(y, want, tolerance)
    g = torch.randn_like(want)
    needed = [t for t in inputs if t.requires_grad]
    grads = (torch.autograd.grad(out, needed, g, materialize_grads=True) for out in (y, want))
    close(*grads, tolerance)


def run_python(code, *, env=None, cwd=None, timeout=600):
    """Run code in a fresh interpreter, and return what it printed."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def _uniform(*shape):
    return np.random.default_rng(0).random(shape)


def _disc(n):
    return np.hypot(*(np.indices((n, n)) - n / 2)) < 0.45 * n


def _general():
    rng = np.random.default_rng(0)
    rows, cols, params = rng.integers(9, size=60), rng.integers(7, size=60), rng.integers(-1, 11, size=60)
    return sm.Pattern((9, 7), rows, cols, params, rng.normal(size=60), n_params=12)


def _typed_edges():
    rng = np.random.default_rng(0)
    rows, cols, kinds = rng.integers([[11], [8], [3]], size=(3, 100))
    return sm.Pattern((12, 8), rows, cols, kinds, rng.integers(-3, 4, 100) / 2, n_params=4)


def _orbits():
    grid = sm.grid((36, 36))
    return grid.tie_orbits(grid.symmetries())


def _frozen(pattern):
    return pattern.freeze(_uniform(pattern.n_params) < 0.2, 0.5)


def _tied(pattern):
    return pattern.tie(np.arange(pattern.n_params) * 5 % 11)


def _scaled(pattern):
    return pattern.scale(_uniform(pattern.n_params) - 0.3)


def _heat(pattern):
    return (2 * sm.Operator(pattern, torch.ones(pattern.n_params)).laplacian().T).add_diagonal(1.0).pattern


def path():
    """The path 0-1-2."""
    return sm.graph([(0, 1), (1, 2)], symmetric=True)


#: A new builder joins the contract test with one more row.
PATTERNS = {
    "general": _general,
    "empty": lambda: sm.Pattern((3, 4), [], []),
    "no rows": lambda: sm.Pattern((0, 4), [], [], n_params=2),
    "constant": lambda: sm.Pattern(3, [0, 2], [1, 2], [-1, -1], [2.0, 3.0]),
    "grid 1x1": lambda: sm.grid((1, 1)),
    "grid": lambda: sm.grid((5, 83)),
    "grid 8 directed": lambda: sm.grid((6, 21), connectivity=2, symmetric=False, self_loops=True),
    "grid periodic": lambda: sm.grid((2, 19, 1), periodic=True),
    "grid 3-D": lambda: sm.grid((3, 4, 18), connectivity=3, periodic=(False, True, False)),
    "grid shared": lambda: sm.grid((7, 70), radius=2, share=True),
    "grid masked": lambda: sm.grid((40, 40), mask=_disc(40)),
    "grid speckled": lambda: sm.grid((48, 48), mask=_uniform(48, 48) < 0.8, connectivity=2),
    "grid laplacian": lambda: sm.grid((6, 20)).laplacian(),
    "grid orbits": _orbits,
    "grid frozen": lambda: _frozen(sm.grid((30, 40))),
    "karate": lambda: sm.graph(nx.karate_club_graph()),
    "star": lambda: sm.graph(nx.star_graph(700)).tie([0] * 700),
    "neighbours": lambda: sm.neighbors(_uniform(90, 2), 5, radius=0.12),
    "elements": lambda: sm.elements([[0, 1, 2], [3, 2, 1], [4, 0, 4]], _uniform(3, 6, 6)),
    "union": lambda: sm.banded(90, 20, 0) | sm.dense((90, 90)) & sm.diagonals(90, [40]),
    "multigraph": lambda: sm.graph([(0, 1), (0, 1), (2, 2), (1, 0)], duplicates="keep"),
    "diagonals": lambda: sm.diagonals((40, 50), [7, -3, 0]),
    "band": lambda: sm.banded(200, 2, 3),
    "wide band": lambda: sm.banded(150, 60, 70),
    "band mask": lambda: sm.from_mask(torch.ones(900, 900).tril(2).triu(-2)),
    "triangular": lambda: sm.triangular(140),
    "unit upper": lambda: sm.triangular((130, 150), upper=True, unit=True),
    "triangle laplacian": lambda: sm.triangular(9, unit=True).laplacian(),
    "small triangle": lambda: sm.triangular(5, unit=True),
    "symmetric": lambda: sm.symmetric(70),
    "skew": lambda: sm.symmetric(75, skew=True),
    "toeplitz": lambda: sm.toeplitz((70, 90)),
    "circulant": lambda: sm.circulant(33, [0, 5, -1]),
    "full": lambda: sm.from_mask(np.ones((70, 65))),
    "dense": lambda: sm.dense((66, 70)),
    "dense and narrow": lambda: sm.dense((1400, 3)),
    "half full": lambda: sm.from_mask(_uniform(100, 130) < 0.6),
    "sparse": lambda: sm.random((300, 210), density=0.08, seed=1),
    "index map": lambda: sm.from_index_map((_uniform(6, 8) * 5).astype(int) - 1),
    "convolution": lambda: sm.convolution((6, 15), 2, 3, 3, padding=1),
    "strided": lambda: sm.convolution((7, 9), 2, 2, (2, 3), stride=2, share=False),
    "kron": lambda: sm.kron(sm.banded(4, 1, 0), _uniform(3, 2)),
    "blocks": lambda: sm.block_diag(sm.symmetric(64), sm.Pattern((40, 3), [], []), sm.triangular(100)),
    "toeplitz and more": lambda: sm.toeplitz(90).freeze(np.arange(179) < 9, 0.5) + sm.banded(90, 1, 0),
    "full circulant": lambda: sm.circulant(75),
    "wide stencil": lambda: sm.grid((12, 15), radius=3, connectivity=2, share=True, periodic=(True, False)),
    "even convolution": lambda: sm.convolution((5, 8), 3, 4, (2, 4), padding="same", dilation=(2, 1)),
    "strided convolution": lambda: sm.convolution(301, 4, 3, 5, stride=3, padding=1),
    "kron of identity": lambda: sm.kron(np.eye(9), sm.from_mask(np.ones((24, 21)))),
    "kron with fixed": lambda: sm.kron(sm.triangular((20, 21), unit=True), _uniform(5, 6)),
    "kron with channels": lambda: sm.kron(_typed_edges(), sm.dense((16, 9))),
    "kron with channels first": lambda: sm.kron(sm.dense((16, 9)).T, _typed_edges().T),
    "kron of a graph and blocks": lambda: sm.kron(sm.graph(nx.path_graph(140)), sm.dense(4)),
    "kron of two patterns": lambda: sm.kron(_typed_edges(), sm.symmetric(7, skew=True)),
    "equal blocks": lambda: sm.block_diag(*[sm.triangular((24, 20), unit=True)] * 17),
    "tied convolution": lambda: _tied(sm.convolution((6, 15), 2, 3, 3, padding=1)),
    "frozen convolution transposed": lambda: _frozen(sm.convolution((6, 15), 2, 3, 3, padding=1).T),
    "tied wide convolution": lambda: _tied(sm.convolution((20, 24), 1, 1, 13, padding="same")),
    "kron scaled twice": lambda: _scaled(
        _scaled(sm.kron(sm.triangular((20, 21), unit=True), _uniform(5, 6)))
    ),
    "kron of tied": lambda: sm.kron(_uniform(2, 1), _tied(sm.convolution((6, 15), 2, 3, 3, padding=1)).T),
    "grid tied by direction": lambda: sm.grid((36, 36)).tie(np.arange(2520) // 1260),
    "tied grid and more": lambda: _tied(sm.grid((30, 40))) + sm.circulant(1200, [0, 1]),
    "kron of a Laplacian": lambda: sm.kron(np.eye(2), _heat(_frozen(sm.grid((6, 20))))),
    "sum": lambda: sm.grid((3, 4)) + sm.random(12, fan_in=2, seed=0),
}


@functools.cache
def pattern_named(name):
    return PATTERNS[name]()


def chooser(pattern, backend="numba", device="cpu"):
    structure = pattern._structure.mirror or pattern._structure
    return cached(structure, chooser_for, backend, torch.device(device))


def choosers(pattern):
    """Those that products with this pattern have made."""
    entries = (pattern._structure.mirror or pattern._structure)._cache.entries
    return [value for value in entries.values() if isinstance(value, Chooser)]


def _in_panels(pattern):
    """Panels pay only at sizes that would make the tests slow, so the numba backend is told to use them."""
    chooser(pattern).layout_for = lambda *_: "panels"
    return pattern


#: One pattern for each CPU layout, each with tied parameters and constant terms.
LAYOUTS = {
    "runs": lambda: sm.block_diag(sm.grid((2, 3)), sm.circulant(2), sm.triangular(1, unit=True)),
    "rows": _general,
    "panels": lambda: _in_panels(_frozen(sm.symmetric(66).tie(np.arange(66 * 67 // 2) % 7))),
}
