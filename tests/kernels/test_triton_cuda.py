"""What only a GPU can show. These tests are skipped without `--device cuda`."""

import pytest
import torch

import structmat as sm
from tests.helpers import LAYOUTS, close
from tests.kernels.triton_helpers import in_layout

pytestmark = pytest.mark.cuda


def star(leaves):
    spokes = torch.stack([torch.zeros(leaves, dtype=torch.int64), torch.arange(1, leaves + 1)])
    return sm.graph(spokes, symmetric=True).tie([0] * leaves)


LARGE = {
    "grid": lambda: sm.grid((300, 517), connectivity=2),
    "shared grid": lambda: sm.grid((1000, 1000), share=True),
    "star": lambda: star(1_000_000),
    "sparse": lambda: sm.random((9000, 7000), density=0.004, seed=0),
    "layer": lambda: sm.random((1500, 1100), density=0.1, seed=0),
    "triangle": lambda: sm.triangular(1500, unit=True),
}


def inputs(pattern, device, batch=24):
    shapes = [(pattern.n_params,), (batch, pattern.shape[1]), (batch, pattern.shape[0])]
    return [torch.randn(shape, device=device) for shape in shapes]


def step(pattern, theta, x, g, backend="triton"):
    theta, x = theta.detach().requires_grad_(), x.detach().requires_grad_()
    y = sm.Operator(pattern, theta, backend=backend).matvec(x)
    return (y.detach(), *torch.autograd.grad(y, (theta, x), g))


def check(results, pattern, *tensors):
    want = step(pattern, *(t.double() for t in tensors), backend="scatter")
    close(tuple(results), tuple(t.float() for t in want), 2e-4)


def test_auto_is_triton(device):
    assert sm.Operator(sm.grid(3), torch.ones(2, device=device)).backend == "triton"


