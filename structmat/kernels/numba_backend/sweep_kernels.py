"""Kernels for diagonal runs: no index loads, and both gradients in one pass over g and x."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...simd.launch import Doubles, Lanes, Launcher, Reals, Table, inline, kernel
from ...simd.vectors import (
    add,
    after,
    folded_dot,
    limit,
    load,
    masked,
    minus,
    narrow,
    prefetch,
    register,
    single,
    store,
    times,
    total,
    width,
    without_first,
    zeros,
)
from ...simd.widths import cover, tile
from .segments import ADD, FIRST, FIXED, LENGTH, RECORD, START, STOP

# For a literal, Numba would compile the callee a second time.
_OVERWRITE, _ZERO, _ONE = np.False_, np.int64(0), np.int64(1)
# What a tap multiplies: θ and x, θ and x's difference from the output's own node, g and x, or their differences.
_VALUES, _ONE_DIFFERENCE, _DATA, _TWO_DIFFERENCES = range(4)
# dθ is summed over this many samples in registers, before it is added to memory.
GROUP = 4
# How many values ahead a sweep fetches. A block is too short for the CPU to do that well by itself.
_OUT_AHEAD, _SOURCE_AHEAD = 256, 1024


@inline
def _origin(data: Any, sample: int) -> int:
    """Where one of a group's samples begins. `data` is a pointer, an offset, and the group's part of `places`."""
    _, offset, places, first = data
    return offset + places[first + 2 * sample]


@inline
def _factors(g: Any, g_at: int, x: Any, x_at: int, row: int, col: int, reads: int, lanes: Any) -> Any:
    """The two vectors that a tap multiplies, for one sample."""
    a, b = load(g, g_at + row, lanes), load(x, x_at + col, lanes)
    if reads == _TWO_DIFFERENCES:
        return minus(a, load(g, g_at + col, lanes)), minus(load(x, x_at + row, lanes), b)
    return a, b


@inline
def _sum_taps(out: Any, u: Any, v: Any, table: Any, record: Any, adds: Any, length: int, lanes: Any) -> None:
    """A segment of at least `width(lanes)` nodes. `out` is a pointer and an offset; `u` and `v` are for `_origin`.

    A vector steps back over the one before it to align its store, or to end with the segment: a masked
    store is slow on some CPUs.
    """
    taps, coefs, constants, reads, samples = table
    start, first, fixed, stop = record
    i, done, aligned = 0, 0, -((out[1] + start) & (width(register(lanes)) - 1))
    u_at, v_at = (u[1], v[1]) if reads < _DATA else (_origin(u, _ZERO), _origin(v, _ZERO))
    ahead = v_at + (taps[2 * first + 1] if first < stop else 0) + _SOURCE_AHEAD
    while done < length:
        sums = zeros(lanes)
        prefetch(out[0], out[1] + start + i + _OUT_AHEAD, lanes)
        prefetch(v[0], ahead + i, lanes)
        own = load(v[0], v_at + start + i, lanes) if reads == _ONE_DIFFERENCE else sums
        k = first
        while k < fixed:
            here, there = taps[2 * k], taps[2 * k + 1]
            a, b = _factors(u[0], u_at + i, v[0], v_at + i, here, there, reads, lanes)
            if reads == _VALUES:
                sums = add(sums, times(times(coefs[k], a), b))
            elif reads == _ONE_DIFFERENCE:
                sums = add(sums, times(a, minus(own, b)))
            else:
                dots, sample = times(a, b), 1
                while sample < samples:
                    g, x = _origin(u, sample) + i, _origin(v, sample) + i
                    a, b = _factors(u[0], g, v[0], x, here, there, reads, lanes)
                    dots, sample = add(dots, times(a, b)), after(sample)
                sums = add(sums, times(coefs[k], dots))
            k = after(k)
        while reads == _VALUES and k < stop:
            if taps[2 * k] >= 0 or constants:
                weight = coefs[k] * u[0][u_at + taps[2 * k]] if taps[2 * k] >= 0 else coefs[k]
                sums = add(sums, times(weight, load(v[0], v_at + taps[2 * k + 1] + i, lanes)))
            k += 1
        if adds:
            if i < done:
                sums = without_first(sums, done - i)
            sums = add(sums, load(out[0], out[1] + start + i, lanes))
        store(out[0], out[1] + start + i, sums, lanes)
        done, aligned = i + width(lanes), aligned + width(lanes)
        i = min(aligned, length - width(lanes))


@inline
def _sweep_nodes(out: Any, u: Any, v: Any, work: Any, table: Any, again: Any, _: int, lanes: Any) -> None:
    """Segments of nodes that lie side by side, so that a vector spans nodes."""
    segments, first, stop = work
    for s in range(first * RECORD, stop * RECORD, RECORD):
        record = (segments[s + START], segments[s + FIRST], segments[s + FIXED], segments[s + STOP])
        length, adds = segments[s + LENGTH], again or segments[s + ADD] != 0
        if (
            length >= width(lanes) and table[4] == 1
        ):  # one sample, for which the loop over others is compiled out
            _sum_taps(out, u, v, (*table[:4], _ONE), record, adds, length, lanes)
        elif length >= width(lanes):
            _sum_taps(out, u, v, table, record, adds, length, lanes)
        elif length >= width(register(lanes)):
            _sum_taps(out, u, v, table, record, adds, length, register(lanes))
        elif length >= width(narrow(lanes)):
            _sum_taps(out, u, v, table, record, adds, length, narrow(lanes))
        else:
            _sum_taps(out, u, v, table, record, adds, length, single(lanes))


@inline
def _sweep_features(
    out: Any, theta: Any, x: Any, work: Any, table: Any, _: Any, features: int, lanes: Any
) -> None:
    """A product in which a vector spans one node's features."""
    (segments, first, stop), (taps, coefs, constants, reads, _), tiles = work, table, cover(features, lanes)
    for s in range(first * RECORD, stop * RECORD, RECORD):
        for i in range(segments[s + LENGTH]):
            place = out[1] + (segments[s + START] + i) * features
            for t in range(tiles[0]):
                f, part = tile(tiles, t, lanes)
                sums = load(out[0], place + f, part) if segments[s + ADD] else zeros(lanes)
                own = load(x[0], x[1] - out[1] + place + f, part) if reads != _VALUES else sums
                for k in range(segments[s + FIRST], segments[s + STOP]):
                    param = taps[2 * k] + (i if k < segments[s + FIXED] else 0)
                    if param >= 0 or constants:
                        weight = coefs[k] * theta[0][theta[1] + param] if param >= 0 else coefs[k]
                        node = load(x[0], x[1] + (taps[2 * k + 1] + i) * features + f, part)
                        sums = add(sums, times(weight, node if reads == _VALUES else minus(own, node)))
                store(out[0], place + f, sums, part)


