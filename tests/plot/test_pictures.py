"""Binning, the pictures that need no matplotlib, and the manual's gallery."""

import inspect
import io
import re
import runpy
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

import structmat as sm
from structmat.pattern import binning
from structmat.pattern.binning import Bins, density
from tests.helpers import PATTERNS, ROOT, pattern_named, run_python


def shares_of(pattern, size):
    """The mean of the dense mask over each bin."""
    mask = np.zeros(pattern.shape)
    mask[pattern.terms.rows, pattern.terms.cols] = 1
    tops, lefts = (range(0, n, step) for n, step in zip(pattern.shape, size, strict=True))
    means = [mask[i : i + size[0], j : j + size[1]].mean() for i in tops for j in lefts]
    return np.reshape(means, (len(tops), len(lefts)))


@pytest.mark.parametrize("name", [*PATTERNS, "triangle laplacian"])
def test_density_is_the_mean_of_the_mask(name, monkeypatch):
    monkeypatch.setattr(binning, "_PIECES_AT_ONCE", 50)
    pattern = pattern_named(name) if name in PATTERNS else sm.triangular(30).laplacian()
    size = (pattern.shape[0] // 11 + 2, pattern.shape[1] // 7 + 1)
    found = density(pattern._structure, Bins(pattern.shape, size))
    np.testing.assert_allclose(found, shares_of(pattern, size))


@pytest.mark.parametrize("make", [sm.triangular, sm.symmetric, sm.toeplitz, lambda n: sm.banded(n, 300, 50)])
def test_the_estimate_for_many_runs_is_close(make, monkeypatch):
    monkeypatch.setattr(binning, "EXACT_LIMIT", 0)
    pattern = make(640)
    found, want = density(pattern._structure, Bins(pattern.shape, (64, 64))), shares_of(pattern, (64, 64))
    assert np.abs(found - want).max() < 0.03 and not found[want == 0].any()


def test_entries_of_a_matrix_with_over_2_to_the_63_places_are_told_apart():
    n = 2**40
    pattern = sm.Pattern(n, [0, 2**24, 0, n - 1], [0, 0, 0, n - 1])
    assert (density(pattern._structure, Bins((n, n), (n // 2, n // 2))) * 2.0**78).tolist() == [
        [2, 0],
        [0, 1],
    ]


def test_print_marks_each_entry_of_a_small_pattern():
    assert str(sm.triangular((2, 3))) == "Pattern(shape=(2, 3), nnz=3, n_params=3)\n■ · ·\n■ ■ ·"
    assert str(sm.Pattern((0, 3), [], [])) == "Pattern(shape=(0, 3), nnz=0, n_params=0)"


def cells(pattern):
    return [line[1:-1:2] for line in str(pattern).splitlines() if line.startswith("│")]


def test_print_shades_by_density():
    assert cells(sm.triangular(2000)) == ["█" * k + "▒" + " " * (19 - k) for k in range(20)]
    assert cells(sm.diagonals(10**6, [0])) == [" " * k + "░" + " " * (19 - k) for k in range(20)]
    assert cells(sm.toeplitz((1, 5000))) == ["█" * 20]


def test_print_scales_the_shades_to_an_even_density():
    pattern = sm.random(1000, density=0.01, seed=0)
    shares, shades = shares_of(pattern, (50, 50)).ravel(), np.array(list("".join(cells(pattern))))
    light, middle, dark = (shares[shades == shade] for shade in "░▒▓")
    assert light.max() < middle.min() and middle.max() < dark.min() and min(len(light), len(dark)) > 20
    assert str(pattern).endswith(f"from {100 * shares.min():.3g}% (░) to {100 * shares.max():.3g}% (▓) full")


@pytest.mark.parametrize("make", [lambda: sm.grid((4096, 4096)), lambda: sm.triangular(10**5)])
def test_huge_patterns_are_not_listed(make):
    pattern = make()
    tracemalloc.start()
    try:
        lines, image = cells(pattern), Image.open(io.BytesIO(pattern._repr_png_()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50e6 < pattern.nnz and max(image.size) < 300
    assert all(line[k] != " " for k, line in enumerate(lines)) and lines[0][-1] == " "


def test_the_notebook_image_shows_the_entries():
    mask = np.random.default_rng(0).random((5, 7)) < 0.5
    pixels = np.asarray(Image.open(io.BytesIO(sm.from_mask(mask)._repr_png_())).convert("L"))
    zoom = (len(pixels) - 2) // 5
    assert np.array_equal(pixels[zoom // 2 :: zoom, zoom // 2 :: zoom] < 128, mask)
    assert sm.Pattern((0, 3), [], [])._repr_png_() is None


def test_an_operator_has_a_notebook_image_of_its_values(device):
    def colors(*values, **options):
        W = sm.Operator(sm.triangular(3), torch.tensor(values, device=device, **options))
        return np.asarray(Image.open(io.BytesIO(W._repr_png_()))).astype(int)[12::24, 12::24]

    found = colors(-2, 0, 2, 0.2, torch.nan, 1, dtype=torch.bfloat16, requires_grad=True)
    assert (found[0, 0].argmax(), found[1, 1].argmax(), np.ptp(found[1, 0])) == (2, 0, 0)
    assert found[1, 1].sum() < found[2, 0].sum() < 600 and found[2, 1].tolist() == [255, 0, 255]
    assert (found[0, 1] == 255).all() and (colors(*[0.0] * 6)[0, 0] < 255).all()
    assert colors(1, 1j, -1, 1, 1, 1)[[0, 1, 1], [0, 0, 1]].argmax(1).tolist() == [0, 1, 2]
    for theta in (torch.ones(3, 2), torch.ones(2, device="meta")):
        assert sm.Operator(sm.grid(3), theta)._repr_png_() is None
    sparse = sm.random(2000, density=0.02, seed=0)
    assert sm.Operator(sparse, torch.randn(80_000))._repr_png_() == sparse._repr_png_()


def test_only_sm_plot_needs_matplotlib():
    output = run_python("""
        import sys
        sys.modules["matplotlib"] = None
        import torch, structmat as sm
        grid = sm.grid(2)
        print(len(str(grid).splitlines()), sm.Operator(grid, torch.ones(1))._repr_png_()[1:4])
        for plot in (sm.plot.spy, sm.plot.graph, lambda grid: sm.plot.fields(grid, torch.ones(1))):
            try:
                plot(grid)
            except ImportError as error:
                print(error)
    """)
    assert output.startswith("3 b'PNG'") and output.count("pip install matplotlib") == 3


def test_the_gallery_draws_every_builder_and_its_images_exist():
    script = runpy.run_path(str(ROOT / "docs" / "draw_gallery.py"))
    functions = {name: getattr(sm, name) for name in sm.__all__ if inspect.isfunction(getattr(sm, name))}
    builders = {name for name, function in functions.items() if ".builders." in function.__module__}
    drawn = "".join(code for code, image in script["examples"]("gallery.md") if image)
    assert len(builders) >= 15 and builders <= set(re.findall(r"sm\.(\w+)\(", drawn))
    for page in script["PAGES"]:
        images = [image for _, image in script["examples"](page) if image]
        assert images == re.findall(r"images/(.*?)\)", (ROOT / "docs" / page).read_text(encoding="utf-8"))
        assert all((ROOT / "docs" / "images" / image).stat().st_size < 100_000 for image in images)