@pytest.mark.parametrize("name", LARGE)
def test_same_bits_on_every_run(name, device):
    pattern = LARGE[name]()
    tensors = inputs(pattern, device)
    first = step(pattern, *tensors)
    check(first, pattern, *tensors)
    for _ in range(5):
        assert all(map(torch.equal, step(pattern, *tensors), first))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_synchronisation_after_the_first_call(layout, device):
    pattern = in_layout(LAYOUTS[layout](), layout, device)
    tensors = inputs(pattern, device)
    sm.Operator(pattern, tensors[0], backend="triton").matvec(tensors[1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(pattern, *tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    check(results, pattern, *tensors)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_in_a_cuda_graph(layout, device):
    pattern = in_layout(LAYOUTS[layout](), layout, device)
    tensors = inputs(pattern, device)
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step(pattern, *tensors)
        with torch.cuda.graph(graph, stream=stream):
            results = step(pattern, *tensors)
        for tensor in tensors:
            tensor.normal_()
        graph.replay()
    check(results, pattern, *tensors)


def test_reduce_overhead_with_no_eager_step_first(device):
    """The later patterns and widths reach a graph that is compiled already."""
    torch.compiler.reset()
    compiled = torch.compile(
        lambda p, t, x: sm.Operator(p, t).matvec(x), mode="reduce-overhead", dynamic=True
    )
    patterns = [sm.random((300 + k, 200), density=0.02, seed=k) for k in range(2)]
    for pattern, batch in [(patterns[0], 24), (patterns[1], 24), (patterns[1], 300)]:
        for _ in range(3):  # warm up, record, replay
            torch.compiler.cudagraph_mark_step_begin()
            theta, x, g = inputs(pattern, device, batch)
            y = compiled(pattern, theta.requires_grad_(), x.requires_grad_())
            results = [t.detach().clone() for t in (y, *torch.autograd.grad(y, (theta, x), g))]
            check(results, pattern, theta, x, g)


@pytest.mark.parametrize("kind", ["sum", "max"])
def test_reduce_overhead_with_edges_on_the_card(kind, device):
    """Such a graph's tables are made inside the graph's first runs, and must still serve eager code afterwards."""

    def layer(graph, theta, x, backend="triton"):
        return sm.Operator(graph, theta, backend=backend).add_diagonal(1.0).normalize("sym").reduce(x, kind)

    def results(f, graph, theta, x, *args):
        y = f(graph, theta, x, *args)
        return tuple(t.detach().clone() for t in (y, *torch.autograd.grad(y, (theta, x), y.detach())))

    torch.compiler.reset()
    compiled = torch.compile(layer, mode="reduce-overhead", dynamic=True)
    for n in (300, 301):
        edges = torch.randint(n, (2, 2000)).unique(dim=1)
        on_card, on_host = (sm.graph(index, n_nodes=n) for index in (edges.to(device), edges))
        for f in (compiled, compiled, compiled, layer):  # warm up, record, replay
            torch.compiler.cudagraph_mark_step_begin()
            theta = (torch.rand(edges.shape[1], device=device) + 0.5).requires_grad_()
            x = torch.randn(n, 16, device=device, requires_grad=True)
            close(results(f, on_card, theta, x), results(layer, on_host, theta, x, "scatter"), 2e-4)


def test_edges_on_the_card_are_not_planned_in_a_cuda_graph(device):
    """A table that was captured and never computed would spoil every later call."""
    graph = sm.graph(torch.tensor([[0, 1], [1, 2]], device=device))
    W, x = sm.Operator(graph, torch.ones(2, device=device)), torch.ones(3, device=device)
    W @ x
    for call, want in [(lambda: W.T @ x, [1, 1, 0]), (lambda: W.add_diagonal(x) @ x, [1, 2, 2])]:
        with torch.cuda.device(device), torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.mul_(1)  # an empty capture warns
            with pytest.raises(RuntimeError, match="once before capturing"):
                call()
        assert call().tolist() == want


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["sparse", "triangle", "layer"])
def test_half_precision_at_full_size(name, dtype, device):
    pattern = LARGE[name]()
    tensors = [t.to(dtype) for t in inputs(pattern, device, 512)]
    want = step(pattern, *(t.double() for t in tensors), backend="scatter")
    close(step(pattern, *tensors), tuple(t.to(dtype) for t in want), 2 * torch.finfo(dtype).eps)


def test_extremes_of_a_graph_with_hubs(device):
    edges = torch.stack([torch.randint(5000, (200_000,)), (5000 * torch.rand(200_000) ** 4).long()]).unique(
        dim=1
    )
    pattern = sm.graph(edges, n_nodes=5000)
    theta, x = torch.randn(pattern.n_params, device=device), torch.randn(5000, 40, device=device)
    inputs, results = (theta.requires_grad_(), x.requires_grad_()), []
    for backend in ("triton", "triton", "scatter"):
        y = sm.Operator(pattern, theta, backend=backend).reduce(x, "max")
        results.append((y, *torch.autograd.grad(y, inputs, y.detach())))
    assert all(map(torch.equal, *results[:2]))
    close(results[0], results[2], 2e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_current_stream(layout, device):
    """The inputs are filled late on a side stream, so a kernel on any other would read zeros."""
    pattern, stream = in_layout(LAYOUTS[layout](), layout, device), torch.cuda.Stream(device)
    tensors = inputs(pattern, device)
    late = [torch.zeros_like(t) for t in tensors]
    step(pattern, *tensors)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        results = step(pattern, *map(torch.Tensor.copy_, late, tensors))
    stream.synchronize()
    check(results, pattern, *tensors)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_card_whichever_is_current(layout, device):
    pattern = LAYOUTS[layout]()
    for index in range(torch.cuda.device_count()):
        card = torch.device(device.type, index)
        tensors = inputs(in_layout(pattern, layout, card), card)
        check(step(pattern, *tensors), pattern, *tensors)


@pytest.mark.parametrize(
    "make", [lambda: sm.grid(3), lambda: sm.Pattern(3, [0, 1, 1, 2], [1, 0, 2, 1], [0, 0, 1, 1])]
)
def test_offsets_beyond_32_bits(make, device):
    if torch.cuda.mem_get_info(device)[0] < 16 << 30:
        pytest.skip("needs 16 GB of free GPU memory")
    theta = torch.tensor([2.0, 3.0], dtype=torch.float16, device=device, requires_grad=True)
    x = theta.new_zeros(3, 2**30 + 16)
    x[:, -1] = x.new_tensor([1, 10, 100])
    y = sm.Operator(make(), theta, backend="triton") @ x
    assert y[:, -1].tolist() == [20, 302, 30]
    assert torch.autograd.grad(y, theta, x)[0].tolist() == [20, 2000]
