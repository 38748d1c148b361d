"""`tie_orbits` gives exactly the equivariant matrices, by the rank of the constraints, or raises."""

import numpy as np
import pytest
import scipy.sparse
import torch

import structmat as sm
from structmat.pattern import union_find
from structmat.pattern.terms import listed, runs, storage
from tests.helpers import chooser, dense
from tests.pattern.test_terms import peak_megabytes


def matrix(images, signs=1.0):
    """It has `signs[i]` at `[images[i], i]`."""
    return np.eye(len(images))[:, images] * signs


def shift(n):
    return matrix(np.roll(np.arange(n), -1))


def mirror(n):
    return matrix(np.arange(n)[::-1])


def all_orders(n, power=1):
    """Generators of the symmetric group, on nodes or on pairs."""
    return [np.kron(g, g) if power == 2 else g for g in (shift(n), matrix([1, 0, *range(2, n)]))]


def check_exact(pattern, tied, rows, cols):
    """It returns the dimension of the pattern's equivariant matrices."""

    def basis(p):
        W = dense(p, torch.eye(p.n_params + 1, p.n_params, dtype=torch.float64)).numpy()
        return W[:-1] - W[-1], W[-1]

    def rank(matrices):
        return np.linalg.matrix_rank(matrices.reshape(len(matrices), -1), tol=1e-9) if len(matrices) else 0

    (before, constant), (after, kept) = basis(pattern), basis(tied)
    assert np.array_equal(constant, kept) and rank(np.concatenate([before, after])) == rank(before)
    for R, C in zip(rows, cols, strict=True):
        assert np.allclose(R @ after, after @ C) and np.allclose(R @ kept, kept @ C)
    constraints = np.stack([R @ before - before @ C for R, C in zip(rows, cols, strict=True)], 1)
    assert rank(after) == rank(before) - rank(constraints)
    return rank(after)


GRID, IMAGES = sm.grid((5, 5)), np.arange(2 * 25).reshape(2, 5, 5)
TURNS = [matrix(g) for g in GRID.symmetries()]
ODD = np.diag([1.0, -1.0])

#: The pattern, R, C if it differs, and the number of parameters that is left.
CASES = {
    "sets": (sm.dense(5), all_orders(5), None, 2),
    "pairs to nodes": (sm.dense((4, 16)), all_orders(4), all_orders(4, 2), 5),
    "pairs to pairs": (sm.dense(16), all_orders(4, 2), None, 15),
    "invariant": (sm.dense((1, 6)), [np.eye(1)], [shift(6)], 1),
    "odd": (sm.dense((2, 5)), [ODD], [mirror(5)], 5),
    "negacyclic": (sm.dense(4), [shift(4) * [1, 1, 1, -1]], None, 4),
    "nothing is left": (sm.dense((3, 2)), [-np.eye(3)], [np.eye(2)], 0),
    "no rows": (sm.dense((0, 2)), [np.eye(0)], [mirror(2)], 0),
    "skew circulant": (sm.symmetric(5, skew=True), [shift(5)], None, 2),
    "skew with a zero": (sm.symmetric(6, skew=True), [shift(6)], None, 2),
    "skew mirrored": (sm.symmetric(6, skew=True), [-mirror(6)], None, 6),
    "skew sets": (sm.symmetric(4, skew=True), all_orders(4), None, 0),
    "grid": (GRID, TURNS, None, 6),
    "Laplacian": (GRID.laplacian(), TURNS, None, 6),
    "odd Laplacian": (sm.grid(6).laplacian(), [mirror(6)], [-mirror(6)], 2),
    "operator's Laplacian": (sm.Operator(GRID, torch.ones(40)).laplacian().pattern, TURNS, None, 6),
    "Laplacian and weights": (sm.grid(5).laplacian() + sm.grid(5), [mirror(5)], None, 4),
    "sums on all entries": (sm.grid(5).laplacian() + sm.dense(5), [mirror(5)], None, 15),
    "only degrees": (sm.Pattern(40, *[np.r_[:39, 1:40]] * 2, np.r_[:39, :39]), [mirror(40)], None, 20),
    "Toeplitz to circulant": (sm.toeplitz(5), [shift(5)], None, 5),
    "no permutation of a sum": (sm.toeplitz(5) + sm.diagonals(5, [0]), [shift(5)], None, 5),
    "twice": (sm.grid(5).scale(2.0) + sm.grid(5), [mirror(5)], None, 2),
    "with its negative": (sm.grid(5).scale(-1.0) + sm.grid(5), [mirror(5)], None, 2),
    "loops without effect": (sm.symmetric(5).laplacian(), all_orders(5), None, 1),
    "one part within the other": (sm.toeplitz(5) + sm.symmetric(5), all_orders(5), None, 2),
    "constants": (sm.grid(5).freeze([1, 0, 0, 1], 3.0), [mirror(5)], None, 1),
    "zeros that say nothing": (sm.grid(5).scale([0, 1, 1, 0]).tie([0, 0, 0, 1]), [mirror(5)], None, 2),
    "p4 convolution": (
        sm.convolution((5, 5), 2, 2, 3, padding=1),
        [matrix(np.rot90(IMAGES, 1, (1, 2))[::-1].ravel())],
        None,
        10,
    ),
    "even to odd channels": (sm.convolution(7, 1, 2, 3), [np.kron(ODD, mirror(5))], [mirror(7)], 3),
    "kron": (sm.kron(np.ones((2, 2)), GRID), [np.kron(mirror(2), mirror(25))], None, 20),
}


