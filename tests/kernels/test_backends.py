"""How a backend is chosen, and what happens when one is missing."""

import importlib
import sys
import warnings

import pytest
import torch

import structmat as sm
from structmat.kernels import backends, resolve, scatter
from tests.helpers import close, dense, leaf, path, pattern_named, run_python
from tests.kernels.test_contract import FORMS, check_form


@pytest.fixture(autouse=True)
def undecided(monkeypatch):
    monkeypatch.setattr(backends, "_resolved", {})


def uninstall(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    for module in list(sys.modules):
        if module.startswith(f"structmat.kernels.{name}_backend"):
            monkeypatch.delitem(sys.modules, module)


def assert_falls_back_once(reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [resolve("auto", "cuda") for _ in range(3)] == ["scatter"] * 3
    assert (
        len(caught) == 1 and "slower scatter" in str(caught[0].message) and reason in str(caught[0].message)
    )


@pytest.fixture
def triton_backend():
    pytest.importorskip("triton")
    return importlib.import_module("structmat.kernels.triton_backend")


def test_auto_takes_the_fastest(triton_backend, monkeypatch):
    monkeypatch.setattr(triton_backend, "run_probe", lambda device_type: None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        chosen = [resolve("auto", kind) for kind in ("cpu", "cuda", "mps", "meta")]
    assert chosen == ["numba", "triton", "scatter", "scatter"]


def test_without_triton(monkeypatch):
    uninstall(monkeypatch, "triton")
    assert_falls_back_once("pip install triton")
    with pytest.raises(ImportError, match="pip install triton"):
        resolve("triton", "cuda")


def test_when_triton_cannot_compile(triton_backend, monkeypatch):
    def fail(device_type):
        raise FileNotFoundError("no gcc")

    monkeypatch.setattr(triton_backend, "run_probe", fail)
    assert_falls_back_once("no gcc")
    with pytest.raises(RuntimeError, match=r"no gcc.*C compiler"):
        resolve("triton", "cuda")


def test_a_kernel_that_compiles_but_does_not_load(triton_backend, monkeypatch):
    """As with a driver that is too old for Triton's ptxas."""

    def run(kernel, *args, warmup, **kwargs):
        if not warmup:
            raise RuntimeError("device kernel image is invalid")

    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *args, device=None, **kwargs: empty(*args, **kwargs))
    monkeypatch.setattr(type(triton_backend.launch._probe), "run", run)
    assert_falls_back_once("kernel image is invalid")


def test_without_torch_scatter(monkeypatch):
    uninstall(monkeypatch, "torch_scatter")
    with pytest.raises(ImportError, match="pip install --no-build-isolation torch-scatter"):
        sm.Operator(path(), torch.ones(2), backend="torch_scatter")


def test_a_backend_refuses_other_devices():
    with pytest.raises(ValueError, match="CPU tensors, but theta is on cuda"):
        resolve("numba", "cuda")
    pytest.importorskip("triton")
    with pytest.raises(ValueError, match=r"CUDA tensors, but theta is on cpu.*TRITON_INTERPRET"):
        sm.Operator(path(), torch.ones(2), backend="triton")


def test_gpu_backends_load_on_first_use():
    code = """
        import sys, torch, structmat as sm
        sm.Operator(sm.grid(3), torch.ones(2), backend="scatter") @ torch.ones(3)
        print([name for name in ("triton", "torch_scatter") if name in sys.modules])
    """
    assert run_python(code).strip() == "[]"


def test_chunks_may_end_inside_a_row(backend, device, monkeypatch):
    monkeypatch.setitem(scatter.CHUNK_ELEMENTS, device.type, 21)
    check_form(pattern_named.__wrapped__("general"), backend, device, *FORMS[1])


def test_deterministic_mode(backend, device):
    pattern = pattern_named("star")
    theta, x = leaf(1, device=device), leaf(701, 3, device=device)
    torch.use_deterministic_algorithms(True)
    try:
        ys = [sm.Operator(pattern, theta, backend=backend) @ x for _ in range(2)]
        grads = [torch.autograd.grad(y.square().sum(), (theta, x)) for y in ys]
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(*ys) and all(map(torch.equal, *grads))
    close(ys[0], dense(pattern, theta) @ x)