@inline
def _dot(g: Any, g_at: int, x: Any, x_at: int, count: int, lanes: Any) -> Any:
    """The products of `count` elements, folded into one register."""
    sums, whole = zeros(register(lanes)), count - count % width(lanes)
    for i in range(0, whole, width(lanes)):
        sums = add(sums, folded_dot(load(g, g_at + i, lanes), load(x, x_at + i, lanes)))
    part = limit(masked(lanes), count - whole)
    return add(sums, folded_dot(load(g, g_at + whole, part), load(x, x_at + whole, part)))


@inline
def _dot_features(
    out: Any, g: Any, x: Any, work: Any, table: Any, again: Any, features: int, lanes: Any
) -> None:
    """dθ, where each tap is a dot product over features."""
    (segments, first, stop), (taps, coefs, _, reads, samples), tiles = work, table, cover(features, lanes)
    for s in range(first * RECORD, stop * RECORD, RECORD):
        for i in range(segments[s + LENGTH]):
            sums = zeros(register(lanes))
            for k in range(segments[s + FIRST], segments[s + STOP]):
                row, col = (taps[2 * k] + i) * features, (taps[2 * k + 1] + i) * features
                for sample in range(samples):
                    g_at, x_at = _origin(g, sample), _origin(x, sample)
                    for t in range(tiles[0]):
                        f, part = tile(tiles, t, lanes)
                        a, b = _factors(g[0], g_at + f, x[0], x_at + f, row, col, reads, part)
                        sums = add(sums, times(coefs[k], folded_dot(a, b)))
            place = out[1] + segments[s + START] + i
            out[0][place] = out[0][place] + total(sums) if again or segments[s + ADD] else total(sums)


