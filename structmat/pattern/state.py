"""A pattern as plain, versioned data, for pickles and files. Plans and caches are no part of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from .._util.arrays import Array, to_tensor
from .._util.checks import Labels, as_int, as_integers, as_labels, as_mask, as_reals, as_shape, check_range
from .._util.torch_private import plain_tensors
from .geometry import Geometry
from .structure import Structure
from .terms import CONSTANT, Explicit, Listed, Runs, compacted, ones
from .terms.convolution import Convolution
from .terms.degrees import ThetaSlice, WithDegrees
from .terms.kronecker import Kronecker
from .terms.parts import Part, SeparateParts
from .terms.renumbered import renumbered

#: Version 1 has listed terms or runs. Version 2 adds the keys of `_DESCRIBED`, `transposed` and `sides`,
#: except for `factors`, which version 3 adds.
STATE_VERSION = 3
LABELS = ("row_labels", "col_labels", "param_labels")


@dataclass(frozen=True, eq=False)
class Metadata:
    """What a pattern knows about its nodes and parameters beyond the numbers."""

    row_labels: Labels | None = None
    col_labels: Labels | None = None
    grid: Geometry | None = None
    has_fields: bool = False  # θ is still in the grid's order
    edge_params: Array | None = None
    param_labels: Labels | None = None
    #: The grid that only the rows, or only the columns, lie on. It lets a product find its grid again.
    sides: tuple[Geometry | None, Geometry | None] = (None, None)

    def of_nodes(self) -> Metadata:
        """What still holds for another θ on the same nodes."""
        return Metadata(self.row_labels, self.col_labels, self.grid, sides=self.sides)

    def names_without(self, gone: Array) -> Labels | None:
        """The labels of the parameters that are left."""
        return None if self.param_labels is None else tuple(compress(self.param_labels, (~gone).tolist()))

    def equals(self, other: Metadata) -> bool:
        same_grid = self.grid is other.grid or (self.grid is not None and self.grid._equals(other.grid))
        return (
            same_grid
            and self.edge_params is other.edge_params
            and self.sides == other.sides
            and (self.has_fields, self.row_labels, self.col_labels, self.param_labels)
            == (other.has_fields, other.row_labels, other.col_labels, other.param_labels)
        )


def common_labels(a: Labels | None, b: Labels | None) -> Labels | None:
    """The labels of an axis that two patterns share."""
    if a is not None and b is not None and a != b:
        first, second = next(pair for pair in zip(a, b, strict=True) if pair[0] != pair[1])
        raise ValueError(
            f"Patterns on the same nodes must have the same labels, but one has {first!r} where the other "
            f"has {second!r}. Build both with the same nodes=, or drop labels with .with_labels(None)."
        )
    return b if a is None else a


def metadata_state(metadata: Metadata) -> dict[str, Any]:
    return {
        **{name: getattr(metadata, name) for name in LABELS},
        "grid": _grid_state(metadata.grid),
        "has_fields": metadata.has_fields and (metadata.grid is None or metadata.grid.in_order),
        "edge_params": metadata.edge_params,
    }


def _grid_state(grid: Geometry | None) -> dict[str, Any] | None:
    names = ("shape", "offsets", "periodic", "mask", "symmetric", "share")
    return None if grid is None else {name: getattr(grid, name) for name in names}


def to_pickle(structure: Structure, metadata: Metadata) -> dict[str, Any]:
    """Numbers, tuples and tensors only, so that no private class name is stored. It takes the lowest version."""
    terms = structure.state()
    state = terms | metadata_state(metadata)
    if any(metadata.sides):
        state["sides"] = tuple(map(_grid_state, metadata.sides))
    version = 3 if _has_key(terms, "factors") else 2 if state.keys() & {*_DESCRIBED, "sides"} else 1
    return {"version": version, **_with_tensors(state)}


def _has_key(state: Any, key: str) -> bool:
    """At any depth."""
    if isinstance(state, dict):
        return key in state or _has_key(list(state.values()), key)
    return isinstance(state, list | tuple) and any(_has_key(item, key) for item in state)


def _with_tensors(state: Any) -> Any:
    """`torch.load(weights_only=True)` takes tensors, but no NumPy arrays."""
    if isinstance(state, dict):
        return {key: value if key in LABELS else _with_tensors(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return type(state)(map(_with_tensors, state))
    if isinstance(state, np.ndarray):
        with plain_tensors():
            return to_tensor(state)
    return state


def _structure(state: dict[str, Any]) -> Structure:
    shape, n_params = as_shape(state["shape"]), as_int(state["n_params"], "n_params", minimum=0)
    kind, distinct = next((key for key in _DESCRIBED if key in state), None), bool(state["distinct"])
    if kind is None:
        terms = _explicit(state)
        terms.validate(shape, n_params)
        return Structure(shape, n_params, compacted(terms, shape), distinct)
    transposed = state.get("transposed")
    structure = _DESCRIBED[kind](
        state[kind], (shape[1], shape[0]) if transposed else shape, n_params, distinct
    )
    structure = structure.transposed() if transposed else structure
    _require_fit((structure.shape, structure.n_params) == (shape, n_params))
    return structure


def _require_fit(fits: bool) -> None:
    if not fits:
        raise ValueError("The saved pattern's parts do not fit it or each other. Save the pattern again.")


def _convolution(saved: Any, *_: Any) -> Structure:
    return Convolution(*saved).structure()


def _kronecker(saved: Any, *_: Any) -> Structure:
    (left, right), fixed = saved
    return Kronecker(_structure(left), _structure(right), fixed).structure()


def _assembled(saved: Any, shape: tuple[int, int], n_params: int, distinct: bool) -> Structure:
    parts = []
    for state, *place in saved:
        part = Part(_structure(state), *(as_int(first, "A part's place", minimum=0) for first in place))
        sizes = zip(
            part[1:], (*part.structure.shape, part.structure.n_params), (*shape, n_params), strict=True
        )
        _require_fit(all(first + size <= limit for first, size, limit in sizes))
        parts.append(part)
    return Structure(shape, n_params, SeparateParts(parts), distinct)


def _renumbered(saved: Any, shape: tuple[int, int], n_params: int, distinct: bool) -> Structure:
    source, params = _structure(saved[0]), as_integers(saved[1], "params")
    _require_fit(len(params) == source.n_params)
    check_range(params, "params", n_params, start=CONSTANT, hint="n_params")
    scales = None if saved[2] is None else as_reals(saved[2], "scales", len(params), "per parameter")
    return renumbered(source, params, scales, n_params)


def _with_degrees(saved: Any, shape: tuple[int, int], n_params: int, distinct: bool) -> Structure:
    source, slices = _structure(saved[0]), []
    for size, weights, unit, is_passed_on in saved[1]:
        weights = weights and _structure(weights)
        piece = ThetaSlice(
            as_int(size, "A size", minimum=0), weights, as_int(unit, "A unit"), bool(is_passed_on)
        )
        _require_fit(CONSTANT <= unit < n_params and (not weights or weights.n_params - size in (0, 1)))
        slices.append(piece)
    _require_fit(sum(piece.n_values for piece in slices) == source.n_params)
    return WithDegrees(source, tuple(slices)).structure()


#: By the key in a described storage's state: its reader, which gets the value, the shape, `n_params` and `distinct`.
_DESCRIBED: dict[str, Callable[..., Structure]] = {
    "convolution": _convolution,
    "kronecker": _kronecker,
    "factors": lambda saved, *_: _kronecker((saved, None)),
    "parts": _assembled,
    "renumbered": _renumbered,
    "degrees": _with_degrees,
}


def from_state(state: dict[str, Any]) -> tuple[Structure, Metadata]:
    """The inverse of `to_pickle`. It validates all that a kernel will trust."""
    if state.get("version") not in range(1, STATE_VERSION + 1):
        raise ValueError(
            f"This pattern was saved in format {state.get('version')!r}, and this release reads format "
            f"{STATE_VERSION}. Upgrade structmat."
        )
    structure = _structure(state)
    shape, n_params = structure.shape, structure.n_params
    rows, cols, names = (
        None if state.get(name) is None else as_labels(state[name], name, size)
        for name, size in zip(LABELS, (*shape, n_params), strict=True)
    )
    edges = state["edge_params"]
    if edges is not None:
        edges = as_integers(edges, "edge_params")
        check_range(edges, "edge_params", n_params, start=CONSTANT)
    grid, on_rows, on_cols = (
        None if saved is None else _geometry(saved)
        for saved in (state["grid"], *state.get("sides", (None, None)))
    )
    _require_fit(
        all(side is None or side.n_nodes == n for side, n in zip((on_rows, on_cols), shape, strict=True))
    )
    has_fields = bool(state["has_fields"])
    if grid is not None and (shape != (grid.n_nodes,) * 2 or (has_fields and grid.n_params != n_params)):
        raise ValueError(f"The saved grid {grid.shape} does not fit its pattern. Save the pattern again.")
    return structure, Metadata(rows, cols, grid, has_fields, edges, names, (on_rows, on_cols))


def _explicit(state: dict[str, Any]) -> Explicit:
    runs = "start" in state
    if runs:
        a, b = (as_integers(state[name], name, ndim=2) for name in ("start", "step"))
        c = as_integers(state["length"], "length")
    else:
        a, b, c = (as_integers(state[name], name) for name in ("rows", "cols", "params"))
    if not a.shape == b.shape == ((3, len(c)) if runs else c.shape):
        raise ValueError("The saved pattern's arrays differ in length. Save the pattern again.")
    coefs = ones(len(c)) if state["coefs"] is None else as_reals(state["coefs"], "coefs", len(c), "per term")
    return Runs(a, b, c, coefs) if runs else Listed(a, b, c, coefs)


def _geometry(state: dict[str, Any]) -> Geometry:
    shape = tuple(as_int(size, "The grid's shape", minimum=0) for size in state["shape"])
    offsets = tuple(tuple(as_int(step, "An offset") for step in offset) for offset in state["offsets"])
    periodic = tuple(map(bool, state["periodic"]))
    mask = None if state["mask"] is None else as_mask(state["mask"], "The grid's mask")
    if (
        any(len(axes) != len(shape) for axes in (periodic, *offsets))
        or getattr(mask, "shape", shape) != shape
    ):
        raise ValueError(f"The saved grid's parts do not fit its shape {shape}. Save the pattern again.")
    return Geometry(shape, offsets, periodic, mask, bool(state["symmetric"]), bool(state["share"]))
