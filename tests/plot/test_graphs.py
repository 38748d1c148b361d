"""Graphs: their layout, their edges and their nodes."""

import networkx as nx
import numpy as np
import pytest
import scipy.sparse
import torch
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.colors import to_rgba, to_rgba_array
from matplotlib.quiver import Quiver
from scipy.spatial import KDTree

import structmat as sm
from tests.helpers import path
from tests.plot.pictures import close_figures, colors_at, legend, only  # noqa: F401

# matplotlib 3.9 calls pyparsing by its older names.
pytestmark = pytest.mark.filterwarnings("error", "ignore::pyparsing.PyparsingDeprecationWarning")


def places(ax):
    return np.asarray(only(ax, PathCollection).get_offsets())


def has_arrows(ax):
    return any(isinstance(artist, Quiver) for artist in ax.collections)


def agreement(xy, classes):
    """The share of nodes whose nearest node is of their class."""
    return np.mean(classes[KDTree(xy).query(xy, [2])[1][:, 0]] == classes)


def test_components_are_packed_and_the_largest_fills_the_frame():
    parts = [nx.karate_club_graph(), nx.cycle_graph(5), nx.path_graph(2), nx.empty_graph(8)]
    graph = nx.disjoint_union_all(parts)
    ax = sm.plot.graph(sm.graph(graph))
    ax.figure.canvas.draw()
    xy = ax.transData.transform(places(ax)) / ax.figure.bbox.size
    assert np.ptp(xy, axis=0).min() > 0.8 and np.ptp(xy[:34], axis=0).prod() > 0.4
    for nodes in nx.connected_components(graph):
        own = xy[list(nodes)]
        assert ((xy >= own.min(0)) & (xy <= own.max(0))).all(1).sum() == len(nodes)


def test_a_large_graph_shows_its_communities_and_its_edges():
    graph = nx.planted_partition_graph(4, 300, 0.02, 0.0003, seed=0)
    classes = np.arange(1200) // 300
    ax = sm.plot.graph(sm.graph(graph), node_color=classes)
    xy, lines = places(ax), only(ax, LineCollection)
    assert agreement(xy, classes) > 0.9 and legend(ax) == ["0", "1", "2", "3"]
    assert KDTree(xy).query(xy, [2])[0].min() > 0.002 * np.ptp(xy)
    assert len(lines.get_segments()) == graph.number_of_edges() and min(lines.get_linewidths()) >= 0.4


def test_cora_shows_its_classes(data):
    file = np.load(data / "cora.npz")
    matrix = scipy.sparse.csr_array((file["adj_data"], file["adj_indices"], file["adj_indptr"]))
    ax = sm.plot.graph(sm.as_operator(matrix), node_color=file["labels"])
    assert agreement(places(ax), file["labels"]) > 0.65


@pytest.mark.parametrize(
    "graph", [nx.star_graph(600), nx.cycle_graph(300), nx.complete_graph(4), nx.path_graph(3)]
)
def test_no_two_nodes_share_a_place(graph):
    xy = places(sm.plot.graph(sm.graph(graph)))
    assert KDTree(xy).query(xy, [2])[0].min() > 0.1


def test_a_matrix_that_is_symmetric_in_value_gets_lines():
    W = sm.as_operator(nx.karate_club_graph())
    untied = sm.as_operator(W.to_dense())
    degree = untied.degree().rsqrt()
    for symmetric in (untied, sm.as_operator(degree[:, None] * W.to_dense() * degree)):
        ax = sm.plot.graph(symmetric)
        assert not has_arrows(ax) and len(only(ax, LineCollection).get_segments()) == 78
    assert has_arrows(sm.plot.graph(untied.normalize("row")))
    assert has_arrows(sm.plot.graph(sm.as_operator(torch.tensor([[0, 1e-9], [2e-9, 0]]))))


