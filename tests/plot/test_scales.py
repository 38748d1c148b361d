"""Colour scales, bins, zooming and groups."""

import io
import pickle
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.colors import BoundaryNorm, CenteredNorm, LogNorm, Normalize, SymLogNorm

import structmat as sm
from structmat.pattern import binning
from structmat.plot.scales import Style, fitted
from tests.plot.pictures import WHITE, close_figures, colors_at, colors_inside, legend  # noqa: F401

# matplotlib 3.9 calls pyparsing by its older names.
pytestmark = pytest.mark.filterwarnings("error", "ignore::pyparsing.PyparsingDeprecationWarning")


def full(values):
    return sm.Operator(sm.from_mask(np.ones(values.shape)), torch.as_tensor(values).flatten())


def on_a_line(theta):
    return sm.Operator(sm.grid(len(theta) + 1), theta)


def bar_of(figure):
    return figure.axes[-1]._colorbar


PLOTS = [sm.plot.spy, sm.plot.graph, sm.plot.fields]


@pytest.mark.parametrize("plot", PLOTS)
def test_outliers_are_clipped_and_the_bar_shows_it(plot):
    theta = torch.linspace(-1, 1, 60)
    assert bar_of(plot(on_a_line(theta)).figure).extend == "neither"
    theta[20:22] = 500
    bar = bar_of(plot(on_a_line(theta)).figure)
    assert (bar.norm.vmin, bar.norm.vmax, bar.extend) == (-1, 1, "max")


@pytest.mark.parametrize("plot", PLOTS)
def test_colour_arguments_are_matplotlibs(plot):
    W = on_a_line(torch.tensor([1.0, 2, 4, 8]))
    bar = bar_of(plot(W, cmap="magma", norm="log", vmin=2, vmax=torch.tensor(100)).figure)
    assert isinstance(bar.norm, LogNorm)
    assert (bar.cmap.name, bar.norm.vmin, bar.norm.vmax, bar.extend) == ("magma", 2, 100, "min")
    shared = Normalize(0, 3)
    assert bar_of(plot(W, norm=shared).figure).norm is shared and shared.vmax == 3
    assert len(plot(W, colorbar=False).figure.axes) == len(plot(W).figure.axes) - 1


@pytest.mark.parametrize("count", [30, 300, 30_000])
def test_only_weights_over_decades_get_a_log_scale(count):
    rng = np.random.default_rng(0)
    for values in (rng.normal(size=count), rng.random(count), rng.laplace(size=count)):
        assert type(fitted(values, Style()).norm) is Normalize
        assert type(fitted(np.append(values, 1e6), Style()).norm) is Normalize
    wide = 10 ** rng.uniform(0, 4, count)
    assert type(fitted(wide, Style()).norm) is LogNorm
    assert type(fitted(wide * rng.choice([-1, 1], count), Style()).norm) is SymLogNorm
    assert type(fitted(wide, Style(norm="linear")).norm) is Normalize


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm": "log"},
        {"vmin": -1, "vmax": 9},
        {"norm": CenteredNorm()},
        {"norm": BoundaryNorm([-4, -1, -0.005, 0.005, 4], 256)},
    ],
)
def test_small_weights_show_their_sign_and_differ_from_no_entry(options):
    ax = sm.plot.spy(full(np.array([[-3, -0.02], [0.02, 3]])), **options)
    colors = colors_at(ax, [0, 1, 0, 1], [0, 0, 1, 1])
    assert colors.argmax(1).tolist() == [2, 2, 0, 0] and (colors.min(1) < 150).all()


def test_one_limit_keeps_zero_in_the_middle():
    W = full(np.array([[-3.0, 1.0]]))
    assert (
        sm.plot.spy(W, vmax=2).images[0].get_clim() == sm.plot.spy(W, vmin=-2).images[0].get_clim() == (-2, 2)
    )


def test_a_zero_does_not_vanish_on_a_log_scale():
    W = on_a_line(torch.tensor([0, 1, 100, 1e4]))
    ax = sm.plot.spy(W)
    assert legend(ax) == legend(sm.plot.graph(W)) == ["0 or less"]
    assert (colors_at(ax, [1, 0], [0, 0]) == [[165] * 3, WHITE]).all()
    assert (colors_at(sm.plot.fields(W).axes[1], [0, 4], [0, 0]) == [[165] * 3, WHITE]).all()


