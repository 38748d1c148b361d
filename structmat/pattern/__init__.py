"""`Pattern`: which entries a matrix has, and which parameter each one takes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array, to_tensor
from .._util.cache import Owner, cached, cached_pair
from .._util.checks import (
    Labels,
    as_int,
    as_integers,
    as_labels,
    as_reals,
    as_shape,
    require_square,
)
from .._util.modes import outside_graphs
from .._util.torch_private import version
from . import algebra, index_maps, overlap, picture, selection, transfer
from .checksum import have_equal_terms
from .generators import as_generators
from .matrices import aligned, is_table
from .on_grid import OnGrid
from .orbits import tie_orbits
from .state import Metadata, common_labels, from_state, to_pickle
from .structure import Structure
from .terms import CONSTANT, Listed, ones
from .terms.renumbered import renumbered
from .tying import as_param_mask, number_labels


class Terms(NamedTuple):
    """A pattern's terms, as four tensors of equal length.

    Term `i` adds `coefs[i] * theta[params[i]]` to `W[rows[i], cols[i]]`. Parameter -1 stands for the number 1,
    which makes the term a constant. `coefs` is float64, and the others are int64.

    Examples:
        >>> sm.triangular(2).terms.cols
        tensor([0, 0, 1])
    """

    rows: Tensor
    cols: Tensor
    params: Tensor
    coefs: Tensor


class Pattern(OnGrid, Owner):
    """The structure of a matrix: a list of terms `W[row, col] += coef * theta[param]`.

    Terms with one parameter are tied, terms on one entry add, and parameter -1 makes the constant `coef`.
    A pattern is immutable and picklable. `==` compares the merged terms and the labels.

    Args:
        shape: `(rows, cols)`, or one integer for a square.
        rows: each term's row.
        cols: each term's column.
        params: each term's parameter; by default one per term, in order.
        coefs: each term's coefficient, kept in float64; by default 1.
        n_params: the length of θ; by default the highest parameter plus one.

    Raises:
        ValueError: if the lists differ in length, or an index is out of range.

    Examples:
        >>> path = sm.Pattern(3, rows=[0, 1, 1, 2], cols=[1, 0, 2, 1], params=[0, 0, 1, 1])
        >>> path.index_map().tolist()
        [[-1, 0, -1], [0, -1, 1], [-1, 1, -1]]
    """

    _structure: Structure
    _edges: ClassVar[Any]  # `operator.edges`, which that package supplies, since it uses the kernels

    @outside_graphs
    def __init__(
        self,
        shape: int | tuple[int, int],
        rows: Any,
        cols: Any,
        params: Any = None,
        coefs: Any = None,
        *,
        n_params: int | None = None,
    ) -> None:
        shape, rows, cols = as_shape(shape), as_integers(rows, "rows"), as_integers(cols, "cols")
        params = np.arange(len(rows)) if params is None else as_integers(params, "params")
        if not len(rows) == len(cols) == len(params):
            raise ValueError(
                f"rows, cols and params must be equally long, but have {len(rows)}, {len(cols)} and "
                f"{len(params)} values. Pass one of each per term."
            )
        coefs = ones(len(rows)) if coefs is None else as_reals(coefs, "coefs", len(rows), "per term")
        n_params = as_int(params.max(initial=-1) + 1 if n_params is None else n_params, "n_params", minimum=0)
        self._adopt(Structure(shape, n_params, Listed(rows, cols, params, coefs)).validate(), Metadata())

    def _adopt(self, structure: Structure, metadata: Metadata) -> None:
        self.__dict__.update(_structure=structure, _metadata=metadata)
        self._open_cache()
        if metadata.grid is not None and not metadata.grid.masked:
            structure.image = metadata.grid.shape, metadata.grid.periodic

    @classmethod
    def _of(cls, structure: Structure, metadata: Metadata | None = None) -> Pattern:
        """For builders, which vouch for their structure."""
        pattern = cls.__new__(cls)
        pattern._adopt(structure, metadata or Metadata())
        return pattern

    def _equals(self, other: Any) -> bool:
        return (
            isinstance(other, Pattern)
            and self._structure._equals(other._structure)
            and self._metadata.equals(other._metadata)
        )

    def _cached(self) -> dict[Any, Any]:
        """All that this pattern keeps, by recipe: derived patterns, tables and plans."""
        return {**self._structure._cache.entries, **self._cache.entries}

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A Pattern is immutable, so {name} cannot be set. Derive a new pattern.")

    @property
    def shape(self) -> tuple[int, int]:
        """`(rows, cols)`."""
        return self._structure.shape

    @property
    def n_params(self) -> int:
        """The length of θ."""
        return self._structure.n_params

    @property
    def nnz(self) -> int:
        """The number of distinct entries."""
        return self._structure.nnz

    @property
    def fingerprint(self) -> str:
        """A hash of the shape, `n_params` and the merged terms; the same on every machine and release."""
        return self._structure.fingerprint.hex()

    @property
    def row_labels(self) -> Labels | None:
        """The names of the rows, or `None`."""
        return self._metadata.row_labels

    @property
    def col_labels(self) -> Labels | None:
        """The names of the columns, or `None`."""
        return self._metadata.col_labels

    @property
    def param_labels(self) -> Labels | None:
        """After `tie`: each parameter's label, in sorted order. Otherwise `None`."""
        return self._metadata.param_labels

    @property
    @outside_graphs
    def terms(self) -> Terms:
        """`(rows, cols, params, coefs)` as fresh CPU tensors: the parameter-to-entry index map."""
        terms = self._structure.terms.listed()
        return Terms(*map(to_tensor, (terms.rows, terms.cols, terms.params, terms.coefs)))

    @property
    @outside_graphs
    def edge_params(self) -> Tensor:
        """For a pattern from `graph`: each input edge's parameter, or -1 if it was dropped or frozen."""
        if self._metadata.edge_params is None:
            raise AttributeError("Only a pattern from sm.graph has edge_params. Use .terms instead.")
        return to_tensor(self._metadata.edge_params)

    def endpoints(self, device: torch.device | str | None = None) -> tuple[Tensor, Tensor]:
        """The row and the column of each parameter, to compute θ from node features.

        Of a symmetric pair it gives the entry with row ≤ col.

        Returns:
            `(rows, cols)`: int64 tensors of shape `(n_params,)` on `device`, which the pattern keeps for the
            next call.

        Raises:
            ValueError: if a parameter is not one entry or one symmetric pair.

        Examples:
            >>> sm.grid(3).endpoints()
            (tensor([0, 1]), tensor([1, 2]))
        """
        device = torch.device("cpu" if device is None else device)
        rows, cols, count = cached(self, _endpoints, device)
        if not torch.compiler.is_compiling() and version(rows) + version(cols) != count:
            del self._cache.entries[_endpoints, device]  # the caller wrote to the cached tensors
            return self.endpoints(device)
        return rows, cols

    def dot(self, a: Tensor, b: Tensor, *, backend: str = "auto") -> Tensor:
        """Each parameter's Σ coef · ⟨a[row], b[col]⟩, computed without a tensor of entries × features.

        On a graph that is each edge's score, `a[target] · b[source]`. Nothing is conjugated.

        Args:
            a: `(..., rows, F)`. Pass PyG's `(nodes, heads, F)` as `a.transpose(0, 1)`.
            b: `(..., cols, F)`; the leading axes broadcast.
            backend: as for `Operator`.

        Returns:
            `(..., n_params)`, differentiable in a and b.

        Raises:
            ValueError: if a shape does not fit the pattern.
            TypeError: if a and b are not floating-point or complex tensors of one dtype.

        Examples:
            >>> x = torch.tensor([[1.0], [10.0], [100.0]])
            >>> sm.graph([(2, 0), (0, 1)]).dot(x, x)
            tensor([100.,  10.])
        """
        return Pattern._edges.dot(self._structure, a, b, backend)

    def squared_distance(self, h: Tensor, *, backend: str = "auto") -> Tensor:
        """Each parameter's ‖h[row] − h[col]‖², computed without a tensor of edges × features.

        The row and the column are its `endpoints`. It subtracts first, so nothing cancels, in the gradient
        either.

        Args:
            h: `(..., nodes, F)`. Images `(..., F, H, W)` are read where they lie as `grid.flatten(images).mT`.
            backend: as for `Operator`.

        Returns:
            `(..., n_params)`, differentiable in h.

        Raises:
            ValueError: if the pattern is not square, a parameter is not one entry or one symmetric pair, or h
                has another number of nodes.

        Examples:
            >>> points = torch.tensor([[0.0, 0.0], [3.0, 4.0], [3.0, 5.0]])
            >>> sm.graph([(0, 1), (2, 1)]).squared_distance(points)
            tensor([25.,  1.])
        """
        require_square(self.shape, "squared_distance")
        return Pattern._edges.squared_distance(self._structure, h, backend)

    def incidence(self) -> Pattern:
        """The matrix D that takes differences along edges.

        For a symmetric pattern with one parameter per pair, Dᵀ diag(θ) D is its Laplacian.

        Returns:
            A pattern of constants, of shape `(n_params, nodes)`, with −1 at each parameter's row and +1 at its
            column, as `endpoints` gives them.

        Raises:
            ValueError: if the pattern is not square, or a parameter is not one entry or one symmetric pair.

        Examples:
            >>> sm.Operator(sm.grid(3).incidence(), torch.empty(0)).to_dense()
            tensor([[-1.,  1.,  0.],
                    [ 0., -1.,  1.]])
        """
        require_square(self.shape, "incidence")
        return cached(self, _incidence)

    @outside_graphs
    def index_map(self) -> Tensor:
        """Which parameter fills each entry.

        Returns:
            A dense int64 tensor `(rows, cols)` of parameter numbers, with -1 where there is no parameter.

        Raises:
            ValueError: if an entry has several parameters. Use `terms` then.
            MemoryError: if the tensor cannot fit.

        Examples:
            >>> sm.symmetric(2).index_map()
            tensor([[0, 1],
                    [1, 2]])
        """
        return torch.from_numpy(index_maps.index_map(self._structure))

    @outside_graphs
    def params_from(self, matrix: Any) -> Tensor:
        """The θ whose W is nearest, by least squares, to a dense, torch sparse or SciPy matrix.

        Returns:
            θ, `(n_params,)`.

        Raises:
            ValueError: if the matrix has another shape than the pattern.

        Examples:
            >>> sm.symmetric(2).params_from(torch.tensor([[1.0, 2.0], [4.0, 5.0]]))
            tensor([1., 3., 5.])
        """
        if is_table(matrix):
            matrix = aligned(matrix, self.row_labels, self.col_labels)
        return index_maps.nearest_params(self._structure, matrix)

    @outside_graphs
    def with_labels(self, rows: Any, cols: Any = None) -> Pattern:
        """Name the nodes. A square pattern's columns take `rows` unless `cols` is given.

        Returns:
            The same pattern with these labels.

        Raises:
            ValueError: if there is not one label per node, or a label repeats.

        Examples:
            >>> sm.grid(2).with_labels(["left", "right"]).col_labels
            ('left', 'right')
        """
        rows = None if rows is None else as_labels(rows, "rows", self.shape[0])
        if cols is not None:
            cols = as_labels(cols, "cols", self.shape[1])
        elif self.shape[0] == self.shape[1]:
            cols = rows
        return Pattern._of(self._structure, replace(self._metadata, row_labels=rows, col_labels=cols))

    @property
    def T(self) -> Pattern:
        """The transpose, on the same θ."""
        return cached(self, _transposed)

    def laplacian(self) -> Pattern:
        """diag(row sums) − W.

        Returns:
            A pattern of the same shape, on the same θ.

        Raises:
            ValueError: if the pattern is not square.

        Examples:
            >>> sm.Operator(sm.grid(2).laplacian(), torch.tensor([3.0])).to_dense()
            tensor([[ 3., -3.],
                    [-3.,  3.]])
        """
        require_square(self.shape, "laplacian")
        return cached(self, derived, algebra.laplacian_terms, True)

    def select(self, rows: Any, cols: Any) -> Pattern:
        """A submatrix, on the same θ. Each argument is positions, labels, a bool mask, a slice, or `None` for all.

        An integer is always a position. After the first call, a few rows or columns take time only for their own
        terms. The last few selections are kept with their plans.

        Returns:
            A pattern of the chosen rows and columns, in the order given, with the same `n_params`.

        Raises:
            ValueError: if a position is out of range, a label is unknown, or a mask has the wrong length.

        Examples:
            >>> sm.graph([("a", "b"), ("b", "c")]).select(["c", "b"], None).index_map().tolist()
            [[-1, 1, -1], [0, -1, -1]]
        """
        return selection.select(self, rows, cols)

    @outside_graphs
    def scale(self, factors: Any) -> Pattern:
        """Multiply the terms of each parameter `k` by the fixed number `factors[k]`.

        Returns:
            A pattern of the same shape, on the same θ.

        Raises:
            ValueError: if there is not one finite factor per parameter, or `factors` needs a gradient.

        Examples:
            >>> sm.Operator(sm.diagonals(2, [0]).scale([1, 10]), torch.ones(2)).diagonal()
            tensor([ 1., 10.])
        """
        factors = as_reals(factors, "factors", self.n_params, "per parameter")
        scaled = renumbered(self._structure, np.arange(self.n_params), factors, self.n_params)
        return Pattern._of(scaled, self._metadata)

    @outside_graphs
    def tie(self, labels: Any) -> Pattern:
        """Make the parameters that have equal labels one.

        Args:
            labels: one label per parameter: numbers, strings or tuples of those.

        Returns:
            A pattern with one parameter per distinct label, in sorted order. `param_labels` lists them.

        Raises:
            ValueError: if there is not one label per parameter, or the labels are of mixed kinds.

        Examples:
            >>> sm.dense((1, 3)).tie(["end", "middle", "end"]).index_map()
            tensor([[0, 1, 0]])
        """
        names, params = number_labels(labels, self.n_params)
        return self._renumbered(renumbered(self._structure, params, None, len(names)), params, names)

    @outside_graphs
    def tie_orbits(self, permutations: Iterable[Any], *, cols: Iterable[Any] | None = None) -> Pattern:
        """Tie the parameters so that R W = W C for each generator of a group. The result spans all such W.

        Orbits are numbered by their lowest parameter, which keeps its sign. An orbit that must equal its own
        negative is removed. The time is near-linear in terms × generators, whatever the size of the group.

        Args:
            permutations: the generators' R, which act on the rows. Each is a dense or sparse matrix with one ±1 in
                each row and column, or a list `g` of indices, which stands for the matrix with 1 at `[g[i], i]`.
            cols: their C, which act on the columns, in the same order; by default the same.

        Returns:
            A pattern of the same shape, with one parameter per orbit.

        Raises:
            ValueError: if a generator is no signed permutation, maps an entry to a place that has none, or asks
                for more than tying can give. It is enough that it permutes the parameters, up to sign.

        Examples:
            >>> grid = sm.grid((3, 3))
            >>> grid.tie_orbits(grid.symmetries()).n_params
            2
            >>> odd = sm.dense((1, 3)).tie_orbits([[[-1]]], cols=[[2, 1, 0]])
            >>> sm.Operator(odd, torch.tensor([5.0])).to_dense()
            tensor([[ 5.,  0., -5.]])
        """
        return self._renumbered(*tie_orbits(self._structure, as_generators(permutations, cols, self.shape)))

    @outside_graphs
    def untie(self) -> Pattern:
        """Give each entry a parameter of its own.

        Returns:
            A pattern with the same entries, whose θ is row-major. It has no constants, and all its coefficients
            are 1.

        Raises:
            MemoryError: if the entries cannot be listed.

        Examples:
            >>> sm.symmetric(2).untie().index_map()
            tensor([[0, 1],
                    [2, 3]])
        """
        return derived(self, algebra.untie, False)

    @outside_graphs
    def freeze(self, mask: Any, values: Any) -> Pattern:
        """Turn the parameters where `mask` is true into constants. The rest keep their order.

        Args:
            mask: one bool per parameter.
            values: a scalar, or one value for each true.

        Returns:
            A pattern with one parameter for each false.

        Raises:
            ValueError: if `mask` or `values` has the wrong length, or `values` needs a gradient.

        Examples:
            >>> p = sm.diagonals(2, [0]).freeze([True, False], 5.0)
            >>> sm.Operator(p, torch.ones(1)).diagonal()
            tensor([5., 1.])
        """
        frozen, factors = as_param_mask(mask, self.n_params), np.ones(self.n_params)
        factors[frozen] = as_reals(values, "values", int(frozen.sum()), "for each true in mask, or a scalar")
        params, names = (
            np.where(frozen, CONSTANT, np.cumsum(~frozen) - 1),
            self._metadata.names_without(frozen),
        )
        structure = renumbered(self._structure, params, factors, int((~frozen).sum()))
        return self._renumbered(structure, params, names)

    @outside_graphs
    def prune(self, mask: Any) -> Pattern:
        """Remove the parameters where `mask` is true, and their terms. The rest keep their order.

        Returns:
            A pattern of the same shape, with one parameter for each false.

        Raises:
            ValueError: if `mask` is not one bool per parameter.

        Examples:
            >>> sm.dense((1, 3)).prune([False, True, False]).index_map()
            tensor([[ 0, -1,  1]])
        """
        gone = as_param_mask(mask, self.n_params)
        return self._renumbered(*transfer.prune(self._structure, gone), self._metadata.names_without(gone))

    def transfer(self, old: Pattern, values: Tensor, fill: float = 0) -> Tensor:
        """Move values from the parameters of the pattern `old` to this one's. Coefficients play no part.

        Args:
            old: a pattern of the same shape.
            values: `(..., old.n_params)`, such as θ or an optimiser's state.
            fill: the value of a parameter whose entries are new.

        Returns:
            `(..., n_params)`: each parameter gets the value of the old parameter on the same entries.

        Raises:
            ValueError: if a shape does not fit, or the two patterns tie a shared entry differently.

        Examples:
            >>> sm.triangular(2).transfer(sm.diagonals(2, [0]), torch.tensor([1.0, 2.0]))
            tensor([1., 0., 2.])
        """
        if not isinstance(old, Pattern):
            raise TypeError(f"old must be a Pattern, but is a {type(old).__name__}. Pass it before values.")
        return transfer.moved(values, old.n_params, cached_pair(self, _sources, old), fill)

    def _renumbered(self, structure: Structure, params: Array, names: Labels | None = None) -> Pattern:
        edges = self._metadata.edge_params
        edges = None if edges is None else np.append(params, CONSTANT)[edges]
        metadata = replace(self._metadata, has_fields=False, edge_params=edges, param_labels=names)
        return Pattern._of(structure, metadata)

    def __add__(self, other: Pattern) -> Pattern:
        """The sum, in which an entry that both patterns have counts twice. To join masks, as for attention, use `|`.

        Returns:
            A pattern whose θ is this pattern's followed by the other's.

        Raises:
            ValueError: if the shapes or the labels differ.

        Examples:
            >>> sm.triangular(2) + sm.diagonals(2, [0])
            Pattern(shape=(2, 2), nnz=3, n_params=5)
        """
        return cached_pair(self, _sum, other) if isinstance(other, Pattern) else NotImplemented

    def __or__(self, other: Pattern) -> Pattern:
        """The entries of either pattern.

        Returns:
            A pattern with one parameter per entry, row-major.

        Raises:
            ValueError: if the shapes or the labels differ.

        Examples:
            >>> (sm.banded(3, 1, 0) | sm.banded(3, 0, 1)).index_map().tolist()
            [[0, 1, -1], [2, 3, 4], [-1, 5, 6]]
        """
        return cached_pair(self, _union, other) if isinstance(other, Pattern) else NotImplemented

    def __and__(self, other: Pattern) -> Pattern:
        """The entries that both patterns have.

        Returns:
            A pattern with one parameter per entry, row-major.

        Raises:
            ValueError: if the shapes or the labels differ.

        Examples:
            >>> (sm.triangular(3) & sm.banded(3, 1, 1)).nnz
            5
        """
        return cached_pair(self, _intersection, other) if isinstance(other, Pattern) else NotImplemented

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Pattern):
            return NotImplemented
        a, b = self._structure, other._structure
        same_sizes = (a.shape, a.n_params) == (b.shape, b.n_params)
        same_labels = (self.row_labels, self.col_labels) == (other.row_labels, other.col_labels)
        return same_sizes and same_labels and (a is b or have_equal_terms(a, b))

    def __hash__(self) -> int:
        return hash((self.shape, self.n_params))

    def __repr__(self) -> str:
        parts = [f"shape={self.shape}", self._structure.describe_size(), f"n_params={self.n_params}"]
        if self._metadata.grid is not None:
            parts.append(f"grid={self._metadata.grid.shape}")
        if self.row_labels is not None or self.col_labels is not None:
            parts.append("labelled")
        return f"Pattern({', '.join(parts)})"

    @outside_graphs
    def __str__(self) -> str:
        return f"{self!r}\n{picture.text(self._structure)}".rstrip()

    @outside_graphs
    def _repr_png_(self) -> bytes | None:
        return picture.png(self._structure)

    def __deepcopy__(self, memo: dict[int, Any]) -> Pattern:
        return self

    @outside_graphs
    def __getstate__(self) -> dict[str, Any]:
        return to_pickle(self._structure, self._metadata)

    @outside_graphs
    def __setstate__(self, state: dict[str, Any]) -> None:
        self._adopt(*from_state(state))


