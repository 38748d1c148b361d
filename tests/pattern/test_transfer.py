"""Pattern.prune, Pattern.transfer, and tying by labels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import structmat as sm
from tests.helpers import close, dense, leaf, path, pattern_named

NAMES = ["general", "grid", "grid laplacian", "unit upper", "skew", "toeplitz", "sparse", "karate", "empty"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_pruning_is_zeroing_and_transfer_follows_it(name, share, device):
    old = pattern_named(name)
    gone, theta = torch.rand(old.n_params, device=device) < share, leaf(2, old.n_params, device=device)
    new = old.prune(gone)
    close(dense(new, theta[:, ~gone]), dense(old, theta * ~gone))
    assert len(new.terms.rows) == (~torch.cat([gone.cpu(), torch.tensor([False])])[old.terms.params]).sum()
    used = torch.isin(torch.arange(old.n_params), old.terms.params).to(device) | (share == 0)
    assert torch.equal(new.transfer(old, theta), (theta * used)[:, ~gone])
    assert torch.equal(old.transfer(new, theta[:, ~gone], fill=7), theta.where(~gone & used, 7))


def test_pruning_keeps_runs_names_and_edges():
    assert sm.circulant(10**5).prune(np.arange(10**5) % 2 == 0).nnz == 10**10 // 2
    graph = sm.graph([("a", "b"), ("b", "c"), ("c", "a")])
    pruned = graph.prune([False, True, False])
    assert pruned.edge_params.tolist() == [0, -1, 1] and pruned.row_labels == graph.row_labels


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("derive", [lambda p: p, lambda p: p.T, lambda p: p.tie(torch.randperm(p.n_params))])
def test_transfer_keeps_the_shared_entries(symmetric, derive):
    old, new = (derive(sm.random(20, density=0.3, symmetric=symmetric, seed=seed)) for seed in (0, 1))
    theta = leaf(old.n_params)
    close(dense(new, new.transfer(old, theta)), dense(old, theta) * (new.index_map() >= 0))
    assert torch.autograd.gradcheck(lambda t: new.transfer(old, t, 2.0), theta, fast_mode=True)
    assert new.transfer(old, theta > 0).dtype == torch.bool
    assert new.transfer(old, torch.arange(old.n_params), -1).min() == -1


def test_transfer_between_laplacians_and_parallel_edges():
    old, new = (sm.graph(e, symmetric=True).laplacian() for e in ([(0, 1), (1, 2)], [(1, 2), (0, 2)]))
    assert new.transfer(old, torch.tensor([3.0, 4.0])).tolist() == [4, 0]
    old, new = (sm.graph([(0, 1)] * count, duplicates="keep") for count in (2, 3))
    assert new.transfer(old, torch.tensor([3.0, 4.0])).tolist() == [3, 4, 0]


def test_transfer_compiles():
    old, new = (sm.random(9, fan_in=4, seed=seed) for seed in (0, 1))
    theta = torch.randn(36)
    compiled = torch.compile(lambda t: new.transfer(old, t), fullgraph=True, backend="eager")
    close(compiled(theta), new.params_from(dense(old, theta)))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: path().prune([0, 2]), ValueError, "not indices"),
        (lambda: path().prune([True]), ValueError, "one bool for each of 2"),
        (lambda: path().transfer(path().untie(), torch.ones(4)), ValueError, "tie differently"),
        (lambda: path().untie().transfer(path(), torch.ones(2)), ValueError, "tie differently"),
        (lambda: sm.toeplitz(3).transfer(sm.circulant(3), torch.ones(3)), ValueError, "tie differently"),
        (lambda: path().transfer(sm.grid(4), torch.ones(3)), ValueError, "old one's shape"),
        (lambda: path().transfer(path(), torch.ones(3)), ValueError, "has 2 parameters"),
        (lambda: path().transfer(path(), [1, 2]), TypeError, "must be a tensor"),
        (lambda: path().transfer(torch.ones(2), path()), TypeError, "must be a Pattern"),
        (
            lambda: path().with_labels([*"abc"]).transfer(path().with_labels([*"cba"]), torch.ones(2)),
            ValueError,
            "same labels",
        ),
        (lambda: path().tie([("a", 1), ("a",)]), ValueError, "one length"),
        (lambda: path().tie([("a", 1), "a"]), ValueError, "one length"),
        (lambda: path().tie([("a", 1), ("a", "1")]), ValueError, "all numbers or all strings"),
        (lambda: path().tie([("a", 1), ("a", float("nan"))]), ValueError, "no NaN"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


PAIRS = [("I", 10), ("E", 10), ("I", 9), ("E", 10)]
NUMBERS = [(1, 10), (0, 10), (1, 9), (0, 10)]


@pytest.mark.parametrize(
    "given, labels",
    [
        (lambda: PAIRS, PAIRS),
        (lambda: iter(PAIRS), PAIRS),
        (lambda: pd.Series(PAIRS), PAIRS),
        (lambda: pd.DataFrame(PAIRS), PAIRS),
        (lambda: torch.tensor(NUMBERS), NUMBERS),
        (lambda: list(zip(*torch.tensor(NUMBERS).T, strict=True)), NUMBERS),
        (lambda: [(pair, 0) for pair in PAIRS], [(pair, 0) for pair in PAIRS]),
        (lambda: np.array([*"cabc"]), [*"cabc"]),
        (lambda: torch.tensor([5, -1, 5, 2]), [5, -1, 5, 2]),
    ],
)
def test_tie_sorts_its_labels(given, labels):
    tied = sm.diagonals(4, 0).tie(given())
    assert repr(tied.param_labels) == repr(tuple(sorted(set(labels))))
    assert [tied.param_labels[k] for k in tied.index_map().diagonal()] == labels


def test_param_labels_follow_theta():
    tied = sm.grid(5).tie([*"cabc"])
    same = [tied.T, tied.laplacian(), tied.select([0], None), tied.scale(2.0), tied.with_labels([*"vwxyz"])]
    assert {p.param_labels for p in [*same, pickle.loads(pickle.dumps(tied))]} == {("a", "b", "c")}
    mask = [False, True, False]
    assert tied.prune(mask).param_labels == tied.freeze(mask, 1.0).param_labels == ("a", "c")
    W = sm.Operator(tied.freeze(mask, 1.0), torch.ones(2))
    renumbered = [sm.grid(5), tied.untie(), tied + tied, tied.tie_orbits([]), sm.block_diag(tied, tied)]
    renumbered += [V.pattern for V in (2 * W, W.normalize("row"), W.add_diagonal(1.0), W.laplacian("sym"))]
    assert {p.param_labels for p in renumbered} == {None}
    assert tied == sm.grid(5).tie([2, 0, 1, 2])
