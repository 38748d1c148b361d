"""Reading what a plot has drawn."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

WHITE, MAGENTA = (255, 255, 255), (255, 0, 255)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def rendered(figure):
    """RGB, with the bottom row first."""
    figure.canvas.draw()
    return np.asarray(figure.canvas.buffer_rgba())[::-1, :, :3].astype(int)


def colors_at(ax, x, y):
    """The rendered RGB at data coordinates."""
    pixels = rendered(ax.figure)
    x, y = np.broadcast_arrays(x, y)
    across, up = ax.transData.transform(np.stack([x.ravel(), y.ravel()], 1)).astype(int).T
    return pixels[up, across].reshape(*x.shape, 3)


def colors_inside(ax):
    """The RGB of every pixel within the frame."""
    pixels = rendered(ax.figure)
    left, bottom, right, top = ax.bbox.extents.astype(int)
    return pixels[bottom + 3 : top - 3, left + 3 : right - 3].reshape(-1, 3)


def only(ax, kind):
    (found,) = [artist for artist in ax.collections if isinstance(artist, kind)]
    return found


def legend(ax):
    return [text.get_text() for text in ax.get_legend().texts]
