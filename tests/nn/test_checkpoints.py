"""The two fingerprints, the stored pattern, and sm.nn.load."""

import copy
import datetime
import hashlib
import json
import struct
import zlib
from fractions import Fraction

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn import Linear, ReLU, Sequential

import structmat as sm
from structmat.pattern.checksum import LANES, checksum
from structmat.pattern.terms import Runs
from structmat.pattern.terms.convolution import Convolution
from structmat.pattern.terms.kronecker import Kronecker
from tests.helpers import PATTERNS, close, pattern_named


def merged(pattern):
    sums = {}
    for *place, coef in sorted(zip(*(t.tolist() for t in pattern.terms), strict=True)):
        sums[tuple(place)] = sums.get(tuple(place), 0.0) + coef
    return sums


ROUNDED = {
    "tenths": lambda: sm.Pattern(2, [0, 0, 0], [1, 1, 1], [0, 0, 0], [0.3, 0.1, 0.2]),
    "stencil": lambda: sm.grid((5, 6), share=True).scale([0.1, 0.7]).tie([0, 0]).laplacian(),
    "circulant": lambda: sm.circulant(9).scale(torch.rand(9)).tie(torch.arange(9) % 2).laplacian(),
    "mixed": lambda: (sm.toeplitz(6).scale(0.1) + sm.triangular(6)).laplacian(),
    "crossing": lambda: sm.convolution(9, 1, 2, 3, stride=2, padding=1).scale(1 / 3).T.select(None, slice(9)),
    "convolution": lambda: (
        sm.convolution((3, 5, 4), 2, 3, (1, 3, 2), stride=(1, 2, 1), padding=1, dilation=2).T
    ),
    "kron": lambda: sm.kron(torch.randn(2, 3), sm.kron(sm.triangular(3, unit=True), torch.ones(2, 1))).T,
    "scaled kron": lambda: sm.kron(sm.toeplitz(2).scale(0.1), torch.randn(2, 3, dtype=torch.float64)),
    "constant kron": lambda: sm.kron(torch.ones(2, 3), sm.triangular(1, unit=True)),
    "extreme": lambda: sm.toeplitz(2).scale([5e-324, -1.7e308, 0.0]),
    "far": lambda: sm.Pattern(2**59, [2**58 + 1], [2**40]),
}


@pytest.mark.parametrize("name", ["general", "empty", "karate", "small triangle", "circulant", *ROUNDED])
def test_version_2_is_the_documented_sum(name):
    pattern = ROUNDED[name]() if name in ROUNDED else pattern_named(name)
    terms = [(*place, Fraction(coef)) for place, coef in merged(pattern).items()]
    sums = [
        sum(
            x.numerator * pow(x.denominator, -1, p) * pow(a, row, p) * pow(b, col, p) * pow(c, param + 1, p)
            for row, col, param, x in terms
        )
        % p
        for p, a, b, c in LANES
    ]
    content = struct.pack("<6q", *pattern.shape, pattern.n_params, *sums)
    assert checksum(pattern._structure) == hashlib.sha256(content).digest()


def test_version_2_sees_the_terms_and_not_their_storage():
    found = {}
    for name in PATTERNS:
        pattern = pattern_named(name)
        order = torch.randperm(2 * len(pattern.terms.rows))
        rows, cols, params, coefs = (t.repeat(2)[order] for t in pattern.terms)
        split = sm.Pattern(pattern.shape, rows, cols, params, coefs / 2, n_params=pattern.n_params)
        found[name] = checksum(pattern._structure)
        assert (checksum(split._structure) == found[name]) == (split.fingerprint == pattern.fingerprint), name
    assert len(set(found.values())) == len(PATTERNS)


