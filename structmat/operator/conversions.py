"""An operator's entries as tensors and in other libraries' forms. The edge u → v is `W[v, u]` in all of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array, number_groups, offsets_of, sort_order, to_tensor
from .._util.cache import cached
from .._util.checks import Labels
from .._util.memory import require_memory
from .._util.modes import outside_graphs
from ..kernels import product
from ..kernels.plan import accumulator
from ..kernels.scatter import added_at, terms_on
from ..pattern import Pattern
from ..pattern.structure import Structure


class _Entries(NamedTuple):
    """The distinct entries in some order, on a device."""

    places: Tensor  # (2, nnz): rows and columns
    of_term: Tensor  # the entry that each term adds to


def _number_entries(structure: Structure, device: torch.device, by_param: bool) -> _Entries:
    """Row-major; or by lowest parameter, then column, then row, with constant entries last."""
    terms = terms_on(structure, device)
    rows, cols, params = (index.numpy(force=True) for index in (terms.rows, terms.cols, terms.params))
    entry, first = number_groups(rows, cols)
    if by_param:
        lowest = np.full(len(first), structure.n_params)
        np.minimum.at(lowest, entry, params)
        order = sort_order(lowest, cols[first], rows[first])
        entry, first = sort_order(order)[entry], first[order]
    return _Entries(to_tensor(np.stack([rows[first], cols[first]]), device), to_tensor(entry, device))


def _entries(pattern: Pattern, theta: Tensor, by_param: bool = False) -> tuple[Tensor, Tensor]:
    """The cached `(2, nnz)` index, and fresh values `(..., nnz)`, differentiably."""
    structure, device = pattern._structure, theta.device
    index, of_term = cached(structure, _number_entries, device, by_param)
    values = terms_on(structure, device).values(theta.to(accumulator(theta.dtype)))
    blank, places = values.new_zeros((*theta.shape[:-1], index.shape[1])), of_term.expand(values.shape)
    # Where nothing needs adding, copying also keeps the sign of a zero.
    place = torch.scatter if of_term.shape[0] == index.shape[1] else torch.scatter_add
    return index, place(blank, -1, places, values).to(theta.dtype)


def plain_entries(pattern: Pattern, theta: Tensor, by_param: bool = False) -> tuple[Array, Array, Array]:
    """`(rows, cols, values)` of one matrix in NumPy, with half precision widened. Do not write to them."""
    index, values = _entries(pattern, theta.detach().to("cpu", accumulator(theta.dtype)), by_param)
    rows, cols = index.numpy()
    return rows, cols, values.numpy(force=True)


def require_one_matrix(theta: Tensor, what: str) -> None:
    if theta.dim() > 1:
        raise ValueError(
            f"{what} takes one matrix, but theta has shape {tuple(theta.shape)}, which is a batch of them. "
            f"Pick one, as in theta[{', '.join('0' * (theta.dim() - 1))}]."
        )
    if theta.is_meta:
        raise ValueError(
            f"{what} needs values, but theta is on the meta device. Create it with device='cpu'."
        )


def to_dense(pattern: Pattern, theta: Tensor) -> Tensor:
    n_rows, n_cols = pattern.shape
    wide = accumulator(theta.dtype)
    if not torch.compiler.is_compiling() and not theta.is_meta:
        _require_room((*theta.shape[:-1], n_rows, n_cols), wide, theta.device)
    terms = terms_on(pattern._structure, theta.device)
    flat = added_at(terms.values(theta.to(wide)), terms.rows * n_cols + terms.cols, n_rows * n_cols)
    return flat.unflatten(-1, (n_rows, n_cols)).to(theta.dtype)


def _require_room(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    available = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    size = math.prod(shape) * dtype.itemsize
    require_memory(size, f"A dense matrix of shape {shape}", "Use W @ x or W.to_sparse() instead.", available)


def to_sparse(pattern: Pattern, theta: Tensor, layout: torch.layout) -> Tensor:
    if layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        raise ValueError(
            f"layout must be torch.sparse_coo, sparse_csr or sparse_csc, but is {layout!r}. For blocks use "
            "W.to_sparse().to_sparse_bsr(blocksize), and for a dense tensor W.to_dense()."
        )
    index, values = _entries(pattern, theta)
    return _Sparse.apply(values, index, pattern.shape, layout)


def _batched(index: Tensor, batch: torch.Size) -> Tensor:
    """The COO indices of a batch of matrices with the same entries."""
    count = math.prod(batch)
    matrices = to_tensor(np.indices(batch).reshape(len(batch), count), index.device)
    return torch.cat([matrices.repeat_interleave(index.shape[1], 1), index.repeat(1, count)])


def _coo(values: Tensor, index: Tensor, shape: tuple[int, int]) -> Tensor:
    batch = values.shape[:-1]
    return torch.sparse_coo_tensor(
        _batched(index, batch), values.flatten(), (*batch, *shape), is_coalesced=True, check_invariants=False
    )


class _Sparse(torch.autograd.Function):
    """Row-major entries as a sparse tensor.

    Torch's own constructors have a dense backward (CSR and CSC), or one whose derivative is zero (COO).
    """

    @staticmethod
    def forward(values: Tensor, index: Tensor, shape: tuple[int, int], layout: torch.layout) -> Tensor:
        if layout == torch.sparse_coo:
            return _coo(values.clone(), index, shape)
        batch, axis = values.shape[:-1], int(layout == torch.sparse_csc)
        major, order = index[axis].sort(stable=True)
        starts = torch.searchsorted(major, torch.arange(shape[axis] + 1, device=values.device))
        return torch.sparse_compressed_tensor(
            starts.repeat(*batch, 1),
            index[1 - axis, order].repeat(*batch, 1),
            values[..., order],
            (*batch, *shape),
            layout=layout,
            device=values.device,
            check_invariants=False,
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.index, ctx.shape = inputs[1:3]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        index, size = ctx.index, (*grad.shape[:-2], ctx.index.shape[1])
        if grad.layout == torch.strided:
            return grad[..., index[0], index[1]], None, None, None
        wanted = _coo(torch.ones(size, dtype=grad.dtype, device=grad.device), index, ctx.shape)
        return grad.to_sparse_coo().coalesce().sparse_mask(wanted).values().reshape(size), None, None, None


@outside_graphs
def to_scipy(pattern: Pattern, theta: Tensor) -> Any:
    from scipy.sparse import csr_array

    require_one_matrix(theta, "to_scipy")
    rows, cols, values = plain_entries(pattern, theta)
    # Much of SciPy, and scikit-learn, takes only 32-bit indices.
    dtype = np.int32 if max(len(rows), *pattern.shape) < 2**31 else np.int64
    starts = offsets_of(np.bincount(rows, minlength=pattern.shape[0]))
    return csr_array((values, cols.astype(dtype), starts.astype(dtype)), shape=pattern.shape)


def to_edge_index(pattern: Pattern, theta: Tensor) -> tuple[Tensor, Tensor]:
    index, values = _entries(pattern, theta, by_param=True)
    return index.flip(0), values


def is_bipartite(pattern: Pattern) -> bool:
    """Whether the rows and the columns are different nodes."""
    return pattern.shape[0] != pattern.shape[1] or pattern.row_labels != pattern.col_labels


def is_undirected(pattern: Pattern) -> bool:
    """Whether W equals its transpose for every θ."""
    return not is_bipartite(pattern) and pattern.fingerprint == pattern.T.fingerprint


def node_names(pattern: Pattern) -> tuple[Labels, Labels]:
    """The names of the sources (columns) and of the targets (rows) as graph nodes."""
    (n_rows, n_cols), rows, cols = pattern.shape, pattern.row_labels, pattern.col_labels
    if not is_bipartite(pattern):
        nodes = tuple(range(n_rows)) if rows is None else rows
        return nodes, nodes
    return (
        tuple(("source", j) for j in range(n_cols)) if cols is None else cols,
        tuple(("target", i) for i in range(n_rows)) if rows is None else rows,
    )


@outside_graphs
def to_networkx(pattern: Pattern, theta: Tensor) -> Any:
    import networkx

    require_one_matrix(theta, "to_networkx")
    rows, cols, values = plain_entries(pattern, theta, by_param=True)
    sources, targets = node_names(pattern)
    graph = networkx.Graph() if is_undirected(pattern) else networkx.DiGraph()
    if is_bipartite(pattern):
        sides = ({"bipartite": 0}, {"bipartite": 1})
        if not set(sources).isdisjoint(targets):  # a name on both axes is one node, on neither side
            sides = ({}, {})
        graph.add_nodes_from((name, sides[0]) for name in sources)
        graph.add_nodes_from((name, sides[1]) for name in targets)
    else:
        graph.add_nodes_from((name, {}) for name in sources)
    if not graph.is_directed():
        rows, cols, values = (array[cols <= rows] for array in (rows, cols, values))
    edges = zip(cols.tolist(), rows.tolist(), values.tolist(), strict=True)
    graph.add_weighted_edges_from((sources[u], targets[v], weight) for u, v, weight in edges)
    return graph


@outside_graphs
def to_linear_operator(pattern: Pattern, theta: Tensor, backend: str) -> Any:
    require_one_matrix(theta, "to_linear_operator")
    values = theta.detach().to(accumulator(theta.dtype), copy=True)
    widened = functools.cache(values.to)

    def multiply(x: Tensor, adjoint: bool) -> Tensor:
        weights = widened(x.dtype)
        return product(pattern._structure, backend, weights.conj() if adjoint else weights, x, -2, adjoint)

    return linear_operator(multiply, pattern.shape, values.dtype, values.device)


def linear_operator(
    apply: Callable[[Tensor, bool], Tensor], shape: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> Any:
    """SciPy's `LinearOperator` of `apply(x, adjoint)`. x has columns, and at least the precision of `dtype`."""
    from scipy.sparse.linalg import LinearOperator

    def forward(x: Array, adjoint: bool = False) -> Array:
        data = to_tensor(x[:, None] if x.ndim == 1 else x, device)
        return apply(data.to(torch.promote_types(dtype, data.dtype)), adjoint).numpy(force=True)

    backward = functools.partial(forward, adjoint=True)
    kind = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    return LinearOperator(shape, forward, backward, forward, kind, backward)
