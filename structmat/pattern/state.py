"""A pattern as plain, versioned data, for pickles and files. Plans and caches are no part of it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from itertools import compress
from typing import Any

from .._util.arrays import Array
from .._util.checks import Labels, as_int, as_integers, as_labels, as_mask, as_reals, as_shape, check_range
from .algebra import transpose
from .forms import Assembled, Convolution, Kronecker, Part, Transposed
from .geometry import Geometry
from .resident import Resident
from .storage import CONSTANT, Deferred, Listed, Runs, Store, are_ones, ones
from .structure import Structure

STATE_VERSION = 1
LABELS = ("row_labels", "col_labels", "param_labels")


@dataclass(frozen=True, eq=False)
class Notes:
    """What a pattern knows about its nodes and parameters beyond the numbers."""

    row_labels: Labels | None = None
    col_labels: Labels | None = None
    grid: Geometry | None = None
    has_fields: bool = False  # θ is still in the grid's order
    edge_params: Array | None = None
    param_labels: Labels | None = None
    #: The grid that only the rows, or only the columns, lie on. It lets a product find its grid again.
    sides: tuple[Geometry | None, Geometry | None] = (None, None)

    def of_nodes(self) -> Notes:
        """What still holds for another θ on the same nodes."""
        return Notes(self.row_labels, self.col_labels, self.grid, sides=self.sides)

    def names_without(self, gone: Array) -> Labels | None:
        """The labels of the parameters that are left."""
        return None if self.param_labels is None else tuple(compress(self.param_labels, (~gone).tolist()))

    def equals(self, other: Notes) -> bool:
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


def to_state(structure: Structure, notes: Notes, keeps_form: bool = False) -> dict[str, Any]:
    """Numbers, tuples and arrays only, so that no private class name is stored.

    With `keeps_form`, as for a pickle, a builder's form stands in place of its terms.
    """
    grid = notes.grid
    grid_names = ("shape", "offsets", "periodic", "mask", "symmetric", "share")
    return {
        "version": STATE_VERSION,
        "shape": structure.shape,
        "n_params": structure.n_params,
        **(_terms_state(structure.terms) if keeps_form else _terms_state(structure.store)),
        "distinct": structure.distinct,
        "row_labels": notes.row_labels,
        "col_labels": notes.col_labels,
        "param_labels": notes.param_labels,
        "grid": None if grid is None else {name: getattr(grid, name) for name in grid_names},
        "has_fields": notes.has_fields and (grid is None or grid.in_order),
        "edge_params": notes.edge_params,
    }


def _terms_state(terms: Store | Deferred | Resident) -> dict[str, Any]:
    if isinstance(terms, Convolution):
        return {"convolution": dataclasses.astuple(terms)}
    if isinstance(terms, Kronecker):
        return {"kronecker": ([to_state(factor, Notes(), True) for factor in terms.factors], terms.fixed)}
    if isinstance(terms, Assembled):
        return {"parts": [(to_state(part, Notes(), True), *place) for part, *place in terms.parts]}
    if isinstance(terms, Transposed) and isinstance(terms.terms, Convolution | Kronecker | Assembled):
        return {**_terms_state(terms.terms), "transposed": True}
    store = terms.joined() if isinstance(terms, Deferred | Resident) else terms
    names = ("start", "step", "length") if isinstance(store, Runs) else ("rows", "cols", "params")
    return {name: getattr(store, name) for name in names} | {
        "coefs": None if are_ones(store.coefs) else store.coefs
    }


def _structure(state: dict[str, Any]) -> Structure:
    shape, n_params = as_shape(state["shape"]), as_int(state["n_params"], "n_params", minimum=0)
    if "convolution" in state:
        structure = Convolution(*state["convolution"]).structure()
    elif "kronecker" in state:
        (left, right), fixed = state["kronecker"]
        structure = Kronecker(_structure(left), _structure(right), fixed).structure()
    elif "parts" in state:
        whole = (shape[1], shape[0]) if state.get("transposed") else shape
        parts = [_part(*saved, limits=(*whole, n_params)) for saved in state["parts"]]
        structure = Structure(whole, n_params, Assembled(parts), bool(state["distinct"]))
    else:
        return Structure(shape, n_params, _store(state), bool(state["distinct"])).validate()
    structure = transpose(structure) if state.get("transposed") else structure
    if (structure.shape, structure.n_params) != (shape, n_params):
        raise ValueError(f"The saved pattern's form does not fit its shape {shape}. Save the pattern again.")
    return structure


def _part(state: dict[str, Any], *place: Any, limits: tuple[int, int, int]) -> Part:
    part = _structure(state)
    row, col, param = (as_int(first, "A part's place", minimum=0) for first in place)
    if (
        row + part.shape[0] > limits[0]
        or col + part.shape[1] > limits[1]
        or param + part.n_params > limits[2]
    ):
        raise ValueError("A part of the saved pattern lies outside it. Save the pattern again.")
    return part, row, col, param


def from_state(state: dict[str, Any]) -> tuple[Structure, Notes]:
    """The inverse of `to_state`. It validates all that a kernel will trust."""
    if state.get("version") != STATE_VERSION:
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
    grid = None if state["grid"] is None else _geometry(state["grid"])
    has_fields = bool(state["has_fields"])
    if grid is not None and (shape != (grid.n_nodes,) * 2 or (has_fields and grid.n_params != n_params)):
        raise ValueError(f"The saved grid {grid.shape} does not fit its pattern. Save the pattern again.")
    return structure, Notes(rows, cols, grid, has_fields, edges, names)


def _store(state: dict[str, Any]) -> Store:
    runs = "start" in state
    if runs:
        a, b = (as_integers(state[name], name, ndim=2) for name in ("start", "step"))
        c = as_integers(state["length"], "length")
    else:
        a, b, c = (as_integers(state[name], name) for name in ("rows", "cols", "params"))
    if not a.shape == b.shape == ((3, len(c)) if runs else c.shape):
        raise ValueError("The saved pattern's arrays differ in length. Save the pattern again.")
    coefs = ones(len(c)) if state["coefs"] is None else as_reals(state["coefs"], "coefs", len(c), "a term")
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
