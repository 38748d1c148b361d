"""Bad input gets an error that names the cause, before any kernel runs."""

import numpy as np
import pytest
import torch

import structmat as sm
from tests.helpers import path

P, GRID = path(), sm.grid((2, 3))
W, ones = sm.Operator(P, torch.ones(2)), torch.ones

BAD = [
    (lambda: sm.Pattern(3, [-1], [0]), ValueError, "-1 at position 0"),
    (lambda: sm.Pattern(3, [0, 0], [0, 3]), ValueError, "3 at position 1"),
    (lambda: sm.Pattern(3, [0.0], [0]), TypeError, "must hold integers"),
    (lambda: sm.Pattern(3, [True], [0]), TypeError, "must hold integers"),
    (lambda: sm.Pattern(3, np.array([2**64 - 1], np.uint64), [0]), ValueError, "within"),
    (lambda: sm.Pattern(3, [[0]], [0]), ValueError, "1-D"),
    (lambda: sm.Pattern(3, [0, 1], [0]), ValueError, "equally long"),
    (lambda: sm.Pattern(3, [0], [0], [2], n_params=2), ValueError, "params must lie"),
    (lambda: sm.Pattern(3, [0], [0], [-2]), ValueError, "params must lie"),
    (lambda: sm.Pattern(3, [0], [0], coefs=[np.nan]), ValueError, "finite"),
    (lambda: sm.Pattern(3, [0], [0], coefs=[1j]), TypeError, "real numbers"),
    (lambda: sm.Pattern((3, -1), [], []), ValueError, "at least 0"),
    (lambda: sm.Pattern(2.5, [], []), TypeError, "must be an integer"),
    (lambda: P.laplacian().index_map(), ValueError, r"\(1, 1\) has several"),
    (lambda: P.tie([0, 0]).endpoints(), ValueError, "is shared by"),
    (lambda: P.tie([1, "1"]), ValueError, "all numbers or all strings"),
    (lambda: P.tie([0]), ValueError, "one label"),
    (lambda: P.scale([1, 2, 3]), ValueError, "needs 2 values"),
    (lambda: P.scale(1e200).scale(1e200), ValueError, "finite"),
    (lambda: P.freeze([0, 2], 1.0), ValueError, "not indices"),
    (lambda: P.select([3], None), ValueError, "out of range"),
    (lambda: P.with_labels(["a", "a", "b"]), ValueError, "'a' is repeated"),
    (lambda: P.with_labels("abc"), TypeError, "Pass a list"),
    (lambda: P.with_labels([1, 2, 3]) + P.with_labels([1, 3, 2]), ValueError, "same labels"),
    (lambda: P + GRID, ValueError, "equal shapes"),
    (lambda: P.tie_orbits([[0, 0, 1]]), ValueError, "each of 0 to 2 once"),
    (lambda: P.tie_orbits([[1, 0, 2]]), ValueError, "not in the pattern"),
    (lambda: P.scale([1, 2]).tie_orbits([[2, 1, 0]]), ValueError, "No tying"),
    (lambda: P.params_from(ones(2, 2)), ValueError, "has shape"),
    (lambda: P.flatten(ones(3)), AttributeError, "needs a grid"),
    (lambda: GRID.flatten(ones(3, 2)), ValueError, r"end in the axes \(2, 3\)"),
    (lambda: GRID.from_fields(ones(3, 2, 3)), ValueError, "end in the axes"),
    (lambda: sm.grid((3, 3), connectivity=6), ValueError, "connectivity must be one of"),
    (lambda: sm.grid((3, 3), radius=0), ValueError, "at least 1"),
    (lambda: sm.grid((3, 3), offsets=[(1, 0)], radius=2), ValueError, "one or the other"),
    (lambda: sm.grid((3, 3), offsets=[(1, 0), (1, 0)]), ValueError, "distinct"),
    (lambda: sm.grid((3, 3), offsets=[1, 0]), ValueError, "each of 2 integers"),
    (lambda: sm.grid((3, 3), periodic=[True]), ValueError, "1 flags for 2 axes"),
    (lambda: sm.grid((3, 3), mask=ones(3)), ValueError, "mask has shape"),
    (lambda: sm.grid((3, 3), symmetric="no"), TypeError, "True or False"),
    (lambda: sm.graph([[0, 1], [1, 2]]), ValueError, "2×2"),
    (lambda: sm.graph(torch.zeros(5, 2, dtype=torch.long)), ValueError, r"\(2, E\)"),
    (lambda: sm.graph([(0, 1.5)]), TypeError, "must hold integers"),
    (lambda: sm.graph([(0, 1, 2), (1, 2, 3)]), ValueError, "must be a pair"),
    (lambda: sm.graph([(0, -1)]), ValueError, "out of range"),
    (lambda: sm.graph([(0, 3)], n_nodes=3), ValueError, "out of range"),
    (lambda: sm.graph([(0, 1)], duplicates="sum"), ValueError, "must be one of"),
    (lambda: sm.graph([("a", "b")], sources=["a"], symmetric=True), ValueError, "bipartite"),
    (lambda: sm.diagonals(3, [3]), ValueError, "between -2 and 2"),
    (lambda: sm.diagonals((2, 3), [1], symmetric=True), ValueError, "square"),
    (lambda: sm.banded(3, -1, 1), ValueError, "at least 0"),
    (lambda: sm.circulant(3, [1, -2]), ValueError, "modulo 3"),
    (lambda: sm.triangular(3, diagonal=1, unit=True), ValueError, "unit=True"),
    (lambda: sm.from_mask(ones(2, 2).tril(), symmetric=True), ValueError, r"\(1, 0\) without \(0, 1\)"),
    (lambda: sm.from_mask([[np.nan]]), ValueError, "NaN"),
    (lambda: sm.from_index_map([[-2]]), ValueError, "out of range"),
    (lambda: sm.convolution(3, 1, 1, 5), ValueError, "larger than"),
    (lambda: sm.random(3, seed=0), ValueError, "one of density and fan_in"),
    (lambda: sm.random(3, density=5, seed=0), ValueError, "from 0 to 1"),
    (lambda: sm.random(10**6, density=0.5, seed=0), MemoryError, "would need"),
    (lambda: sm.kron(ones(2, 2), ones(2, 2)), TypeError, "at least one Pattern"),
    (lambda: sm.kron(P, sm.triangular(2, unit=True)), ValueError, "second mixes parameters with constants"),
    (lambda: sm.block([[P, GRID]]), ValueError, "Block row 0"),
    (lambda: sm.Operator(P, ones(4)), ValueError, "4 values but this pattern has 2 parameters"),
    (lambda: sm.Operator(P, [1.0, 2.0]), TypeError, "must be a tensor"),
    (lambda: sm.Operator(P, ones(2).long()), TypeError, "floating-point"),
    (lambda: sm.Operator(P, ones(2), backend="fast"), ValueError, "must be one of"),
    (lambda: W @ ones(4), ValueError, "needs size 3"),
    (lambda: ones(3, 2) @ W, ValueError, "needs size 3"),
    (lambda: W @ ones(3).double(), TypeError, "float64 but theta has torch.float32"),
    (lambda: W @ ones(3, device="meta"), ValueError, "device meta"),
    (lambda: W @ ones(3).to_sparse(), TypeError, "dense"),
    (lambda: W @ torch.tensor(1.0), ValueError, "scalar"),
    (lambda: np.ones(3) @ W, TypeError, "must be a tensor"),
    (lambda: W @ sm.Operator(GRID, ones(7)), ValueError, "as many columns"),
    (lambda: sm.Operator(P, ones(2, 2)).matvec(ones(2, 2, 3)), ValueError, r"theta\[:, None\]"),
    (lambda: sm.Operator(P, ones(2, 2)) @ ones(3, 3, 1), ValueError, "must broadcast"),
    (lambda: W * ones(2), ValueError, "one number per matrix"),
    (lambda: W + 1, TypeError, "add_diagonal"),
    (lambda: W.add_diagonal(ones(2)), ValueError, "3 entries"),
    (lambda: W.normalize("max"), ValueError, "must be one of"),
    (lambda: sm.nn.Linear(P, dim=2)(ones(3, 3)), ValueError, "dim is 2"),
]


@pytest.mark.parametrize(("call", "kind", "message"), BAD, ids=[message for *_, message in BAD])
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_theta_replaced_after_the_operator_was_made():
    theta = torch.ones(2)
    V = sm.Operator(P, theta)
    theta.data = torch.ones(1)
    with pytest.raises(ValueError, match="1 values"):
        V @ ones(3)


def test_data_replaced_between_forward_and_backward():
    for replacement in (torch.ones(1), torch.ones(2, dtype=torch.float64)):
        theta, x = torch.ones(2, requires_grad=True), torch.ones(3, requires_grad=True)
        y = sm.Operator(P, theta) @ x
        theta.data = replacement
        with pytest.raises(RuntimeError, match="replaced"):
            y.sum().backward()


def test_a_damaged_pickle_is_refused():
    state = GRID.__getstate__()
    for change in ({"shape": (5, 5)}, {"n_params": 3}, {"length": state["length"] * 2**58}, {"version": 4}):
        with pytest.raises(ValueError):
            sm.Pattern.__new__(sm.Pattern).__setstate__({**state, **change})
