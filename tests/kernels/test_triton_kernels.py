"""The Triton kernels at work: on a GPU with `--device cuda`, or in the interpreter with `--backend triton`."""

import dataclasses
import importlib

import networkx as nx
import numpy as np
import pytest
import torch

import structmat as sm
from structmat.kernels import calls
from structmat.kernels.plan import Sizes
from structmat.kernels.triton_backend import block_sums, launch, levels, rows, sums, sweeps, values
from structmat.pattern.terms import Resident
from tests.helpers import LAYOUTS, PATTERNS, check_step, close, dense, leaf, path
from tests.kernels.test_channels import NODES, check_method, only
from tests.kernels.test_contract import FORMS, check_form, products
from tests.kernels.triton_helpers import in_layout, plan_of
from tests.operator.test_distances import check_distances


class Memory:
    """What one launch may touch. The interpreter runs programs in turn, so a race would not show by itself."""

    def __init__(self, args):
        self.spans = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in args if isinstance(t, torch.Tensor)]
        self.written = []

    def reach(self, pointers, mask):
        places = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if places.size:
            low, high = int(places.min()), int(places.max())
            assert any(start <= low and high < stop for start, stop in self.spans), "access out of bounds"
        return places

    def check_writes(self):
        places = np.concatenate(self.written)
        assert len(np.unique(places)) == len(places), "an element has two writers"


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    """Fresh outputs hold NaN. In the interpreter, every access is in bounds and no element is written twice."""
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **k: _poisoned(new_empty(*a, **k)))
    monkeypatch.setattr(calls, "empty", lambda shape, like: like.new_empty(shape))
    if not launch.INTERPRETED:
        return
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, interpreter_builder

    # It works out for each integer operation whether it overflows, and then ignores the answer.
    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)
    run, load, store = (
        InterpretedFunction.run,
        InterpreterBuilder.create_masked_load,
        InterpreterBuilder.create_masked_store,
    )
    memory = None

    def checked_run(self, *args, **kwargs):
        nonlocal memory
        memory = Memory(args)
        run(self, *args, **kwargs)
        memory.check_writes()

    def checked_load(self, pointers, mask, *args, **kwargs):
        memory.reach(pointers, mask)
        return load(self, pointers, mask, *args, **kwargs)

    def checked_store(self, pointers, value, mask, *args, **kwargs):
        memory.written.append(memory.reach(pointers, mask))
        return store(self, pointers, value, mask, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", checked_run)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checked_load)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", checked_store)


def _poisoned(tensor):
    return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor


@pytest.fixture
def large_tiles(monkeypatch):
    """The interpreter takes milliseconds for a program of any size, so large patterns get fewer and larger."""
    if launch.INTERPRETED:
        for module in (block_sums, launch, sums, sweeps):
            monkeypatch.setattr(module, "TILE", 1 << 15)
        monkeypatch.setattr(sweeps, "MIN_CELL", 1024)
        monkeypatch.setattr(sums, "WARP", 2048)
        monkeypatch.setattr(sums, "WARP_ELEMENTS", 1 << 14)
        monkeypatch.setattr(levels, "STEP", 64)


@pytest.fixture
def launched(monkeypatch):
    """The names of the row kernels that run, with "+dots" where one takes both gradients."""
    names = []

    def record(kernel, programs, threads, *args, **constants):
        fused = kernel.fn.__name__ == "sum_pieces" and args[kernel.arg_names.index("dots")] is not None
        names.append(kernel.fn.__name__ + "+dots" * fused)
        launch.launch(kernel, programs, threads, *args, **constants)

    for module in (rows, sums):
        monkeypatch.setattr(module, "launch", record)
    return names


#: Each family in the layout that it gets at full size, or that the interpreter can bear. The rest are in rows.
USUAL = {
    "runs": "diagonals, band, band mask, circulant, grid, grid 8 directed, grid periodic, grid shared, "
    "grid laplacian, grid frozen",
    "panels": "wide band, triangular, unit upper, symmetric, skew, full, half full, blocks",
    "fourier": "toeplitz, toeplitz and more, full circulant, wide stencil",
    "convolution": "even convolution, strided convolution",
    "kronecker": "kron of identity, kron with fixed",
    "channels": "kron with channels, kron with channels first, kron of a graph and blocks, kron of two patterns",
    "blocks": "equal blocks",
    "mapped runs": "grid orbits",
    "mapped convolution": "tied convolution, frozen convolution transposed",
    "mapped fourier": "tied wide convolution",
    "mapped kronecker": "kron scaled twice",
}