@pytest.mark.parametrize("name", CASES)
def test_orbits_span_the_equivariant_matrices(name, monkeypatch):
    for module in (storage, runs, listed):
        monkeypatch.setattr(module, "CHUNK", 128)
    pattern, rows, cols, count = CASES[name]
    tied = pattern.tie_orbits(rows, cols=cols)
    check_exact(pattern, tied, rows, cols or rows)
    assert tied.n_params == count


def random_case(rng):
    """Random terms, with their images under a generator: each on a parameter of its own, unless some are then tied."""
    shape = rng.integers(1, 5, 2)
    R, C = (matrix(rng.permutation(n), rng.choice([1.0, -1.0], n)) for n in shape)
    matrices = []
    for _ in range(rng.integers(1, 4)):
        orbit = [rng.choice([0, 0, 0, 1, -1, 0.3], shape)]
        while not any(np.array_equal(R @ orbit[-1] @ C.T, sign * orbit[0]) for sign in (1, -1)):
            orbit.append(R @ orbit[-1] @ C.T)
        matrices += orbit
    stack = rng.permutation(np.array(matrices)) * rng.choice([1, -1], (len(matrices), 1, 1))
    params, rows, cols = np.nonzero(stack)
    return sm.Pattern(shape, rows, cols, params, stack[params, rows, cols], n_params=len(stack)), [R], [C]


@pytest.mark.parametrize("few_links", [0, 10**9], ids=["compiled", "in Python"])
def test_random_patterns(few_links, monkeypatch):
    monkeypatch.setattr(union_find, "_FEW_LINKS", few_links)
    rng, refused = np.random.default_rng(few_links), 0
    for _ in range(40):
        pattern, rows, cols = random_case(rng)
        check_exact(pattern, pattern.tie_orbits(rows, cols=cols), rows, cols)
        pattern = pattern.tie(rng.integers(3, size=pattern.n_params))
        try:
            check_exact(pattern, pattern.tie_orbits(rows, cols=cols), rows, cols)
        except ValueError as error:
            assert "Generator 0 maps the entry (" in str(error)
            refused += 1
    assert 0 < refused < 40