@pytest.mark.parametrize("n", [300, 448, 20_000])
def test_signs_show_at_any_size_in_the_colours_of_the_bar(n):
    pattern = sm.random(n, density=20_000 / n**2, seed=0)
    ax = sm.plot.spy(sm.Operator(pattern, torch.randn(pattern.n_params)))
    ax.figure.set_size_inches(4, 3)  # after the bins were first chosen
    colors = np.unique(colors_inside(ax), axis=0)
    allowed = np.vstack([ax.images[0].cmap(np.arange(1023), bytes=True)[:, :3], WHITE])
    assert np.abs(colors[:, None] - allowed).max(2).min(1).max() <= 1
    assert (colors[:, 0] > colors[:, 2] + 80).any() and (colors[:, 2] > colors[:, 0] + 80).any()


def test_large_positive_operators_show_values_unless_that_says_nothing():
    def label(pattern, values):
        return bar_of(sm.plot.spy(sm.Operator(pattern, values(pattern.n_params))).figure).ax.get_ylabel()

    assert label(sm.banded(3000, 1, 1), torch.rand).startswith("value")
    assert label(sm.banded(3000, 1, 1), torch.ones).startswith("density")
    assert label(sm.random(3000, density=0.02, seed=0), torch.rand).startswith("density")


def test_a_short_theta_that_fills_a_huge_matrix_is_sampled(monkeypatch):
    patterns = (sm.toeplitz(900), sm.toeplitz(900).laplacian())
    operators = [sm.Operator(pattern, torch.linspace(-1, 1, 1799)) for pattern in patterns]
    exact = sm.plot.spy(operators[0]).images[0].get_array()
    monkeypatch.setattr(binning, "WALK_LIMIT", 1000)
    sampled = sm.plot.spy(operators[0]).images[0].get_array()
    assert sampled.count() == exact.count() and 0 < np.abs(np.abs(sampled) - np.abs(exact)).max() < 0.01
    huge = sm.plot.spy(sm.Operator(sm.toeplitz(20_000), torch.linspace(-1, 1, 39_999))).images[0].get_array()
    assert huge.count() > 0.99 * huge.size and huge[0, -3] * huge[-3, 0] < -0.9
    image = sm.plot.spy(operators[1]).images[0]
    want = operators[1].diagonal()[:: image.bins.size[0]]
    np.testing.assert_allclose(image.get_array().diagonal()[:100], want[:100], rtol=1e-3)


@pytest.mark.parametrize("pattern", [sm.banded(10**5, 2, 1), sm.banded(10**5, 2, 1).select(None, None)])
def test_zooming_bins_again(pattern):
    W = sm.Operator(pattern, torch.randn(pattern.n_params))
    want = W.to_scipy()[70_000:70_010, 69_998:70_008].toarray()
    ax = sm.plot.spy(W)
    W.theta.zero_()  # training goes on
    before = ax.images[0].get_array().copy()
    ax.set(xlim=(69_997.5, 70_007.5), ylim=(70_009.5, 69_999.5))
    rows, cols = np.indices(want.shape)
    assert np.array_equal((colors_at(ax, cols + 69_998, rows + 70_000) != WHITE).any(-1), want != 0)
    assert np.array_equal(ax.images[0].get_array().filled(0), want)
    assert bar_of(ax.figure).ax.get_ylabel() == "value"
    ax.set(xlim=(-50, -10))
    assert (colors_inside(ax) == WHITE).all()
    ax.set(xlim=(-0.5, 10**5 - 0.5), ylim=(10**5 - 0.5, -0.5))
    assert (colors_inside(ax) != WHITE).any() and ax.images[0].get_array().count() > 0.8 * before.count()


def test_zooming_moves_the_density_scale_and_the_names():
    ax = sm.plot.spy(sm.diagonals(5000, [0]).with_labels([f"${k}" for k in range(5000)]))
    assert pickle.loads(pickle.dumps(ax.figure)).axes[0].images[0].norm.vmax < 0.2
    ax.set(xlim=(99.5, 103.5), ylim=(103.5, 99.5))
    ax.figure.savefig(io.BytesIO(), format="pdf")
    assert np.array_equal(ax.images[0].get_array().filled(0), np.eye(4)) and ax.images[0].norm.vmax == 1
    assert [label.get_text() for label in ax.get_xticklabels()] == ["$100", "$101", "$102", "$103"]


def test_groups_order_rule_and_name_the_nodes():
    values, kinds = np.arange(1.0, 26).reshape(5, 5), ["b", "a", None, "b", "a"]
    W = full(values)
    W = sm.Operator(W.pattern.with_labels(list("vwxyz")), W.theta)
    by_name = dict(zip("zyxwv", kinds[::-1], strict=True))
    for groups in (kinds, by_name, pd.Series(by_name), (kinds, kinds)):
        ax = sm.plot.spy(W, groups=groups)
        order = [1, 4, 0, 3, 2]
        assert np.array_equal(ax.images[0].get_array(), values[order][:, order])
        assert [label.get_text() for label in ax.get_xticklabels()] == ["a", "b", "no label"]
        assert ax.get_yticks().tolist() == [0.5, 2.5, 4]
        assert [label.get_text() for label in ax.get_yticklabels(minor=True)] == list("wzvyx")
        assert [line.get_ydata()[0] for line in ax.lines[:2]] == [1.5, 3.5] and len(ax.lines) == 4
    ax = sm.plot.spy(full(values[:2]), groups=(None, torch.tensor([10, 2, 10, 2, 2])))
    assert np.array_equal(ax.images[0].get_array(), values[:2, [1, 3, 4, 0, 2]])