def derived(pattern: Pattern, make: Any, same_theta: bool) -> Pattern:
    """The pattern on the same nodes whose structure is `make(structure)`."""
    metadata = pattern._metadata if same_theta else pattern._metadata.of_nodes()
    return Pattern._of(make(pattern._structure), metadata)


def _transposed(pattern: Pattern) -> Pattern:
    metadata = replace(
        pattern._metadata,
        row_labels=pattern.col_labels,
        col_labels=pattern.row_labels,
        sides=pattern._metadata.sides[::-1],
    )
    if metadata.grid is not None and not metadata.grid.symmetric:
        metadata = replace(metadata, grid=metadata.grid.transposed())
    return Pattern._of(pattern._structure.transposed(), metadata)


def _incidence(pattern: Pattern) -> Pattern:
    s, metadata = pattern._structure, pattern._metadata
    runs = s.terms.as_runs()
    structure = algebra.incidence(*index_maps.endpoints(s), s.shape[1], bool(runs and runs.is_diagonal))
    return Pattern._of(structure, Metadata(None, metadata.col_labels, sides=(None, metadata.grid)))


def _common_nodes(a: Pattern, b: Pattern, what: str) -> Metadata:
    if a.shape != b.shape:
        raise ValueError(f"{what} needs equal shapes, but they are {a.shape} and {b.shape}. Use sm.block.")
    rows, cols = common_labels(a.row_labels, b.row_labels), common_labels(a.col_labels, b.col_labels)
    return Metadata(rows, cols, a._metadata.grid or b._metadata.grid)


def _sum(a: Pattern, b: Pattern) -> Pattern:
    metadata, parts = _common_nodes(a, b, "A sum"), [(a._structure, 0, 0), (b._structure, 0, 0)]
    return Pattern._of(algebra.assemble(a.shape, parts, disjoint=False), metadata)


def _union(a: Pattern, b: Pattern) -> Pattern:
    metadata = _common_nodes(a, b, "A union")
    return Pattern._of(overlap.combined(a._structure, b._structure, np.logical_or), metadata)


def _intersection(a: Pattern, b: Pattern) -> Pattern:
    metadata = _common_nodes(a, b, "An intersection")
    return Pattern._of(overlap.combined(a._structure, b._structure, np.logical_and), metadata)


def _sources(new: Pattern, old: Pattern) -> Tensor:
    common_labels(old.row_labels, new.row_labels)  # each raises if the labels differ
    common_labels(old.col_labels, new.col_labels)
    return torch.from_numpy(transfer.sources(new._structure, old._structure))


def _endpoints(pattern: Pattern, device: torch.device) -> tuple[Tensor, Tensor, int]:
    rows, cols = index_maps.endpoints_on(pattern._structure, device)
    return rows, cols, version(rows) + version(cols)
