"""Weights that belong to another pattern are refused, however they arrive."""

import copy

import pytest
import torch
from torch.func import functional_call, stack_module_state
from torch.optim.swa_utils import AveragedModel

import structmat as sm
from structmat.nn import fingerprint
from structmat.pattern import packing
from tests.helpers import close


def members(seeds, device, **options):
    return [sm.nn.Linear(sm.random(8, fan_in=3, seed=seed), device=device, **options) for seed in seeds]


def ensemble(layers, x):
    return torch.vmap(lambda *state: functional_call(layers[0], state, (x,)))(*stack_module_state(layers))


def copied(layers, x):
    for own, other in zip(layers[0].state_dict().values(), layers[1].state_dict().values(), strict=True):
        own.copy_(other)
    return layers[0](x)


def placed(layers, x):
    """One tensor at a time, by name."""
    for name, value in layers[1].state_dict().items():
        is_parameter = isinstance(getattr(layers[0], name), torch.nn.Parameter)
        setattr(layers[0], name, torch.nn.Parameter(value) if is_parameter else value)
    return x @ layers[0].weight.T + layers[0].bias


ARRIVALS = {
    "functional_call": lambda layers, x: functional_call(layers[0], layers[1].state_dict(), (x,)),
    "ensemble": lambda layers, x: ensemble(layers, x)[1],
    "copy_": copied,
    "by name": placed,
}


@pytest.mark.parametrize("stores", [False, True])
@pytest.mark.parametrize("way", ARRIVALS)
def test_only_the_same_pattern_is_taken(way, stores, device):
    x = torch.randn(2, 8, device=device)
    same, other = members([0, 0], device, store_pattern=stores), members([0, 1], device, store_pattern=stores)
    close(ARRIVALS[way](same, x), same[1](x))
    other[0](x)
    with pytest.raises(RuntimeError, match="another pattern"):
        ARRIVALS[way](other, x)


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("stores", [False, True])
def test_an_average_across_a_rewiring_is_refused(use_buffers, stores, device):
    (layer,), x = members([0], device, store_pattern=stores), torch.randn(8, device=device)
    average = AveragedModel(layer, use_buffers=use_buffers)
    for _ in range(3):
        average.update_parameters(layer)
        close(average(x), layer(x))
    layer.rewire(sm.random(8, fan_in=3, seed=1), None)
    average.update_parameters(layer)
    for use in (average.module.operator, lambda: average(x), average.state_dict):
        with pytest.raises(RuntimeError, match="another pattern"):
            use()


def test_compiled_code_checks_too():
    torch.compiler.reset()
    x, call = (
        torch.randn(8),
        torch.compile(lambda *args: functional_call(*args), fullgraph=True, backend="aot_eager"),
    )
    a, same, other = members([0, 0, 1], "cpu")
    close(call(a, dict(same.state_dict()), (x,)), same(x))
    with pytest.raises(RuntimeError, match="another pattern"):
        call(a, dict(other.state_dict()), (x,))


@pytest.mark.parametrize("stores", [False, True])
def test_every_key_is_a_parameter_or_a_buffer(stores):
    (layer,) = members([0], "cpu", store_pattern=stores)
    assert set(layer.state_dict()) <= {*dict(layer.named_parameters()), *dict(layer.named_buffers())}
    assert ("packed_pattern" in layer.state_dict()) == stores
    layer.store_pattern = not stores
    assert ("packed_pattern" in layer.state_dict()) != stores


@pytest.mark.parametrize("stores", [False, True])
def test_the_buffers_survive_casts_and_empty_memory(stores):
    (layer,), x = members([0], "cpu", store_pattern=stores), torch.randn(8)
    state = copy.deepcopy(layer.state_dict())
    wiped = copy.deepcopy(layer).bfloat16().to_empty(device="cpu").to("meta").to_empty(device="cpu").float()
    wiped.theta.data, wiped.bias.data = layer.theta.data, layer.bias.data
    torch.testing.assert_close(wiped.state_dict(), state, rtol=0, atol=0)
    (assigned,) = members([0], "meta", store_pattern=stores)
    assigned.load_state_dict(state, assign=True)
    assert torch.equal(assigned(x), layer(x)) and not any(buffer.is_meta for buffer in assigned.buffers())


def test_a_device_does_not_wait_for_a_buffer_that_is_rewritten_on_each_step(monkeypatch):
    """As DDP does. The CPU stands in for the device, and each look at the values counts as a wait."""
    waits, real = [], fingerprint.matches
    monkeypatch.setattr(fingerprint, "matches", lambda *args: waits.append(1) or real(*args))
    monkeypatch.setattr(fingerprint, "_is_at_hand", lambda _: False)
    (layer, other), x = members([0, 1], "cpu"), torch.randn(8)
    y, buffer = layer(x), layer.pattern_fingerprint
    for _ in range(5):
        functional_call(layer, layer.state_dict(), (x,))
    assert len(waits) == 1
    for _ in range(5):
        buffer.copy_(buffer.clone())
        assert torch.equal(layer(x), y) and torch.equal(layer(x), y)
    assert len(waits) == 2
    buffer.copy_(other.pattern_fingerprint)
    assert layer(x).isnan().all()
    monkeypatch.setattr(fingerprint, "_CALLS_PER_WAIT", 5)
    with pytest.raises(RuntimeError, match="another pattern"):
        layer(x)


@pytest.mark.parametrize("way", [lambda m, x: torch.export.export(m, (x,)).module(), torch.jit.trace])
def test_an_exported_program_gives_nan_with_another_patterns_weights(way):
    (layer, same, other), x = members([0, 0, 1], "cpu"), torch.randn(2, 8)
    program = way(layer, x)
    program.load_state_dict(same.state_dict(), strict=False)
    close(program(x), same(x))
    program.load_state_dict(other.state_dict(), strict=False)
    assert program(x).isnan().all()


@pytest.mark.parametrize("step", [127, 128, 129, 2**15, 2**15 + 1, 2**31, 2**31 + 1])
def test_stored_indices_survive_at_each_widths_limit(step):
    for cols in ([0, step], [1, 1 + step // 2, 1 + step, 1]):
        pattern = sm.Pattern((4, step + 2), list(range(len(cols))), cols)
        description, streams = packing.pack(pattern._structure, pattern._metadata, for_checkpoint=True)
        structure = packing.unpack(description, streams.get, lambda *_: None)[0]
        assert structure.terms.listed().cols.tolist() == cols
