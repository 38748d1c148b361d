"""nn.Linear: training, initialisation, conversion and checkpoints."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch.nn.utils import parametrize, prune

import structmat as sm
from structmat.pattern.checksum import checksum
from tests.helpers import LAYOUTS, PATTERNS, check_step, close, dense, leaf, path, pattern_named


def train(layer, optimiser, steps=5):
    for _ in range(steps):
        optimiser.zero_grad()
        x = torch.randn(8, layer.in_features, device=layer.theta.device)
        (layer(x) - 1).square().sum().backward()
        optimiser.step()
        yield layer.operator().to_dense()


def test_a_layer_built_once_keeps_learning(backend, device):
    layer = sm.nn.Linear(sm.triangular(1), bias=False, backend=backend, device=device)
    torch.nn.init.constant_(layer.theta, 2)
    optimiser, W = torch.optim.SGD(layer.parameters(), 0.1), layer.operator()
    for want in (6, 5.1, 4.2):
        optimiser.zero_grad()
        x = torch.tensor([3.0], device=device)
        close((layer(x), W @ x), ([want], [want]))
        layer(x).backward()
        optimiser.step()


@pytest.mark.parametrize("n", [1, 2, 7, 100])
def test_structure_survives_adamw(n, backend, device):
    layer = sm.nn.Linear(sm.triangular(n, unit=True), backend=backend, device=device)
    for W in train(layer, torch.optim.AdamW(layer.parameters(), 0.1, weight_decay=0.5)):
        assert not W.triu(1).any() and (W.diagonal() == 1).all()
    layer = sm.nn.Linear(sm.symmetric(n), backend=backend, device=device)
    for W in train(layer, torch.optim.AdamW(layer.parameters(), 0.1, weight_decay=0.5)):
        assert torch.equal(W, W.T)


@pytest.mark.parametrize(
    "pattern",
    [
        sm.triangular(1500),
        sm.grid((60, 60)),
        sm.random((900, 400), fan_in=3, seed=0),
        sm.grid((60, 60)).scale(7.0),
    ],
    ids=repr,
)
def test_output_variance_is_linears(pattern):
    x = torch.randn(200, pattern.shape[1])
    ours, theirs = sm.nn.Linear(pattern, bias=False), torch.nn.Linear(*pattern.shape[::-1], bias=False)
    for part in ours(x).chunk(2, 1):
        assert part.var().item() == pytest.approx(theirs(x).var().item(), rel=0.1)


TIED = {
    "wide": lambda: sm.toeplitz((150, 333)),
    "scaled": lambda: sm.circulant(130).scale(torch.rand(130) + 0.1).laplacian(),
    "far apart": lambda: sm.block_diag(
        sm.toeplitz(90).scale(1e12), sm.circulant(70).scale(1e-9), sm.grid(80)
    ),
    "strided": lambda: sm.convolution((4, 40), 8, 9, 3, stride=(1, 2)).T + sm.toeplitz((1280, 342)),
    "convolution": lambda: sm.convolution(
        (3, 5, 4), 2, 3, (1, 3, 2), stride=(1, 2, 1), padding=3, dilation=2
    ),
    "deconvolution": lambda: sm.convolution((6, 7), 2, 3, 2, stride=3).T,
    "product": lambda: sm.kron(torch.randn(3, 2).triu(), sm.triangular(4, unit=True).laplacian()).T,
    "zeros": lambda: sm.toeplitz((300, 100)).scale(torch.arange(399) > 150),
    "columns": lambda: sm.triangular(100).laplacian().T,
}


@pytest.mark.parametrize("name", [*PATTERNS, *TIED])
def test_initial_weights_follow_from_the_fan_in(name):
    pattern = TIED[name]() if name in TIED else pattern_named(name)
    rows, _, params, coefs = (t[pattern.terms.params >= 0] for t in pattern.terms)

    def sums(index, values, size):
        return torch.zeros(size, dtype=torch.float64).index_add(0, index, values)

    fan_in, count = (sums(rows, v, pattern.shape[0]) for v in (coefs**2, torch.ones_like(coefs)))
    shares = sums(params, (coefs**2 / fan_in[rows]).nan_to_num(), pattern.n_params)
    widths = (shares / sums(params, coefs**2, pattern.n_params)).nan_to_num().sqrt()
    torch.manual_seed(1)
    layer = sm.nn.Linear(pattern, dtype=torch.float64)
    torch.manual_seed(1)
    for found, width in ((layer.theta, widths), (layer.bias, count.rsqrt().nan_to_num(posinf=0))):
        torch.testing.assert_close(found, torch.empty_like(width).uniform_(-1, 1) * width, rtol=1e-10, atol=0)


def test_from_dense_refuses_what_it_cannot_see():
    class Masked(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.linear(x, self.weight.tril(), self.bias)

    masked, hooked, x = Masked(3, 3), torch.nn.Linear(3, 3), torch.randn(3)
    with pytest.raises(ValueError, match="Masked has its own forward.*pass pattern="):
        sm.nn.Linear.from_dense(masked)
    close(sm.nn.Linear.from_dense(masked, sm.triangular(3))(x), masked(x))
    hooked.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    with pytest.raises(ValueError, match="has hooks"):
        sm.nn.Linear.from_dense(hooked, sm.triangular(3))


def test_from_dense_stores_a_pattern_that_it_found_and_keeps_a_mask_on_the_bias():
    linear = prune.l1_unstructured(prune.l1_unstructured(torch.nn.Linear(6, 4), "weight", 0.5), "bias", 0.5)
    layer, x = sm.nn.Linear.from_dense(linear), torch.randn(6)
    assert layer.store_pattern and not sm.nn.Linear.from_dense(linear, layer.pattern).store_pattern
    list(train(layer, torch.optim.SGD(layer.parameters(), 0.01)))
    assert torch.equal(layer(0 * x) == 0, linear.bias_mask == 0)
    close(sm.nn.load(torch.nn.Linear(6, 4), layer.state_dict())(x), layer(x))


def test_from_operator_copies_the_values(device):
    theta, x = leaf(7, device=device), leaf(6, device=device)
    W = sm.Operator(sm.grid((2, 3)), theta, backend="scatter").normalize("abs")
    for bias in (False, True):
        layer = sm.nn.Linear.from_operator(W, bias)
        close(layer(x), W.to_dense() @ x)
        assert layer.pattern is W.pattern and layer.backend == "scatter" and (layer.bias is not None) == bias
        assert layer.theta.is_leaf and layer.theta.data_ptr() != W.theta.data_ptr()
    with pytest.raises(ValueError, match="one matrix"):
        sm.nn.Linear.from_operator(sm.Operator(path(), torch.ones(3, 2)))
    with pytest.raises(TypeError, match="must be an Operator"):
        sm.nn.Linear.from_operator(torch.eye(2))


def test_empty_rows_start_finite():
    layer = sm.nn.Linear(sm.Pattern(3, [0], [1], n_params=2))
    assert layer.theta.isfinite().all() and layer.bias.isfinite().all()


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -3])
def test_node_axis(dim, backend, device):
    p = LAYOUTS["rows"]()
    layer = sm.nn.Linear(p, dim=dim, backend=backend).to(device, torch.float64)
    x = leaf(2, 3, 7, device=device).movedim(-1, dim)
    check_step(
        lambda x, *_: layer(x),
        lambda x, w, b: (x.movedim(dim, -1) @ dense(p, w).T + b).movedim(-1, dim),
        x,
        layer.theta,
        layer.bias,
    )


def test_parametrized_weights_stay_positive(device):
    layer = sm.nn.Linear(sm.grid((3, 3)), device=device)
    parametrize.register_parametrization(layer, "theta", torch.nn.Softplus())
    first, *_, last = train(layer, torch.optim.Adam(layer.parameters(), 0.5))
    assert (last >= 0).all() and not torch.equal(first, last)
    other = parametrize.register_parametrization(sm.nn.Linear(sm.grid((3, 3))), "theta", torch.nn.Softplus())
    other.load_state_dict(layer.state_dict())
    close(other.theta.to(device), layer.theta)


def test_from_dense_converts_a_pruned_layer(device):
    linear = torch.nn.Linear(20, 10, device=device, dtype=torch.float64)
    prune.l1_unstructured(linear, "weight", 0.8)
    with torch.no_grad():
        linear.weight_orig *= 2  # as after an optimiser step, when `linear.weight` lags
    layer, x = sm.nn.Linear.from_dense(linear), leaf(4, 20, device=device)
    assert layer.theta.shape == (40,) and layer.theta.requires_grad
    close(layer(x), linear(x))


def test_from_dense_projects_onto_a_pattern():
    linear = torch.nn.Linear(4, 4, bias=False).requires_grad_(False).eval()
    layer = sm.nn.Linear.from_dense(linear, sm.symmetric(4))
    close(layer.operator().to_dense(), (linear.weight + linear.weight.T) / 2)
    assert layer.bias is None and not layer.theta.requires_grad and not layer.training


@pytest.mark.parametrize("layout", LAYOUTS)
def test_checkpoints_round_trip(layout, tmp_path, device):
    layer = sm.nn.Linear(LAYOUTS[layout](), device=device).half()
    torch.save(layer.state_dict(), tmp_path / "a.pt")
    safetensors.torch.save_file(layer.state_dict(), tmp_path / "a.safetensors")
    for state in (
        torch.load(tmp_path / "a.pt", weights_only=True),
        safetensors.torch.load_file(tmp_path / "a.safetensors"),
        {key: value.half() for key, value in layer.state_dict().items()},
    ):
        other = sm.nn.Linear(LAYOUTS[layout](), device=device)
        other.load_state_dict(state)
        assert torch.equal(other.theta, layer.theta.float())


def test_fingerprint_is_the_documented_one():
    data = bytes([3]) + checksum(path()._structure)[:16]
    bits = [byte >> k & 1 for byte in data for k in reversed(range(8))]
    assert sm.nn.Linear(path()).state_dict()["pattern_fingerprint"].tolist() == bits


@pytest.mark.parametrize("strict", [True, False])
def test_another_patterns_checkpoint_is_refused(strict):
    state = sm.nn.Linear(sm.from_mask(torch.eye(2))).state_dict()
    layer = sm.nn.Linear(sm.from_mask(torch.eye(2).flip(0)))
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match="another pattern"):
        layer.load_state_dict(state, strict=strict)
    assert all(torch.equal(value, before[key]) for key, value in layer.state_dict().items())
    state["pattern_fingerprint"][0] = 1
    with pytest.raises(RuntimeError, match="Upgrade"):
        layer.load_state_dict(state)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_copies_and_pickles_hold_no_plans(layout, backend, device):
    layer = sm.nn.Linear(LAYOUTS[layout](), backend=backend, device=device)
    size, x = len(pickle.dumps(layer.pattern)), torch.randn(3, layer.in_features, device=device)
    layer(x).sum().backward()
    assert len(pickle.dumps(layer.pattern)) < size + 64  # a tensor pickles with its address, as digits
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert other.theta is not layer.theta
        close(other(x), layer(x))


def test_meta_device(backend, device):
    with torch.device("meta"):
        layer = sm.nn.Linear(sm.grid((3, 4)), backend=backend)
        layer(torch.ones(5, 12)).sum().backward()
    assert layer.theta.grad.is_meta and layer.theta.grad.shape == (17,)
    layer.to_empty(device=device).reset_parameters()
    assert layer(torch.ones(12, device=device)).isfinite().all()
    layer.load_state_dict(sm.nn.Linear(sm.grid((3, 4))).state_dict())
    x = torch.ones(12, device=device)
    close(layer(x), dense(layer.pattern, layer.theta) @ x + layer.bias)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_after_inference_mode(layout, backend, device):
    p = LAYOUTS[layout]()
    theta, x = leaf(p.n_params, device=device), leaf(p.shape[1], device=device)

    def f(theta, x):
        W = sm.Operator(p, theta, backend=backend)
        return W @ x + W.to_dense() @ x + W.normalize("softmax").degree() * 0

    with torch.inference_mode():
        f(theta, x)
    check_step(f, lambda t, x: 2 * dense(p, t) @ x, theta, x)


def test_averaged_checkpoints_load():
    a, b, mean = (sm.nn.Linear(sm.banded(8, 1, 1)) for _ in range(3))
    for blend in (lambda u, v: (u + v) / 2, lambda u, v: 0.999 * u + 0.001 * v):
        mean.load_state_dict(
            {key: blend(value, b.state_dict()[key]) for key, value in a.state_dict().items()}
        )
        assert torch.equal(mean.theta, blend(a.theta, b.theta))
