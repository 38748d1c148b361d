"""Layers that were saved while θ was called `weight` open as the same function."""

import functools
import lzma

import pytest
import safetensors.torch
import torch

import structmat as sm
from tests.helpers import ROOT, close
from tests.nn.released_layers import COMBINED, PROGRAMS, SOURCES, UNSORTED, normalised

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")


@functools.cache
def saved():
    return torch.load(ROOT / "tests/fixtures/2c5d575/wrapped_layers.pt", weights_only=False)


@pytest.mark.parametrize("load", [torch.nn.Module.load_state_dict, sm.nn.load])
@pytest.mark.parametrize("name", PROGRAMS)
def test_checkpoints(name, load):
    (state, outputs, _), layer = saved()[name], PROGRAMS[name]("theta")
    pattern, keys = layer.pattern, list(state)
    load(torch.nn.Sequential(layer), {f"0.{key}": value for key, value in state.items()})
    close(layer(torch.eye(layer.in_features)), outputs)
    assert (layer.pattern is pattern) == ("laplacian" not in name) and list(state) == keys


@pytest.mark.parametrize("name", UNSORTED)
def test_sums_and_selections_of_normalised_operators_load_on_the_sorted_graph(name):
    (state, outputs, _), (kind, step), graph = saved()[name], name.split(), SOURCES["graph"]
    layer = normalised(graph.untie() if kind == "row" else graph.T.untie().T, kind, COMBINED[step])("theta")
    layer.load_state_dict(state)
    close(layer(torch.eye(layer.in_features)), outputs)


@pytest.mark.parametrize("name", ["pruned", "normed"])
def test_pickles_go_on_training(name):
    _, outputs, layer = saved()[name]
    y = layer(torch.eye(4))
    close(y, outputs)
    y.sum().backward()
    assert all(parameter.grad is not None for parameter in layer.parameters())
    assert layer.state_dict().keys() == PROGRAMS[name]("theta").state_dict().keys()


def test_today_s_checkpoint_of_another_order_is_refused():
    layer = PROGRAMS["graph row "]("theta")
    with pytest.raises(RuntimeError, match="another pattern"):
        layer.load_state_dict(sm.nn.Linear(layer.pattern.untie(), bias=False).state_dict())


def test_other_names_that_start_with_weight_are_left_alone():
    saved, layer = sm.nn.Linear(sm.triangular(3)), sm.nn.Linear(sm.triangular(3))
    for each in (saved, layer):
        each.register_buffer("weight_scale", torch.rand(3))
        each.weight_observer = torch.nn.Linear(2, 2)
    layer.load_state_dict(saved.state_dict())
    close(layer.weight_scale, saved.weight_scale)
    close(layer.weight_observer.weight, saved.weight_observer.weight)


def test_a_layer_that_sparsify_used_to_leave_dense_is_loaded_so():
    file = ROOT / "tests/fixtures/2c5d575/layers_with_patterns.safetensors.xz"
    state = safetensors.torch.load(lzma.decompress(file.read_bytes()))
    prefix = min(key for key in state if key.endswith("._packed_pattern")).removesuffix("_packed_pattern")
    state = {key.replace(prefix, "0.", 1): value for key, value in state.items() if key.startswith(prefix)}
    rows, cols = (7, 7)
    projection = torch.nn.Linear(rows, 3)
    state |= projection.state_dict(prefix="1.")
    model = torch.nn.Sequential(torch.nn.Linear(cols, rows, "0.bias" in state), torch.nn.Linear(rows, 3))
    sm.nn.load(sm.nn.sparsify(model, 0.5), state)
    assert type(model[0]) is sm.nn.Linear and type(model[1]) is torch.nn.Linear
    close(model[1].weight, projection.weight)
