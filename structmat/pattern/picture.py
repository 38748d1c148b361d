"""Small pictures of a pattern for terminals and notebooks. They need no plotting library."""

from __future__ import annotations

import struct
import zlib

import numpy as np

from .._util.arrays import Array
from .binning import Bins, density, is_strip, scale_limits
from .structure import Structure

_TEXT_BINS, _IMAGE_BINS, _IMAGE_PIXELS = 20, 128, 256
_SHADES = np.array(["  ", "░░", "▒▒", "▓▓", "██"])
_PAPER, _FRAME, _RULE = (255, 255, 255), (150, 150, 150), (228, 228, 228)
#: The two ends of the density scale, here and in `plot.spy`.
LIGHTEST, DARKEST = (198, 219, 239), (8, 48, 107)


def text(structure: Structure) -> str:
    """One mark an entry if the matrix is small, and otherwise shades of density."""
    if 0 in structure.shape:
        return ""
    bins = Bins.fitting(structure.shape, _TEXT_BINS)
    shares = density(structure, bins)
    if bins.area == 1:
        return "\n".join(" ".join(row) for row in np.where(shares > 0, "■", "·"))
    # Shades are read as ink, so they follow the share itself, and only a full bin is black.
    levels = np.digitize(shares, [0, 0.25, 0.6, 0.97], right=True)
    lines = [f"│{''.join(row)}│" for row in _SHADES[levels]]
    rule = "──" * bins.counts[1]
    return "\n".join([f"┌{rule}┐", *lines, f"└{rule}┘", f"each cell is {bins.size[0]:,} × {bins.size[1]:,}"])


def png(structure: Structure) -> bytes | None:
    """The density image, or `None` for a matrix with no rows or no columns."""
    if 0 in structure.shape:
        return None
    bins = Bins.fitting(structure.shape, _IMAGE_BINS)
    shares = density(structure, bins)
    low, top = scale_limits(shares)
    shades = np.log(np.maximum(shares, low) / low) / np.log(top / low)
    ink = LIGHTEST + shades[..., None] * np.subtract(DARKEST, LIGHTEST)
    image = np.where(shares[..., None] > 0, ink.round(), _PAPER)
    zoom = [min(24, _IMAGE_PIXELS // max(bins.counts))] * 2
    if is_strip(structure.shape):
        zoom = [max(zoom[0], 32 // count) for count in bins.counts]
    image = image.repeat(zoom[0], 0).repeat(zoom[1], 1)
    if bins.area == 1 and min(zoom) >= 6:
        image[zoom[0] :: zoom[0]] = image[:, zoom[1] :: zoom[1]] = _RULE
    framed = np.full((image.shape[0] + 2, image.shape[1] + 2, 3), _FRAME, dtype=np.uint8)
    framed[1:-1, 1:-1] = image
    return _encode(framed)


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
