"""`spy`, `graph` and `fields`, judged by their pixels where that is possible."""

import tracemalloc

import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import pytest
import torch
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.figure import Figure
from matplotlib.quiver import Quiver

import structmat as sm
from tests.helpers import dense, path, pattern_named
from tests.plot.pictures import MAGENTA, WHITE, close_figures, colors_at, legend, only  # noqa: F401

# matplotlib 3.9 calls pyparsing by its older names.
pytestmark = pytest.mark.filterwarnings("error", "ignore::pyparsing.PyparsingDeprecationWarning")


def cell_colors(ax, shape):
    """The colour of each cell, taken beside its number."""
    rows, cols = np.indices(shape)
    return colors_at(ax, cols - 0.3, rows - 0.35)


def test_a_full_matrix_is_filled():
    pattern = sm.from_mask(np.ones((2, 2)))
    for color in ("param", "value", "density"):
        ax = sm.plot.spy(sm.Operator(pattern, torch.ones(4)), color=color)
        assert (cell_colors(ax, (2, 2)).min(-1) < 150).all()


def test_one_percent_is_pale_and_not_even():
    ax = sm.plot.spy(sm.random(10_000, density=0.01, seed=0))
    places = np.arange(50, 10_000, 100)
    grey = colors_at(ax, places, places[:, None]).mean(-1)
    assert grey.mean() > 128 and grey.std() > 3
    assert ax.images[0].get_array().mean() == pytest.approx(0.01, rel=0.02)


def test_a_huge_identity_is_a_diagonal():
    ax = plt.subplots()[1]
    tracemalloc.start()
    try:
        assert sm.plot.spy(sm.diagonals(10**6, [0]), ax=ax) is ax
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    places = np.arange(25_000, 10**6, 50_000)
    near = np.array([-2500, 0, 2500])[:, None, None]  # a pixel either way, since bins touch only at corners
    darkest = colors_at(ax, places + near, places[:, None]).mean(-1).min(0)
    assert np.array_equal(darkest < 255, np.eye(20)) and darkest.diagonal().max() < 160


@pytest.mark.parametrize("pattern", [sm.grid((3, 3)), sm.toeplitz((4, 6), [2, -1, 0]), sm.circulant(29)])
def test_entries_share_a_colour_exactly_when_tied(pattern):
    ids = pattern.index_map().numpy()
    ax = sm.plot.spy(pattern)
    numbers = {text.get_position()[::-1]: int(text.get_text()) for text in ax.texts}
    assert numbers == {place: param for place, param in np.ndenumerate(ids) if param >= 0}
    for text in ax.texts:
        text.set_visible(False)
    colors = colors_at(ax, *np.indices(ids.shape)[::-1]).reshape(-1, 3)
    assert np.array_equal((colors[:, None] == colors).all(-1), ids.ravel()[:, None] == ids.ravel())
    assert (colors[ids.ravel() < 0] == WHITE).all()


@pytest.mark.parametrize("pattern", [sm.symmetric(50), sm.toeplitz(120), sm.triangular(90)])
def test_many_parameters_keep_colours_of_their_own(pattern):
    ids, ax = pattern.index_map().numpy(), sm.plot.spy(pattern)
    colors = colors_at(ax, *np.indices(ids.shape)[::-1])
    pairs = np.unique(np.column_stack([ids.ravel(), colors.reshape(-1, 3)]), axis=0)
    assert (
        len(pairs) == len(np.unique(ids)) == len(np.unique(pairs[:, 1:], axis=0)) and len(ax.figure.axes) == 1
    )
    assert np.abs(np.diff(pairs[1:, 1:], axis=0)).max(1).min() > 40  # of neighbouring parameters


def test_a_colour_argument_runs_the_colours_along_theta():
    ax = sm.plot.spy(sm.symmetric(50), cmap="viridis")
    assert not ax.texts and np.array_equal(ax.images[0].get_array(), sm.symmetric(50).index_map())