def usual(name, device):
    layout = next((layout for layout, names in USUAL.items() if name in names.split(", ")), "rows")
    return in_layout(PATTERNS[name](), layout, device)


@pytest.mark.parametrize("name", PATTERNS)
def test_contract(name, device, large_tiles):
    """Every pattern, in one form each. `test_contract.py` has them all, and takes many minutes interpreted."""
    narrow = [FORMS[k] for k in (0, 1, 4, 6, 3)]
    check_form(usual(name, device), "triton", device, *narrow[list(PATTERNS).index(name) % len(narrow)])


@pytest.mark.parametrize(
    "name", ["grid orbits", "tied convolution", "tied wide convolution", "kron scaled twice"]
)
def test_a_mapped_layout_in_half_precision(name, device, large_tiles):
    pattern = usual(name, device)
    theta, x = (leaf(n, device=device, dtype=torch.float16) for n in (pattern.n_params, pattern.shape[1]))
    check_step(
        lambda t, x: sm.Operator(pattern, t, backend="triton") @ x,
        lambda t, x: (dense(pattern, t.float()) @ x.float()).half(),
        theta,
        x,
        tolerance=4e-3,
    )


@pytest.mark.parametrize("method", NODES)
def test_channels(method, device, large_tiles, monkeypatch):
    check_method(method, "triton", device, monkeypatch, (3, 2), slice(1))


@pytest.mark.parametrize("method", ["blocks", "tiles"])
def test_channels_in_half_precision_with_a_long_row(method, device, large_tiles, monkeypatch):
    """The blocks are large enough for `tl.dot`, and the row is summed in pieces."""
    only(method, monkeypatch)
    monkeypatch.setattr(block_sums, "PIECE", 2)
    nodes = sm.Pattern((4, 7), [0] * 7 + [2], [*range(7), 1], [0, 1] * 4)
    conv = sm.nn.Conv(nodes, 18, 17, bias=False, backend="triton", device=device, dtype=torch.float16)
    check_step(
        lambda w, x: conv(x),
        lambda w, x: torch.einsum("oirc,bci->bro", dense(nodes, w.float()), x.float()).half(),
        conv.weight,
        leaf(16, 7, 18, device=device, dtype=torch.float16),
        tolerance=4e-3,
    )


def small(layout, device):
    """A pattern with tied parameters and constant terms."""
    return in_layout(LAYOUTS[layout](), layout, device)


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("layout", ["runs", "rows"])
def test_every_form(layout, form, device):
    check_form(small(layout, device), "triton", device, *form, torch.float32)


@pytest.mark.parametrize(
    "shape", [(None, 8), (2, None, 24), (None, 100), (17, None, 1), (None, 130)], ids=str
)
@pytest.mark.parametrize("layout", ["runs", "rows"])
def test_widths_that_are_no_multiple_of_16(layout, shape, device):
    for needs in ((True, True), (True, False)):
        check_form(small(layout, device), "triton", device, (), shape, "left", torch.float32, needs)


@pytest.mark.parametrize("form", ["matvec", "right"])
@pytest.mark.parametrize(
    ("params", "launches"),
    [
        ([0, 1, 2, 3], []),
        ([0, -1, 1, 2], []),
        ([2, 0, 3, 1], ["place_items"]),
        ([0, 1, 1, -1], ["sum_pieces"]),
    ],
    ids=["in order", "constant", "shuffled", "tied"],
)
def test_one_pass_gives_both_gradients(params, launches, form, device, launched):
    pattern = in_layout(sm.Pattern(3, [0, 0, 1, 2], [1, 2, 0, 1], params), "rows", device)
    check_form(pattern, "triton", device, (), (5, None), form)
    assert launched == ["sum_pieces", "sum_pieces+dots", *launches]


def test_two_passes_where_the_dots_of_one_would_not_fit(device, launched, monkeypatch):
    monkeypatch.setattr(sums, "DOT_LANES", 2)
    check_form(in_layout(sm.triangular(10), "rows", device), "triton", device, (), (None, 8), "left")
    assert launched[:3] == ["sum_pieces", "sum_pieces", "term_dots"]