def test_a_large_pattern_takes_every_version():
    runs = sm.circulant(1025)
    layers = [sm.nn.Linear(p) for p in (runs, sm.Pattern(runs.shape, *(t.flip(0) for t in runs.terms)))]
    state, other = layers[0].state_dict(), sm.nn.Linear(runs.T)
    released = [
        {"weight": state["theta"], "bias": state["bias"], "_extra_state": torch.tensor(digest)}
        for digest in ([1, *bytes.fromhex(runs.fingerprint)], [2, *checksum(runs._structure)])
    ]
    for saved in (state, *released, {key: value.bfloat16() for key, value in state.items()}):
        for layer in layers:
            layer.load_state_dict(saved)
        with pytest.raises(RuntimeError, match="another pattern"):
            other.load_state_dict(saved)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sm.circulant(2**15),
        lambda: sm.toeplitz((2**14, 2**15)).scale(0.1),
        lambda: sm.circulant(2**14).scale(0.1).laplacian(),
        lambda: sm.convolution((16, 300), 16, 16, 3, padding=1),
        lambda: sm.grid((600, 600), connectivity=8),
        lambda: sm.banded(10**5, 6, 6),
    ],
)
def test_a_layer_on_runs_never_lists_its_terms(make, monkeypatch):
    pattern, real = make(), Runs.listed

    def few(runs):
        assert runs.n_terms < 10**4
        return real(runs)

    monkeypatch.setattr(Runs, "listed", few)
    layer = sm.nn.Linear(pattern, store_pattern=True)
    fresh = sm.nn.load(sm.nn.Linear(sm.Pattern(pattern.shape, [], [])), layer.state_dict())
    assert torch.equal(fresh.theta, layer.theta) and repr(fresh) == repr(layer)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sm.convolution((64, 64), 128, 128, 3, padding=1).T,
        lambda: sm.kron(torch.ones(300, 300), sm.circulant(1000)),
    ],
)
def test_a_layer_on_a_product_needs_only_its_factors(make, monkeypatch):
    monkeypatch.setattr(Kronecker, "explicit", None)
    monkeypatch.setattr(Convolution, "pieces", None)
    layer = sm.nn.Linear(make())
    sm.nn.Linear(make()).load_state_dict(layer.state_dict())
    assert repr(layer)


def test_load_keeps_an_equal_pattern():
    saved, layer = (sm.nn.Linear(sm.convolution(5, 1, 2, 3), store_pattern=True) for _ in range(2))
    pattern = layer.pattern
    assert sm.nn.load(layer, saved.state_dict()).pattern is pattern


def network(device="cpu"):
    return Sequential(Linear(30, 40), ReLU(), Sequential(Linear(40, 5, bias=False)), Linear(5, 2)).to(device)


def sparse_network(sparsity=0.8, device="cpu"):
    return sm.nn.sparsify(network(device), sparsity, include=lambda name, _: name != "3")


@pytest.mark.parametrize("start", [network, sparse_network, lambda device: sparse_network(0.5, device)])
def test_one_file_restores_a_sparse_model(start, tmp_path, device):
    model, x = sparse_network(device=device).half().float(), torch.randn(3, 30, device=device)
    state = copy.deepcopy(model).half().state_dict()
    torch.save(state, tmp_path / "a.pt")
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    for saved in (
        torch.load(tmp_path / "a.pt", weights_only=True),
        safetensors.torch.load_file(tmp_path / "a.safetensors"),
        {key: value.half() for key, value in state.items()},
        {key: (value + value) / 2 for key, value in state.items()},
    ):
        keys, fresh = list(saved), start(device=device)
        assert sm.nn.load(fresh, saved) is fresh and list(saved) == keys
        assert torch.equal(fresh(x), model(x)) and list(fresh.state_dict()) == list(state)


def test_the_stored_pattern_keeps_ties_labels_and_the_grid():
    pattern = sm.grid((2, 2)).tie([*"abba"]).with_labels([*"wxyz"]).freeze([True, False], 0.5)
    state = sm.nn.Linear(pattern, store_pattern=True).state_dict()
    found = sm.nn.load(Linear(4, 4), {key: value.bfloat16() for key, value in state.items()}).pattern
    assert found == pattern and found.param_labels == ("b",) and found.offsets == pattern.offsets