def test_orbits_are_numbered_by_their_lowest_parameter():
    tied = sm.dense((2, 3)).tie_orbits([ODD], cols=[[2, 1, 0]])
    assert dense(tied, torch.tensor([1.0, 2, 3])).tolist() == [[1, 2, 1], [3, 0, -3]] and tied.nnz == 5


def test_each_way_of_giving_a_generator():
    R, C = torch.tensor(matrix([1, 2, 0], [1, -1, 1])), matrix([2, 0, 3, 4, 5, 1])
    want = sm.dense((3, 6)).tie_orbits([R], cols=[C])
    stored_zero = scipy.sparse.coo_array(([1, -1, 1, 0], ([1, 2, 0, 0], [0, 1, 2, 0])))
    for rows in (
        [R.to_sparse()],
        [stored_zero],
        R[None].bfloat16(),
        [R.long().tolist()],
    ):
        assert sm.dense((3, 6)).tie_orbits(rows, cols=iter([[2, 0, 3, 4, 5, 1]])) == want
    turn = sm.dense(3).tie_orbits([[1, 2, 0]], cols=[[2, 0, 1]])
    check_exact(sm.dense(3), turn, [shift(3)], [shift(3).T])


@pytest.mark.parametrize(
    ("rows", "cols", "kind", "message"),
    [
        ([[1, 0]], None, ValueError, "as cols="),
        ([[1, 0]], [], ValueError, "equally many, but are 1 and 0"),
        ([[1, 0]], [[0, 1]], ValueError, r"cols\[0\] must hold each of 0 to 2 once"),
        ([1, 0], [[0, 1, 2]], TypeError, "Put a single one in a list"),
        (scipy.sparse.eye_array(2), [[0, 1, 2]], TypeError, "Put a single one in a list"),
        (torch.eye(2), [[0, 1, 2]], TypeError, "put a single matrix in a list"),
        ([np.eye(3)], [[0, 1, 2]], ValueError, r"no signed permutation.*its shape is \(3, 3\)"),
        ([[[0.6, -0.8], [0.8, 0.6]]], [[0, 1, 2]], ValueError, r"no signed permutation.*0.6 at \(0, 0\)"),
        ([[[1j, 0], [0, 1]]], [[0, 1, 2]], ValueError, "no signed permutation.*1j at"),
        ([[[np.nan, 0], [0, 1]]], [[0, 1, 2]], ValueError, "no signed permutation.*nan at"),
        ([[[1, 1], [0, 0]]], [[0, 1, 2]], ValueError, "no signed permutation.*row 0 has 2"),
        ([[[0, 1], [0, 1]]], [[0, 1, 2]], ValueError, "no signed permutation.*column 0 has 0"),
    ],
)
def test_bad_generators(rows, cols, kind, message):
    with pytest.raises(kind, match=message):
        sm.dense((2, 3)).tie_orbits(rows, cols=cols)


def test_a_refusal_names_a_generator_and_an_entry():
    with pytest.raises(ValueError, match=r"Generator 1 maps the entry \(0, 1\) to \(2, 1\), and the two"):
        sm.grid(3).freeze([1, 0], 2.0).tie_orbits([[0, 1, 2], [2, 1, 0]])
    with pytest.raises(ValueError, match=r"Generator 0 maps the entry \(1, 0\) to \(0, 1\), but the second"):
        sm.triangular(2).tie_orbits([[1, 0]])


def test_orbits_of_a_convolution_keep_its_layout():
    conv = sm.convolution((24, 24), 16, 16, 3, padding=1)
    turn = torch.arange(16 * 24 * 24).view(16, 24, 24).rot90(1, (1, 2)).flatten()
    sm.dense(150).tie_orbits([range(150)])  # loads Numba
    found = []
    assert peak_megabytes(lambda: found.append(conv.tie_orbits([turn]))) < 70
    assert found[0].n_params == 16 * 16 * 3 and chooser(found[0]).layout_for(16) == "mapped convolution"
