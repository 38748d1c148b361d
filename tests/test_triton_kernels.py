"""The Triton kernels at work: on a GPU with `--device cuda`, or in the interpreter with `--backend triton`."""

import networkx as nx
import numpy as np
import pytest
import torch
from helpers import LAYOUTS, PATTERNS, check_step, chooser, close, dense, leaf, path, pattern_named
from test_contract import FORMS, check_form, products

import structmat as sm
from structmat.kernels.plan import Sizes
from structmat.kernels.triton_backend import launch, sums, sweeps, values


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
    if not launch.INTERPRETED:
        return
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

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
        for module in (launch, sweeps):
            monkeypatch.setattr(module, "TILE", 1 << 15)
        monkeypatch.setattr(sweeps, "MIN_CELL", 1024)


def layout_of(pattern, device):
    return chooser(pattern, "triton", device).layout_for(64)


@pytest.mark.parametrize("name", PATTERNS)
def test_contract(name, device, large_tiles):
    """Every pattern, in one form each. `test_contract.py` has them all, and takes many minutes interpreted."""
    narrow = [FORMS[k] for k in (0, 1, 4, 6, 3)]
    check_form(pattern_named(name), "triton", device, *narrow[list(PATTERNS).index(name) % len(narrow)])


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("layout", ["runs", "rows"])
def test_every_form(layout, form, device):
    pattern = LAYOUTS[layout]()
    assert layout_of(pattern, device) == layout
    check_form(pattern, "triton", device, *form, torch.float32)


@pytest.mark.parametrize("needs", [(True, False), (False, True)])
@pytest.mark.parametrize("layout", ["runs", "rows"])
def test_each_gradient_alone(layout, needs, device):
    check_form(LAYOUTS[layout](), "triton", device, *FORMS[5], needs=needs)


def test_cells_of_several_tiles(device):
    pattern = sm.diagonals((70, 75), [2]) + sm.toeplitz((70, 75), [-1])
    check_form(pattern, "triton", device, (2,), (None, 33), "left")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["general", "circulant", "band", "unit upper"])
def test_half_precision(name, dtype, device, large_tiles):
    pattern = PATTERNS[name]()
    ours, theirs = products(pattern, "triton", "matvec")
    theta, x = (leaf(*s, device=device, dtype=dtype) for s in [(pattern.n_params,), (2, pattern.shape[1])])
    tolerance = 2 * torch.finfo(dtype).eps
    check_step(ours, lambda t, x: theirs(t.double(), x.double()).to(dtype), theta, x, tolerance=tolerance)


def test_half_panels_round_once(device, large_tiles):
    """Column 0 gets 256 from the widest panel and 1 from two others, each of which bfloat16 would lose."""
    pattern, x = sm.triangular(600), torch.zeros(600, dtype=torch.bfloat16, device=device)
    x[[0, 300, 599]] = x.new_tensor([1, 1, 256])
    plan = chooser(pattern, "triton", device)._build("panels")
    y = torch.empty_like(x)
    plan.inner.product(x.new_ones(plan.map.count), x, y, Sizes(1, 1, 1), True, False)
    assert len(plan.inner.blocks) >= 3 and y[0] == 258


def test_panels_are_filled_run_by_run(device, large_tiles, monkeypatch):
    monkeypatch.setattr(values, "LONG_RUN", 1)
    check_form(sm.triangular((100, 110), upper=True, unit=True), "triton", device, *FORMS[8])


def test_a_shared_parameter_sums_in_float32(device):
    pattern = sm.toeplitz((4096, 4096), [0])
    theta = torch.ones(1, dtype=torch.bfloat16, device=device, requires_grad=True)
    (sm.Operator(pattern, theta, backend="triton") @ theta.detach().expand(4096)).sum().backward()
    assert theta.grad.item() == 4096


def test_long_rows_are_a_tree_of_pieces(device, monkeypatch):
    monkeypatch.setattr(sums, "PIECE", 4)
    pattern = sm.graph(nx.star_graph(90)).tie([0] * 90)
    plan = chooser(pattern, "triton", device)._build("rows")
    assert len(plan.sides[0].levels) == len(plan.by_param.levels) == 4
    check_form(pattern, "triton", device, (2,), (None, 3), "left")


@pytest.mark.parametrize(
    "make",
    [path, lambda: sm.Pattern(2, [0, 1], [1, 0]), lambda: sm.grid(3), lambda: sm.circulant(3, [1])],
    ids=["tied rows", "rows", "runs", "shared runs"],
)
def test_a_large_batch_is_shared_among_programs(make, device):
    assert launch.share_lanes(Sizes(2, 600, 1), launch.LANES, 1)[0] > 1
    check_form(make(), "triton", device, (2, 1), (2, 600, None), "matvec")


@pytest.mark.parametrize("layout", ["runs", "rows"])
def test_64_bit_offsets(layout, device, monkeypatch):
    monkeypatch.setattr(launch, "WIDE_FROM", 0)
    monkeypatch.setattr("structmat.kernels.triton_backend.tables.index_type", lambda size: np.int64)
    check_form(LAYOUTS[layout](), "triton", device, (2, 1), (2, 3, None, 9), "left")


@pytest.mark.parametrize("name", ["general", "diagonals", "grid laplacian"])
def test_nan_stays_where_the_pattern_puts_it(name, device):
    pattern = pattern_named(name)
    rows, cols, params, _ = pattern.terms
    theta, x = torch.ones(pattern.n_params, device=device), torch.ones(pattern.shape[1], device=device)
    theta[4], x[3] = torch.inf, torch.nan
    y = sm.Operator(pattern, theta, backend="triton") @ x
    assert set((~y.isfinite()).nonzero().flatten().tolist()) == set(
        rows[(cols == 3) | (params == 4)].tolist()
    )


@pytest.mark.parametrize("make", [*LAYOUTS.values(), lambda: sm.triangular(100, unit=True)])
def test_tangents_leave_out_the_constants(make, device, large_tiles, monkeypatch):
    monkeypatch.setattr(values, "LONG_RUN", 1)
    pattern = make()
    theta, along, x = (leaf(n, device=device) for n in (pattern.n_params, pattern.n_params, pattern.shape[1]))
    _, tangent = torch.func.jvp(lambda t: sm.Operator(pattern, t, backend="triton") @ x, (theta,), (along,))
    close(tangent, (dense(pattern, along) - dense(pattern, 0 * along)) @ x)
