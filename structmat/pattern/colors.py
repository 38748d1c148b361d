"""The colours of densities and values, for `picture.py` and for `sm.plot`. They are RGB from 0 to 1."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._util.arrays import Array

# No colour here is near white, which is no entry. The two signs do not fade into each other at zero.
DENSITY = ("#c6dbef", "#08306b")
NEGATIVE, ZERO, POSITIVE = ("#7db9e3", "#2470b8", "#0a2a6b"), "#a6a6a6", ("#f7a672", "#d8402a", "#6e0318")
ONE_SIGN = ("#92c8a0", "#2f9c95", "#35548c", "#3a0a4f")
NOT_FINITE = "#ff00ff"
#: From −π to π. Real values keep their colours: red above zero, and blue below.
PHASES = ("#1560bd", "#5b3fc4", "#9c27b0", "#c81e6e", "#d8301a", "#c77700", "#6b9400", "#008f7a", "#1560bd")
#: The magnitude of a complex value, without its phase.
MAGNITUDE = "#333333"
_FAINT, _LEAST_STRENGTH = 0.87, 0.18


def ramp(colors: Sequence[str], shares: Array) -> Array:
    """The colours at these shares of the way through the list, with one more axis."""
    stops = np.array([list(bytes.fromhex(color[1:])) for color in colors]) / 255
    places = np.linspace(0, 1, len(stops))
    return np.stack([np.interp(shares, places, channel) for channel in stops.T], -1)


def faded(colors: Array, shares: Array) -> Array:
    """Towards light grey as the share goes to 0."""
    strength = _LEAST_STRENGTH + (1 - _LEAST_STRENGTH) * np.clip(shares, 0, 1)
    return _FAINT + strength[..., None] * (colors - _FAINT)


def of_complex(values: Array, shares: Array) -> Array:
    """The phase as a hue, whose strength is the magnitude's share of the scale. Zero has no phase, and is grey."""
    hues = ramp(PHASES, np.angle(values) / (2 * np.pi) + 0.5)
    hues[values == 0] = ramp([MAGNITUDE], np.zeros(()))
    return faded(hues, shares)