@pytest.mark.parametrize("n", [36, 120])
def test_the_sign_of_a_tie_shows_without_numbers(n):
    ax = sm.plot.spy(sm.symmetric(n, skew=True))
    rows, cols = np.triu_indices(n, 1)
    signs = dense(sm.symmetric(n, skew=True), torch.ones(n * (n - 1) // 2)).numpy()
    colors = colors_at(ax, *np.indices((n, n))[::-1])
    assert np.array_equal(colors.max(-1) < 130, signs < 0) and legend(ax) == ["negative coefficient"]
    if n == 36:  # above the minus sign is the parameter's colour
        assert np.array_equal(colors_at(ax, rows, cols - 0.3), colors_at(ax, cols, rows - 0.3))


def test_reordering_gathers_a_nearest_neighbour_graph():
    def bandwidth(ax):
        return np.abs(np.subtract(*np.nonzero(~ax.images[0].get_array().mask))).max()

    W = sm.Operator(sm.neighbors(torch.rand(250, 2), 4), torch.rand(1000))
    assert bandwidth(sm.plot.spy(W, order="rcm")) < 50 < 200 < bandwidth(sm.plot.spy(W))


@pytest.mark.parametrize(
    ("shape", "groups"), [((9, 9), None), ((9, 9), np.arange(9) % 2), ((6, 9), None), ((0, 3), None)]
)
def test_reordered_nodes_keep_their_numbers(shape, groups):
    matrix = torch.rand(shape) * (torch.rand(shape) < 0.3)
    ax = sm.plot.spy(sm.as_operator(matrix), order="rcm", groups=groups)
    rows, cols = (
        [int(t.get_text()) for t in a.get_ticklabels(groups is not None)] for a in (ax.yaxis, ax.xaxis)
    )
    assert (sorted(rows), sorted(cols)) == (list(range(shape[0])), list(range(shape[1])))
    assert not rows or np.array_equal(ax.images[0].get_array().filled(0), matrix[rows][:, cols])
    assert groups is None or (rows == cols and groups[rows].tolist() == sorted(groups))


def test_constants_signs_and_sums_are_told_apart():
    pattern = sm.Pattern(2, [0, 0, 1, 1, 1], [0, 1, 0, 1, 1], [-1, 0, 0, 0, 1], [-2.5, 1, -1, 1, 1])
    ax = sm.plot.spy(pattern)
    assert [text.get_text() for text in ax.texts] == ["=−2.5", "0", "−0", "Σ"]
    assert [text.get_text() for text in ax.get_legend().texts] == ["constant", "several parameters"]


@pytest.mark.parametrize("name", ["general", "grid laplacian", "skew", "constant"])
def test_the_values_are_the_matrix(name, device):
    layer = sm.nn.Linear(pattern_named(name), device=device, dtype=torch.float64)
    want = dense(layer.pattern, layer.theta).numpy(force=True)
    image = sm.plot.spy(layer).images[0]
    np.testing.assert_allclose(image.get_array().filled(0), want, atol=1e-12)
    assert image.get_array().count() == layer.pattern.nnz
    top = np.abs(want).max()
    assert image.get_clim() == pytest.approx((-top if want.min() < 0 else 0, top))


def test_signs_zeros_gaps_and_nan_look_different():
    theta = torch.tensor([-2, 0, 2, float("nan"), float("inf"), 1], dtype=torch.bfloat16)
    colors = cell_colors(sm.plot.spy(sm.Operator(sm.triangular(3), theta)), (3, 3))
    assert colors[0, 0].argmax() == 2 and colors[1, 1].argmax() == 0
    assert np.ptp(colors[1, 0]) < 5 and colors[1, 0].max() < 235 and (colors[0, 1] == WHITE).all()
    assert (colors[2, :2] == MAGENTA).all()


def test_complex_values_are_drawn_as_magnitudes():
    W = sm.Operator(sm.grid(2), torch.tensor([3 + 4j]))
    assert sm.plot.spy(W).images[0].get_array().max() == 5
    assert sm.plot.fields(W.pattern, W.theta).axes[0].images[0].get_array().max() == 5
    assert sm.plot.graph(W).figure.axes[1].get_ylabel() == "magnitude"


def test_complex_values_show_their_phase():
    values = torch.tensor([2, 2j, -2, -2j, 0.5, 0, complex("nan")])
    line = sm.grid(8)
    matrix, graph = (
        sm.plot.spy(sm.Operator(sm.diagonals(7, [0]), values)),
        sm.plot.graph(sm.Operator(line, values)),
    )
    field, edges = sm.plot.fields(line, values).axes[0], only(graph, LineCollection)
    for ax, colors in (
        (matrix, colors_at(matrix, range(7), range(7))),
        (field, colors_at(field, range(7), 0)),
        (graph, 255 * edges.get_colors()[np.argsort([ends[0, 0] for ends in edges.get_segments()]), :3]),
    ):
        bar = ax.figure.axes[2]
        assert bar.get_ylabel() == "phase"
        assert np.abs(colors[:4] - colors_at(bar, 0.5, np.pi * np.array([0, 0.5, -0.92, -0.5]))).max() < 35
        assert colors[:4].argmax(1).tolist() == [0, 1, 2, 2] and np.ptp(colors[5]) < 2
        assert colors[4].argmax() == 0 and colors[4].sum() > colors[0].sum() and tuple(colors[6]) == MAGENTA
    assert len(sm.plot.fields(line, values, cmap="gray").axes) == 2


def test_a_bin_shows_the_phase_of_its_largest_value():
    W = sm.Operator(
        sm.Pattern(10**5, [0, 1, 99_998, 99_999], [0, 1, 0, 1]), torch.tensor([1, -3, 3, -1 + 0j])
    )
    overlay = sm.plot.spy(W).images[1].get_array()
    assert overlay[overlay[..., 3] > 0][:, :3].argmax(1).tolist() == [2, 0]


def test_a_bin_shows_its_value_furthest_from_zero():
    pattern = sm.Pattern(10**5, [0, 1, 99_998, 99_999], [0, 1, 0, 1])
    image = sm.plot.spy(sm.Operator(pattern, torch.tensor([1.0, -3, 2, -1])), color="value").images[0]
    assert image.get_array().compressed().tolist() == [-3, 2]


def test_names_stay_text_and_stay_with_their_nodes():
    names = ["$x_^$", "<b>", r"$\nothing$"]  # as formulas, two of them would fail to draw
    ax = sm.plot.spy(sm.triangular((3, 2)).with_labels(names, names[:0:-1]))
    ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_yticklabels()] == names
    assert [label.get_text() for label in ax.get_xticklabels()] == names[:0:-1]
    ax = sm.plot.graph(path().with_labels(names))
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.texts] == names
    ax = sm.plot.spy(sm.banded(1000, 1, 1).with_labels([f"node {k}" for k in range(1000)]))
    assert 10 < len(ax.get_yticks()) < 60
    assert [label.get_text() for label in ax.get_yticklabels()] == [f"node {k}" for k in ax.get_yticks()]


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (1, 1), (3, 3), (2, 900)])
@pytest.mark.parametrize("plot", [sm.plot.spy, sm.plot.graph])
def test_empty_patterns_draw_on_the_given_axes(shape, plot):
    figure = Figure()
    pattern = sm.Pattern(shape, [], [])
    for obj, ax in zip((pattern, sm.Operator(pattern, torch.ones(0))), figure.subplots(2), strict=True):
        assert plot(obj, ax=ax) is ax
    figure.draw_without_rendering()
    assert not plt.get_fignums()