def test_dots_are_cut_to_fit_the_cache(device, monkeypatch):
    monkeypatch.setattr(rows, "CACHED_BYTES", 7 * launch.LANES * 8)
    check_form(small("rows", device), "triton", device, (2,), (2, 2, None, 70), "left", needs=(True, False))


def test_a_batch_of_matrices_in_groups(device, monkeypatch):
    monkeypatch.setattr("structmat.kernels.gathered.GROUP_ELEMENTS", 6)
    for needs in ((True, True), (True, False)):
        check_form(small("rows", device), "triton", device, (3, 1), (3, 3, None), "matvec", needs=needs)


@pytest.mark.parametrize("needs", [(True, False), (False, True)])
@pytest.mark.parametrize("layout", ["runs", "rows"])
def test_each_gradient_alone(layout, needs, device):
    check_form(small(layout, device), "triton", device, *FORMS[5], needs=needs)


def test_cells_of_several_tiles(device):
    pattern = in_layout(sm.diagonals((70, 75), [2]) + sm.toeplitz((70, 75), [-1]), "runs", device)
    check_form(pattern, "triton", device, (2,), (None, 33), "left")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "name", ["general", "circulant", "band", "unit upper", "full", "blocks", "equal blocks", "toeplitz"]
)
def test_half_precision(name, dtype, device, large_tiles):
    pattern = usual(name, device)
    ours, theirs = products(pattern, "triton", "matvec")
    theta, x = (leaf(*s, device=device, dtype=dtype) for s in [(pattern.n_params,), (2, pattern.shape[1])])
    tolerance = 2 * torch.finfo(dtype).eps
    check_step(ours, lambda t, x: theirs(t.double(), x.double()).to(dtype), theta, x, tolerance=tolerance)


@pytest.mark.parametrize("form", [FORMS[3], FORMS[7]], ids=str)
def test_half_panels_with_batches_and_gaps(form, device, large_tiles):
    mask = torch.ones(190, 140).tril(-40)
    mask[:, :16] = 0
    pattern, (batch, shape, side) = in_layout(sm.from_mask(mask > 0), "panels", device), form
    ours, theirs = products(pattern, "triton", side)
    shapes = [(*batch, pattern.n_params), [pattern.shape[1] if size is None else size for size in shape]]
    theta, x = (leaf(*s, device=device, dtype=torch.float16) for s in shapes)
    check_step(ours, lambda t, x: theirs(t.double(), x.double()).half(), theta, x, tolerance=2e-3)


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_sparse_layers_panels_are_filled_in_one_pass(shuffled, device, launched):
    rows, cols = (torch.rand(90, 101) < 0.5).nonzero().T
    params, coefs = (torch.randperm(len(rows)) - 1, torch.randn(len(rows))) if shuffled else (None, None)
    pattern = in_layout(sm.Pattern((90, 101), rows, cols, params, coefs), "panels", device)
    check_form(pattern, "triton", device, *FORMS[6])
    assert launched == ["place_items"] * 2


def test_panels_with_summed_and_empty_places(device, large_tiles):
    pattern = sm.random(130, density=0.2, seed=0).laplacian()
    check_form(in_layout(pattern, "panels", device), "triton", device, *FORMS[6])


def test_prepared_panels_are_filled_once(device, launched, large_tiles):
    pattern = usual("half full", device)

    theta, x = leaf(pattern.n_params, device=device), leaf(pattern.shape[1], 2, device=device)
    W = sm.Operator(pattern, theta, backend="triton").prepared()
    check_step(lambda *_: W @ x + W @ x.tanh(), lambda *_: dense(pattern, theta) @ (x + x.tanh()), theta, x)
    assert launched == ["place_items"] * 2  # θ to the panels, and their gradient back


def test_half_panels_round_once(device, large_tiles):
    """Column 0 gets 256 from the widest panel and 1 from two others, each of which bfloat16 would lose."""
    pattern, x = sm.triangular(600), torch.zeros(600, dtype=torch.bfloat16, device=device)
    x[[0, 300, 599]] = x.new_tensor([1, 1, 256])
    plan = plan_of(pattern, "panels", device).inner
    y = torch.empty_like(x)
    plan.inner.product(x.new_ones(plan.size), x, y, Sizes(1, 1, 1), True, False)
    assert len(plan.inner.blocks) >= 3 and y[0] == 258


