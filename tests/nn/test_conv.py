"""`sm.nn.Conv` against PyG, torch's convolutions and an einsum, and under every transform."""

import copy
import gc
import io
import itertools
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import structmat as sm
from structmat.pattern.terms.kronecker import Kronecker
from tests.helpers import check_step, close, dense, leaf
from tests.kernels.test_channels import on_sets, typed_edges

F64 = torch.float64


def einsum(pattern, weight, bias, x):
    y = torch.einsum("oirc,...ci->...ro", dense(pattern, weight), x)
    return y if bias is None else y + bias


@pytest.fixture
def conv(backend, device, monkeypatch):
    monkeypatch.setattr(Kronecker, "explicit", lambda _: pytest.fail("terms × channels were listed"))
    return sm.nn.Conv(typed_edges((40, 33), 300, 4), 6, 7, backend=backend, device=device, dtype=F64)


def check_layer(f, conv, pattern=None, batch=(2,)):
    pattern = pattern or conv.pattern
    x = leaf(*batch, pattern.shape[1], conv.in_channels, device=conv.weight.device)
    check_step(lambda w, b, x: f(x), lambda *inputs: einsum(pattern, *inputs), conv.weight, conv.bias, x)


def test_against_an_einsum(conv):
    for batch in [(), (2, 3), (0,)]:
        check_layer(conv, conv, batch=batch)
    check_layer(
        lambda x: conv.operator().matvec(x.mT.flatten(-2)).unflatten(-1, (7, -1)).mT + conv.bias, conv
    )
    assert conv.operator().shape == (7 * 40, 6 * 33) and torch.equal(
        conv.operator().theta, conv.weight.flatten()
    )


def test_against_rgcn(backend, device):
    from torch_geometric.nn import RGCNConv

    theirs = RGCNConv(6, 7, 3).to(device, F64)
    (source, target), kind = (
        torch.randint(30, (2, 200), device=device),
        torch.randint(3, (200,), device=device),
    )
    counts, nodes = torch.bincount(3 * target + kind)[3 * target + kind], torch.arange(30, device=device)
    edges = sm.Pattern(30, target, source, kind, 1 / counts.double(), n_params=3)
    conv = sm.nn.Conv(edges + sm.Pattern(30, nodes, nodes, 0 * nodes), 6, 7, backend=backend, device=device)

    def ours(x, weight, root, bias):
        return functional_call(
            conv, {"weight": torch.cat([weight, root[None]]).permute(2, 1, 0), "bias": bias}, x
        )

    inputs = leaf(30, 6, device=device), theirs.weight, theirs.root, theirs.bias
    check_step(ours, lambda x, *_: theirs(x, torch.stack([source, target]), kind), *inputs)


def test_against_conv3d_on_a_masked_volume(backend, device):
    mask, offsets = torch.rand(5, 6, 7) < 0.4, list(itertools.product((-1, 0, 1), repeat=3))
    grid = sm.grid(mask.shape, offsets=offsets, symmetric=False, mask=mask, share=True)
    conv = sm.nn.Conv(grid, 6, 7, backend=backend, device=device, dtype=F64)

    def theirs(weight, bias, x):
        return grid.flatten(F.conv3d(grid.unflatten(x.mT), weight.view(7, 6, 3, 3, 3), bias, padding=1)).mT

    check_step(
        lambda w, b, x: conv(x), theirs, conv.weight, conv.bias, leaf(2, grid.shape[1], 6, device=device)
    )


@pytest.mark.parametrize(
    ("make", "n_in", "n_out"),
    [
        (lambda: on_sets(5), 2, 3),
        (lambda: sm.dense((20, 30)), 6, 7),
        (lambda: sm.convolution(12, 2, 3, 3), 6, 7),
        (lambda: sm.Pattern((3, 4), [], [], n_params=2), 2, 3),
        (lambda: sm.Pattern(3, [], []), 2, 3),
        (lambda: on_sets(3), 0, 2),
    ],
)
def test_other_patterns(make, n_in, n_out, backend, device):
    conv = sm.nn.Conv(make(), n_in, n_out, backend=backend, device=device, dtype=F64)
    check_layer(conv, conv)


def test_a_pattern_for_one_call_is_not_kept(conv):
    other = typed_edges((25, 50), 200, 4)
    gc.disable()
    try:
        check_layer(lambda x: conv(x, other), conv, other)
        gone, other = weakref.ref(other._structure), None
        assert gone() is None
    finally:
        gc.enable()


def test_transforms(conv):
    func, x = torch.func, leaf(3, 33, 6, device=conv.weight.device)
    weights = torch.stack([conv.weight.detach() * k for k in (1, -2, 3)])

    def results(f):
        def loss(w, x):
            return f(w, x).sin().sum()

        return (
            func.vmap(f)(weights, x),
            func.vmap(func.grad(loss), (None, 0))(weights[0], x),
            func.jvp(f, (weights[0], x), (weights[1], x.cos()))[1],
            *func.jvp(func.grad(loss, (0, 1)), (weights[0], x), (weights[1], x.cos()))[1],
            func.grad(lambda x: func.grad(loss)(weights[0], x).square().sum())(x),
        )

    ours = results(lambda w, x: functional_call(conv, {"weight": w}, x))
    close(ours, results(lambda w, x: einsum(conv.pattern, w, conv.bias, x)))
    check_layer(lambda x: checkpoint(conv, x, use_reentrant=False), conv)


