"""A bias that is a pattern, with all that a layer can do."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch.nn.utils import parametrize

import structmat as sm
from tests.helpers import check_step, close, dense, leaf

R = torch.tensor([[0.0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, -1]])
C = torch.eye(3).flip(0)
WEIGHT = sm.dense((4, 3)).tie_orbits([R], cols=[C])
BIAS = sm.dense((4, 1)).tie_orbits([R], cols=[[0]])
#: The same number of parameters, on other rows.
OTHER = BIAS.select([3, 2, 1, 0], None)
GENERAL = sm.Pattern((4, 1), [0, 0, 1, 3], [0] * 4, [0, 1, -1, 1], [2, 3, 5, -7])
NONE_LEFT = sm.dense((4, 1)).tie_orbits([-torch.eye(4)], cols=[[0]])


def model(bias=BIAS, **options):
    return torch.nn.Sequential(sm.nn.Linear(WEIGHT, bias, **options))


@pytest.mark.parametrize("bias", [BIAS, GENERAL, NONE_LEFT])
@pytest.mark.parametrize("dim", [-1, 0])
def test_against_dense(bias, dim, device):
    layer = sm.nn.Linear(WEIGHT, bias, dim=dim, device=device, dtype=torch.float64)
    assert layer.bias.shape == (bias.n_params,) and layer.bias_pattern is bias

    def want(x, theta, b):
        return F.linear(x.transpose(dim, -1), dense(WEIGHT, theta), dense(bias, b)[:, 0]).transpose(dim, -1)

    check_step(lambda x, *_: layer(x), want, leaf(3, 3, device=device), layer.theta, layer.bias)


def test_training_keeps_the_equivariance():
    layer, x = sm.nn.Linear(WEIGHT, BIAS), torch.randn(8, 3)
    optimizer, before = torch.optim.AdamW(layer.parameters(), lr=0.1), layer.bias.clone()
    for _ in range(3):
        optimizer.zero_grad()
        (layer(x) - torch.randn(8, 4)).square().sum().backward()
        optimizer.step()
        assert torch.equal(R @ layer.weight, layer.weight @ C)
        assert torch.equal(R @ layer.bias_vector(), layer.bias_vector())
        close(layer(x @ C.T), layer(x) @ R.T)
    assert (layer.bias != before).all()


def test_it_is_drawn_as_widely_as_a_plain_bias():
    bias = sm.dense((4000, 1)).tie(torch.arange(4000) // 2).scale(10.0)
    b = sm.nn.Linear(sm.random((4000, 100), fan_in=25, seed=0), bias).bias_vector()
    assert 0.19 < b.abs().max() <= 0.2 and abs(b.std() - 0.2 / 3**0.5) < 0.01
    assert not sm.nn.Linear(sm.Pattern((4, 3), [], []), BIAS).bias.any()


def test_bad_biases():
    with pytest.raises(ValueError, match=r"shape \(4, 1\), but has shape \(1, 4\)"):
        model(BIAS.T)
    with pytest.raises(TypeError, match="or a Pattern"):
        model(torch.ones(4))
    with pytest.raises(AttributeError, match="cannot be assigned"):
        model()[0].bias_pattern = OTHER


@pytest.mark.parametrize(
    ("saved", "own"),
    [(BIAS, OTHER), (sm.dense((4, 1)).scale(-1.0), True), (True, sm.dense((4, 1)).scale(-1.0))],
)
def test_a_checkpoint_vouches_for_it(saved, own):
    state, target = model(saved).state_dict(), model(own)
    model(saved).load_state_dict(state)
    for restore in (target.load_state_dict, lambda state: sm.nn.load(target, state)):
        with pytest.raises(RuntimeError, match=r"saved with .*bias"):
            restore(state)
    with pytest.raises(RuntimeError, match="another pattern"):
        torch.func.functional_call(target, state, torch.ones(3))


def test_it_vouches_for_the_weight_as_before():
    with pytest.raises(RuntimeError, match="another pattern than"):
        sm.nn.Linear(WEIGHT.scale(2.0), BIAS).load_state_dict(model()[0].state_dict())


@pytest.mark.parametrize("saved", [BIAS, NONE_LEFT, True])
@pytest.mark.parametrize("own", [BIAS, OTHER, True, "dense"])
def test_load_restores_it(saved, own):
    source, x = model(saved, store_pattern=True), torch.randn(2, 3)
    target = torch.nn.Sequential(torch.nn.Linear(3, 4)) if own == "dense" else model(own)
    parameter = target[0].bias
    state = load(save(source.state_dict()))
    sm.nn.load(target, state | {"0.packed_pattern": 0.3 * state["0.packed_pattern"].bfloat16()})
    assert target[0].bias is parameter and target[0].bias_pattern == source[0].bias_pattern
    assert torch.equal(target(x), source(x))
    assert all(torch.equal(value, state[key]) for key, value in target.state_dict().items())


def test_a_failed_load_changes_nothing():
    state, x = model(store_pattern=True).state_dict(), torch.ones(3)
    damaged = state["0.packed_pattern"].clone()
    damaged[-5] = 3
    parametrised = model(True)
    parametrize.register_parametrization(parametrised[0], "bias", torch.nn.Tanh())
    for target, changes, message in (
        (model(True), {"more": x}, "Unexpected"),
        (model(False), {}, "Unexpected"),
        (model(True), {"0.packed_pattern": damaged}, "damaged"),
        (model(True), {"0.bias": x}, "bias of shape"),
        (parametrised, {}, "no plain Parameter"),
    ):
        before = target(x)
        with pytest.raises((RuntimeError, ValueError), match=message):
            sm.nn.load(target, state | changes)
        assert target[0].bias_pattern is None and torch.equal(target(x), before)


def test_copies_and_the_meta_device():
    source, x = model(store_pattern=True), torch.randn(2, 3)
    with torch.device("meta"):
        blank, assigned = model(store_pattern=True), model()
        assert blank(torch.ones(2, 3)).shape == (2, 4)
    blank.to_empty(device="cpu").load_state_dict(source.state_dict())
    assigned.load_state_dict(source.state_dict(), assign=True)
    for other in (copy.deepcopy(source), pickle.loads(pickle.dumps(source)), blank, assigned):
        assert torch.equal(other(x), source(x))
    assert [model(bias)[0].__getstate__()["version"] for bias in (True, BIAS)] == [2, 3]


def test_rewiring_and_pruning_leave_it():
    layer = sm.nn.Linear(sm.dense((4, 3)), BIAS)
    before = layer.bias_vector()
    layer.rewire(sm.triangular((4, 3)), None)
    restored = sm.nn.load(torch.nn.Linear(3, 4), sm.nn.sparsify(layer, 0.5).state_dict())
    assert restored.theta.shape == (6,) and torch.equal(restored(torch.zeros(3)), before)


def test_densify_spreads_it_with_its_optimiser_state():
    layer, x = sm.nn.Linear(WEIGHT, GENERAL), torch.randn(2, 3)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(x).sum().backward()
    optimizer.step()
    before = layer(x)
    sm.nn.densify(layer)
    assert type(layer) is torch.nn.Linear and not hasattr(layer, "bias_pattern")
    close(layer(x), before)
    assert optimizer.state[layer.bias]["exp_avg"].shape == layer.bias.grad.shape == (4,)
    tied = torch.nn.ModuleList([model(), model()])
    tied[1][0].bias = tied[0][0].bias
    with pytest.warns(UserWarning, match="tied bias"):
        sm.nn.densify(tied)


def test_from_operator():
    layer = sm.nn.Linear.from_operator(sm.Operator(WEIGHT, torch.ones(6).double()), bias=GENERAL)
    assert layer(torch.zeros(3).double()).tolist() == [0, 5, 0, 0]


def test_transforms_compile_and_export():
    layers, x = (
        [sm.nn.Linear(WEIGHT, bias) for bias in (BIAS, OTHER, BIAS, BIAS.scale(2.0))],
        torch.randn(2, 3),
    )
    graphs = []
    compiled = torch.compile(
        lambda layer, x: layer(x), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for layer in layers:
        check_step(
            lambda x, _, layer=layer: compiled(layer, x), lambda x, _, layer=layer: layer(x), x, layer.bias
        )
    assert len(graphs) <= 2  # the second takes any pattern
    close(torch.export.export(layers[0], (x,)).module()(x), layers[0](x))
    stacked = torch.func.stack_module_state(layers[::2])
    ys = torch.func.vmap(lambda *state: torch.func.functional_call(layers[0], state, x))(*stacked)
    close(ys, torch.stack([layer(x) for layer in layers[::2]]))
    with torch.autocast("cpu"):
        assert layers[0](x).dtype == torch.bfloat16