def test_self_loops_stay_out_of_the_colour_range():
    W = sm.Operator(path(), torch.tensor([1.0, 2.0])).add_diagonal(torch.tensor([2, 50.0, 50.0]))
    ax = sm.plot.graph(W)
    assert ax.figure.axes[1].get_ylim() == (0, 2) and legend(ax) == ["self-loop beyond the scale"]
    weak, *strong, loop, _ = only(ax, LineCollection).get_colors().tolist()
    assert weak != strong[0] == strong[1] != loop


def test_classes_have_the_colours_of_their_legend():
    labels = {"c": "b", "a": "b", "b": "_r"}
    for options in ({}, {"cmap": "Set1"}):
        ax = sm.plot.graph(path().with_labels(list("abc")), node_color=labels, **options)
        keys = {
            name: to_rgba(dot.get_color())
            for name, dot in zip(legend(ax), ax.get_legend().legend_handles, strict=True)
        }
        assert list(keys) == ["_r", "b"] and keys["b"] != keys["_r"] and len(ax.figure.axes) == 1
        assert list(map(tuple, only(ax, PathCollection).get_facecolors())) == [keys[labels[n]] for n in "abc"]


def test_a_vector_colours_the_nodes(device):
    vector = torch.tensor([-1.0, 0.5, 1], device=device, requires_grad=True)
    W = sm.Operator(path(), torch.tensor([1.0, 7.0]))
    ax = sm.plot.graph(W, node_color=vector, node_size=900)
    assert colors_at(ax, *(places(ax) + (0.05, 0)).T).argmax(1).tolist() == [2, 0, 0]
    assert {bar.get_ylabel(): bar.get_ylim() for bar in ax.figure.axes[1:]} == {
        "node value": (-1, 1),
        "weight": (0, 7),
    }
    ax = sm.plot.graph(W, node_color=vector, cmap="gray", vmin=0.5, vmax=1, colorbar=False)
    assert only(ax, PathCollection).get_facecolors()[:, 0].tolist() == [0, 0, 1] and len(ax.figure.axes) == 1


@pytest.mark.parametrize(
    "color", ["tab:red", (0.1, 0.2, 0.3), ["red", "#00ff00", "blue", "red"], np.eye(4)[:, :3]]
)
def test_colours_are_taken_as_given(color):
    ax = sm.plot.graph(sm.grid(4), node_color=color)
    assert (only(ax, PathCollection).get_facecolors() == to_rgba_array(color)).all() and not ax.get_legend()


def test_sizes_and_widths():
    W = sm.Operator(path(), torch.tensor([5.0, 1.0]))
    ax = sm.plot.graph(W, node_size=torch.tensor([10, 20, 30]), width=W.theta, pos=[(0, 0), (1, 0), (2, 0)])
    lines = only(ax, LineCollection)
    assert only(ax, PathCollection).get_sizes().tolist() == [10, 20, 30]
    assert {
        segment[0, 0]: w for segment, w in zip(lines.get_segments(), lines.get_linewidths(), strict=True)
    } == {0: 5, 1: 1}
    assert set(only(sm.plot.graph(W, width=3), LineCollection).get_linewidths()) == {3}


