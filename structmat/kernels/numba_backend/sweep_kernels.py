"""Kernels for diagonal runs: no index loads, and both gradients in one pass over g and x."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...simd.launch import Doubles, Lanes, Launcher, Reals, Table, inline, kernel
from ...simd.vectors import (
    add,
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

_OVERWRITE = np.False_  # for a literal False, Numba would compile the callee a second time
# What a tap multiplies: its two arrays, θ and x's difference from the output's own node, or two differences.
_VALUES, _ONE_DIFFERENCE, _TWO_DIFFERENCES = range(3)
# How many values ahead a sweep fetches. A block is too short for the CPU to do that well by itself.
_OUT_AHEAD, _SOURCE_AHEAD = 256, 1024


@inline
def _sum_taps(out: Any, u: Any, v: Any, table: Any, record: Any, adds: Any, length: int, lanes: Any) -> None:
    """A segment of at least `width(lanes)` nodes. `out`, `u` and `v` are (pointer, offset) pairs.

    A vector steps back over the one before it to align its store, or to end with the segment: a masked
    store is slow on some CPUs.
    """
    taps, coefs, constants, reads = table
    start, first, fixed, stop = record
    done = 0
    while done < length:
        aligned = done - ((out[1] + start + done) & (width(register(lanes)) - 1))
        i, sums = min(max(aligned, 0), length - width(lanes)), zeros(lanes)
        prefetch(out[0], out[1] + start + i + _OUT_AHEAD, lanes)
        if first < stop:
            prefetch(v[0], v[1] + taps[2 * first + 1] + i + _SOURCE_AHEAD, lanes)
        own = load(v[0], v[1] + start + i, lanes) if reads == _ONE_DIFFERENCE else sums
        for k in range(first, fixed):
            here, there = taps[2 * k] + i, taps[2 * k + 1] + i
            a, b = load(u[0], u[1] + here, lanes), load(v[0], v[1] + there, lanes)
            if reads == _VALUES:
                a = times(coefs[k], a)
            elif reads == _ONE_DIFFERENCE:
                b = minus(own, b)
            else:
                a, b = minus(a, load(u[0], u[1] + there, lanes)), minus(load(v[0], v[1] + here, lanes), b)
            sums = add(sums, times(a, b))
        for k in range(fixed, stop if reads == _VALUES else 0):
            if taps[2 * k] >= 0 or constants:
                weight = coefs[k] * u[0][u[1] + taps[2 * k]] if taps[2 * k] >= 0 else coefs[k]
                sums = add(sums, times(weight, load(v[0], v[1] + taps[2 * k + 1] + i, lanes)))
        if adds:
            if i < done:
                sums = without_first(sums, done - i)
            sums = add(sums, load(out[0], out[1] + start + i, lanes))
        store(out[0], out[1] + start + i, sums, lanes)
        done = i + width(lanes)


@inline
def _sweep_nodes(out: Any, u: Any, v: Any, work: Any, table: Any, again: Any, _: int, lanes: Any) -> None:
    """Segments of nodes that lie side by side, so that a vector spans nodes."""
    segments, first, stop = work
    for s in range(first * RECORD, stop * RECORD, RECORD):
        record = (segments[s + START], segments[s + FIRST], segments[s + FIXED], segments[s + STOP])
        length, adds = segments[s + LENGTH], again or segments[s + ADD] != 0
        if length >= width(lanes):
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
    (segments, first, stop), (taps, coefs, constants, reads), tiles = work, table, cover(features, lanes)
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
    (segments, first, stop), (taps, coefs, _, reads), tiles = work, table, cover(features, lanes)
    for s in range(first * RECORD, stop * RECORD, RECORD):
        for i in range(segments[s + LENGTH]):
            sums = zeros(register(lanes))
            for k in range(segments[s + FIRST], segments[s + STOP]):
                row, col = (taps[2 * k] + i) * features, (taps[2 * k + 1] + i) * features
                for t in range(tiles[0]):
                    f, part = tile(tiles, t, lanes)
                    a, b = load(g[0], g[1] + row + f, part), load(x[0], x[1] + col + f, part)
                    if reads != _VALUES:
                        a = minus(a, load(g[0], g[1] + col + f, part))
                        b = minus(load(x[0], x[1] + row + f, part), b)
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
        theta: Reals,
        source: Reals,
        out: Reals,
        n_source: int,
        n_out: int,
        constants: int,
        tasks: Table,
        segments: Table,
        taps: Table,
        coefs: Doubles,
        # dθ from g and x, one copy per chunk, unless `n_rows` is 0.
        g: Reals,
        x: Reals,
        dtheta: Reals,
        n_rows: int,
        n_cols: int,
        apart: int,  # whether `places` has each sample's first element in g and in x
        places: Table,
        d_tasks: Table,
        d_segments: Table,
        d_taps: Table,
        d_coefs: Doubles,
        # Runs on one shared parameter, as (row, column, length). Each gives one of `dots`.
        shared_tasks: Table,
        shared: Table,
        dots: Doubles,
        lanes: Lanes,
        subtracts: bool,
    ) -> None:
        table = (taps, coefs, constants, _ONE_DIFFERENCE if subtracts else _VALUES)
        d_table = (d_taps, d_coefs, constants, _TWO_DIFFERENCES if subtracts else _VALUES)
        for task in range(begin, end):
            copy, block = divmod(task, n_blocks)
            matrix, chunk = divmod(copy, n_chunks)
            first, stop = chunk * batch // n_chunks, (chunk + 1) * batch // n_chunks
            for a in range(first, stop):
                sample = (matrix * batch + a) * features
                if n_out:
                    y_, theta_, v = (
                        (out, sample * n_out),
                        (theta, matrix * n_params),
                        (source, sample * n_source),
                    )
                    work = (segments, tasks[block], tasks[block + 1])
                    multiply(y_, theta_, v, work, table, _OVERWRITE, features, lanes)
                if n_rows:
                    d_, g_, x_ = (dtheta, copy * n_params), (g, sample * n_rows), (x, sample * n_cols)
                    if apart:
                        g_, x_ = (
                            (g, places[2 * (matrix * batch + a)]),
                            (x, places[2 * (matrix * batch + a) + 1]),
                        )
                    work = (d_segments, d_tasks[block], d_tasks[block + 1])
                    correlate(d_, g_, x_, work, d_table, a > first, features, lanes)
                    for k in range(shared_tasks[block], shared_tasks[block + 1]):
                        g_at, x_at = g_[1] + shared[3 * k] * features, x_[1] + shared[3 * k + 1] * features
                        sums = _dot(g, g_at, x, x_at, shared[3 * k + 2] * features, lanes)
                        dots[copy * shared_tasks[n_blocks] + k] += total(sums)

    sweep.__name__ = name
    return kernel(sweep)


sweep_nodes = _sweeper("sweep_nodes", _sweep_nodes, _sweep_nodes)
sweep_features = _sweeper("sweep_features", _sweep_features, _dot_features)
