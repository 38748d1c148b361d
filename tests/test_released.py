"""What a release saved still opens as the same matrix, and new pickles name only public classes."""

import functools
import json
import lzma
import pickle
import pickletools

import pytest
import torch
from safetensors.torch import load, load_file

import structmat as sm
from tests import released
from tests.helpers import ROOT, close

FIRST, SECOND = ROOT / "tests/fixtures/383ead8", ROOT / "tests/fixtures/2c5d575"
GRID = sm.Operator(sm.grid((2, 3)), torch.arange(1.0, 8.0))
GRAPH = sm.Operator(sm.graph(torch.tensor([[2, 0, 1, 1, 0], [0, 1, 2, 0, 2]])), torch.arange(1.0, 6.0))
HEAT = GRID.laplacian().add_diagonal(1.0)
KINDS = ("row", "col", "sym", "abs", "softmax")


def first_pickle(name):
    return pickle.loads((FIRST / f"{name}_v0.pickle").read_bytes())


def test_operator():
    W = first_pickle("operator")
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
    for name, W in first_pickle("derived").items():
        pattern, theta = today[name]._matrix()  # a Laplacian was saved with its degrees
        if name in KINDS:  # these were sorted, and now keep the graph's order
            pattern, theta = W.pattern, W.pattern.transfer(pattern, theta)
        assert W.pattern == pattern, name
        close((2 * W).theta, 2 * theta)


def test_layer():
    layer = first_pickle("layer")
    close(layer(torch.tensor([1.0, 10, 100])), [300.5, 1, 19.5])
    assert layer.pattern.row_labels == ("a", "b", "c")
    sm.nn.Linear(layer.pattern).load_state_dict(layer.state_dict())


def test_factorisations_factor_again():
    factorisations, solutions = first_pickle("factorizations")
    for name, factors in factorisations.items():
        close(factors.solve(torch.ones_like(solutions[name])), solutions[name])
    close(factorisations["definite"].logdet(), HEAT.to_dense().logdet())


@functools.cache
def unpacked(name):
    return lzma.decompress((SECOND / f"{name}.xz").read_bytes())


@functools.cache
def second_pickle(name):
    return pickle.loads(unpacked(f"{name}.pickle"))


def checkpoint(file, layer):
    prefix = layer.replace(".", "") + "."
    tensors = load(unpacked(f"{file}.safetensors"))
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def check_acts_as(apply, matrix):
    """Small matrices are compared whole, and large ones by two products."""
    n = matrix.shape[1]
    x = torch.eye(n, dtype=matrix.dtype) if n < 100 else torch.randn(2, n, dtype=matrix.dtype)
    close(apply(x), x @ matrix.T)


def blank_layer(W):
    """A layer whose outputs can be right only if a checkpoint fills it."""
    layer = sm.nn.Linear.from_operator(W)
    for parameter in layer.parameters():
        parameter.data.fill_(torch.nan)
    return layer


def empty_layer(shape):
    return sm.nn.Linear(sm.Pattern(tuple(shape), [0], [0]), bias=False, dtype=torch.float64)


@pytest.mark.parametrize("name", released.PATTERNS | released.LARGE)
def test_checkpoints_load_and_fingerprints_stay(name):
    W, state = released.operator_of(name), checkpoint("layers", name)
    assert state["_extra_state"][0] == (2 if name in released.LARGE else 1)
    layer = blank_layer(W)
    layer.load_state_dict(state)
    check_acts_as(layer, released.matrix_of(name, W.pattern.n_params))
    assert W.pattern.fingerprint == json.loads((SECOND / "fingerprints.json").read_text())[name]


def test_a_large_checkpoint_is_refused_by_another_pattern():
    layer = blank_layer(released.operator_of("scaled large convolution"))
    with pytest.raises(RuntimeError, match="another pattern"):
        layer.load_state_dict(checkpoint("layers", "large convolution"))


@pytest.mark.parametrize("name", [*released.PATTERNS, *released.LARGE_STORED])
def test_stored_patterns(name):
    state = checkpoint("layers_with_patterns", name)
    matrix = released.matrix_of(name, len(state["weight"]))
    sm.nn.load(layer := empty_layer(matrix.shape), state)
    check_acts_as(layer, matrix)


@pytest.mark.parametrize("name", [*released.PATTERNS, *released.LARGE_PICKLED])
def test_pickled_patterns(name):
    pattern = second_pickle("patterns")[name]
    W = sm.Operator(pattern, released.values(pattern.n_params))
    check_acts_as(W.matvec, released.matrix_of(name, pattern.n_params))
    blank_layer(W).load_state_dict(checkpoint("layers", name))  # which compares the fingerprints


@pytest.mark.parametrize("name", released.FILES)
def test_files(name):
    W = sm.read(SECOND / f"{name.replace(' ', '_')}.safetensors")
    close(W.to_dense(), released.matrix_of(name, W.pattern.n_params))
    assert W.pattern == released.operator_of(name).pattern


@pytest.mark.parametrize("source", released.SOURCES)
@pytest.mark.parametrize("kind", released.DERIVED)
def test_pickled_operators(source, kind):
    W, matrix = second_pickle("operators")[source, kind], released.derived_matrix(source, kind)
    check_acts_as(W.matvec, matrix)
    close((2 * W).T.to_dense(), 2 * matrix.T)


@pytest.mark.parametrize("source", released.SOURCES)
@pytest.mark.parametrize("kind", released.LAPLACIANS)
@pytest.mark.parametrize("state", ["untouched", "trained", "stored", "pickled"])
def test_layers_made_from_laplacians(source, kind, state):
    name, matrix = f"{source} {kind}", released.derived_matrix(source, kind)
    if state != "untouched":
        start, matrix = matrix, load_file(SECOND / "trained_laplacian_matrices.safetensors")[name]
        assert not torch.allclose(start, matrix)
    layer = blank_layer(released.derived_operator(source, kind))
    if state == "pickled":
        layer = second_pickle("layers")[f"trained {name}"]
    elif state == "stored":
        sm.nn.load(layer, checkpoint("laplacian_layers", f"stored {name}"))
    else:
        layer.load_state_dict(checkpoint("laplacian_layers", f"{state} {name}".removeprefix("untouched ")))
    check_acts_as(layer, matrix)


def test_a_pickled_layer_keeps_its_options():
    layer, matrix = second_pickle("layers")["biased"], released.matrix_of("tied convolution", 5)
    close(layer(torch.eye(40, dtype=torch.float64)), matrix + released.values(len(matrix))[:, None])
    assert "packed_pattern" in layer.state_dict()


@pytest.mark.parametrize("name", released.FACTORISATIONS)
def test_pickled_factorisations(name):
    source, kind, options = released.FACTORISATIONS[name]
    matrix = released.derived_matrix(source, kind)
    b = released.values(len(matrix)) - released.values(len(matrix)).mean()
    if "fixed" in options:
        matrix = torch.where(options["fixed"][:, None], torch.eye(len(matrix)), matrix)
    close(second_pickle("factorisations")[name].solve(b), matrix.pinverse(1e-12) @ b, 1e-8)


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
