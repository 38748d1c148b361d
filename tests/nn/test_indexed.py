"""Small, nearly full layers run on torch's own operators, and behave as those on a plan do."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parametrize

import structmat as sm
from tests.helpers import check_step, choosers, close, dense, leaf


def mirrored(rows, cols):
    """With signs, and with absent entries."""
    R = torch.diag(1.0 - 2 * (torch.arange(rows) % 2))
    return sm.dense((rows, cols)).tie_orbits([R], cols=[torch.arange(cols).flip(0)])


def sets(n):
    return sm.from_index_map(1 - torch.eye(n, dtype=torch.long))


INDEXED = {
    "mirrored": lambda: mirrored(20, 31),
    "row by row": lambda: mirrored(150, 121),
    "with copies": lambda: sets(70),
    "scaled": lambda: sm.triangular(30).scale(torch.linspace(-1, 2, 465)),
    "tiny": lambda: sm.dense((2, 3)),
}


@pytest.mark.parametrize("name", INDEXED)
@pytest.mark.parametrize(
    ("batch", "bias"), [((), True), ((3,), True), ((3,), False), ((2, 0), False), ((2, 3), True)]
)
def test_against_dense(name, batch, bias):
    layer = sm.nn.Linear(INDEXED[name](), bias, dtype=torch.float64)
    check_step(
        lambda x, *_: layer(x),
        lambda x, theta, b=None: F.linear(x, dense(layer.pattern, theta), b),
        leaf(*batch, layer.in_features),
        *layer.parameters(),
    )
    assert not choosers(layer.pattern)


@pytest.mark.parametrize(
    ("pattern", "options", "rows"),
    [
        (sm.triangular(8), {}, 1),
        (sm.banded(64, 3, 3), {}, 1),
        (sm.triangular(40, unit=True), {}, 1),
        (sm.triangular(100), {}, 1000),
        (sets(513), {}, 1),
        (sets(20), {"backend": "scatter"}, 1),
        (sets(21), {"dtype": torch.bfloat16}, 1),
    ],
)
def test_other_layers_keep_their_plans(pattern, options, rows):
    layer = sm.nn.Linear(pattern, **options)
    layer(layer.theta.new_ones(rows, layer.in_features))
    assert choosers(pattern)


def test_a_parameter_with_many_entries_gets_an_accurate_gradient():
    layer = sm.nn.Linear(sets(300), False)
    (0.1 * layer(torch.ones(300))).sum().backward()
    close(layer.theta.grad, [30, 29.9 * 300], 5e-5)


def test_misfits_get_the_operators_errors_and_conversions():
    layer, x = sm.nn.Linear(sets(8)), torch.randn(2, 8)
    for bad, kind, message in (
        (x[:, :7], ValueError, "needs size 8"),
        (x.double(), TypeError, "Convert one"),
        (x[0, 0], ValueError, "scalar"),
        (x.to_sparse(), TypeError, "dense tensor"),
        (x.numpy(), TypeError, "must be a tensor"),
    ):
        with pytest.raises(kind, match=message):
            layer(bad)
    with pytest.raises(ValueError, match="3 values"):
        torch.func.functional_call(layer, {"theta": torch.ones(3)}, x)
    with pytest.raises(RuntimeError, match="another pattern"):
        torch.func.functional_call(layer, sm.nn.Linear(sets(8).scale(2.0)).state_dict(), x)
    close(torch.func.functional_call(layer, {"bias": layer.bias.double()}, x), layer(x))
    with torch.autocast("cpu"):
        assert layer(x).dtype == layer(x.bfloat16()).dtype == torch.bfloat16


def test_a_parametrised_layer_after_inference_mode():
    layer, x = sm.nn.Linear(sets(9)), torch.randn(2, 9)
    for name in ("theta", "bias"):
        parametrize.register_parametrization(layer, name, torch.nn.Softplus())
    with torch.inference_mode():
        layer(x)
    check_step(
        lambda *_: layer(x),
        lambda *_: F.linear(x, dense(layer.pattern, layer.theta), layer.bias),
        *layer.parameters(),
    )
