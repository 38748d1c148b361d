"""How many kernels a training step launches on a device, and that it never involves the host.

Meta tensors stand in for the device. They hold no values, so a step that reads one back, or whose sizes depend
on one, raises. A launch is a Triton kernel, or a torch operation that is neither a view nor an allocation.
"""

import functools

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import structmat as sm
from benchmarks import workloads
from structmat._util import modes
from structmat.kernels import backends


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self.on_host = [], []

    def see(self, name, arguments, is_launch=True):
        if any(isinstance(t, torch.Tensor) and t.device.type != "meta" for t in tree_leaves(arguments)):
            self.on_host.append(name)
        self.launches += [name] * is_launch

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        assert function.namespace != "structmat", "the plan's own launches would go uncounted"
        computes = not (function.is_view or "empty" in name or name in ("_unsafe_view", "promote_types"))
        self.see(name, (args, kwargs, result), computes)
        return result


@pytest.fixture
def counted(monkeypatch):
    """Takes a step twice, and counts the second. Meta tensors go the way of CUDA tensors in eager code."""
    counters = [Counter()]
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda kernel, *a, **_: counters[-1].see(kernel.__name__, a)
    )
    monkeypatch.setitem(backends._resolved, ("auto", "meta"), "triton")
    # Its code is replaced, since many modules hold the function under its own name.
    for function in (modes.are_plain, modes.runs_plainly):
        monkeypatch.setattr(function, "__code__", (lambda *tensors: True).__code__)

    def count(f, shapes, dtype):
        leaves = [torch.empty(shape, dtype=dtype, device="meta", requires_grad=True) for shape in shapes]
        for _ in range(2):
            counters.append(Counter())
            with counters[-1]:
                y = f(*leaves)
                torch.autograd.grad(y, leaves, torch.empty_like(y))
        return counters[-1]

    return count


def check(counter, most):
    assert not counter.on_host
    assert 0 < len(counter.launches) <= most, counter.launches


#: The most launches in float32 and in bfloat16.
WORKLOADS = {
    "grid": (3, 3),
    "grid-single": (3, 3),
    "grid-per-sample": (3, 3),
    "graph": (7, 7),
    "layer-1": (9, 10),
    "layer-10": (10, 7),
    "triangular": (26, 42),
    "cora": (5, 5),
}


@pytest.mark.parametrize("name", workloads.GPU)
def test_workloads(name, counted):
    work = workloads.CPU[name]()
    for dtype, most in zip((torch.float32, torch.bfloat16), WORKLOADS[name], strict=True):
        check(counted(work.ours, [t.shape for t in work.tensors("meta", dtype)[:2]], dtype), most)


@functools.cache
def graph():
    return sm.graph(
        torch.randint(3000, (2, 30_000), generator=torch.Generator().manual_seed(0)).unique(dim=1)
    )


def grid():
    return sm.grid((64, 96))


def product(W, x):
    return W @ x


def attention(kind):
    return lambda W, x: sm.Operator(W.pattern, W.theta * W.pattern.dot(x, x)).normalize(kind) @ x


def recurrent(W, x):
    W = W.prepared()
    for _ in range(10):
        x = W @ x
    return x


#: A pattern, θ's batch axes, a step on its operator and 64 features, and the most launches.
OPERATIONS = {
    "dot": (graph, (), lambda W, x: W.pattern.dot(x, x) * W.theta, 10),
    "graph attention": (graph, (4,), attention("edge_softmax"), 40),
    "window attention": (lambda: sm.banded(1024, 64, 0), (4,), attention("softmax"), 42),
    "max": (graph, (), lambda W, x: W.reduce(x, "max"), 6),
    "min on a grid": (grid, (), lambda W, x: W.reduce(x, "min"), 10),
    "mean": (graph, (), lambda W, x: W.reduce(x, "mean"), 6),
    "GCN": (graph, (), lambda W, x: W.add_diagonal(1.0).normalize("sym") @ x, 45),
    "normalised in order": (graph, (), lambda W, x: W.normalize("row") @ x, 40),
    "rescale": (graph, (), lambda W, x: W.rescale(x[:, 0], x[:, 1]) @ x, 18),
    "product of operators": (grid, (), lambda W, x: (W @ W) @ x, 12),
    "sum of operators": (graph, (), lambda W, x: sum([W, W.T]) @ x, 6),
    "diffusion": (grid, (), lambda W, x: (W.laplacian() / -8).add_diagonal(1.0) @ x, 20),
    "fields": (grid, (), lambda W, x: W.laplacian().to_fields()[1] * x.sum(), 20),
    "prepared": (lambda: sm.symmetric(1024), (), recurrent, 30),
    "circulant": (lambda: sm.circulant(8192), (), product, 22),
    "toeplitz": (lambda: sm.toeplitz(6000), (), product, 28),
    "convolution": (lambda: sm.convolution((32, 32), 16, 16, 3, padding=1), (), product, 6),
    "equal blocks": (lambda: sm.block_diag(*[sm.from_mask(torch.ones(64, 64))] * 32), (), product, 6),
    "kronecker": (lambda: sm.kron(torch.eye(32), sm.from_mask(torch.ones(64, 64))), (), product, 10),
    "batch of triangles": (lambda: sm.triangular(2048), (64,), product, 54),
    "triangular logdet": (lambda: sm.triangular(64), (), lambda W, x: sm.linalg.logdet(W) * x, 24),
    "solve on a grid": (grid, (8,), lambda W, x: sm.linalg.solve(W.laplacian().add_diagonal(1.0), x), 800),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations(name, counted):
    make, batch, step, most = OPERATIONS[name]
    pattern = make()
    shapes = [(*batch, pattern.n_params), (*batch, pattern.shape[1], 64)]
    check(counted(lambda theta, x: step(sm.Operator(pattern, theta), x), shapes, torch.float32), most)
