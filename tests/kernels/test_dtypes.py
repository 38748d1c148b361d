"""Half precision, autocast and complex numbers."""

import pytest
import torch

import structmat as sm
from tests.helpers import LAYOUTS, check_step, close, dense, leaf, path


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_half_precision(layout, dtype, backend, device):
    p = LAYOUTS[layout]()
    theta, x = leaf(p.n_params, device=device, dtype=dtype), leaf(6, p.shape[1], device=device, dtype=dtype)
    check_step(
        lambda t, x: sm.Operator(p, t, backend=backend).matvec(x),
        lambda t, x: (x.double() @ dense(p, t.double()).T).to(dtype),
        theta,
        x,
        tolerance=2 * torch.finfo(dtype).eps,
    )


def test_half_sums_in_float32(backend, device):
    ones = torch.ones(4096, dtype=torch.bfloat16, device=device)
    W = sm.Operator(sm.from_mask(torch.ones(1, 4096)), ones, backend=backend)
    assert (W @ ones).item() == W.degree().item() == 4096


@pytest.mark.parametrize("layout", LAYOUTS)
def test_autocast_is_linears(layout, backend, device):
    p = LAYOUTS[layout]()
    layer = sm.nn.Linear(p, backend=backend, device=device)
    x = leaf(40, p.shape[1], device=device, dtype=torch.float32)
    cast = torch.autocast(device.type, torch.bfloat16)
    theirs = cast(lambda t, x: torch.nn.functional.linear(x, dense(p, t), layer.bias))
    check_step(cast(lambda t, x: layer(x)), theirs, layer.theta, x, tolerance=0.05)
    with cast:
        assert layer(x.bfloat16()).dtype == torch.bfloat16
        layer(x).sum().backward()
        assert layer.theta.grad.dtype == torch.float32
        assert layer.double()(x.double()).dtype == torch.float64


def test_autocast_keeps_derived_values_in_thetas_dtype(backend, device):
    W = sm.Operator(path(), torch.tensor([2.0, 3.0], device=device), backend=backend)
    with torch.autocast(device.type, torch.bfloat16):
        V = W.normalize("softmax").laplacian("sym")
        assert V.dtype == torch.float32
        assert (V @ torch.ones(3, device=device)).dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_complex(layout, dtype, backend, device):
    p = LAYOUTS[layout]()
    theta, x = (
        leaf(2, p.n_params, device=device, dtype=dtype),
        leaf(p.shape[1], 3, device=device, dtype=dtype),
    )
    check_step(lambda t, x: sm.Operator(p, t, backend=backend) @ x, lambda t, x: dense(p, t) @ x, theta, x)
    check_step(
        lambda t, x: x.mH @ sm.Operator(p, t.conj(), backend=backend).T,
        lambda t, x: x.mH @ dense(p, t.conj()).mT,
        theta,
        x,
    )
    layer = sm.nn.Linear(p, backend=backend, device=device, dtype=dtype)
    assert layer.theta.imag.any()
    close(layer(x.T), x.T @ dense(p, layer.theta).T + layer.bias)
