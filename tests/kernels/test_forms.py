"""Tied structure takes the layout that an expert would, and prepared operators equal plain ones."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import structmat as sm
from structmat.kernels import calls, gathered, prepared
from structmat.kernels.choice import Chooser
from structmat.kernels.layouts import kronecker
from structmat.kernels.numba_backend.masked_copy import MaskedCopy
from structmat.kernels.numba_backend.values import CpuValueMap
from structmat.kernels.plan import Sizes
from structmat.pattern.terms import parts
from tests.helpers import check_step, chooser, close, dense, leaf, pattern_named
from tests.kernels.test_contract import FORMS, check_form


def full(rows, cols):
    return sm.from_mask(torch.ones(rows, cols))


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        (lambda: sm.circulant(2048), "fourier"),
        (lambda: sm.toeplitz((3000, 2000), range(-1999, 1)) + sm.diagonals((3000, 2000), [0]), "fourier"),
        (lambda: sm.toeplitz(5000, [-1, 0, 1]), "runs"),
        (lambda: sm.grid((128, 96), radius=8, connectivity=2, share=True, symmetric=False), "fourier"),
        (lambda: sm.convolution((224, 224), 256, 256, 3), "convolution"),
        (lambda: sm.kron(torch.eye(1000), full(300, 300)), "kronecker"),
        (lambda: sm.block_diag(*[full(64, 48)] * 50), "blocks"),
        (lambda: sm.convolution((128, 96), 1, 1, 21, padding="same"), "fourier"),
        (lambda: sm.block_diag(*[sm.convolution((224, 224), 128, 128, 3)] * 2), "parts"),
        (lambda: sm.block([[sm.circulant(4096)] * 2] * 2), "parts"),
        (lambda: sm.circulant(2048) + sm.random(2048, fan_in=2, seed=0), "parts"),
    ],
)
def test_layouts_also_after_pickling(make, layout):
    for p in (make(), make().T):
        assert chooser(p).layout_for(16) == chooser(pickle.loads(pickle.dumps(p))).layout_for(16) == layout


@pytest.mark.parametrize("tall", [False, True])
@pytest.mark.parametrize("fixed_first", [False, True])
def test_kronecker_takes_the_order_with_less_in_between(tall, fixed_first, monkeypatch):
    shapes, empty = [], kronecker.empty
    monkeypatch.setattr(kronecker, "empty", lambda shape, like: shapes.append(shape) or empty(shape, like))
    fixed, trained = torch.randn(40, 2), sm.triangular((3, 50), upper=True, unit=True)
    pair = (fixed, trained) if tall else (fixed.T, trained.T)
    p = sm.kron(*pair[:: 1 if fixed_first else -1])
    check_form(p, "numba", "cpu", (), (5, None), "matvec")
    assert {rows * cols for rows, cols in shapes} == {5 * 2 * 3}


def test_parts_keep_their_layouts(monkeypatch):
    monkeypatch.setattr(parts, "LARGE_PART", 4096)
    conv, ring = sm.convolution(71, 4, 5, 3), sm.circulant(70)
    inner = sm.block([[ring.freeze(torch.arange(70) < 3, 0.5), sm.triangular((70, 9), unit=True)]])
    p = sm.block_diag(conv.T, sm.symmetric(3), inner, conv + conv)
    for q in (p, pickle.loads(pickle.dumps(p.T))):
        for form in FORMS:
            check_form(q, "numba", "cpu", *form)
        assert list(chooser(q).plans) == ["parts"]
    monkeypatch.undo()
    assert p == sm.block_diag(conv.T, sm.symmetric(3), inner, conv + conv)


def test_a_huge_circulant_and_its_degrees(backend, device):
    n = 100_003
    p, theta, x = sm.circulant(n), leaf(n, device=device), leaf(2, n, device=device)
    check_step(
        lambda t, x: sm.Operator(p, t, backend=backend).laplacian().matvec(x)[:, 5],
        lambda t, x: t.sum() * x[:, 5] - x @ t.roll(5),
        theta,
        x,
    )


@pytest.mark.parametrize("within", [lambda p: p, lambda p: sm.kron(torch.eye(1), p)])
def test_small_degrees_are_not_left_to_the_fft(within):
    p = sm.toeplitz(1500, range(-1499, 1))
    theta = torch.logspace(0, -12, 1500)
    assert chooser(p).layout_for(1) == "fourier"
    close(sm.Operator(within(p), theta).normalize("row").degree(), torch.ones(1500), 1e-4)


@pytest.mark.parametrize("in_groups", [False, True])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_kept_spectra_serve_only_their_own_product(is_prepared, in_groups, monkeypatch):
    monkeypatch.setattr(Chooser, "layout_for", lambda *_: "fourier")
    monkeypatch.setattr(gathered, "GROUP_ELEMENTS", 1 if in_groups else 1 << 22)
    p = sm.toeplitz(150)

    def both_ways(W, x):
        y = W @ x + x * ((W.T if isinstance(W, sm.Operator) else W.mT) @ x) + W @ (W @ x)
        torch.autograd.grad(y.sum(), x, retain_graph=True)
        return y

    def ours(theta, x):
        W = sm.Operator(p, theta)
        return both_ways(W.prepared() if is_prepared else W, x)

    check_step(ours, lambda theta, x: both_ways(dense(p, theta), x), leaf(3, p.n_params), leaf(3, 150, 2))


def test_convolution_against_torch(device):
    p = sm.convolution((9, 8, 7), 3, 4, 3, stride=(1, 2, 1), padding=1)
    inputs = leaf(p.n_params, device=device), leaf(2, 3, 9, 8, 7, device=device)
    check_step(
        lambda t, x: sm.Operator(p, t).matvec(x.flatten(1)),
        lambda t, x: F.conv3d(x, t.view(4, 3, 3, 3, 3), None, (1, 2, 1), 1).flatten(1),
        *inputs,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("make", "layout", "is_masked"),
    [
        (lambda: sm.random((257, 251), density=0.7, seed=0), "panels", True),
        (lambda: sm.symmetric(203), "panels", False),
        (lambda: sm.banded(1100, 31, 2), "rows", False),
    ],
)
def test_values_are_copied_or_gathered(make, layout, is_masked, dtype, monkeypatch):
    monkeypatch.setattr(Chooser, "layout_for", lambda *_: layout)
    p = make()
    for form in (FORMS[3], FORMS[8]):
        check_form(p, "numba", "cpu", *form, dtype)
    plan = chooser(p).plans[layout]
    assert isinstance(getattr(getattr(plan, "by_row", plan).map, "_copy", None), MaskedCopy) == is_masked


@pytest.fixture
def counts(monkeypatch):
    """How often θ is laid out, and how often its gradient is gathered."""
    seen = {"values": 0, "gradient": 0}
    for name in seen:

        def counted(*args, name=name, real=getattr(CpuValueMap, name)):  # noqa: B008
            seen[name] += 1
            return real(*args)

        monkeypatch.setattr(CpuValueMap, name, counted)
    return seen


def test_a_step_fills_its_panels_once(counts):
    p = sm.random(300, density=0.8, seed=0)
    check_form(p, "numba", "cpu", (), (200, None), "matvec")
    assert counts == {"values": 1, "gradient": 1} and list(chooser(p).plans) == ["panels"]


def test_enough_tasks_for_many_threads():
    sizes, x = Sizes(1, 256, 1), torch.empty(0)
    blocks, chunks, _ = chooser(sm.grid((128, 128))).plan(sizes, x).split(sizes)
    assert blocks.count * chunks >= 64
    assert chooser(sm.random(3000, fan_in=4, seed=0)).plan(sizes, x).by_row.n_blocks >= 64


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_convolution_s_results_are_ordinary_tensors(dtype):
    """They take their memory from the library's own results."""
    p = sm.convolution((12, 12), 4, 6, 2, padding="same")
    theta, x = leaf(p.n_params, dtype=dtype), leaf(3, p.shape[1], dtype=dtype)
    y = sm.Operator(p, theta).matvec(x)
    assert list(chooser(p).plans) == ["convolution"] and y.is_contiguous() and y._base is None
    y.relu_().sum().backward()
    assert x.grad.is_contiguous() and x.grad.dtype == dtype
    close(x.grad.float(), (y > 0).float() @ dense(p, theta.float()), 0.02)