def test_panels_are_filled_run_by_run(device, large_tiles, monkeypatch):
    monkeypatch.setattr(values, "LONG_RUN", 1)
    pattern = in_layout(sm.triangular((100, 110), upper=True, unit=True), "panels", device)
    assert isinstance(plan_of(pattern, "panels", device).inner.map, values._Copied)
    check_form(pattern, "triton", device, *FORMS[8])


def test_a_shared_parameter_sums_in_float32(device):
    pattern = in_layout(sm.toeplitz((4096, 4096), [0]), "runs", device)
    theta = torch.ones(1, dtype=torch.bfloat16, device=device, requires_grad=True)
    (sm.Operator(pattern, theta, backend="triton") @ theta.detach().expand(4096)).sum().backward()
    assert theta.grad.item() == 4096


def test_long_rows_are_a_tree_of_pieces(device, monkeypatch):
    monkeypatch.setattr(levels, "PIECE", 4)
    pattern = sm.graph(nx.star_graph(90)).tie([0] * 90)
    plan = plan_of(in_layout(pattern, "rows", device), "rows", device).inner
    assert len(plan.sides[0].levels) == len(plan.by_param.sums.levels) == 4
    check_form(pattern, "triton", device, (2,), (None, 3), "left")


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        (path, "rows"),
        (lambda: sm.Pattern(2, [0, 1], [1, 0]), "rows"),
        (lambda: sm.grid(3), "runs"),
        (lambda: sm.circulant(3, [1]), "runs"),
    ],
    ids=["tied rows", "rows", "runs", "shared runs"],
)
def test_a_large_batch_is_shared_among_programs(make, layout, device):
    batch = 600 if layout == "rows" else 260
    assert launch.share_blocks(9, 2)[0] > 1
    for needs in [(True, True), (True, False)][: 1 + (layout == "rows")]:
        check_form(
            in_layout(make(), layout, device),
            "triton",
            device,
            (2, 1),
            (2, batch, None),
            "matvec",
            needs=needs,
        )


@pytest.mark.parametrize("layout", ["runs", "rows"])
def test_64_bit_offsets(layout, device, monkeypatch):
    monkeypatch.setattr(launch, "WIDE_FROM", 0)
    monkeypatch.setattr("structmat.kernels.triton_backend.tables.index_type", lambda size: np.int64)
    check_form(small(layout, device), "triton", device, (2, 1), (2, 3, None, 9), "left")


@pytest.mark.parametrize("name", ["general", "diagonals", "grid laplacian"])
def test_nan_stays_where_the_pattern_puts_it(name, device):
    pattern = usual(name, device)
    rows, cols, params, _ = pattern.terms
    theta, x = torch.ones(pattern.n_params, device=device), torch.ones(pattern.shape[1], device=device)
    theta[4], x[3] = torch.inf, torch.nan
    y = sm.Operator(pattern, theta, backend="triton") @ x
    assert set((~y.isfinite()).nonzero().flatten().tolist()) == set(
        rows[(cols == 3) | (params == 4)].tolist()
    )


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        *((make, layout) for layout, make in LAYOUTS.items()),
        (lambda: sm.triangular(100, unit=True), "panels"),
    ],
)
def test_tangents_leave_out_the_constants(make, layout, device, large_tiles, monkeypatch):
    monkeypatch.setattr(values, "LONG_RUN", 1)
    pattern = in_layout(make(), layout, device)
    theta, along, x = (leaf(n, device=device) for n in (pattern.n_params, pattern.n_params, pattern.shape[1]))
    _, tangent = torch.func.jvp(lambda t: sm.Operator(pattern, t, backend="triton") @ x, (theta,), (along,))
    close(tangent, (dense(pattern, along) - dense(pattern, 0 * along)) @ x)


def hub():
    """Row 0 and column 1 are long, rows 2 and 5 are empty, θ is out of order, and its last value is unused."""
    mask = torch.rand(11, 19) < 0.2
    mask[0], mask[:, 1], mask[[2, 5]] = True, True, False
    rows, cols = mask.nonzero().T
    return sm.Pattern((11, 19), rows, cols, torch.randperm(len(rows)), n_params=len(rows) + 1), mask


def dense_extreme(pattern, mask, theta, x, kind):
    """torch's `argmax` takes the first of equals, and the first NaN."""
    mask, sign = mask.to(x.device)[..., None], 1 if kind == "max" else -1
    terms = dense(pattern, theta)[..., None] * x[..., None, :, :]
    best = (sign * terms).masked_fill(~mask, -torch.inf).argmax(-2, keepdim=True)
    return terms.gather(-2, best).squeeze(-2) * mask.any(1)


