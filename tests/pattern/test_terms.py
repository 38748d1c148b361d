"""The contract of `Storage`: every way of storing terms answers as its plain list does."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch

import structmat as sm
from structmat.pattern import binning
from structmat.pattern.checksum import checksum
from structmat.pattern.terms import compressed, kronecker, listed, parts, runs, storage
from structmat.pattern.terms import convolution as convolution_terms
from tests.helpers import PATTERNS, close, dense


def apart():
    conv = sm.convolution(9, 2, 3, 3)
    return sm.block_diag(conv.freeze(np.arange(18) % 4 == 0, 0.3).T, sm.triangular(3, unit=True), conv + conv)


def heat(pattern):
    W = sm.Operator(pattern, torch.ones(pattern.n_params))
    return (W + 3 * W.laplacian().T).add_diagonal(1.0).pattern


#: A new way of storing terms joins with one more row.
STORAGES = {
    name: make for name, make in PATTERNS.items() if "kron" in name or "conv" in name or "tied" in name
} | {
    **{
        name: PATTERNS[name]
        for name in ("general", "empty", "grid frozen", "skew", "strided convolution", "sum")
    },
    "compressed rows": lambda: sm.random((40, 30), density=0.1, seed=0),
    "compressed columns": lambda: sm.random((40, 30), density=0.1, seed=0).T,
    "compressed in any order": lambda: pickle.loads(pickle.dumps(sm.Pattern(5, [1, 1, 1, 3], [4, 0, 4, 2]))),
    "parts": apart,
    "parts transposed": lambda: apart().T,
    "parts tied": lambda: (p := apart()).tie(np.arange(p.n_params) % 4),
    "laplacian of a grid": lambda: heat(sm.grid((5, 7))),
    "laplacian of a triangle": lambda: heat(sm.triangular(12, unit=True)),
    "laplacian of a circulant": lambda: heat(sm.circulant(11)),
    "laplacian of a graph": lambda: heat(sm.random(20, fan_in=3, seed=0)),
}


@pytest.fixture(params=STORAGES)
def pattern(request, monkeypatch):
    """With limits so low that small patterns are walked in many pieces, and keep their parts apart."""
    monkeypatch.setattr(parts, "LARGE_PART", 64)
    pattern = STORAGES[request.param]()
    for module in (storage, listed, compressed, runs, kronecker, convolution_terms):
        monkeypatch.setattr(module, "CHUNK", max(16, pattern._structure.n_terms // 7))
    return pattern


def table(pieces):
    """The terms in a fixed order."""
    terms = [np.stack([*piece.listed().first, piece.listed().coefs], 1) for piece in pieces]
    terms = np.concatenate([np.zeros((0, 4)), *terms])
    return terms[np.lexsort(terms.T[::-1])]


def test_walks_give_every_term_once(pattern):
    s, want = pattern._structure, table([pattern._structure.terms.explicit()])
    assert (s.n_terms, s.has_constants) == (len(want), (want[:, 2] < 0).any())
    blocks = list(s.terms.row_blocks(s.shape[0]))
    for pieces in (s.terms.pieces(), s.terms.chunks(), blocks):
        np.testing.assert_array_equal(table(pieces), want)
    spans = [(block.rows.min(), block.rows.max()) for block in blocks if block.n_terms]
    assert all(a[1] < b[0] for a, b in zip(spans, spans[1:], strict=False))
    if runs := s.terms.find_runs():
        np.testing.assert_array_equal(table([runs]), want)


def test_rows_and_counts(pattern, request):
    s, want = pattern._structure, table([pattern._structure.terms.explicit()])
    (n_rows, n_cols), rng = s.shape, np.random.default_rng(0)
    wanted = np.flatnonzero(rng.random(n_rows) < 0.3)
    np.testing.assert_array_equal(table([s.terms.row_reader()(wanted)]), want[np.isin(want[:, 0], wanted)])
    np.testing.assert_array_equal(
        s.terms.row_counts(n_rows), np.bincount(want[:, 0].astype(int), minlength=n_rows)
    )
    if "aplacian" in request.node.name:
        return  # its source's terms are counted
    terms, rows, cols = s.terms.listed(), rng.integers(n_rows + 1, size=6), rng.integers(n_cols + 1, size=5)
    counts = [[((terms.rows < i) & (terms.cols < j)).sum() for j in cols] for i in rows]
    np.testing.assert_array_equal(s.terms.counts_before(rows, cols), counts)


def test_other_terms_on_the_same_entries(pattern):
    s, want = pattern._structure, table([pattern._structure.terms.explicit()])
    assert s.terms.largest_coefficient() >= np.abs(want[:, 3]).max(initial=0)
    theta = torch.rand(s.n_params, dtype=torch.float64)

    def matrix(structure, theta):
        return dense(sm.Pattern._of(structure), theta)

    W = dense(pattern, theta)
    close(matrix(s.transposed(), theta), W.T)
    for extra in (0, 2):
        free = s.without_constants(s.n_params + extra)
        assert not free.has_constants
        close(matrix(free, 2 * torch.cat([theta, torch.rand(extra), torch.ones(1)])), 2 * W)
    rows, cols, params, coefs = pattern.terms
    close(
        matrix(s.magnitudes(), theta),
        dense(sm.Pattern(s.shape, rows, cols, params, coefs.abs(), n_params=s.n_params), theta),
    )


def test_identity_does_not_depend_on_storage(pattern):
    plain = sm.Pattern(pattern.shape, *pattern.terms, n_params=pattern.n_params)
    again = pickle.loads(pickle.dumps(pattern))
    for other in (plain, again):
        assert other == pattern and other.fingerprint == pattern.fingerprint and other.nnz == pattern.nnz
        assert checksum(other._structure) == checksum(pattern._structure)
    assert again._structure.terms.is_described == pattern._structure.terms.is_described


def test_a_pickle_names_version_1_only_if_it_has_that_version_s_keys(pattern):
    state = pattern.__getstate__()
    assert state["version"] == (1 if "rows" in state or "start" in state else 3 if "factors" in state else 2)


def test_a_pickle_keeps_the_grid_of_one_side():
    grid = sm.grid((3, 4))
    D = sm.Operator(pickle.loads(pickle.dumps(grid.incidence())), torch.ones(0))
    offsets, fields = (D.T @ D).to_fields()
    close(fields[offsets.index((0, 0))].flatten(), sm.Operator(grid, torch.ones(17)).degree())
    assert grid.incidence().__getstate__()["version"] == 2


@pytest.mark.parametrize(
    ("make", "key", "damage"),
    [
        (PATTERNS["grid frozen"], "renumbered", lambda source, params, scales: (source, params[1:], scales)),
        (PATTERNS["grid frozen"], "renumbered", lambda source, params, scales: (source, params + 9, scales)),
        (lambda: heat(sm.grid(4)), "degrees", lambda source, slices: (source, slices[1:])),
    ],
)
def test_a_damaged_map_is_refused(make, key, damage):
    state = make().__getstate__()
    with pytest.raises(ValueError):
        sm.Pattern.__new__(sm.Pattern).__setstate__(state | {key: damage(*state[key])})


def peak_megabytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def test_pictures_of_described_terms_need_no_list(monkeypatch):
    make = STORAGES["kron of tied"]
    bins = binning.Bins.fitting(make().shape, 20)
    want = binning.density(make()._structure, bins)
    monkeypatch.setattr(binning, "EXACT_LIMIT", 0)
    np.testing.assert_array_equal(binning.density(make()._structure, bins), want)
    monkeypatch.undo()
    conv = sm.convolution((224, 224), 256, 256, 3)
    for huge in (sm.kron(np.ones((900, 900)), sm.triangular(900)), sm.block_diag(conv.scale(2.0).T, conv)):
        assert peak_megabytes(lambda p=huge: (str(p), p._repr_png_())) < 100


def test_large_patterns_are_compared_without_a_walk(monkeypatch):
    monkeypatch.setattr(type(sm.grid(2)._structure), "merged_blocks", None)
    n, conv = 50_000, lambda: sm.convolution((40, 40), 16, 16, 3)
    assert sm.circulant(n) == sm.circulant(n) != sm.circulant(n).T
    assert sm.symmetric(900) == sm.symmetric(900).T and conv().T == conv().T
    assert conv() == conv().scale(1.0) != conv().scale(2.0)


def test_a_zero_coefficient_tells_large_patterns_apart():
    """The checksum does not see it."""
    a, b = (sm.toeplitz(600, [*range(300), last]).scale([1] * 300 + [0]) for last in (-1, -2))
    assert checksum(a._structure) == checksum(b._structure) and a != b


def test_transfer_between_shared_diagonals_follows_the_runs():
    old = sm.circulant(3000)
    gone = torch.arange(3000) % 3 == 0
    new, values = old.prune(gone), torch.rand(3000)
    assert peak_megabytes(lambda: new.transfer(old, values)) < 10
    assert torch.equal(new.transfer(old, values), values[~gone])
    with pytest.raises(ValueError, match="tie differently"):
        sm.toeplitz(3000).transfer(old, values)


def test_fields_take_a_few_times_the_memory_of_their_result():
    W = sm.Operator(grid := sm.grid((700, 700)), torch.rand(grid.n_params))
    W.diagonal()  # loads the backend
    assert peak_megabytes(W.to_fields) < 60
    offsets, fields = W.to_fields()
    assert torch.equal(fields[[offsets.index(offset) for offset in grid.offsets]], grid.to_fields(W.theta))