def test_the_stored_pattern_is_optional_for_a_plain_load():
    a, b = (sm.nn.Linear(sm.grid(4), store_pattern=flag) for flag in (False, True))
    assert list(a.state_dict()) == ["theta", "bias", "pattern_fingerprint"]
    a.load_state_dict(b.state_dict())
    b.load_state_dict(a.state_dict())
    close(torch.func.functional_call(a, b.state_dict(), torch.ones(4)), b(torch.ones(4)))
    with pytest.raises(RuntimeError, match="another pattern.*sm.nn.load"):
        sparse_network().load_state_dict(sparse_network().state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_pruned_layer_takes_a_fifth_of_the_bytes(dtype):
    layer = sm.nn.sparsify(Linear(256, 256, bias=False), 0.9).to(dtype)
    assert len(safetensors.torch.save(layer.state_dict())) <= 256 * 256 * dtype.itemsize / 5


def by_the_manual(rows=(0, 1), version=2, **changes):
    """The state of a 2×2 layer as docs/format.md describes it, without the library's code."""
    streams = {}
    for name, values in {"rows": rows, "cols": (1, 0), "params": (0, 0)}.items():
        streams[name] = zlib.compress(np.diff(values, prepend=0).view(np.uint8).reshape(-1, 8).T.tobytes())
    description = {"shape": [2, 2], "n_params": 1, "grid": None, "has_fields": False}
    description |= {"sizes": dict.fromkeys(streams, 16), "streams": {k: len(v) for k, v in streams.items()}}
    body = json.dumps(description | changes).encode() + b"\n" + b"".join(streams.values())
    data = torch.tensor([version, *struct.pack("<I", zlib.crc32(body)), *body])
    state = sm.nn.Linear(sm.grid(2), False).state_dict()
    if version == 1:
        return state | {"_packed_pattern": data.short()}
    return state | {
        "packed_pattern": torch.cat([torch.ones(1), (-1) ** data * 2 ** (data // 2 / 8 - 8)]).half()
    }


@pytest.mark.parametrize("version", [1, 2])
def test_the_manual_describes_the_stored_pattern(version):
    assert sm.nn.load(Linear(2, 2, bias=False), by_the_manual(version=version)).pattern == sm.grid(2)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"rows": (0, 2)}, "rows must lie"),
        ({"shape": [2, 3]}, "layer's shape is"),
        ({"shape": None}, "cannot be read"),
        ({"n_params": 2**50}, "theta of shape"),
        ({"sizes": {"rows": 8}}, "does not unpack"),
        ({"sizes": {"rows": 2**55}}, "would need"),
        ({"streams": []}, "cannot be read"),
    ],
)
def test_a_stored_pattern_is_validated_whatever_its_checksum(changes, message):
    with pytest.raises(ValueError, match=message):
        sm.nn.load(Linear(2, 2, bias=False), by_the_manual(**changes))


KEY = "2.0.packed_pattern"
DAMAGE = {
    "checksum": lambda s: s[KEY][-9:].zero_(),
    "cannot be read": lambda s: s.update({KEY: s[KEY][:0]}),
    "version 7.*upgrade": lambda s: s[KEY][1].fill_(-(2 ** (3 / 8 - 8))),
    "damaged": lambda s: s.update({KEY: s[KEY] * torch.nan}),
    "does not hold its pattern|another pattern": lambda s: s.pop(KEY),
    "another pattern": lambda s: s.update({KEY: sparse_network().state_dict()[KEY]}),
    "Missing key": lambda s: s.pop("3.bias"),
    "Unexpected key": lambda s: s.update(extra=torch.ones(1)),
    "size mismatch": lambda s: s.update({"3.bias": torch.ones(9)}),
}


@pytest.mark.parametrize("start", [network, sparse_network, lambda: sparse_network(0.5)])
@pytest.mark.parametrize("message", DAMAGE)
def test_a_failed_load_changes_nothing(start, message):
    state, model, x = sparse_network().state_dict(), start(), torch.randn(30)
    state["0.bias_orig"], state["0.bias_mask"] = state.pop("0.bias"), torch.zeros(40)
    DAMAGE[message](state)
    (y := model(x)).sum().backward()
    parts, grads = [*model.modules(), *model.parameters()], [p.grad.clone() for p in model.parameters()]
    with pytest.raises((ValueError, RuntimeError), match=message):
        sm.nn.load(model, state)
    assert list(map(id, parts)) == list(map(id, [*model.modules(), *model.parameters()]))
    assert torch.equal(model(x), y) and all(map(torch.equal, grads, (p.grad for p in model.parameters())))


def test_load_refuses_to_untie_a_layer():
    model = Sequential(Linear(3, 3), Linear(3, 3))
    state = sm.nn.sparsify(copy.deepcopy(model), 0.5).state_dict()
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="'0'.*tied weight"):
        sm.nn.load(model, state)


def test_load_needs_tensors_on_both_sides():
    with pytest.raises(TypeError, match="load_file"):
        sm.nn.load(network(), "model.safetensors")
    with pytest.raises(ValueError, match="to_empty"):
        sm.nn.load(network("meta"), sparse_network().state_dict())