def _sweeper(name: str, multiply: Any, correlate: Any) -> Callable[..., Launcher]:
    """The kernel with these inner loops for the product and for dθ. It compiles no others."""

    def sweep(
        begin: int,
        end: int,
        # Task (matrix, chunk, block) covers one block of nodes for one chunk of the batch.
        n_chunks: int,
        n_blocks: int,
        batch: int,
        features: int,
        n_params: int,
        # The product `out = W·source`, unless `n_out` is 0.
        n_source: int,
        n_out: int,
        constants: int,
        tasks: Table,
        segments: Table,
        taps: Table,
        coefs: Doubles,
        # dθ from g and x, one copy per chunk, unless `n_rows` is 0.
        n_rows: int,
        n_cols: int,
        apart: int,  # whether `places` has all samples, and not just those of a group from its start
        places: Table,  # each sample's first element in g and in x
        d_tasks: Table,
        d_segments: Table,
        d_taps: Table,
        d_coefs: Doubles,
        # Runs on one shared parameter, as (row, column, length). Each gives one of `dots`.
        shared_tasks: Table,
        shared: Table,
        dots: Doubles,
        g: Reals,
        x: Reals,
        dtheta: Reals,
        theta: Reals,
        source: Reals,
        out: Reals,
        lanes: Lanes,
        subtracts: bool,
    ) -> None:
        table = (taps, coefs, constants, _ONE_DIFFERENCE if subtracts else _VALUES, _ONE)
        reads = _TWO_DIFFERENCES if subtracts else _DATA
        for task in range(begin, end):
            copy, block = divmod(task, n_blocks)
            matrix, chunk = divmod(copy, n_chunks)
            first = matrix * batch + chunk * batch // n_chunks
            stop = matrix * batch + (chunk + 1) * batch // n_chunks
            for group in range(first, stop, GROUP):
                samples = min(GROUP, stop - group)
                for a in range(group, group + samples if n_out else group):
                    theta_, v = (
                        (theta, matrix * n_params, places, _ZERO),
                        (source, a * features * n_source, places, _ZERO),
                    )
                    work = (segments, tasks[block], tasks[block + 1])
                    multiply((out, a * features * n_out), theta_, v, work, table, _OVERWRITE, features, lanes)
                if not n_rows:
                    continue
                offset, row = (0, 2 * group) if apart else (group * features, 0)
                g_, x_ = (g, offset * n_rows, places, row), (x, offset * n_cols, places, row + 1)
                work, d_table = (
                    (d_segments, d_tasks[block], d_tasks[block + 1]),
                    (d_taps, d_coefs, constants, reads, samples),
                )
                correlate((dtheta, copy * n_params), g_, x_, work, d_table, group > first, features, lanes)
                for a in range(samples):
                    for k in range(shared_tasks[block], shared_tasks[block + 1]):
                        g_at, x_at = (
                            _origin(g_, a) + shared[3 * k] * features,
                            _origin(x_, a) + shared[3 * k + 1] * features,
                        )
                        sums = _dot(g, g_at, x, x_at, shared[3 * k + 2] * features, lanes)
                        dots[copy * shared_tasks[n_blocks] + k] += total(sums)

    sweep.__name__ = name
    return kernel(sweep)


sweep_nodes = _sweeper("sweep_nodes", _sweep_nodes, _sweep_nodes)
sweep_features = _sweeper("sweep_features", _sweep_features, _dot_features)
