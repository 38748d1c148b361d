"""What a release pickled still opens, with the same θ, and new pickles name only public classes."""

import pickle
import pickletools

import pytest
import torch

import structmat as sm
from tests.helpers import ROOT, close

GRID = sm.Operator(sm.grid((2, 3)), torch.arange(1.0, 8.0))
GRAPH = sm.Operator(sm.graph(torch.tensor([[2, 0, 1, 1, 0], [0, 1, 2, 0, 2]])), torch.arange(1.0, 6.0))
HEAT = GRID.laplacian().add_diagonal(1.0)
KINDS = ("row", "col", "sym", "abs", "softmax")


def released(name):
    return pickle.loads((ROOT / "tests/fixtures" / f"{name}_v0.pickle").read_bytes())


def test_operator():
    W = released("operator")
    assert W.pattern == GRID.pattern and torch.equal(W.laplacian().theta, GRID.laplacian().theta)


def test_derived_operators_open_and_keep_their_order():
    today = {
        **{kind: GRAPH.normalize(kind) for kind in KINDS},
        **{f"grid {kind}": GRID.normalize(kind) for kind in KINDS},
        **{f"laplacian {kind}": GRAPH.laplacian(kind) for kind in ("sym", "rw")},
        "laplacian": HEAT,
        "sum": GRAPH + 2 * GRAPH.T,
        "grid sum sym": HEAT.normalize("sym"),
        "loops sym": GRAPH.add_diagonal(1.0).normalize("sym"),
    }
    for name, W in released("derived").items():
        assert W.pattern == today[name].pattern, name
        close((2 * W).theta, 2 * today[name].theta)


def test_layer():
    layer = released("layer")
    close(layer(torch.tensor([1.0, 10, 100])), [300.5, 1, 19.5])
    assert layer.pattern.row_labels == ("a", "b", "c")
    sm.nn.Linear(layer.pattern).load_state_dict(layer.state_dict())


def test_factorisations_factor_again():
    factorisations, solutions = released("factorizations")
    for name, factors in factorisations.items():
        close(factors.solve(torch.ones_like(solutions[name])), solutions[name])
    close(factorisations["definite"].logdet(), HEAT.to_dense().logdet())


OBJECTS = {
    "operator": lambda: HEAT.normalize("row"),
    "layer": lambda: sm.nn.Linear(GRID.pattern),
    "factorisation": lambda: sm.linalg.factorize(HEAT),
}


@pytest.mark.parametrize("name", OBJECTS)
def test_pickles_are_plain_and_versioned(name):
    item = OBJECTS[name]()
    names = {arg for op, arg, _ in pickletools.genops(pickle.dumps(item, 2)) if op.name == "GLOBAL"}
    public = {"pattern Pattern", "operator Operator", "nn Linear", "linalg Factorization"}
    assert {n.removeprefix("structmat.") for n in names if n.startswith("structmat")} <= public
    with pytest.raises(ValueError, match="format 99.*Upgrade"):
        type(item).__new__(type(item)).__setstate__({**item.__getstate__(), "version": 99})