def test_a_file_needs_a_tied_weight_only_once(tmp_path):
    def build():
        twice = Linear(4, 4)
        model = Sequential(torch.nn.Embedding(9, 4), twice, twice, Linear(4, 9))
        model[3].weight = model[0].weight
        return model

    model = sm.nn.sparsify(build(), 0.5, include=lambda name, _: name != "3")
    safetensors.torch.save_model(model, tmp_path / "a")
    fresh = sm.nn.load(build(), safetensors.torch.load_file(tmp_path / "a"))
    assert torch.equal(fresh(torch.arange(9)), model(torch.arange(9))) and fresh[3].weight is fresh[0].weight


def moving_average(states, decay):
    average = copy.deepcopy(states[0])
    for state in states * 100:
        for kept, new in zip(average.values(), state.values(), strict=True):
            kept.copy_(decay * kept + (1 - decay) * new)
    return average


def by_key(blend):
    return lambda states: {key: blend([state[key] for state in states]) for key in states[0]}


BLENDS = {
    **{f"decay {decay}": lambda states, d=decay: moving_average(states, d) for decay in (0.5, 0.99, 0.99999)},
    "mean": by_key(lambda values: sum(value / 7 for value in values).to(values[0].dtype)),
    "mean of many": by_key(lambda values: sum(value / 98 for value in values * 14)),
    "stack": by_key(lambda values: torch.stack(values).mean(0)),
    "in bfloat16": by_key(lambda values: sum(value.bfloat16() / 7 for value in values)),
    "task vectors": by_key(
        lambda values: values[0] + 0.3 * (values[1] - values[0]) + 2 * (values[2] - values[0])
    ),
    "uncorrected": by_key(lambda values: torch.zeros_like(values[0]).lerp_(values[1], 0.1)),
}


@pytest.mark.parametrize("blend", BLENDS)
def test_averaged_checkpoints_restore_a_model(blend):
    models, x = [sparse_network()], torch.randn(3, 30)
    for _ in range(6):
        models.append(copy.deepcopy(models[-1]))
        for parameter in models[-1].parameters():
            parameter.data.mul_(1.05)
    blended = BLENDS[blend]([model.state_dict() for model in models])
    want = network()
    want.load_state_dict(
        BLENDS[blend]([sm.nn.densify(copy.deepcopy(model)).state_dict() for model in models])
    )
    models[0].load_state_dict(blended)
    for model in (models[0], sm.nn.load(network(), blended)):
        close(model(x), want(x))
        assert torch.equal(model[0].packed_pattern, models[1][0].packed_pattern)


@pytest.mark.parametrize("share", [0.5, 1e-4])
def test_an_average_of_two_patterns_is_refused(share):
    a, b = (sm.nn.Linear(sm.random(8, fan_in=2, seed=seed), store_pattern=True) for seed in (0, 1))
    blended = {key: value.lerp(b.state_dict()[key], share) for key, value in a.state_dict().items()}
    for load in (a.load_state_dict, lambda state: sm.nn.load(Linear(8, 8), state)):
        with pytest.raises((RuntimeError, ValueError), match="pattern"):
            load(blended)


def test_a_dense_checkpoint_is_not_passed_over():
    with pytest.raises(RuntimeError, match="size mismatch for theta"):
        sm.nn.Linear(sm.triangular(3)).load_state_dict(Linear(3, 3).state_dict(), strict=False)


def test_labels_that_a_checkpoint_cannot_hold_stay_with_the_model(tmp_path):
    days = [datetime.date(2024, 2, day) for day in (1, 2, 3)]
    pattern = sm.grid(3).with_labels(days).tie(days[:2])
    saved = sm.nn.Linear(pattern, store_pattern=True).state_dict()
    same = sm.nn.load(sm.nn.Linear(pattern), saved).pattern
    other = sm.nn.load(sm.nn.Linear(sm.triangular(3).with_labels(days)), saved).pattern
    assert same is pattern and other == pattern
    with pytest.raises(TypeError, match="labels"):
        sm.write(tmp_path / "W.safetensors", sm.Operator(pattern.with_labels(None), torch.ones(2)))


@pytest.mark.parametrize("name", ["karate", "grid masked", "tied convolution", "kron of a Laplacian"])
def test_a_pattern_loads_with_weights_only(name, tmp_path):
    torch.save({"pattern": pattern_named(name)}, tmp_path / "a.pt")
    with torch.serialization.safe_globals([sm.Pattern]):
        assert torch.load(tmp_path / "a.pt", weights_only=True)["pattern"] == pattern_named(name)
