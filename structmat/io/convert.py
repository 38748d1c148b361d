"""Operators from other libraries' matrices and graphs."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from numbers import Complex, Real
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array, number_groups, to_tensor
from .._util.checks import as_array, as_choice, check_range, require_constant, widened
from .._util.modes import outside_graphs
from .._util.torch_private import stored_entries
from ..builders.graph import graph
from ..builders.masks import from_entries
from ..operator import Operator
from ..operator.arithmetic import Matrix
from ..operator.checks import DTYPES
from ..operator.freshness import Sources
from ..pattern import Pattern
from ..pattern.matrices import aligned, entries_of, is_networkx, is_scipy, is_table
from .frames import filled, from_frame, is_plain_matrix
from .request import Request

_FOR_GRAPHS = ("weight", "nodes", "sources", "targets", "unknown")
_FOR_COLUMNS = ("source", "target", "symmetric", "bipartite", "format", "index", "missing", "decimal")


@outside_graphs
def as_operator(
    data: Any = None,
    /,
    *,
    weight: Hashable | None = "weight",
    nodes: Sequence[Hashable] | None = None,
    sources: Sequence[Hashable] | None = None,
    targets: Sequence[Hashable] | None = None,
    unknown: str = "error",
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    **columns: Any,
) -> Operator:
    """An operator with a copy of the values of a matrix, a networkx graph or a DataFrame of edges.

    A matrix is taken as it is, with θ row-major over a dense one's non-zeros or a sparse one's stored
    entries. θ is differentiable in a tensor, and a batch of tensors has the entries of any of them.
    A graph's edge u → v is `W[v, u]`, with θ in edge order: an undirected edge is one tied pair, and
    parallel edges have a parameter each and add. A DataFrame lists edges if its columns have names such as
    source and target, or hold text; it is then read as `sm.read` reads a file.

    Args:
        data: a dense or sparse tensor, a NumPy array, a SciPy matrix, a list of lists, a DataFrame or a graph.
        weight: the edge attribute or column that holds the weights. A graph's edge without it has weight 1,
            and with `None` all do.
        nodes: a graph's nodes in order; by default networkx's order.
        sources: the column names of a bipartite graph, in order.
        targets: the row names of a bipartite graph, in order.
        unknown: `"error"` or `"drop"`, for an edge to a node that is not listed.
        dtype: θ's dtype; by default the source's. Integer tensors and lists get torch's default dtype, and
            graphs and other integer matrices double precision.
        device: θ's device; by default a tensor's own, or the CPU.
        columns: for a DataFrame, any of `sm.read`'s `source`, `target`, `symmetric`, `bipartite`, `format`,
            `index`, `missing` and `decimal`.

    Returns:
        An operator of the matrix's shape, with labels if the nodes have names.

    Raises:
        ValueError: if a DataFrame could be read in two ways, which names the argument that settles it, or if
            `data` is no matrix or batch of them.
        TypeError: if the values are not numbers, or an argument does not apply to this kind of data.

    Examples:
        >>> sm.as_operator(torch.tensor([[0.0, 2.0], [3.0, 4.0]])).theta
        tensor([2., 3., 4.])
    """
    source = columns.pop("source", None) if data is None else data
    require_dtype(dtype)
    names = {"nodes": nodes, "sources": sources, "targets": targets}
    given = [name for name, value in (names | columns).items() if value is not None]
    given += ["weight"] * (weight != "weight") + ["unknown"] * (unknown != "error")
    allowed = _FOR_GRAPHS + _FOR_COLUMNS if is_table(source) else _FOR_GRAPHS if is_networkx(source) else ()
    for name in (name for name in given if name not in allowed):
        raise TypeError(
            f"{name}= is for a networkx graph or edges, and does not apply to a {type(source).__name__}. Leave it "
            "out; pattern.with_labels names a matrix's nodes."
        )
    said = columns.get("format") == "table"
    if isinstance(source, Operator):
        _check_cast(source.dtype, dtype)
        return source.to(device=device, dtype=dtype)
    if is_networkx(source):
        pattern = graph(source, **names, unknown=unknown, duplicates="keep")  # type: ignore[arg-type]
        theta = _edge_weights(source, weight)[pattern.edge_params >= 0]
    elif is_table(source) and (given != ["format"] * said or not is_plain_matrix(source, said)):
        columns["weight"] = None if weight == "weight" else False if weight is None else weight
        pattern, theta = _from_frame(source, columns | names | {"unknown": unknown})
    elif isinstance(source, Tensor):
        pattern, theta = _from_tensor(source)
    else:
        pattern, theta = _from_array(source)
    _check_cast(theta.dtype, dtype)
    if dtype is None and not (theta.is_floating_point() or theta.is_complex()):
        dtype = torch.get_default_dtype()
    elif dtype is None and isinstance(source, list):
        narrowest = torch.cfloat if theta.is_complex() else torch.half
        dtype = torch.promote_types(torch.get_default_dtype(), narrowest)
    result = Operator(pattern, theta.to(device=device, dtype=dtype))
    if isinstance(source, Tensor) and theta.requires_grad:  # a trained source must not leave θ behind quietly
        result._sources = Sources([source])
    return result


def require_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in DTYPES:
        raise TypeError(f"dtype must be a floating-point or complex torch dtype, but is {dtype!r}. Pass one.")


def _check_cast(own: torch.dtype, dtype: torch.dtype | None) -> None:
    if own.is_complex and dtype is not None and not dtype.is_complex:
        raise TypeError(f"data is complex, but dtype is {dtype}. Pass a complex dtype, or none.")


def _from_frame(frame: Any, arguments: dict[str, Any]) -> Matrix:
    as_choice(arguments.get("format"), "format", (None, "edges", "table"))
    for role in ("source", "target", "weight"):  # a column's own name need not be a string
        if (column := arguments.get(role)) is not None and column is not False and column in frame.columns:
            arguments[role] = str(column)
    W = from_frame(frame, request := Request(**arguments))
    for message in request.warnings:
        warnings.warn(message, stacklevel=3)
    return W.pattern, W.theta


def _edge_weights(source: Any, weight: Hashable | None) -> Tensor:
    values, found = [], False
    for u, v, attributes in source.edges(data=True):
        found = found or weight in attributes
        value = attributes.get(weight, 1)
        if not isinstance(value, Complex | np.bool_):
            raise TypeError(
                f"Edge weights must be numbers, but the edge {(u, v)} has {weight}={value!r}. Convert it, "
                "name another attribute with weight=, or pass weight=None."
            )
        values.append(value)
    if values and not found and weight not in ("weight", None):
        raise ValueError(
            f"weight is {weight!r}, but no edge has that attribute; the last has {list(attributes)}. Name one "
            "of those, or pass weight=None."
        )
    real = all(isinstance(value, Real | np.bool_) for value in values)
    return torch.from_numpy(np.array(values, dtype=np.float64 if real else np.complex128))


def _from_array(source: Any) -> Matrix:
    if isinstance(source, tuple) or (isinstance(source, list) and any(isinstance(r, tuple) for r in source)):
        raise TypeError(
            "data holds tuples, which could be edges or a matrix's rows. Pass a tensor for a matrix, or use "
            "sm.Operator(sm.graph(edges), weights) for edges."
        )
    if not (is_scipy(source) or isinstance(source, list) or hasattr(source, "__array__")):
        advice = "Pass one of those."
        if isinstance(source, str | PathLike):
            advice = "For a file use sm.read."
        elif isinstance(source, Pattern):
            advice = "Give it values with sm.Operator(pattern, theta)."
        raise TypeError(
            f"data must be a matrix or a networkx graph, but is a {type(source).__name__}. {advice}"
        )
    require_constant(source, "data")
    if is_table(source):
        source = aligned(type(source)(filled(source), *source.axes))
    shape, rows, cols, values = entries_of(source, "data")
    pattern = from_entries(shape, rows, cols, False)
    if hasattr(source, "index") and hasattr(source, "columns"):
        pattern = pattern.with_labels(list(source.index), list(source.columns))
    kind, size = values.dtype.kind, values.dtype.itemsize
    native = f"c{min(size, 16)}" if kind == "c" else f"f{min(size, 8) if kind == 'f' else 8}"
    return pattern, torch.from_numpy(values.astype(native))


def _as_coo(source: Tensor) -> Tensor:
    """torch's own conversion has no backward pass for a batch of compressed matrices."""
    if source.dim() == 2 or source.layout == torch.sparse_coo or not source.requires_grad:
        return source.to_sparse_coo()
    by_row, values = source.layout in (torch.sparse_csr, torch.sparse_bsr), source.values()
    index = (source.crow_indices, source.col_indices) if by_row else (source.ccol_indices, source.row_indices)
    places = torch.arange(values.numel(), device=source.device).view(values.shape)
    parts = index[0](), index[1](), places, source.shape
    coo = torch.sparse_compressed_tensor(*parts, layout=source.layout, check_invariants=False).to_sparse_coo()
    coo = coo.coalesce()
    return torch.sparse_coo_tensor(
        coo.indices(), values.flatten()[coo.values()], coo.shape, check_invariants=False
    )


