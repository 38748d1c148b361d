"""How widely a layer's weights are drawn, in time that follows the runs and the sizes, not the terms."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array
from ..pattern.structure import Structure
from ..pattern.terms import CONSTANT, PARAM, ROW, Explicit, Runs

_LONG = 64  # from this length a run is quicker as a slice than as a list of terms


def draw(parameter: Tensor | None, widths: Array) -> None:
    """Fill it uniformly, with these half-widths along its last axis."""
    if parameter is None:
        return
    scale = torch.from_numpy(widths).to(parameter.device, parameter.dtype).expand(parameter.shape)
    if hasattr(parameter, "device_mesh"):  # sharded by FSDP2
        from torch.distributed.tensor import distribute_tensor

        scale = distribute_tensor(scale, parameter.device_mesh, parameter.placements)  # type: ignore[attr-defined]
    with torch.no_grad():
        parameter.uniform_(-1, 1).mul_(scale)


def half_widths(structure: Structure) -> tuple[Array, Array]:
    """The half-widths of the uniform distributions of θ and the bias.

    A row's fan-in is the sum of its squared coefficients. A parameter in several rows takes the weighted
    mean of their 1 / fan-in as its squared bound.
    """
    of_theta, of_bias = zip(*map(_half_widths, structure.factors()), strict=True)
    return reduce(np.multiply.outer, of_theta).ravel(), reduce(np.multiply.outer, of_bias).ravel()


def bias_half_widths(bias: Structure, of_rows: Array) -> Array:
    """For the θ of a bias that is a pattern, so that its rows are spread as with the half-widths `of_rows`."""
    return _half_widths(bias, of_rows**2)[0]


def _half_widths(structure: Structure, variances: Array | float = 1.0) -> tuple[Array, Array]:
    n_rows = structure.shape[0]
    fan_in, count = np.zeros(n_rows), np.zeros(n_rows)
    for terms, tied in _split(structure):
        for rows, _, squares, repeats in _stretches(terms):
            _add(fan_in, rows, squares, repeats)
            _add(count, rows, 1.0, repeats)
        for runs in tied:
            fan_in += _spread(runs, runs.coefs**2, n_rows)
            count += _spread(runs, np.ones(len(runs.coefs)), n_rows)
    fan_in[fan_in == 0] = count[count == 0] = np.inf
    with np.errstate(divide="ignore"):
        fan_in /= variances
    share, weight = np.zeros(structure.n_params), np.zeros(structure.n_params)
    for terms, tied in _split(structure):
        for rows, params, squares, repeats in _stretches(terms):
            _add(share, params, squares / fan_in[rows], repeats)
            _add(weight, params, squares, repeats)
        for runs in tied:
            np.add.at(share, runs.params, runs.coefs**2 * _collect(runs, 1 / fan_in))
            np.add.at(weight, runs.params, runs.coefs**2 * runs.length)
    np.divide(share, weight, out=share, where=weight > 0)
    return np.sqrt(share, out=share), count**-0.5


def _split(structure: Structure) -> Iterator[tuple[Explicit, list[Runs]]]:
    """The trained terms in pieces. Runs that carry one parameter down the rows many times are set apart, by step."""
    for terms in structure.terms.pieces():
        terms = terms.take(terms.params != CONSTANT) if structure.has_constants else terms
        if runs := terms.as_runs():
            down = (runs.step[PARAM] == 0) & (runs.step[ROW] > 0)
            if runs.take(down).n_terms > 8 * structure.shape[0]:
                steps = np.unique(runs.step[ROW][down])
                yield runs.take(~down), [runs.take(down & (runs.step[ROW] == step)) for step in steps]
                continue
        yield terms, []


def _stretches(stored: Explicit) -> Iterator[tuple[Any, Any, Any, int]]:
    """Rows, parameters, squared coefficients and a count of terms. Indices are arrays, slices or single numbers."""
    if runs := stored.as_runs():
        long = runs.take(runs.length >= _LONG)
        columns = (*long.start[[ROW, PARAM]], *long.step[[ROW, PARAM]], long.length, long.coefs**2)
        for row, param, down, along, n, square in zip(*(c.tolist() for c in columns), strict=True):
            yield _span(row, down, n), _span(param, along, n), square, n
        stored = runs.take(runs.length < _LONG)
    for terms in stored.chunks():
        yield terms.rows, terms.params, terms.coefs**2, terms.n_terms


def _span(start: int, step: int, length: int) -> slice | int:
    return slice(start, start + step * length, step) if step else start


def _add(sums: Array, where: Any, values: Any, count: int) -> None:
    if isinstance(where, np.ndarray):
        np.add.at(sums, where, values)
    elif isinstance(where, slice):
        sums[where] += values
    else:
        sums[where] += values.sum() if np.ndim(values) else values * count


# A run is a block of 2ᵏ terms for each bit k of its length. Unlike differences of running sums, blocks only add
# positive numbers, so a small fan-in is not lost beside a large one.


def _blocks(runs: Runs, bit: int) -> tuple[Array, Array]:
    """The runs that have a block of 2ᵇⁱᵗ terms, and its first row."""
    which = np.flatnonzero(runs.length >> bit & 1)
    return which, runs.start[ROW][which] + (runs.length[which] & ((1 << bit) - 1)) * runs.step[ROW][0]


def _spread(runs: Runs, values: Array, n_rows: int) -> Array:
    """For each row, the sum of the values of the runs that pass it."""
    sums = np.zeros(n_rows)
    for bit in reversed(range(int(runs.length.max()).bit_length())):
        half = int(runs.step[ROW][0]) << bit
        sums[half:] += sums[:-half].copy()
        which, rows = _blocks(runs, bit)
        np.add.at(sums, rows, values[which])
    return sums


def _collect(runs: Runs, values: Array) -> Array:
    """For each run, the sum of the values of the rows that it passes. It overwrites `values`."""
    sums = np.zeros(len(runs.length))
    for bit in range(int(runs.length.max()).bit_length()):
        which, rows = _blocks(runs, bit)
        sums[which] += values[rows]
        size = int(runs.step[ROW][0]) << bit
        values[:-size] += values[size:].copy()
    return sums
