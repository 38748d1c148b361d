"""What is decided for tensors of one form serves those alone. Each test repeats a call, and then steps aside."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import structmat as sm
from structmat.kernels import calls
from structmat.kernels.prepared import Prepared
from structmat.operator import products
from tests.helpers import close, dense, leaf

PATTERNS = {
    "graph": lambda: sm.graph([(0, 1), (1, 2), (2, 0), (3, 5), (4, 4)], symmetric=True),
    "transposed mask": lambda: sm.random((6, 6), density=0.5, seed=0).T,
    "grid": lambda: sm.grid((2, 3)),
}


def step(matrix, theta, x, g=None):
    y = matrix @ x
    wanted = [t for t in (theta, x) if t.requires_grad]
    return y, *torch.autograd.grad(y, wanted, y.detach().cos() if g is None else g)


def check(p, theta, x, g=None, times=1):
    for _ in range(times):
        close(step(sm.Operator(p, theta), theta, x, g), step(dense(p, theta), theta, x, g))


@pytest.fixture(params=PATTERNS)
def used(request):
    p = PATTERNS[request.param]()
    theta, x = leaf(p.n_params), leaf(6, 6)
    check(p, theta, x, times=4)
    return p, theta, x


@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True)])
def test_a_repeated_step_decides_nothing(used, wanted, monkeypatch):
    p, theta, x = used
    theta, x = theta.requires_grad_(wanted[0]), x.requires_grad_(wanted[1])
    check(p, theta, x, times=3)
    for owner, name in [(products, "agreeing"), (calls.Call, "planned"), (calls.PlannedCall, "decide")]:
        monkeypatch.setattr(owner, name, None)
    check(p, theta.detach().sin().requires_grad_(wanted[0]), x.detach().sin().requires_grad_(wanted[1]))


def test_other_strides_and_flags(used):
    p, theta, x = used
    negated = torch.complex(x, x).conj().imag.detach()
    for other in (x.T, leaf(6, 12)[:, ::2], leaf(6, 1).expand(6, 6), negated, torch._neg_view(x)):
        check(p, theta, other, times=3)
        check(p, theta, x, other.detach(), times=3)
    check(p, leaf(2 * p.n_params)[::2], x, times=3)
    check(p, torch._neg_view(theta), x, times=3)
    check(p, theta, x, x, times=3)
    check(p, theta, x, torch._efficientzerotensor((6, 6), dtype=x.dtype), times=3)


def test_more_forms_than_are_kept(used):
    p, theta, _ = used
    for features in [*range(1, 13)] * 3:
        check(p, theta, leaf(2, 6, 12)[..., :features])


def test_both_directions_and_axes(used):
    p, theta, x = used
    W, matrix = sm.Operator(p, theta), dense(p, theta)
    for _ in range(3):
        close((W.T @ x, x @ W, W.matvec(x), x @ W.T), (matrix.T @ x, x @ matrix, x @ matrix.T, x @ matrix.T))


def test_misfits_are_still_refused(used):
    p, theta, x = used
    W = sm.Operator(p, theta)
    with pytest.raises(ValueError, match="needs size 6"):
        W @ leaf(7, 6)
    with pytest.raises(TypeError, match="dtype"):
        W @ x.half()
    with pytest.raises(ValueError, match="device"):
        W @ x.to("meta")
    y = W @ x
    theta.data = theta.data[:-1].clone()
    with pytest.raises(ValueError, match="parameters"):
        W @ x
    with pytest.raises(RuntimeError, match="replaced"):
        y.backward(torch.ones_like(y))


@pytest.mark.parametrize("offset", [0, 100])
def test_freed_memory_is_still_refused(used, offset):
    p, theta, _ = used
    x = leaf(200).detach()[offset : offset + 36].view(6, 6).requires_grad_()
    y = sm.Operator(p, theta) @ x
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        sm.Operator(p, theta) @ x
    with pytest.raises(RuntimeError, match="freed"):
        y.backward(torch.ones_like(y))


def test_autocast_and_its_dtype(used):
    p, theta, x = used
    for given in (torch.float32, torch.bfloat16):
        W, data = sm.Operator(p, theta.to(given)), x.to(given)
        for low in (None, torch.bfloat16, torch.float16, None):
            with torch.autocast("cpu", low, enabled=low is not None):
                assert [(W @ data).dtype for _ in range(3)] == [low or given] * 3


def test_modes_of_autograd(used):
    p, theta, x = used
    W, matrix = sm.Operator(p, theta), dense(p, theta)
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert [(W @ x).requires_grad for _ in range(3)] == [mode is torch.enable_grad] * 3
    with forward_ad.dual_level():
        close(forward_ad.unpack_dual(W @ forward_ad.make_dual(x, x.cos())).tangent, matrix @ x.cos())
    close(torch.func.vmap(W.__matmul__)(x.expand(2, 6, 6)), matrix @ x.expand(2, 6, 6))
    close(*(torch.func.grad(lambda x, A=A: (A @ x).square().sum())(x) for A in (W, matrix)))
    slopes = [torch.autograd.grad(A @ x, x, x.detach().cos(), create_graph=True)[0] for A in (W, matrix)]
    close(*(torch.autograd.grad(slope.square().sum(), theta) for slope in slopes))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_watchers_still_see_the_product(used):
    p, theta, x = used
    seen, other = [], x.detach().cos()

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **(kwargs or {}))

    y = sm.Operator(p, theta) @ x
    with Watcher():
        sm.Operator(p, theta) @ x
        y.backward(other)
    assert {"structmat::product", "structmat::backward"} <= set(seen)
    traced = torch.jit.trace(lambda theta, x: sm.Operator(p, theta) @ x, (theta, x))
    close(traced(theta, other), dense(p, theta) @ other)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_product(used, pre_dispatch):
    p, theta, x = used
    graph = make_fx(lambda theta, x: sm.Operator(p, theta) @ x, pre_dispatch=pre_dispatch)(theta, x)
    close(graph(theta.cos(), x.cos()), dense(p, theta.cos()) @ x.cos())


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor_never_reaches_the_guard():
    layer, x = sm.nn.Linear(sm.grid(4)), torch.ones(2, 4)
    for _ in range(4):
        torch.func.functional_call(layer, {"theta": torch.ones(3)}, x)
    with pytest.raises(RuntimeError, match="Nested"):
        torch.func.functional_call(layer, {"theta": torch.nested.nested_tensor(list(torch.ones(3)))}, x)


def test_a_torch_without_the_guard(monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    p = PATTERNS["graph"]()
    check(p, leaf(p.n_params), leaf(6, 6), times=3)


@pytest.mark.parametrize("name", PATTERNS)
def test_decisions_keep_nothing_alive(name):
    gc.disable()
    try:
        p = PATTERNS[name]()
        theta, x = leaf(p.n_params), leaf(3, 6, 2)
        check(p, theta, x, times=4)
        structure = p._structure.mirror or p._structure
        (planned,) = structure._cache.entries[calls._PLANNED_CALLS].values()
        watched = [weakref.ref(item) for item in (theta, x, structure, planned, planned.plan)]
        del p, theta, x, structure, planned
        assert [item() for item in watched] == [None] * 5
    finally:
        gc.enable()


@pytest.fixture(params=["graph", "small and full"])
def prepared(request):
    p = sm.symmetric(40) if request.param == "small and full" else sm.random(40, fan_in=3, seed=0).T
    theta, x = leaf(p.n_params, dtype=torch.float32), leaf(40, 40, dtype=torch.float32)
    W = sm.Operator(p, theta).prepared()
    for _ in range(3):
        close(step(W, theta, x), step(dense(p, theta), theta, x))
    return W, theta, x


def test_a_repeated_prepared_step_decides_nothing(prepared, monkeypatch):
    W, theta, x = prepared
    expected = step(dense(W.pattern, theta), theta, x)
    for owner, name in [(products, "agreeing"), (Prepared, "_decide"), (calls.PlannedCall, "decide")]:
        monkeypatch.setattr(owner, name, None)
    close(step(W, theta, x), expected)


def test_a_prepared_operator_beside_its_usual_call(prepared):
    W, theta, x = prepared
    for _ in range(2):
        matrix = dense(W.pattern, theta)
        close((W.T @ x, x @ W, W.matvec(x), W @ x.T), (matrix.T @ x, x @ matrix, x @ matrix.T, matrix @ x.T))
        with torch.autocast("cpu", torch.bfloat16):
            assert (W @ x).dtype == (W @ x.bfloat16()).dtype == torch.bfloat16
        with torch.no_grad():
            assert not (W @ x).requires_grad
        with torch.inference_mode():
            close(W @ x.detach(), matrix @ x.detach())
        close(torch.func.jvp(W.__matmul__, (x,), (x.sin(),))[1], matrix @ x.sin())
        close(step(W, theta, x.detach()), step(matrix, theta, x.detach()))
        with pytest.raises(TypeError, match="dtype"):
            W @ x.bfloat16()
        with pytest.raises(ValueError, match="needs size 40"):
            W @ x[1:]
    with torch.no_grad():
        theta.add_(1)
    with pytest.raises(RuntimeError, match="stale"):
        W @ x