def lines_by_ends(ax):
    return {(*line[0], *line[-1]): line for line in only(ax, LineCollection).get_segments()}


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("direction", [(1, 0), (2, -3), (1, 2, 2)])
def test_edges_bend_around_nodes_in_their_way(symmetric, direction):
    pattern = sm.symmetric(5) if symmetric else sm.dense(5)
    ax = sm.plot.graph(pattern, pos=np.arange(5)[:, None] * direction, self_loops=False)
    ax.figure.draw_without_rendering()
    nodes, radius = ax.transData.transform(places(ax)), 10 * ax.figure.dpi / 72
    lines = list(map(ax.transData.transform, only(ax, LineCollection).get_segments()))
    assert len({tuple(line[len(line) // 2].round()) for line in lines}) == (10 if symmetric else 20)
    for line in lines:
        fine = np.linspace(line[:-1], line[1:], 20).reshape(-1, 2)
        assert (KDTree(fine).query(nodes)[0] < radius).sum() == 2


def test_edges_with_a_free_way_stay_straight():
    ax = sm.plot.graph(sm.graph(nx.complete_graph(3)), pos=[(0, 0), (2, 0), (1, 1)])
    assert [len(line) for line in only(ax, LineCollection).get_segments()] == [2, 2, 2]


def test_a_symmetric_pair_is_one_line_beside_arrows():
    pattern = sm.Pattern(3, [0, 1, 1, 2, 0], [1, 0, 2, 1, 2], [0, 0, 1, 1, 2], [1, 1, 1, -1, 1])
    W = sm.Operator(pattern, torch.tensor([1.0, 2, 3]))
    for obj in (pattern, W, sm.as_operator(W.to_dense())):
        ax = sm.plot.graph(obj, pos=[(0, 0), (1, 0), (0, 1)])
        lines = lines_by_ends(ax)
        assert len(lines) == 4 and len(only(ax, Quiver).U) == 3 and not lines[0, 0, 1, 0][:, 1].any()


def test_the_negative_of_a_tie_is_dashed():
    pattern = sm.Pattern(3, [1, 2, 0], [0, 1, 2], [0, 0, 1], [1, -1, -1])
    for obj, want in ((pattern, [1]), (sm.Operator(pattern, torch.ones(2)), [])):
        ax = sm.plot.graph(obj, pos=[(0, 0), (1, 0), (2, 1)])
        lines = only(ax, LineCollection)
        styles = zip(lines.get_segments(), lines.get_linestyles(), strict=False)
        assert [line[0, 0] for line, (_, dashes) in styles if dashes] == want


def test_positions_in_space_are_projected():
    points = np.indices((3, 3, 3)).reshape(3, -1).T
    ax = sm.plot.graph(sm.grid((3, 3, 3)), pos=dict(enumerate(torch.tensor(points))))
    view = np.linalg.lstsq(points, places(ax))[0]
    assert (
        np.allclose(points @ view, places(ax)) and np.allclose(view.T @ view, np.eye(2)) and view[2, 1] > 0.9
    )
    assert KDTree(places(ax)).query(places(ax), [2])[0].min() > 0.3
    widths = only(ax, LineCollection).get_linewidths()
    assert max(widths) > 2 * min(widths)
    flat = sm.plot.graph(path(), pos=[(0, 0, 5), (1, 0, 5), (1, 1, 5)])
    assert places(flat).tolist() == [[0, 0], [1, 0], [1, 1]]


def test_only_the_strongest_edges():
    W = sm.Operator(sm.graph(list(zip("abcd", "bcde", strict=True))), torch.tensor([1.0, -5, 4, 2]))
    ax = sm.plot.graph(W.add_diagonal(9.0), strongest=2, node_color=list("vwxyz"), node_size=range(300, 305))
    assert [text.get_text() for text in ax.texts] == list("bcd") and legend(ax)[
        -1
    ] == "the 2 strongest of 4 edges"
    assert only(ax, PathCollection).get_sizes().tolist() == [301, 302, 303]
    ax = sm.plot.graph(W, strongest=2, pos=[(k, 0) for k in range(5)])
    assert len(places(ax)) == 5 and set(lines_by_ends(ax)) == {(1, 0, 2, 0), (2, 0, 3, 0)}
    assert not sm.plot.graph(W, strongest=4).get_legend() and not len(places(sm.plot.graph(W, strongest=0)))


def test_a_mesh_has_no_colour_at_its_nodes_unless_asked():
    W = sm.Operator(sm.grid((11, 11)), torch.rand(220)).add_diagonal(torch.rand(121))
    ax = sm.plot.graph(W)
    assert len(only(ax, LineCollection).get_segments()) == 220 and legend(ax) == ["self-loops are left out"]
    assert len(only(ax, PathCollection).get_facecolors()) == 1
    assert len(only(sm.plot.graph(W, self_loops=True), LineCollection).get_segments()) == 341
