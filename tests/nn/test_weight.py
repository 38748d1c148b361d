"""`layer.weight` reads as the matrix, and cannot be written to."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import structmat as sm
from tests.helpers import LAYOUTS, check_step, close, dense, leaf


@pytest.fixture
def layer(device):
    return sm.nn.Linear(LAYOUTS["rows"](), dtype=torch.float64, device=device)


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight).square()

    @staticmethod
    def backward(ctx, g):
        x, weight = ctx.saved_tensors
        g = 2 * g * F.linear(x, weight)
        return g @ weight, g.T @ x


READS = {
    "linear": lambda x, w: F.linear(x, weight=w, bias=w[:, 0]),
    "matmul": lambda x, w: x @ w.T,
    "norms": lambda x, w: F.linear(x, w) / w.norm(dim=-1).add(1),
    "detached": lambda x, w: F.linear(x, w.detach()) + x @ w.detach().t() + F.linear(x, w),
    "data": lambda x, w: F.linear(x, w.data) + F.linear(x, w),
    "in a list": lambda x, w: torch.cat([w, x]).tanh(),
    "rows": lambda x, w: torch.stack([x @ row for row in w]),
    "a copy": lambda x, w: F.linear(x, w.clone().clamp_(-0.1, 0.1)),
    "as an argument": lambda x, w: x.clone().add_(w[:4]),
    "custom function": Squared.apply,
    "custom function of a view": lambda x, w: Squared.apply(x, w[1:]),
    "checkpoint": lambda x, w: (
        checkpoint(F.linear, x, w, use_reentrant=False) + checkpoint(Squared.apply, x, w, use_reentrant=False)
    ),
}


@pytest.mark.parametrize("name", READS)
def test_reads_match_the_dense_matrix(name, layer, device):
    check_step(
        lambda x, _: READS[name](x, layer.weight),
        lambda x, theta: READS[name](x, dense(layer.pattern, theta)),
        leaf(4, 7, device=device),
        layer.theta,
    )


def test_as_the_input_of_a_reentrant_checkpoint(layer, device):
    x = leaf(4, 7, device=device)
    checkpoint(F.linear, x, layer.weight, use_reentrant=True).sum().backward()
    close(layer.theta.grad, torch.autograd.grad(layer(x).sum(), layer.theta)[0])


@pytest.mark.parametrize("name", ["linear", "matmul", "norms", "detached", "a copy"])
def test_reads_under_transforms_compile_and_export(name):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = sm.nn.Linear(LAYOUTS["rows"](), dtype=torch.float64)

        def forward(self, x):
            return READS[name](x.to(self.fc.weight.dtype), self.fc.weight)

    torch.compiler.reset()
    model, x = Model(), leaf(4, 7)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    check_step(lambda x, _: compiled(x), lambda x, _: model(x), x, model.fc.theta)
    close(torch.export.export(model, (x,)).module()(x), model(x))
    loss = lambda theta: torch.func.functional_call(model, {"fc.theta": theta}, (x,)).sum()  # noqa: E731
    each = torch.vmap(torch.func.grad(loss))(model.fc.theta.expand(2, -1))
    close(each[1], torch.autograd.grad(model(x).sum(), model.fc.theta)[0])


def test_sizes_and_the_product_need_no_dense_matrix(monkeypatch, device):
    layer, x = sm.nn.Linear(sm.banded(10**6, 1, 1), device=device), torch.ones(10**6, device=device)
    monkeypatch.setattr(sm.Operator, "to_dense", None)
    w = layer.weight
    assert isinstance(w, torch.Tensor) and w.shape == w.size() == (10**6, 10**6) and len(w) == 10**6
    assert (w.dtype, w.device, w.ndim, w.requires_grad) == (torch.float32, device, 2, True)
    close(F.linear(x, w, layer.bias), layer(x))


def test_attention_takes_the_sparse_product(monkeypatch):
    attention, x = nn.MultiheadAttention(8, 2), torch.randn(5, 8)
    want = attention(x, x, x)[0]
    sm.nn.sparsify(attention.out_proj)
    if hasattr(torch.overrides, "redispatch_function"):  # torch 2.11 lacks it, and takes the dense matrix
        monkeypatch.setattr(sm.Operator, "to_dense", None)
    close(attention(x, x, x)[0], want)


def test_it_follows_theta_and_a_view_says_when_it_does_not(layer):
    w, view = layer.weight, layer.weight.T
    with torch.no_grad():
        held = layer.weight
        layer.theta.mul_(2)
    close(w.clone(), dense(layer.pattern, layer.theta))
    assert held.sum().requires_grad
    with pytest.raises(RuntimeError, match="stale"):
        view.sum()


def test_it_prints_and_converts():
    layer = sm.nn.Linear.from_operator(sm.Operator(sm.grid(2), torch.tensor([3.0])))
    w = layer.weight
    assert "3." in repr(w) and w.tolist() == w.detach().numpy().tolist() == [[0, 3], [3, 0]]
    for other in (copy.deepcopy(w.detach()), pickle.loads(pickle.dumps(w.data))):
        assert type(other) is torch.Tensor and other.mul_(2).sum() == 12
    with pytest.raises(ValueError, match="read-only"):
        w.detach().numpy()[0] = 1
    with torch.inference_mode():
        assert layer.weight.T.sum() == sm.nn.Linear(sm.grid(2)).weight.mul(0).add(1.5).sum()
    assert sm.nn.Linear(sm.grid(2), device="meta").weight.T.is_meta


def assign(owner, name, value):
    setattr(owner, name, value)


def set_item(tensor):
    tensor[0] = 1


WRITES = {
    "in place": lambda m: m.weight.mul_(2),
    "data": lambda m: m.weight.data.clamp_(-0.1, 0.1),
    "view": lambda m: m.weight.detach().T[1:].zero_(),
    "flat": lambda m: m.weight.view(-1).fill_(0),
    "item": lambda m: set_item(m.weight),
    "item of data": lambda m: set_item(m.weight.data),
    "out": lambda m: torch.zeros(9, 7, out=m.weight.data),
    "foreach": lambda m: torch._foreach_mul_([m.weight], 2),
    "cast": lambda m: m.weight.to(m.theta.dtype).contiguous().zero_(),
    "set data": lambda m: assign(m.weight, "data", torch.zeros(9, 7)),
    "freeze": lambda m: assign(m.weight, "requires_grad", False),
    "freeze in place": lambda m: m.weight.requires_grad_(False),
    "assign": lambda m: assign(m, "weight", nn.Parameter(torch.zeros(9, 7))),
    "functional_call": lambda m: torch.func.functional_call(m, {"weight": m.theta}, (torch.ones(7),)),
    "init": lambda m: nn.init.kaiming_uniform_(m.weight),
    "init eye": lambda m: nn.init.eye_(m.weight),
    "init orthogonal": lambda m: nn.init.orthogonal_(m.weight),
    "prune": lambda m: prune.l1_unstructured(m, "weight", 0.5),
    "spectral_norm": parametrizations.spectral_norm,
    "weight_norm": parametrizations.weight_norm,
    "old spectral_norm": nn.utils.spectral_norm,
    "old weight_norm": nn.utils.weight_norm,
    "grad": lambda m: m.weight.grad,
    "autograd.grad": lambda m: torch.autograd.grad((w := m.weight).sum(), w),
    "backward": lambda m: (w := m.weight).sum().backward(inputs=[w]),
    "apply_": lambda m: m.weight.data.apply_(abs),
    "map_": lambda m: m.weight.data.map_(torch.ones(9, 7), max),
    "set_": lambda m: m.weight.data.set_(torch.ones(9, 7)),
    "hook": lambda m: m.weight.register_hook(print),
    "as theta": lambda m: sm.Operator(sm.diagonals(7, [0]), m.weight.detach()),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WRITES)
def test_writes_raise_and_name_theta(name, mode):
    layer, x = sm.nn.Linear(LAYOUTS["rows"]()), torch.ones(7)
    y = layer(x)
    with mode(), pytest.raises((RuntimeError, TypeError, ValueError), match="theta"):
        WRITES[name](layer)
    assert torch.equal(layer(x), y)


@pytest.mark.parametrize("name", ["in place", "data", "view", "item", "set data", "init"])
def test_writes_raise_inside_a_compiled_function(name):
    torch.compiler.reset()
    layer = sm.nn.Linear(LAYOUTS["rows"]())

    @torch.compile(backend="aot_eager")
    def step(x):
        with torch.no_grad():
            WRITES[name](layer)
        return layer(x)

    with pytest.raises(RuntimeError, match="theta"):
        step(torch.ones(7))


def test_it_can_be_passed_to_a_compiled_function(layer, device):
    x, compiled = leaf(4, 7, device=device), torch.compile(READS["norms"], backend="aot_eager")
    check_step(
        lambda x, _: compiled(x, layer.weight), lambda x, _: READS["norms"](x, layer.weight), x, layer.theta
    )


@pytest.mark.parametrize("name", READS)
def test_reads_across_graph_breaks(name, request):
    if name == "data" and torch.__version__ < "2.12":
        request.applymarker(pytest.mark.xfail(reason="Dynamo's own guard on a subclass's .data fails"))
    torch.compiler.reset()
    layer, x = sm.nn.Linear(LAYOUTS["rows"](), dtype=torch.float64), leaf(4, 7)

    def f(x, _):
        w = layer.weight
        torch._dynamo.graph_break()
        return READS[name](x, w)

    check_step(torch.compile(f, backend="aot_eager"), f, x, layer.theta)


def test_a_whole_graph_may_return_the_weight_but_not_write_to_it():
    torch.compiler.reset()
    layer = sm.nn.Linear(LAYOUTS["rows"]())
    close(
        torch.compile(lambda: layer.weight.T, fullgraph=True, backend="aot_eager")(), layer.weight.T.clone()
    )
    with pytest.raises(RuntimeError, match="theta"):
        torch.compile(lambda: layer.weight.data.zero_(), fullgraph=True, backend="aot_eager")()


def test_it_cannot_become_the_data_of_another_parameter(layer):
    other = nn.Linear(7, 9, dtype=torch.float64, device=layer.theta.device)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        other.weight.data = layer.weight
    other.weight.data = layer.weight.clone()
    close(other.weight, dense(layer.pattern, layer.theta))