def _from_tensor(source: Tensor) -> Matrix:
    if source.dim() < 2:
        raise ValueError(
            f"data must be a matrix or a batch of them, but has shape {tuple(source.shape)}. Reshape it."
        )
    if source.is_meta:
        raise ValueError("data is on the meta device and has no values. Create it with device='cpu'.")
    batch, shape = source.shape[:-2], (source.shape[-2], source.shape[-1])
    if source.layout == torch.strided:
        present = source != 0
        places = (present.flatten(0, -3).any(0) if batch else present).nonzero(as_tuple=True)
        rows, cols = (np.array(as_array(place, "data")) for place in places)
        return from_entries(shape, rows, cols, False), source[..., places[0], places[1]]

    if source.dense_dim():
        raise ValueError(
            f"data must be sparse in every axis, but {source.dense_dim()} of them are dense. Use "
            "source.to_dense(), or to_sparse() without sparse_dim."
        )
    coo = _as_coo(widened(source))
    stored: Array = as_array(stored_entries(coo.detach())[0], "data")
    for axis, size in enumerate(source.shape):
        check_range(stored[axis], f"The indices of source on axis {axis}", size)
    coo = coo.coalesce()
    rows, cols = as_array(coo.indices()[-2:], "data")
    entry, first = number_groups(rows, cols)
    values = coo.values()
    places = (*coo.indices()[:-2], to_tensor(entry, source.device))
    theta = values.new_zeros((*batch, len(first))).index_put(places, values)
    return from_entries(shape, rows[first], cols[first], False), theta