def recur(W, x, steps=3):
    for _ in range(steps):
        x = (W.T @ (W @ x).tanh()).sin()
    return x


@pytest.mark.parametrize("name", ["general", "grid frozen", "symmetric", "full circulant", "equal blocks"])
@pytest.mark.parametrize("batch", [(), (2, 1)])
def test_prepared_equals_plain(name, batch, backend, device):
    p = pattern_named(name)
    for features in (1, 40):
        check_step(
            lambda t, x: recur(sm.Operator(p, t / 9, backend=backend).prepared(), x),
            lambda t, x: recur(sm.Operator(p, t / 9, backend=backend), x),
            leaf(*batch, p.n_params, device=device),
            leaf(p.shape[1], features, device=device),
        )


@pytest.mark.parametrize("batch", [(), (2,)])
def test_prepared_on_one_value_a_node(batch):
    p = sm.Pattern(200, *sm.random(200, fan_in=6, seed=0).terms)
    check_step(
        lambda t, x: recur(sm.Operator(p, t).prepared(), x),
        lambda t, x: recur(sm.Operator(p, t), x),
        leaf(*batch, p.n_params),
        leaf(200, 1),
    )
    assert list(chooser(p).plans) == ["listed"]


def test_selections_of_a_prepared_operator_are_their_own_matrices():
    p, order = sm.triangular(50), torch.randperm(50)

    def both(theta, x):
        W = sm.Operator(p, theta).prepared()
        return W.select(order, None) @ (W @ x)

    check_step(both, lambda t, x: dense(p, t)[order] @ (dense(p, t) @ x), leaf(p.n_params), leaf(50))


