"""On a device, a step after the first touches no CPU tensor and reads no value back. Meta stands in for it."""

import contextlib

import pytest
import torch
import triton
from helpers import PATTERNS, chooser, choosers, pattern_named
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import structmat as sm
from structmat.kernels import calls
from structmat.kernels.plan import Sizes
from structmat.kernels.triton_backend import launch, tables

META = torch.device("meta")


def assert_on_device(what, *values):
    for tensor in tree_leaves(values):
        assert not isinstance(tensor, torch.Tensor) or tensor.is_meta, f"{what} got a CPU tensor"


class StaysOnDevice(TorchDispatchMode):
    """Reading a value back fails on meta by itself. This catches copies to it, and mixed arguments."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert_on_device(function, args, kwargs)
        return function(*args, **(kwargs or {}))


@pytest.fixture
def launches(monkeypatch):
    """Records each Triton launch in place of running it."""
    seen = []

    def record(kernel, *args, grid, **constants):
        assert_on_device(kernel, args)
        assert all(arg.is_contiguous() for arg in args if isinstance(arg, torch.Tensor)) and grid[0] > 0
        seen.append(constants)

    monkeypatch.setattr(triton.JITFunction, "run", record)
    return seen


def call_for(pattern, backend, dim, transpose=False):
    return calls.Call(pattern._structure, backend, dim, transpose, True)


@pytest.mark.parametrize("backend_name", ["triton", "scatter"])
@pytest.mark.parametrize("name", PATTERNS)
def test_only_the_first_call_copies(name, backend_name, launches, monkeypatch):
    pattern = pattern_named(name)
    for dtype, batch, features in [(torch.float32, 700, 1), (torch.bfloat16, 1, 32)]:
        theta = torch.empty(2, pattern.n_params, dtype=dtype, device=META)
        first = theta.new_empty(1, batch, pattern.shape[1], features)
        calls.run_product(theta[:1], first, call_for(pattern, backend_name, -2))
        with monkeypatch.context() as patch, StaysOnDevice():
            patch.setattr(torch, "from_numpy", lambda _: pytest.fail("a table was made after the first call"))
            for transpose in (False, True):
                call = call_for(pattern, backend_name, -2, transpose)
                x = theta.new_empty(2, batch, pattern.shape[not transpose], features)
                y = calls.run_product(theta, x, call)
                dtheta, dx = calls.run_backward(theta, y, x, call)
                assert (dtheta.shape, dx.shape, y.dtype, y.device) == (theta.shape, x.shape, dtype, META)


def test_fake_tensors_train_without_a_plan():
    pattern = sm.grid((4, 5))
    with FakeTensorMode():
        theta = torch.empty(pattern.n_params, requires_grad=True)
        y = sm.Operator(pattern, theta).laplacian("sym") @ torch.empty(20, 3)
        assert torch.autograd.grad(y.sum(), theta)[0].shape == theta.shape
    assert not choosers(pattern)


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        (lambda: sm.grid((512, 512)), "runs"),
        (lambda: sm.banded(5000, 20, 20), "runs"),
        (lambda: sm.toeplitz(6000), "runs"),
        (lambda: pattern_named("band mask"), "runs"),
        (lambda: sm.triangular(2048), "panels"),
        (lambda: sm.random(1024, density=0.5, seed=0), "panels"),
        (lambda: sm.random(2000, density=0.01, seed=0), "rows"),
        (lambda: sm.block_diag(*[sm.triangular(64)] * 100), "rows"),
    ],
)
def test_layouts(make, layout):
    assert chooser(make(), "triton", META).layout_for(256) == layout


def test_a_large_grid_has_no_index_for_each_term():
    pattern = sm.grid((2048, 2048))
    plan = chooser(pattern, "triton", META).plan(Sizes(1, 1, 1), torch.empty(0, device=META))
    assert sum(table.nbytes for table in plan.tables.tensors) < pattern.nnz / 4


@pytest.mark.parametrize("name", ["general", "grid"])
def test_offsets_widen_with_the_tensors(name, launches):
    pattern = pattern_named(name)
    theta = torch.empty(pattern.n_params, device=META)
    for elements, bits in [(2**20, 32), (2**31, 64)]:
        x = theta.new_empty(pattern.shape[1], elements // pattern.shape[1])
        calls.run_product(theta, x, call_for(pattern, "triton", -2))
        assert launches.pop()["INDEX"].primitive_bitwidth == bits


def test_too_many_programs_is_an_error(launches):
    pattern = sm.grid(3)
    theta = torch.empty(launch.MAX_PROGRAMS + 1, 2, device=META)
    with pytest.raises(ValueError, match="Split the batch"):
        calls.run_product(theta, theta.new_empty(len(theta), 3), call_for(pattern, "triton", -1))


def test_launches_go_to_the_plans_card(monkeypatch):
    current = [torch.device("cuda", 0)]

    @contextlib.contextmanager
    def select(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: type("Stream", (), {"cuda_stream": 0}))
    with tables.Tables(torch.device("cuda", 1)).in_use():
        assert current[-1].index == 1
    assert current[-1].index == 0

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="once before capturing"):
        chooser(sm.grid(3), "triton", "cuda:1").plan(Sizes(1, 1, 1), torch.empty(0))
