"""Each CPU layout and vector width, whether or not the cost model would pick it."""

import weakref

import numpy as np
import pytest
import torch

import structmat as sm
from structmat._util import arrays
from structmat.kernels import prepared
from structmat.kernels.choice import Chooser, Workload
from structmat.kernels.numba_backend import panels, rows
from structmat.kernels.numba_backend.rows import can_spread
from structmat.pattern.structure import Structure
from structmat.pattern.terms import Compressed
from structmat.simd.registers import REGISTER
from structmat.simd.widths import lanes_for
from tests.helpers import PATTERNS, check_step, chooser, dense, leaf
from tests.kernels.test_contract import FORMS, check_form


@pytest.fixture
def force(monkeypatch):
    """Plans made from now on take this layout, and fail if they cannot."""
    return lambda layout: monkeypatch.setattr(Chooser, "layout_for", lambda *_: layout)


def possible(name):
    found = chooser(PATTERNS[name]())
    return sorted(
        {
            "rows",
            found.layout_for(1),
            found.layout_for(64),
            *found.costs(Workload(64, torch.float32, False, found.kernels.rates(torch.float32))),
        }
        - {"listed"}
    )


CASES = [(name, layout) for name in PATTERNS for layout in possible(name)]


def test_each_layout_has_its_share_of_the_cases():
    assert all(sum(layout == wanted for _, layout in CASES) >= 8 for wanted in ("runs", "rows", "panels"))


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_every_layout(name, layout):
    pattern = PATTERNS[name]()
    chooser(pattern).layout_for = lambda *_: layout
    for form in FORMS:
        check_form(pattern, "numba", "cpu", *form, torch.float32)
    assert list(chooser(pattern).plans) == [layout] * (0 not in pattern.shape)


@pytest.mark.parametrize(
    "make",
    [
        PATTERNS["general"],
        PATTERNS["karate"],
        lambda: sm.random((400, 170), density=0.9, seed=0),
        lambda: sm.random(1200, density=0.05, seed=0).tie(torch.randint(7, (72_000,))),
    ],
)
def test_64_bit_indices(make, force, monkeypatch):
    force("rows")
    monkeypatch.setattr(arrays, "NARROW_INDICES", 0)
    pattern = make()
    for form in (FORMS[0], FORMS[1], FORMS[5]):
        check_form(pattern, "numba", "cpu", *form, torch.float32)
    assert chooser(pattern).plans["rows"].by_row.wide