def test_prepared_lays_out_and_gathers_once(counts):
    p = sm.symmetric(730)
    recur(sm.Operator(p, leaf(p.n_params)).prepared(), leaf(730, 32), 10).sum().backward()
    assert counts == {"values": 1, "gradient": 1}


@pytest.mark.parametrize("n", [400, 730])
def test_few_and_many_vectors_share_what_is_prepared(n, counts):
    """At the smaller size, the many go through torch's matmul and only the few through a plan."""
    p = sm.symmetric(n)
    theta, few, many = leaf(p.n_params), leaf(n, 32), leaf(n, 65)

    def both(W):
        return torch.cat([recur(W, x, 1) for x in (few, many, few)], 1)

    W = sm.Operator(p, theta / n).prepared()
    check_step(lambda _: both(W), lambda t: both(dense(p, t / n)), theta)
    assert counts["values"] == 1


@pytest.mark.parametrize("n", [6, 33])
def test_prepared_in_every_kind_of_backward_pass(n, monkeypatch):
    monkeypatch.setattr(prepared, "WAITING", 0)
    monkeypatch.setattr(prepared, "_WAITING_PER_PARAM", 1)
    p = sm.symmetric(n)
    theta, x = leaf(p.n_params), leaf(n)
    W, want = (
        sm.Operator(p, theta).prepared(),
        torch.autograd.grad(recur(sm.Operator(p, theta), x).sum(), theta),
    )
    with torch.no_grad():
        W @ x
    loss = recur(W, x).sum()
    with monkeypatch.context() as patch:
        patch.setattr(calls.PlannedCall, "outers", None)
        torch.autograd.grad(loss, x, retain_graph=True)
    for _ in range(2):
        close(torch.autograd.grad(loss, W.theta, retain_graph=True), want)
    for reentrant in (False, True):
        theta.grad = None
        checkpoint(lambda x: recur(W, x, 2), recur(W, x, 1), use_reentrant=reentrant).sum().backward()
        close(theta.grad, want[0])

    def f(theta, x):
        return recur(sm.Operator(p, theta / 3).prepared(), x, 1)

    assert torch.autograd.gradcheck(
        f, (theta, x), check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(f, (theta, x), fast_mode=True)
    check_step(torch.compile(f, fullgraph=True, backend="aot_eager"), f, theta, x)
    torch.optim.SGD([theta], 0.1).step()
    with pytest.raises(RuntimeError, match="stale"):
        W @ x


def test_prepared_under_autocast():
    p, theta, x = sm.symmetric(70), leaf(2485, dtype=torch.float32), torch.randn(70)
    with torch.autocast("cpu"):
        y = sm.Operator(p, theta).prepared() @ x
    close(torch.autograd.grad(y.sum(), theta), torch.autograd.grad((dense(p, theta) @ x).sum(), theta), 0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_large_late_input_does_not_move_a_causal_filter_s_earlier_outputs(dtype, backend, device):
    n = 3000
    W = sm.Operator(
        sm.toeplitz(n, range(1 - n, 1)), torch.rand(n, dtype=dtype, device=device), backend=backend
    )
    x = torch.randn(4, n, dtype=dtype, device=device)
    y = W.matvec(x)
    x[:, -1] = 1e7
    close(W.matvec(x)[:, :-1], y[:, :-1], 1e-6)


def test_the_fft_is_in_single_precision_only_where_that_is_allowed(monkeypatch):
    seen, real = [], torch.fft.rfftn
    monkeypatch.setattr(torch.fft, "rfftn", lambda x, *args: seen.append(x.dtype) or real(x, *args))
    W, x = sm.Operator(sm.circulant(2048), torch.rand(2048)), torch.rand(2048)
    W @ x
    torch.set_float32_matmul_precision("high")
    try:
        W @ x
        W.to(torch.float64) @ x.double()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == [torch.float64, torch.float32, torch.float64]


@pytest.mark.parametrize(("rows", "shape"), [([0, 1], (4, 0)), ([0, 1], (0, 4, 2)), ([], (4, 2))])
def test_prepared_products_without_elements_give_zero_gradients(rows, shape):
    p = sm.grid(4).select(rows, None)
    theta, x = leaf(p.n_params), leaf(*shape)
    grads = torch.autograd.grad((sm.Operator(p, theta).prepared() @ x).sum(), (theta, x))
    close(grads, (torch.zeros_like(theta), torch.zeros_like(x)))
