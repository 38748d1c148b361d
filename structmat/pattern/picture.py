"""Small pictures of a pattern or an operator for terminals and notebooks. They need no plotting library."""

from __future__ import annotations

import struct
import zlib

import numpy as np
from torch import Tensor

from .._util.arrays import Array
from . import colors
from .binning import Bins, density, extremes, is_strip, looks_solid, padded_theta, scale_limits
from .structure import Structure

_TEXT_BINS, _IMAGE_BINS, _IMAGE_PIXELS = 20, 128, 256
_SHADES = np.array(["  ", "░░", "▒▒", "▓▓", "██"])
_PAPER, _FRAME, _RULE = (255, 255, 255), (150, 150, 150), (228, 228, 228)


def text(structure: Structure) -> str:
    """One mark per entry if the matrix is small, and otherwise shades of density."""
    if 0 in structure.shape:
        return ""
    bins = Bins.fitting(structure.shape, _TEXT_BINS)
    shares = density(structure, bins)
    if bins.area == 1:
        return "\n".join(" ".join(row) for row in np.where(shares > 0, "■", "·"))
    # Shades are read as ink, and only a full bin is black. Without one, the other three span the densities.
    limits, key = np.array([0, 0.25, 0.6, 0.97]), f"each cell is {bins.size[0]:,} × {bins.size[1]:,}"
    low, high = shares.min(initial=1, where=shares > 0), shares.max()
    if 1.001 * low < high <= limits[-1]:
        limits[1:3] = np.linspace(low, high, 4)[1:3]
        key += f", and from {100 * low:.3g}% (░) to {100 * high:.3g}% (▓) full"
    lines = [f"│{''.join(row)}│" for row in _SHADES[np.digitize(shares, limits, right=True)]]
    rule = "──" * bins.counts[1]
    return "\n".join([f"┌{rule}┐", *lines, f"└{rule}┘", key])


def png(structure: Structure, theta: Tensor | None = None) -> bytes | None:
    """An image of the values, or else of the density. It is `None` for an empty shape, a batch or a meta θ."""
    if 0 in structure.shape or (theta is not None and (theta.dim() > 1 or theta.is_meta)):
        return None
    bins = Bins.fitting(structure.shape, _IMAGE_BINS)
    shares = density(structure, bins)
    if theta is None or (bins.area > 1 and looks_solid(shares)):
        low, top = scale_limits(shares)
        ink = colors.ramp(colors.DENSITY, np.log(np.maximum(shares, low) / low) / np.log(top / low))
    else:
        values = extremes(structure, padded_theta(theta), bins)[0]
        ink, shares = _value_colors(np.ma.filled(values, 0)), ~np.ma.getmaskarray(values)
    image = np.where(shares[..., None] > 0, (255 * ink).round(), _PAPER)
    zoom = [min(24, _IMAGE_PIXELS // max(bins.counts))] * 2
    if is_strip(structure.shape):
        zoom = [max(zoom[0], 32 // count) for count in bins.counts]
    image = image.repeat(zoom[0], 0).repeat(zoom[1], 1)
    if bins.area == 1 and min(zoom) >= 6:
        image[zoom[0] :: zoom[0]] = image[:, zoom[1] :: zoom[1]] = _RULE
    framed = np.full((image.shape[0] + 2, image.shape[1] + 2, 3), _FRAME, dtype=np.uint8)
    framed[1:-1, 1:-1] = image
    return _encode(framed)


def _value_colors(values: Array) -> Array:
    """As in `plot.spy`, on a linear scale that a few outliers do not stretch."""
    finite = np.isfinite(values)
    values = np.where(finite, values, 0)
    sizes = np.abs(values)
    shares = sizes / (np.quantile(sizes[sizes > 0], 0.98, method="higher") if sizes.any() else 1)
    if values.dtype.kind == "c":
        ink = colors.of_complex(values, shares)
    elif (values < 0).any():
        ink = np.where(
            values[..., None] < 0, *(colors.ramp(c, shares) for c in (colors.NEGATIVE, colors.POSITIVE))
        )
        ink[values == 0] = colors.ramp([colors.ZERO], np.zeros(()))
    else:
        ink = colors.ramp(colors.ONE_SIGN, shares)
    ink[~finite] = colors.ramp([colors.NOT_FINITE], np.zeros(()))
    return ink


def _encode(image: Array) -> bytes:
    """8-bit RGB as PNG. Each line starts with the filter type 0."""
    height, width, _ = image.shape
    lines = np.pad(image.reshape(height, -1), ((0, 0), (1, 0)))
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(lines.tobytes()),
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