def test_control_characters_give_a_valid_svg():
    names = ["a\x00b", "_\x1b[0m$^$", "\ud800\uffff<&"]
    pattern = sm.triangular(3).with_labels(names)
    model = torch.nn.ModuleDict({names[1]: sm.nn.Linear(pattern)})
    for drawn in (
        sm.plot.spy(pattern, groups=names),
        sm.plot.graph(pattern, node_color=names),
        sm.plot.layers(model),
    ):
        with plt.rc_context({"svg.fonttype": "none"}):
            drawn.figure.savefig(file := io.BytesIO(), format="svg")
        texts = set(ElementTree.fromstring(file.getvalue()).itertext())
        assert {r"a\x00b", r"_\x1b[0m$^$", r"\ud800\uffff<&"} <= texts


def test_layers_has_a_panel_for_each_sparse_layer(device):
    inner = torch.nn.Sequential(torch.nn.Linear(4, 4), sm.nn.Linear(sm.diagonals((2, 4), [0])))
    model = torch.nn.ModuleDict({"first": sm.nn.Linear(sm.triangular(4)), "head": inner}).to(device)
    first, last = sm.plot.layers(model, colorbar=False).axes
    assert (first.get_title(), last.get_title()) == (
        "first\n4 × 4, density 62.5%",
        "head.1\n2 × 4, density 25%",
    )
    assert last.images[0].get_array().compressed().tolist() == inner[1].theta.tolist()


def test_layers_shows_the_density_of_large_layers_and_of_their_rows_and_columns():
    masks = torch.rand(2, 128, 1024) < torch.tensor([0.1, 0.3])[:, None, None]
    masks[0, :32], masks[1, :, 5] = False, True
    model = torch.nn.ModuleList(sm.nn.Linear(sm.from_mask(mask)) for mask in masks)
    axes = sm.plot.layers(model, colorbar=False).axes
    axes[0].figure.canvas.draw()
    assert axes[0].images[0].get_clim() == axes[1].images[0].get_clim()
    for ax, mask, share in zip(axes, masks.double(), (0.1, 0.3), strict=True):
        shares = ax.images[0].get_array()[-8:]
        assert abs(shares.mean() - share) < 0.02 and shares.std() < 0.1
        rows, cols = ([steps.get_data().values for steps in side.patches] for side in ax.child_axes)
        steps = mask.mean(0).view(128, 8)
        assert np.allclose(rows, mask.mean(1))
        assert np.allclose(cols, np.stack([steps.amax(1), steps.amin(1), steps.mean(1)]))
    assert axes[0].child_axes[0].get_xlabel() == "32\nempty"
    for options in ({"color": "value"}, {"vmax": 1}):
        assert sm.plot.layers(model[0], **options).axes[1].get_ylabel().startswith("value")


@pytest.mark.parametrize("connectivity", [4, 8])
def test_fields_of_a_derived_operator(connectivity):
    grid = sm.grid((3, 4), connectivity=connectivity)
    theta = torch.rand(grid.n_params)
    theta[0] = 0
    W = sm.Operator(grid, theta).normalize("row")
    matrix, figure = W.to_dense(), sm.plot.fields(W, colorbar=False)
    assert len(figure.axes) == connectivity
    for ax in figure.axes:
        dy, dx = map(int, ax.get_title()[8:-1].split(","))
        want = [
            [
                matrix[4 * y + x, 4 * (y + dy) + x + dx].item()
                if 0 <= y + dy < 3 and 0 <= x + dx < 4
                else None
                for x in range(4)
            ]
            for y in range(3)
        ]
        assert ax.images[0].get_array().tolist() == want
        if connectivity == 8:
            cell = ax.get_subplotspec()
            assert (cell.rowspan.start, cell.colspan.start) == (dy + 1, dx + 1)


def test_fields_draws_on_given_axes():
    figure, axes = plt.subplots(2, 2)
    assert sm.plot.fields(sm.grid((2, 2)), torch.arange(4.0), axes=axes[:, 1], colorbar=False) is figure
    assert [len(ax.images) for ax in figure.axes] == [0, 1, 0, 1] and plt.get_fignums() == [figure.number]
    assert axes[1, 1].images[0].get_array().compressed().tolist() == [2, 3]