def test_compile(conv):
    torch.compiler.reset()
    compiled = torch.compile(conv, backend="aot_eager", fullgraph=True)
    check_layer(compiled, conv)
    for n in (25, 26):
        other = typed_edges((n, 2 * n), 200, 4)
        check_layer(lambda x, other=other: compiled(x, other), conv, other)
    other = typed_edges((27, 60), 210, 4)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_layer(lambda x: compiled(x, other), conv, other)


def test_export(conv):
    x = leaf(3, 33, 6, device=conv.weight.device)
    program = torch.export.export(conv, (x.detach(),), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert "structmat" not in program.graph_module.code
    assert sum(t.numel() for t in program.constants.values()) < 8 * 300
    x = torch.cat([x, -x])
    close(program.module()(x), einsum(conv.pattern, conv.weight, conv.bias, x))


def test_autocast_and_other_dtypes(conv, device):
    x = leaf(33, 6, device=device)
    want, single = einsum(conv.pattern, conv.weight, conv.bias, x), copy.deepcopy(conv).float()
    with torch.autocast(device.type, torch.bfloat16):
        y = single(x.float())
        assert y.dtype == F.linear(x.float(), single.weight[..., 0]).dtype
    close(y.double(), want, 2e-2)
    gradients = [
        torch.autograd.grad(out.sum(), c.weight)[0].double() for out, c in ((y, single), (want, conv))
    ]
    close(*gradients, 2e-2)
    layer = sm.nn.Conv(conv.pattern, 6, 7, backend=conv.backend, device=device, dtype=torch.complex128)
    z = leaf(33, 6, device=device, dtype=torch.complex128)
    check_step(lambda w, b, x: layer(x), lambda *a: einsum(conv.pattern, *a), layer.weight, layer.bias, z)


def test_checkpoints():
    conv, x = sm.nn.Conv(typed_edges((40, 33), 300, 4), 6, 7, store_pattern=True), torch.randn(33, 6)
    torch.save(conv.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    same, other = sm.nn.Conv(conv.pattern, 6, 7), sm.nn.Conv(typed_edges((40, 33), 200, 4), 6, 7)
    same.load_state_dict(state)
    with pytest.raises((ValueError, RuntimeError), match="pattern"):
        other.load_state_dict(state)
    sm.nn.load(other, state)
    for layer in (same, other, copy.deepcopy(conv), pickle.loads(pickle.dumps(conv))):
        assert torch.equal(layer(x), conv(x))
    late = sm.nn.Conv(conv.pattern, 6, 7, device="meta").to_empty(device="cpu")
    late.reset_parameters()
    assert 0 < late(x).std() < 10


def test_initialisation_is_that_of_torchs_convolutions():
    grid = sm.grid((8, 8), connectivity=2, symmetric=False, self_loops=True, share=True, periodic=True)
    ours, theirs = sm.nn.Conv(grid, 20, 500), torch.nn.Conv2d(20, 500, 3)
    for name in ("weight", "bias"):
        a, b = (getattr(layer, name).detach().numpy() for layer in (ours, theirs))
        assert abs(a).max() == pytest.approx(abs(b).max(), rel=0.02) and a.std() == pytest.approx(
            b.std(), rel=0.1
        )
    sets = sm.nn.Conv(on_sets(100), 20, 50, bias=False)  # 100 terms per row, though only 2 matrices
    assert sets.weight.abs().max().item() == pytest.approx(2000**-0.5, rel=0.02)


def test_errors():
    conv = sm.nn.Conv(on_sets(5), 2, 3)
    for shape in [(2, 5), (10,), (4, 2), (5, 2, 1)]:
        with pytest.raises(ValueError, match=r"\(\.\.\., 5, 2\).*channels on the last axis"):
            conv(torch.ones(shape))
    with pytest.raises(ValueError, match="2 parameters, but has 1"):
        conv(torch.ones(1, 2), sm.dense(1))
    with pytest.raises(ValueError, match="constant"):
        sm.nn.Conv(sm.triangular(3, unit=True), 2, 3)
    with pytest.raises(ValueError, match="constant"):
        conv(torch.ones(3, 2), sm.Pattern(3, [0], [0], [-1], n_params=2))
    with pytest.raises(ValueError, match="permute"):
        functional_call(conv, {"weight": torch.ones(2, 2, 3)}, torch.ones(5, 2))
    with pytest.raises(AttributeError, match="pattern=other"):
        conv.pattern = on_sets(6)


def test_layers_draws_the_pattern():
    import matplotlib.pyplot as plt

    conv = sm.nn.Conv(on_sets(5), 2, 3)
    ax, alone = sm.plot.layers(torch.nn.Sequential(conv)).axes[0], sm.plot.spy(conv.pattern)
    assert "5 × 5" in ax.get_title() and "2 → 3 channels" in ax.get_title()
    assert (ax.images[0].get_array() == alone.images[0].get_array()).all()
    plt.close("all")
