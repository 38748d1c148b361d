"""On a device, a step after the first touches no CPU tensor and reads no value back. Meta stands in for it."""

import contextlib
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import structmat as sm
from structmat.kernels import calls, extremes
from structmat.kernels.layouts.panels import search
from structmat.kernels.plan import Sizes
from structmat.kernels.triton_backend import launch, tables
from structmat.pattern.structure import Structure
from structmat.pattern.terms import Resident
from tests.helpers import PATTERNS, chooser, choosers, close, pattern_named
from tests.kernels.test_channels import NODES, only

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
        is_contiguous = all(arg.is_contiguous() for arg in args if isinstance(arg, torch.Tensor))
        assert (is_contiguous or "out_row" in kernel.arg_names) and grid[0] > 0  # or it is given the strides
        seen.append(dict(zip(kernel.arg_names, args, strict=False)) | constants)

    monkeypatch.setattr(triton.JITFunction, "run", record)
    return seen


def call_for(pattern, backend, dim, transpose=False):
    return calls.Call(pattern._structure, backend, dim, transpose, True)


@pytest.mark.parametrize("backend_name", ["triton", "scatter"])
@pytest.mark.parametrize("name", PATTERNS)
def test_only_the_first_call_copies(name, backend_name, launches, monkeypatch):
    check_copies(pattern_named(name), backend_name, monkeypatch)


@pytest.mark.parametrize("backend_name", ["triton", "scatter"])
@pytest.mark.parametrize("method", NODES)
def test_only_the_first_call_with_channels_copies(method, backend_name, launches, monkeypatch):
    only("tiles" if (method, backend_name) == ("blocks", "scatter") else method, monkeypatch)
    check_copies(sm.kron(NODES[method](), sm.dense((7, 6))), backend_name, monkeypatch)


def check_copies(pattern, backend_name, monkeypatch):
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
        (lambda: pattern_named("band mask"), "runs"),
        (lambda: sm.triangular(2048), "panels"),
        (lambda: sm.toeplitz(6000), "fourier"),
        (lambda: sm.block_diag(*[sm.triangular(64)] * 100), "blocks"),
        (lambda: sm.random(1024, density=0.5, seed=0), "panels"),
        (lambda: sm.random(2000, density=0.01, seed=0), "rows"),
    ],
)
def test_layouts(make, layout):
    assert chooser(make(), "triton", META).layout_for(256) == layout


def test_a_layers_layout_follows_width_dtype_and_tf32():
    one, five = (chooser(sm.random(2048, density=d, seed=0), "triton", META) for d in (0.01, 0.05))
    assert five.layout_for(2048, torch.float32) == five.layout_for(1, torch.bfloat16) == "rows"
    assert (one.layout_for(2048, torch.bfloat16), five.layout_for(2048, torch.bfloat16)) == ("rows", "panels")
    x = torch.empty(0, device=META)
    exact = five.plan(Sizes(1, 2048, 1), x)
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        assert five.layout_for(2048) == "panels" and five.plan(Sizes(1, 2048, 1), x) is not exact
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize(
    "options", [{}, {"unit": True}, {"unit": True, "upper": True}, {"diagonal": -1}], ids=str
)
def test_a_triangle_is_a_few_aligned_panels(options):
    panels = chooser(sm.triangular(8192, **options), "triton", META).found(search)
    assert 4 <= len(panels.blocks) <= 8 and not (panels.blocks % 8).any() and not (panels.offsets % 8).any()


def test_a_sparse_layers_panels_need_little_table():
    pattern = sm.random(1024, density=0.1, seed=0)
    plan = chooser(pattern, "triton", META).plan(
        Sizes(1, 4096, 1), torch.empty(0, dtype=torch.half, device=META)
    )
    assert pattern.nnz < sum(table.nbytes for table in plan.tables.tensors) < 8 * pattern.nnz


def test_dots_gather_from_what_the_cache_holds(launches):
    pattern = sm.random(16384, fan_in=40, seed=0)
    x = torch.empty(2048, 16384, device=META)
    calls.run_outer(x, x, call_for(pattern, "triton", -1), 0)
    (dots,) = launches
    assert dots["span"] * dots["LANES"] * x[0].nbytes == 16 << 20


