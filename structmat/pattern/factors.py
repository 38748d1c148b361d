"""Convolutions and Kronecker products as products of small structures, so that sums over their terms factor."""

from __future__ import annotations

import numpy as np

from .algebra import constants_as_parameter, transpose
from .forms import Convolution, Kronecker
from .storage import Runs
from .structure import Structure


def factors(s: Structure) -> list[Structure]:
    """Structures such that each term of `s` is one term of each, or just `[s]`.

    Their rows, columns and parameters are the digits of the term's, highest first, and their coefficients multiply.
    """
    if s.mirror is not None:
        return [transpose(factor) for factor in factors(s.mirror)]
    form = s.terms
    if isinstance(form, Kronecker):
        parts = (constants_as_parameter(f) if k == form.fixed else f for k, f in enumerate(form.factors))
        return [factor for part in parts for factor in factors(part)]
    if not isinstance(form, Convolution):
        return [s]
    rows, width = np.arange(form.out_channels), form.in_channels
    channels = Runs.of((rows, 0, rows * width), (0, 1, 1), width)
    axes = zip(form.sizes, form.kernel, form.strides, form.gaps, form.padding, strict=True)
    lines = [Convolution(1, 1, *((value,) for value in axis)) for axis in axes]
    return [
        Structure((len(rows), width), len(rows) * width, channels, True),
        *(Structure(line.shape, line.kernel[0], line.make(), True) for line in lines),
    ]