@pytest.mark.parametrize("layout", ["runs", "rows"])
@pytest.mark.parametrize("features", [9, 17, 33, 65, 104])
def test_awkward_numbers_of_features(features, layout, force):
    force(layout)
    pattern = sm.grid((4, 19)) + sm.grid((4, 19), share=True)
    check_form(pattern, "numba", "cpu", (), (2, None, features), "left", torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tiles_fill_every_unmasked_register(dtype):
    for features in range(2, 3000):
        width, masked = lanes_for(features, dtype)
        register, tiles = min(width, REGISTER // dtype.itemsize), -(-features // width)
        assert width % register == 0 and features // tiles >= width - masked * register


def test_segments_of_every_length(force):
    force("runs")
    for n in range(1, 140):
        check_form(sm.banded(n, 1, 1), "numba", "cpu", (), (3, None), "matvec", torch.float32)


def test_overlapping_vectors_count_an_infinity_once(force):
    force("runs")
    pattern, theta = sm.diagonals(75, [0]), leaf(75, dtype=torch.float32)
    x = torch.ones(3, 75).index_fill_(1, torch.tensor([60]), torch.inf)
    (gradient,) = torch.autograd.grad(sm.Operator(pattern, theta).matvec(x).sum(), theta)
    assert torch.equal(gradient, x.sum(0))


def with_empty_edges():
    mask = torch.rand(300, 290) < 0.9
    mask[:70], mask[130:200], mask[:, :19], mask[:, 271:] = False, False, False, False
    return sm.from_mask(mask)


PANELS = {
    "one": lambda: sm.dense((53, 301)),
    "few rows": lambda: sm.dense((2, 17)),
    "triangle": lambda: sm.triangular((421, 397), upper=True),
    "band": lambda: sm.banded(333, 40, 23),
    "empty edges": with_empty_edges,
}


@pytest.mark.parametrize("name", PANELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_panels_times_few_vectors(name, dtype, force):
    force("panels")
    pattern = PANELS[name]()
    for count in (1, 2, 3, 4, 7, 16, 64, 65):
        check_form(pattern, "numba", "cpu", (), (count, None), "matvec", dtype)
    check_form(pattern, "numba", "cpu", (3,), (3, 5, None), "right", dtype)
    check_form(pattern, "numba", "cpu", (2, 1), (2, 3, None, 5), "left", dtype)


@pytest.mark.parametrize("transpose", [False, True])
def test_an_infinity_in_panels_reaches_only_its_own_outputs(transpose, force):
    force("panels")
    theta, x = torch.ones(29, 29), torch.ones(6, 29)
    theta[3, 0] = x[5, 0] = torch.inf
    W = sm.Operator(sm.dense(29), theta.flatten())
    assert torch.equal(*((x @ W, x @ theta) if transpose else (W.matvec(x), x @ theta.T)))


@pytest.mark.parametrize("name", [*PANELS, "deep"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_prepared_panels_are_packed_once(name, dtype, force, monkeypatch):
    force("panels")
    monkeypatch.setattr(prepared, "_is_small_and_full", lambda *_: False)
    monkeypatch.setattr(panels, "_PACKED_GROWTH", 100)
    packs, pack = [], panels._Side.pack
    monkeypatch.setattr(panels._Side, "pack", lambda *args: packs.append(1) or pack(*args))
    pattern = PANELS.get(name, lambda: sm.dense((9, 2100)))()
    pattern = pattern.tie(np.arange(pattern.n_params)[::-1])

    def both_ways(W, x, y):
        return torch.cat([x @ W, (W @ y).mT, 2 * x @ W], -1)

    for batch, count in (((), 4), ((), 13), ((2,), 6)):
        packs.clear()
        check_step(
            lambda theta, *data: both_ways(sm.Operator(pattern, theta, backend="numba").prepared(), *data),
            lambda theta, *data: both_ways(dense(pattern, theta), *data),
            leaf(*batch, pattern.n_params, dtype=dtype),
            leaf(*batch, count, pattern.shape[0], dtype=dtype),
            leaf(*batch, pattern.shape[1], count, dtype=dtype),
        )
        assert len(packs) == 2


@torch.inference_mode()
def test_a_prepared_dense_matrix_follows_writes_that_are_not_counted():
    theta, x = torch.ones(600 * 600), torch.ones(8, 600)
    W = sm.Operator(sm.dense(600), theta, backend="numba").prepared()
    assert (x @ W == 600).all()
    theta.mul_(2)
    assert (x @ W == 1200).all() and (x[:2] @ W == 1200).all()


def test_an_infinity_in_packed_panels_reaches_only_its_own_outputs(force):
    force("panels")
    pattern = sm.block_diag(sm.dense((512, 500)), sm.dense((512, 530)))
    pattern = pattern.tie(np.arange(pattern.n_params)[::-1])
    theta, x = torch.ones(pattern.n_params), torch.ones(6, 1024)
    x[5, 0] = torch.inf
    y = x @ sm.Operator(pattern, theta, backend="numba").prepared()
    assert y[5, :500].isinf().all() and (y[5, 500:] == 512).all() and (y[:5] == 512).all()


@pytest.mark.parametrize(("batch", "shape"), [((), (100, 730)), ((2,), (2, 60, 730))])
def test_prepared_panels_add_up_the_gradient_in_parts(batch, shape):
    pattern = sm.triangular(730)

    def recur(W, x):
        for _ in range(7):
            x = (x @ W).sin()
        return x

    check_step(
        lambda theta, x: recur(sm.Operator(pattern, theta / 20).prepared(), x),
        lambda theta, x: recur(dense(pattern, theta / 20), x),
        leaf(*batch, pattern.n_params),
        leaf(*shape),
    )
    assert list(chooser(pattern).plans) == ["panels"]


@pytest.mark.parametrize(
    ("make", "has_diagonals"),
    [
        (lambda: sm.grid((64, 64)), True),
        (lambda: sm.grid((300, 128), connectivity=2), True),
        (lambda: sm.random(4096, fan_in=4, seed=0), False),
    ],
)
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_diagonals_are_found_in_a_list_of_edges(make, has_diagonals, is_shuffled):
    edges = torch.stack(make().terms[:2])
    edges = edges[:, torch.randperm(edges.shape[1])] if is_shuffled else edges
    found = chooser(sm.graph(edges, n_nodes=make().shape[0]))
    costs = found.costs(Workload(8, torch.float32, False, found.kernels.rates(torch.float32)))
    assert ("runs" in costs) == has_diagonals


@pytest.mark.parametrize("uses", [[1, 1, 1, 1], [1, 0, 1, 0], [2, 0, 1, 2], [3, 0, 0, 1], [2, 2, 2, 3]])
def test_parameters_that_are_used_once_twice_or_more(uses, force):
    force("rows")
    params = torch.arange(40).repeat_interleave(torch.tensor(uses * 10))
    places = torch.randperm(400)[: len(params)]
    pattern = sm.Pattern(20, places // 20, places % 20, params, n_params=40)
    for form in (FORMS[1], FORMS[6]):
        check_form(pattern, "numba", "cpu", *form, torch.float32)


def test_narrow_backward_pass_leaves_theta_in_order(force):
    force("rows")
    pattern = sm.random((400, 170), density=0.8, seed=0)
    assert can_spread(pattern.nnz, pattern.shape)
    for form in (FORMS[0], FORMS[1], FORMS[3], FORMS[4], FORMS[6], FORMS[7], FORMS[8]):
        check_form(pattern, "numba", "cpu", *form, torch.float32)
    check_form(pattern, "numba", "cpu", *FORMS[4])
    assert "by_col" not in vars(chooser(pattern).plans["rows"])


@pytest.mark.parametrize("scaled", [False, True])
def test_few_parameters_on_many_entries(scaled):
    free = sm.random(1200, density=0.05, seed=0)
    pattern = (free.scale(torch.randn(free.n_params)) if scaled else free).tie(
        torch.randint(7, (free.n_params,))
    )
    for form in (FORMS[0], FORMS[6]):
        check_form(pattern, "numba", "cpu", *form, torch.float32)


@pytest.mark.parametrize(
    ("matrices", "batch"), [((), (3, 67)), ((), (125,)), ((), (2, 141)), ((2, 1), (2, 67))]
)
def test_batch_repacked_in_pieces(matrices, batch, force, monkeypatch):
    """A single matrix's batch is taken in halves, if its tiles are even in number or many."""
    force("rows")
    monkeypatch.setattr("structmat.kernels.numba_backend.rows.REPACK_BYTES", 1)
    monkeypatch.setattr("structmat.kernels.numba_backend.rows.TILE_BYTES", 1 if batch == (125,) else 1 << 30)
    for needs in ((True, True), (True, False), (False, True)):
        check_form(
            PATTERNS["sparse"](), "numba", "cpu", matrices, (*batch, None), "matvec", torch.float32, needs
        )


@pytest.mark.parametrize("repeats", [0, 5])
def test_many_terms_in_any_order(repeats):
    keys = torch.randperm(3000 * 2000)[:600_000]
    keys = torch.cat([keys, keys[:repeats]])
    pattern = sm.Pattern((3000, 2000), keys // 2000, keys % 2000)
    check_form(pattern, "numba", "cpu", *FORMS[4], torch.float32)


@pytest.mark.parametrize(
    ("shape", "density"), [((37, 61), 0.3), ((90, 500), 0.012), ((3, 70_000), 0.001), ((301, 243), 0.5)]
)
def test_one_value_per_node_in_rows_of_any_length(shape, density, force):
    """The last takes bit masks, where a register has eight lanes or more."""
    force("rows")
    mask = torch.rand(shape) < density
    mask[1] = False
    pattern = sm.from_mask(mask)
    for batch in ((), (2,)):
        check_form(pattern, "numba", "cpu", batch, (*batch, None), "matvec", torch.float32)
    side = chooser(pattern).plans["rows"].by_row
    assert side.rows.cols is pattern._structure.terms.indices and (side.masks is None) == (density < 0.5)
    theta, x = torch.ones(pattern.n_params), torch.ones(shape[1])
    theta[int(mask[:2].sum())], x[5] = torch.nan, torch.inf
    want = torch.where(mask[:, 5], torch.inf, mask.sum(1)).index_fill(0, torch.tensor(2), torch.nan)
    torch.testing.assert_close(sm.Operator(pattern, theta) @ x, want, equal_nan=True)


def test_full_rows_with_columns_out_of_order(force):
    force("rows")
    terms = Compressed.of(
        (200, 200), np.full(200, 170), torch.rand(200, 200).argsort(1)[:, :170].flatten().numpy()
    )
    pattern = sm.Pattern._of(Structure((200, 200), terms.n_terms, terms, True))
    check_form(pattern, "numba", "cpu", (), (None,), "matvec", torch.float32)


@pytest.mark.parametrize("is_far", [False, True])
@pytest.mark.parametrize("density", [0.02, 0.6])
def test_rows_of_any_length_near_and_far(density, is_far, force, monkeypatch):
    """Empty rows, rows that end with a flush of the dot products, and rows that span several."""
    force("rows")
    for name in ("NEAR_BYTES", "FAR_BYTES"):
        monkeypatch.setattr(rows, name, 0 if is_far else 1 << 30)
    mask = torch.rand(300, 300) < density
    for line, length in enumerate([128, 0, 128, 1, 300, 0]):
        mask[:, line] = torch.arange(300) < length
    pattern = sm.from_mask(mask)
    theta, x = leaf(pattern.n_params), leaf(300, 8)
    check_step(lambda t, x: sm.Operator(pattern, t) @ x, lambda t, x: dense(pattern, t) @ x, theta, x)


@pytest.mark.parametrize("features", [1, 8])
@pytest.mark.parametrize("batch", [3, 4, 9])
def test_sweeps_sum_the_gradient_over_groups_of_samples(batch, features, force):
    force("runs")
    pattern = sm.block([[sm.grid((5, 40)), sm.banded(200, 1, 1).scale(0.5)]])
    theta, x = leaf(2, 1, pattern.n_params), leaf(2, batch, 400, features)
    check_step(lambda t, x: sm.Operator(pattern, t) @ x, lambda t, x: dense(pattern, t) @ x, theta, x)


@pytest.mark.parametrize("share", [False, True])
def test_prepared_sweeps_find_samples_that_lie_apart(share, force):
    force("runs")
    pattern = sm.grid((9, 40), connectivity=2, share=share)
    theta, xs = leaf(pattern.n_params), [leaf(360) for _ in range(7)]

    def total(apply, xs):
        return sum(apply(x).sin() for x in xs)

    check_step(
        lambda t, *xs: total(sm.Operator(pattern, t).prepared().matvec, xs),
        lambda t, *xs: total(dense(pattern, t).mv, xs),
        theta,
        *xs,
    )


@pytest.mark.parametrize("features", [1, 8])
def test_a_kept_launch_holds_its_tables(features, force):
    """Two threads may each make a side, and the plan then drops one."""
    force("rows")
    pattern = sm.random(200, density=0.1, seed=0)
    theta, x = leaf(pattern.n_params, dtype=torch.float32), leaf(200, features, dtype=torch.float32)
    plan = chooser(pattern).plan_named("rows")
    for _ in range(2):
        check_step(lambda t, x: sm.Operator(pattern, t) @ x, lambda t, x: dense(pattern, t) @ x, theta, x)
        if "by_col" in vars(plan):
            table = weakref.ref(vars(plan).pop("by_col").rows.cols)
        assert table() is not None