def test_a_grid_is_drawn_at_its_pixels():
    grid = sm.grid((2, 3), mask=[[1, 0, 1], [0, 0, 1]])
    ax = sm.plot.graph(grid)
    assert only(ax, PathCollection).get_offsets().tolist() == [[0, 0], [2, 0], [2, 1]] and ax.yaxis_inverted()
    assert [segment.tolist() for segment in only(ax, LineCollection).get_segments()] == [[[2, 0], [2, 1]]]
    assert not any(isinstance(artist, Quiver) for artist in ax.collections)
    volume = only(sm.plot.graph(sm.grid((2, 2, 3, 3))), PathCollection).get_offsets()
    assert len(np.unique(volume, axis=0)) == 36


def test_edges_that_would_overlap_are_bent_apart():
    for pattern, count in ((sm.grid(3, periodic=True), 3), (sm.grid(2, symmetric=False, self_loops=True), 4)):
        curves = only(sm.plot.graph(pattern), LineCollection).get_segments()
        middles = np.array([curve[len(curve) // 2] for curve in curves])
        assert len(np.unique(middles.round(2), axis=0)) == count
        assert (np.abs(middles - middles.round()).max(1) > 0.1).all()


def test_arrows_follow_the_signal_and_take_the_colour_of_the_weight():
    W = sm.Operator(sm.graph([("a", "b"), ("c", "b")]), torch.tensor([-1.0, 1.0]))
    ax = sm.plot.graph(W, pos={"b": (0, 0), "a": (-1, 0), "c": (0, 1)})
    arrows = only(ax, Quiver)
    assert (arrows.U.tolist(), arrows.V.tolist(), arrows.angles) == ([1, 0], [0, -1], "xy")
    assert colors_at(ax, [-0.38, 0], [0, 0.38]).argmax(-1).tolist() == [2, 0]


def test_layouts_repeat_and_ignore_the_weights():
    pattern = sm.graph(nx.disjoint_union(nx.cycle_graph(5), nx.path_graph(3)))
    a, b = (sm.plot.graph(sm.Operator(pattern, torch.randn(7))) for _ in range(2))
    assert np.array_equal(only(a, PathCollection).get_offsets(), only(b, PathCollection).get_offsets())
    assert len(only(a, LineCollection).get_segments()) == 7


def test_a_bipartite_graph_runs_from_left_to_right():
    ax = sm.plot.graph(sm.graph([("a", "y"), ("b", "x")], sources=["a", "b", "c"], targets=["x", "y"]))
    places = {text.get_text(): tuple(text.xy) for text in ax.texts}
    edges = {tuple(map(tuple, segment)) for segment in only(ax, LineCollection).get_segments()}
    assert edges == {(places["a"], places["y"]), (places["b"], places["x"])}
    assert places["a"][0] == places["c"][0] < places["x"][0] == places["y"][0]


def test_tied_edges_share_a_colour():
    ax = sm.plot.graph(sm.grid(4).tie([0, 1, 0]))
    first, second, third = only(ax, LineCollection).get_colors().tolist()
    assert first == third != second


def test_fields_are_the_weights_at_their_pixels(device):
    theta = torch.tensor([1, 2, 3, 4, 5, -8, float("nan")], device=device, requires_grad=True)
    figure = sm.plot.fields(sm.grid((2, 3)), theta)
    across, down = (ax.images[0] for ax in figure.axes[:2])
    assert [ax.get_title() for ax in figure.axes[:2]] == ["offset (0, 1)", "offset (1, 0)"]
    assert across.get_array().tolist() == [[1, 2, None], [3, 4, None]]
    assert down.get_array().tolist() == [[5, -8, None], [None] * 3]
    assert across.get_clim() == down.get_clim() == (-8, 8)
    assert colors_at(figure.axes[1], [2, 2], [0, 1]).tolist() == [list(MAGENTA), list(WHITE)]


def test_fields_of_a_line_and_of_a_volume():
    line = sm.plot.fields(sm.grid(3, share=True), torch.tensor([2.0]))
    assert line.axes[0].images[0].get_array().tolist() == [[2, 2, None]]
    volume = sm.grid((3, 1, 2), offsets=[(0, 0, 1)])
    for at, value in ((None, 1), (-1, 2), ([0], 0)):
        figure = sm.plot.fields(volume, torch.arange(3.0), at=at)
        assert figure.axes[0].images[0].get_array().tolist() == [[value, None]]
        assert figure.get_suptitle() == f"slice [{value}, :, :]"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sm.plot.spy(torch.eye(2)), TypeError, "sm.as_operator"),
        (lambda: sm.plot.spy(path(), color="red"), ValueError, "'density'"),
        (lambda: sm.plot.spy(path(), color="value"), ValueError, "a Pattern has none"),
        (lambda: sm.plot.spy(path(), ax=[]), TypeError, "one matplotlib Axes"),
        (lambda: sm.plot.spy(sm.Operator(path(), torch.ones(3, 2))), ValueError, r"theta\[0\]"),
        (lambda: sm.plot.spy(sm.nn.Linear(path(), device="meta")), ValueError, "meta"),
        (lambda: sm.plot.spy(path(), cmap="no such map"), ValueError, "no such map"),
        (lambda: sm.plot.spy(path(), norm="cubic"), ValueError, "'log'"),
        (lambda: sm.plot.spy(path(), norm="log", vmin=0), ValueError, "above 0"),
        (lambda: sm.plot.spy(path(), norm=plt.Normalize(), vmax=1), ValueError, "limits itself"),
        (lambda: sm.plot.spy(path(), vmin=2, vmax=1), ValueError, "below vmax"),
        (lambda: sm.plot.spy(path(), vmax=float("nan")), ValueError, "finite number"),
        (lambda: sm.plot.spy(path(), colorbar="no"), TypeError, "True or False"),
        (lambda: sm.plot.spy(path(), groups=[0, 1]), ValueError, "2 items but there are 3"),
        (lambda: sm.plot.spy(path(), groups="abc"), TypeError, "one item per node"),
        (lambda: sm.plot.spy(path(), groups=np.eye(3)), TypeError, "one label per node"),
        (lambda: sm.plot.spy(sm.triangular((2, 3)), groups=[0, 1]), ValueError, "row_groups"),
        (lambda: sm.plot.graph(path(), node_color="reddish"), ValueError, "must be a colour"),
        (lambda: sm.plot.graph(path(), node_color=[0.5, 0.1]), ValueError, "2 items"),
        (lambda: sm.plot.graph(path(), node_color={0: "a"}), ValueError, "has no 1"),
        (lambda: sm.plot.graph(path(), node_size=-1), ValueError, "at least 0"),
        (lambda: sm.plot.graph(path(), width=[1, 2, 3]), ValueError, "2 parameters"),
        (lambda: sm.plot.graph(path(), width=[1, -2]), ValueError, "at least 0"),
        (lambda: sm.plot.layers(torch.nn.Linear(2, 2)), ValueError, "sparsify"),
        (lambda: sm.plot.layers(path()), TypeError, "torch.nn.Module"),
        (lambda: sm.plot.layers(sm.nn.Linear(path(), device="meta")), ValueError, "meta"),
        (lambda: sm.plot.fields(sm.grid(3)), TypeError, "has none"),
        (lambda: sm.plot.fields(sm.nn.Linear(sm.grid(3)), torch.ones(2)), TypeError, "its own"),
        (lambda: sm.plot.fields(sm.nn.Linear(path())), ValueError, "sm.grid"),
        (lambda: sm.plot.fields(sm.grid(3), torch.ones(2), axes=[]), ValueError, "each of 1 offsets"),
        (lambda: sm.plot.fields(sm.grid(3), torch.ones(2), axes=[1]), TypeError, "matplotlib Axes"),
        (lambda: sm.plot.graph(path(), pos={0: (0, 0)}), ValueError, "has no 1"),
        (lambda: sm.plot.graph(path(), pos=np.zeros((3, 4))), ValueError, r"shape \(3, 4\)"),
        (lambda: sm.plot.graph(path(), ax=Figure().add_subplot(projection="3d")), TypeError, "flat Axes"),
        (lambda: sm.plot.graph(path(), strongest=1), ValueError, "a Pattern has none"),
        (lambda: sm.plot.graph(sm.nn.Linear(path()), strongest=0.1), TypeError, "an integer"),
        (lambda: sm.plot.graph(path(), self_loops="no"), TypeError, "True or False"),
        (lambda: sm.plot.spy(path(), order="degree"), ValueError, "'rcm'"),
        (lambda: sm.plot.layers(sm.nn.Linear(path()), color="param"), ValueError, "'density'"),
        (lambda: sm.plot.graph(sm.grid((4096, 4096))), ValueError, "sm.plot.spy"),
        (lambda: sm.plot.graph(sm.banded(60_000, 1, 1)), ValueError, "pos="),
        (lambda: sm.plot.fields(path(), torch.ones(2)), ValueError, "sm.grid"),
        (lambda: sm.plot.fields(sm.grid(3).untie(), torch.ones(4)), ValueError, "grid's order"),
        (lambda: sm.plot.fields(sm.grid(3), torch.ones(3)), ValueError, "3 values"),
        (lambda: sm.plot.fields(sm.grid(3), torch.ones(2, 2)), ValueError, "one matrix"),
        (lambda: sm.plot.fields(sm.grid(3, offsets=[]), torch.ones(0)), ValueError, "0 offsets"),
        (lambda: sm.plot.fields(sm.grid((2, 1, 1)), torch.ones(1), at=2), ValueError, r"sizes \(2,\)"),
    ],
)
def test_errors_leave_no_figure_behind(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert not plt.get_fignums()