@pytest.mark.parametrize(
    ("kind", "batch", "shape", "needs"),
    [
        ("max", (), (19, 1), (True, True)),
        ("min", (2,), (2, 19, 12), (True, True)),
        ("max", (), (3, 19, 2), (True, False)),
        ("min", (), (3, 19, 1), (False, True)),
        ("max", (), (2, 19, 70), (True, True)),
    ],
)
def test_extremes(kind, batch, shape, needs, device, launched, large_tiles, monkeypatch):
    """Small integers tie often, also across the pieces of a long row."""
    monkeypatch.setattr(levels, "PIECE", 4)
    pattern, mask = hub()
    theta, x = (
        torch.randint(-2, 3, size, device=device).double().requires_grad_(needed)
        for size, needed in zip([(*batch, pattern.n_params), shape], needs, strict=True)
    )
    check_step(
        lambda t, x: sm.Operator(pattern, t, backend="triton").reduce(x, kind),
        lambda t, x: dense_extreme(pattern, mask, t, x, kind),
        theta,
        x,
    )
    assert launched[0] == {(1, 1): "sum_pieces+dots", (1, 0): "term_dots", (0, 1): "sum_pieces"}[needs]


def test_extremes_of_values_that_are_not_finite(device, monkeypatch):
    monkeypatch.setattr(levels, "PIECE", 2)
    pattern = sm.Pattern((2, 9), [0] * 9 + [1], [*range(9), 8])
    theta, x = torch.ones(10, device=device), torch.full((9, 3), -torch.inf, device=device)
    x[[4, 7], 0], x[8, 0], x[6, 1] = torch.nan, torch.inf, 5
    y = sm.Operator(pattern, theta.requires_grad_(), backend="triton").reduce(x.requires_grad_(), "max")
    assert str(y.tolist()) == "[[nan, 5.0, -inf], [inf, -inf, -inf]]"
    dtheta, dx = torch.autograd.grad(y, (theta, x), torch.ones_like(y))
    assert dx.nonzero().tolist() == [[0, 2], [4, 0], [6, 1], [8, 0], [8, 1], [8, 2]]
    assert dtheta[[1, 2, 3, 5, 6, 7, 8]].tolist() == [0, 0, 0, 0, 5, 0, 0]  # a loser's inf or NaN stays out


#: A step on a graph's operator and its nodes' features.
ON_GRAPHS = {
    "gcn": lambda W, x: W @ (W.add_diagonal(x[0, 0].exp()).normalize("sym") @ x),
    "max": lambda W, x: W.reduce(x, "max") + W.T.add_diagonal(x[:, 0]).reduce(x, "min"),
    "ends": lambda W, x: (
        W.pattern.dot(x, x, backend=W.backend) * W.theta * x[W.pattern.endpoints(x.device)[1], 0]
    ),
}


@pytest.mark.parametrize(("name", "piece"), [("gcn", 3), ("gcn", 64), ("max", 3), ("ends", 3)])
def test_a_graph_on_the_device_is_planned_there(name, piece, device, large_tiles, monkeypatch):
    """With short pieces, the hubs 0 and 3 are trees of different depths. Node 3 has a loop, and 39 no edge."""
    monkeypatch.setattr(
        importlib.import_module("structmat.builders.graph"), "stays_on_device", lambda _: True
    )
    monkeypatch.setattr(Resident, "explicit", lambda _: pytest.fail("the terms went to the host"))
    monkeypatch.setattr(levels, "PIECE", piece)
    edges = [(k, 0) for k in range(1, 39)] + [(3, k) for k in range(3, 9)] + [(k, 3) for k in range(20, 24)]
    index = torch.tensor(edges)[torch.randperm(len(edges))].T

    def layer(index, backend):
        graph = sm.graph(index, n_nodes=40)
        return lambda theta, x: ON_GRAPHS[name](sm.Operator(graph, theta.exp(), backend=backend), x)

    inputs = leaf(len(edges), device=device), leaf(40, 8, device=device)
    check_step(layer(index.to(device), "triton"), layer(index.numpy(), "scatter"), *inputs)


@pytest.mark.parametrize("make", [lambda: sm.grid((3, 9)), lambda: sm.graph(nx.star_graph(70))])
def test_squared_distances(make, device):
    check_distances(make(), "triton", device)