def test_a_packed_batch_is_padded(launches):
    pattern = pattern_named("karate")
    for batch in (1, 3, 16, 100):
        x = torch.empty(batch, 34, device=META)
        calls.run_product(x.new_empty(pattern.n_params), x, call_for(pattern, "triton", -1))
    assert [launch["features"] for launch in launches] == [1, 4, 16, 112]


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiling_plans_before_the_first_run(dynamic):
    """`reduce-overhead` would put the tables in its graph's pool."""
    pattern, other, planned = sm.grid((4, 5)), sm.random(20, fan_in=2, seed=0), []

    def compiler(graph, inputs):
        planned.append([len(c.chosen) for p in (pattern, other) for c in choosers(p)])
        return graph

    def f(theta, x):
        return other.dot(sm.Operator(pattern, theta, backend="scatter") @ x, x, backend="scatter")

    torch.compiler.reset()
    inputs = torch.randn(pattern.n_params), torch.randn(20, 3)
    close(torch.compile(f, backend=compiler, fullgraph=True, dynamic=dynamic)(*inputs), f(*inputs))
    assert planned == [[1, 1]] == [[len(c.chosen) for p in (pattern, other) for c in choosers(p)]]


@pytest.mark.parametrize("on_default_stream", [True, False])
def test_tables_stay_out_of_a_graphs_pool(on_default_stream, monkeypatch):
    """The pool takes the allocations of the thread that warms up, on a stream of its own, and of no other."""
    stream, entered = SimpleNamespace(cuda_stream=0 if on_default_stream else 7), []
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "stream", lambda s: contextlib.nullcontext(entered.append(s)))
    monkeypatch.setattr(tables, "to_tensor", lambda array, device: threading.current_thread())
    kept = tables.Tables(torch.device("cuda", 0))
    for thread in (kept.indices(np.arange(3)), kept.made(threading.current_thread)):
        assert (thread is threading.current_thread()) == on_default_stream
    assert entered == ([] if on_default_stream else [stream, stream])

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="once before capturing"):
        kept.made(lambda: pytest.fail("a table was made in a capture"))


@pytest.mark.parametrize("backend_name", ["triton", "scatter"])
@pytest.mark.parametrize("leaves", [5, 5000])
def test_a_graph_on_the_device_is_planned_without_reading_back(leaves, backend_name, launches):
    """Only building it and adding a diagonal, which may meet loops, wait for the device."""
    spokes = torch.arange(leaves) + 1
    terms = Resident.of(torch.cat([spokes, 0 * spokes]), torch.cat([0 * spokes, spokes]))[0].to(META)
    graph = sm.Pattern._of(Structure((leaves + 1, leaves + 1), 2 * leaves, terms, True))
    theta, x = (torch.empty(size, device=META, requires_grad=True) for size in (2 * leaves, (leaves + 1, 8)))
    W = sm.Operator(graph, theta * x[graph.endpoints(META)[0], 0], backend=backend_name).normalize("sym")
    structure, data = graph._structure, (theta.detach(), x.detach())
    y = W.reduce(W.add_diagonal(x[0, 0]) @ x, "mean")
    # On meta tensors an operator makes no plans, so the calls below make them.
    for s, values in [
        (structure, data[0]),
        (W.add_diagonal(1.0).pattern._structure, x.new_empty(2 * leaves + 1)),
    ]:
        call = calls.Call(s, backend_name, -2, False, True)
        dtheta, dx = calls.run_backward(values, calls.run_product(values, data[1], call), data[1], call)
        assert (dtheta.shape, dx.shape) == (values.shape, y.shape)
    assert (
        extremes._run(structure, backend_name, data[0][None], data[1][None, None], 1)[0].shape[2:] == y.shape
    )
    assert bool(launches) == (backend_name == "triton")


@pytest.mark.parametrize("normalization", [None, "sym"])
def test_a_laplacian_and_distances_leave_the_edges_on_the_device(normalization, monkeypatch):
    edges = torch.tensor([[0, 1, 2, 2, 3], [1, 2, 0, 2, 0]])

    def step(graph):
        x = torch.arange(15.0).sin().view(5, 3).requires_grad_()
        W = sm.Operator(graph, graph.squared_distance(x, backend="scatter") + 1, backend="scatter")
        y = W.laplacian(normalization) @ x
        return y, *torch.autograd.grad(y.square().sum(), x)

    expected = step(sm.graph(edges, n_nodes=5))
    monkeypatch.setattr(Resident, "explicit", lambda _: pytest.fail("the edges went to the host"))
    found = step(sm.Pattern._of(Structure((5, 5), 5, Resident.of(edges[1], edges[0])[0], True)))
    torch.testing.assert_close(found, expected)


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
