"""`Operator`: a pattern and a θ, which together act as a matrix."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._util.cache import cached
from .._util.checks import as_choice, require_constant, require_square, require_version
from .._util.modes import is_exporting
from .._util.torch_private import TracedMatmul
from ..kernels import resolve
from ..kernels.prepared import Prepared
from ..kernels.sums import row_sums
from ..pattern import Pattern, picture
from ..pattern.entries import has_own_params, is_one_to_one
from ..pattern.geometry import Offset
from . import arithmetic, composition, conversions, edges, history, products, torch_function
from . import normalization as normalizations
from .checks import (
    as_diagonal,
    as_factors,
    check_batch_index,
    check_device,
    check_tensor,
    check_theta,
    is_number,
)
from .coarsening import Coarsening, coarse_values, coarsening_of
from .degrees import DegreeCache, with_degrees
from .freshness import Snapshots, Sources, moves
from .history import History, recorded

STATE_VERSION = 2  # adds "theta_in_double", and is written only with it

Scalar = int | float | complex | Tensor


class Operator(TracedMatmul):
    """The matrix `W[row, col] += coef * theta[param]`, which is never formed.

    It is cheap, so make one on each step. It follows `theta` as that trains. A method that computes new values,
    such as `normalize`, returns a derived operator, which raises `RuntimeError` if it is used after a tensor
    that it came from was changed in place. `a * W`, `W / a`, `-W`, `A + B` and `A - B` are derived operators
    too.

    Args:
        pattern: the structure.
        theta: `(..., n_params)`; the leading axes are a batch of matrices.
        backend: `"auto"` for the fastest that is present, or `"numba"`, `"triton"`, `"scatter"` or
            `"torch_scatter"`.

    Raises:
        ValueError: if θ's last axis is not `n_params`, or the backend is unknown or cannot run on θ's device.
        TypeError: if θ is not a dense floating-point or complex tensor.

    Examples:
        >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
        >>> W @ torch.tensor([1.0, 10.0, 100.0])
        tensor([ 20., 302.,  30.])
    """

    __array_ufunc__ = None  # NumPy scalars defer to __rmul__, and arrays get our error
    _sources: Sources | Snapshots | None = None
    _prepared: Prepared | None = None
    _degree_cache: DegreeCache | None = None
    _history: History | None = None

    def __init__(self, pattern: Pattern, theta: Tensor, *, backend: str = "auto") -> None:
        if not isinstance(pattern, Pattern):
            raise TypeError(f"pattern must be a Pattern, but is a {type(pattern).__name__}. Use a builder.")
        check_theta(pattern._structure, theta)
        if backend != "auto":
            resolve(backend, theta.device.type)
        self._pattern, self._theta, self._backend = pattern, theta, backend
        self._origin = theta  # the tensor that θ follows
        self._moves = None if torch.compiler.is_compiling() else moves(theta)

    @property
    def pattern(self) -> Pattern:
        """The structure."""
        return self._pattern

    @property
    def theta(self) -> Tensor:
        """The parameters, `(..., n_params)`."""
        return self._unmoved() if self._sources is None else self._sources.guard(self._unmoved())

    def _unmoved(self) -> Tensor:
        if self._moves is not None and moves(self._origin) > self._moves:
            raise RuntimeError(
                "This operator is stale: its theta has since been moved to another pattern, by rewire or sm.nn.load "
                "say. Make it again from the layer."
            )
        return self._theta

    @property
    def shape(self) -> torch.Size:
        """`(..., rows, cols)`."""
        return torch.Size((*self._theta.shape[:-1], *self._pattern.shape))

    @property
    def dtype(self) -> torch.dtype:
        """θ's dtype."""
        return self._theta.dtype

    @property
    def device(self) -> torch.device:
        """θ's device."""
        return self._theta.device

    @property
    def backend(self) -> str:
        """The name of the backend in use."""
        return resolve(self._backend, "cpu" if self._theta.is_cpu else self._theta.device.type)

    @property
    def T(self) -> Operator:
        """The operator with its two matrix axes swapped, on the same θ."""
        return self._on(self._pattern.T)

    def to(self, *args: Any, **kwargs: Any) -> Operator:
        """Move or cast θ, with the arguments of `Tensor.to`.

        Returns:
            The operator on `theta.to(...)`, which is this one if nothing changes.

        Examples:
            >>> sm.Operator(sm.grid(3), torch.ones(2)).to(torch.float64).dtype
            torch.float64
        """
        theta = self._unmoved().to(*args, **kwargs)
        if theta is self._theta:
            return self
        result = self._derive((self._pattern, theta))
        if self._history is not None:
            history.record(result, self, history.moved, (theta.device, theta.dtype), {})
        return result

    @recorded
    def detach(self) -> Operator:
        """Stop the gradient.

        Returns:
            The same matrix, on `theta.detach()`.

        Examples:
            >>> sm.Operator(sm.grid(3), torch.ones(2, requires_grad=True)).detach().theta
            tensor([1., 1.])
        """
        return self._view(self._pattern, self._unmoved().detach())

    @recorded
    def prepared(self) -> Operator:
        """Get ready for many products with one θ, as in a recurrent network or repeated diffusion.

        θ is arranged for the kernel once, and its gradient is gathered once for all the products.

        Returns:
            A derived operator for the same matrix. Make it again after θ changes.

        Examples:
            >>> W = sm.Operator(sm.grid(3), torch.ones(2)).prepared()
            >>> W @ (W @ torch.tensor([1.0, 0.0, 0.0]))
            tensor([1., 0., 1.])
        """
        result = self._derive((self._pattern, self._values()))
        if not torch.compiler.is_compiling():
            result._prepared = Prepared(result._matrix()[1])
        return result

    def select(self, rows: Any, cols: Any) -> Operator:
        """Some rows and columns, with the arguments and errors of `Pattern.select`.

        Returns:
            The submatrix, as an operator on the same θ.

        Examples:
            >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
            >>> W.select([1], None).to_dense()
            tensor([[2., 0., 3.]])
        """
        return self._on(self._pattern.select(rows, cols))

    def __getitem__(self, index: Any) -> Operator:
        """Index θ's batch axes.

        Returns:
            The operator for the matrices at `index`.

        Raises:
            IndexError: if the index reaches the rows or columns. Use `select` for those.

        Examples:
            >>> sm.Operator(sm.grid(3), torch.ones(8, 2))[:4].shape
            torch.Size([4, 3, 3])
        """
        index = index if isinstance(index, tuple) else (index,)
        check_batch_index(index, self._theta)
        return self._at(*[item if _is_basic(item) else torch.as_tensor(item).clone() for item in index])

    @recorded
    def _at(self, *index: Any) -> Operator:
        if all(map(_is_basic, index)):
            return self._view(self._pattern, self._unmoved()[(*index, slice(None))])
        return self._derive((self._pattern, self._values()[(*index, slice(None))]))

    def __iter__(self) -> Iterator[Operator]:
        check_batch_index((0,), self._theta)
        return iter([self[k] for k in range(self._theta.shape[0])])

    @recorded
    def _on(self, pattern: Pattern) -> Operator:
        return self._view(pattern, self._unmoved())

    def _view(self, pattern: Pattern, theta: Tensor) -> Operator:
        view = Operator(pattern, theta, backend=self._backend)
        view._sources = self._sources
        if self._origin.is_leaf:
            view._origin, view._moves = self._origin, self._moves
        if theta is self._theta:
            view._prepared, view._degree_cache = self._prepared, self._degree_cache
        elif self._degree_cache is not None and not torch.compiler.is_compiling():
            view._degree_cache = DegreeCache()
        return view

    def _derive(self, matrix: arithmetic.Matrix, *inputs: Any) -> Operator:
        """An operator of values computed from this one's θ and from `inputs`."""
        result = Operator(*matrix, backend=self._backend)
        operators = [self, *(item for item in inputs if isinstance(item, Operator))]
        tensors, earlier = (
            [item for item in inputs if isinstance(item, Tensor)],
            [op._sources for op in operators],
        )
        if not torch.compiler.is_compiling():
            result._sources = Sources(tensors + [op._origin for op in operators], earlier)
            result._degree_cache = DegreeCache() if matrix[0]._structure.has_degrees else None
        elif not is_exporting():
            followed = [op._origin for op in operators if op._sources is None]
            result._sources = Snapshots(tensors + followed, earlier)
        return result

    def _values(self) -> Tensor:
        """θ, checked again: a parameter's data can be replaced after the operator was made."""
        theta = self.theta
        check_theta(self._pattern._structure, theta)
        return theta

    def _matrix(self) -> arithmetic.Matrix:
        """The pattern and the θ to compute with: a Laplacian's degrees are parameters there."""
        if not self._pattern._structure.has_degrees:
            return self._pattern, self._values()
        is_kept = self._degree_cache is not None and not torch.compiler.is_compiling()
        return (self._degree_cache if is_kept else with_degrees)(self._pattern, self._values(), self.backend)  # type: ignore[misc]

    def _in_double(self) -> arithmetic.Matrix:
        """`_matrix` as solvers take it, differentiably: what was summed or normalised is so in double precision."""
        return history.in_double(self)._matrix()

    def __matmul__(self, x: Any) -> Any:
        """`W @ x`, as `torch.matmul(W.to_dense(), x)`.

        Args:
            x: `(cols,)` or `(..., cols, features)`, or another operator.

        Returns:
            `(..., rows)` or `(..., rows, features)`. For an operator, the operator with the product's entries.

        Raises:
            ValueError: if a shape does not fit, or x is on another device.
            TypeError: if x has another dtype than θ.

        Examples:
            >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
            >>> (W @ torch.ones(3, 16)).shape, (W @ W).diagonal()
            (torch.Size([3, 16]), tensor([ 4., 13.,  9.]))
        """
        if type(x) is not Tensor and isinstance(x, Operator):
            return self._composed(x)
        return self._apply(x, -1, 1, False) if check_tensor(x) == 1 else self._apply(x, -2, 2, False)

    @recorded
    def _composed(self, other: Operator) -> Operator:
        if self._pattern.shape[1] != other._pattern.shape[0]:
            raise ValueError(
                f"A @ B needs as many columns in A as rows in B, but their shapes are {self._pattern.shape} "
                f"and {other._pattern.shape}. Transpose one with .T, or swap them."
            )
        check_device(other._theta, self._theta, "The second operator")
        dtype = torch.promote_types(self.dtype, other.dtype)
        a, b = [(pattern, theta.to(dtype)) for pattern, theta in (self._matrix(), other._matrix())]
        return self._derive(composition.compose(a, b, self.backend), other)

    def __rmatmul__(self, x: Tensor) -> Tensor:
        """`x @ W`, as `torch.matmul(x, W.to_dense())`, for x of shape `(..., rows)`.

        Returns:
            `(..., cols)`.

        Raises:
            ValueError: if a shape does not fit, or x is on another device.
            TypeError: if x has another dtype than θ.

        Examples:
            >>> torch.ones(2) @ sm.Operator(sm.triangular(2), torch.ones(3))
            tensor([2., 1.])
        """
        return self._apply(x, -1, min(check_tensor(x), 2), True)

    def matvec(self, x: Tensor) -> Tensor:
        """Apply W along the last axis of x, as `nn.Linear` does.

        Args:
            x: `(..., cols)`. θ's batch axes broadcast against x's. If both have some, they must have equally
                many.

        Returns:
            `(..., rows)`.

        Raises:
            ValueError: if a shape does not fit, or x is on another device.
            TypeError: if x has another dtype than θ.

        Examples:
            >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
            >>> W.matvec(torch.ones(2, 3))
            tensor([[2., 5., 3.],
                    [2., 5., 3.]])
        """
        check_tensor(x)
        ndim = self._theta.dim()
        if ndim > 1 and x.dim() > 1 and ndim != x.dim():
            hint = f"theta[{':, ' * (ndim - 1)}None]" if ndim < x.dim() else "x[:, None]"
            raise ValueError(
                f"theta and x must have equally many batch axes, but have shapes {tuple(self._theta.shape)} "
                f"and {tuple(x.shape)}. Add an axis of size 1 where values are shared, as in {hint}."
            )
        return self._apply(x, -1, 1, False)

    def _apply(self, x: Tensor, dim: int, inner: int, transpose: bool) -> Tensor:
        """The product along `dim`. θ's batch axes broadcast against all but x's last `inner` axes."""
        structure = self._pattern._structure
        if structure.has_degrees:
            pattern, theta = self._matrix()
            structure = pattern._structure
        else:
            theta = self._unmoved() if self._sources is None else self.theta
        if self._prepared is None or torch.compiler.is_compiling():
            return products.apply(structure, self._backend, theta, x, dim, inner, transpose)
        return products.apply(
            structure, self._backend, theta, x, dim, inner, transpose, self._prepared.product
        )

    def reduce(self, x: Tensor, kind: str) -> Tensor:
        """The `"sum"`, `"mean"`, `"max"` or `"min"` of `W[i, j] * x[j]` over the entries of each row.

        x is shaped as in `W @ x`. An empty row gives 0. At a tie the lowest column takes the gradient.

        Returns:
            A tensor of the shape of `W @ x`.

        Raises:
            ValueError: if `kind` is unknown, or a shape does not fit.
            TypeError: for the maximum or minimum of complex values.

        Examples:
            >>> sm.Operator(sm.grid(3), torch.ones(2)).reduce(torch.tensor([1.0, 10.0, 100.0]), "max")
            tensor([ 10., 100.,  10.])
        """
        check_tensor(x)
        as_choice(kind, "kind", ("sum", "mean", "max", "min"))
        return products.reduce(*self._matrix(), self.backend, x, kind)

    def to_dense(self) -> Tensor:
        """The matrix as a dense tensor.

        Returns:
            `(..., rows, cols)`, differentiable in θ.

        Raises:
            MemoryError: if it cannot fit.

        Examples:
            >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
            >>> W.to_dense()
            tensor([[0., 2., 0.],
                    [2., 0., 3.],
                    [0., 3., 0.]])
        """
        return conversions.to_dense(*self._matrix())

    def to_sparse(self, layout: torch.layout = torch.sparse_coo) -> Tensor:
        """The matrix as a COO, CSR or CSC tensor, batch axes included. Differentiable, with no dense gradient.

        Some of torch's own sparse functions, such as `torch.sparse.mm`, do have a dense backward.

        Returns:
            A sparse tensor `(..., rows, cols)`.

        Raises:
            ValueError: for any other `layout`.

        Examples:
            >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
            >>> W.to_sparse().values()
            tensor([2., 2., 3., 3.])
        """
        return conversions.to_sparse(*self._matrix(), layout)

    def to_scipy(self) -> Any:
        """One matrix for SciPy, without gradients.

        Returns:
            A `scipy.sparse.csr_array`, with stored zeros kept. Half precision becomes float32.

        Raises:
            ValueError: if θ is a batch.

        Examples:
            >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
            >>> W.to_scipy().nnz
            4
        """
        return conversions.to_scipy(*self._matrix())

    def to_linear_operator(self) -> Any:
        """One matrix for SciPy's iterative methods, without gradients.

        Returns:
            A `scipy.sparse.linalg.LinearOperator` that takes and gives NumPy arrays.

        Raises:
            ValueError: if θ is a batch.

        Examples:
            >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
            >>> W.to_linear_operator().matvec([1, 1, 1]).tolist()
            [2.0, 5.0, 3.0]
        """
        return conversions.to_linear_operator(*self._matrix(), self.backend)

    def to_fields(self, fill: float = 0) -> tuple[tuple[Offset, ...], Tensor]:
        """On a grid's nodes: the matrix as one image of weights per offset.

        Returns:
            `(offsets, fields)`: every offset that has entries, ascending, and a tensor `(..., K, H, W)` with
            `fields[..., k, *p] = W[p, p + offsets[k]]`. It holds `fill` where a pixel has no such entry.

        Raises:
            AttributeError: if the nodes are not a grid's.

        Examples:
            >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
            >>> W.to_fields()
            (((-1,), (1,)), tensor([[0., 2., 3.],
                    [2., 3., 0.]]))
        """
        require_constant(fill, "fill")
        return composition.to_fields(*self._matrix(), fill, self.backend)

    def to_networkx(self) -> Any:
        """One matrix as a weighted networkx graph with the node labels, in which `W[v, u]` is the edge u → v.

        Returns:
            A `Graph` if the pattern ties W to its transpose, and otherwise a `DiGraph`. Where rows and columns
            are different nodes, unlabelled ones are named `("source", j)` and `("target", i)`.

        Raises:
            ValueError: if θ is a batch.

        Examples:
            >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
            >>> list(W.to_networkx().edges(data="weight"))
            [(0, 1, 2.0), (1, 2, 3.0)]
        """
        return conversions.to_networkx(*self._matrix())

    def to_edge_index(self) -> tuple[Tensor, Tensor]:
        """The matrix for PyTorch Geometric, in which `W[v, u]` is the edge u → v.

        Returns:
            `(edge_index, edge_weight)` in θ's order, of shapes `(2, nnz)` and `(..., nnz)`. The weights are
            differentiable.

        Examples:
            >>> sm.Operator(sm.graph([(0, 1)]), torch.ones(1)).to_edge_index()
            (tensor([[0],
                    [1]]), tensor([1.]))
        """
        return conversions.to_edge_index(*self._matrix())

    def diagonal(self) -> Tensor:
        """The main diagonal.

        Returns:
            `(..., min(rows, cols))`.

        Examples:
            >>> sm.Operator(sm.triangular(2), torch.tensor([1.0, 2.0, 3.0])).diagonal()
            tensor([1., 3.])
        """
        return arithmetic.diagonal(*self._matrix(), self.backend)

    def degree(self) -> Tensor:
        """The sum of each row. A self-loop counts once.

        Returns:
            `(..., rows)`.

        Examples:
            >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
            >>> W.degree()
            tensor([2., 5., 3.])
        """
        pattern, theta = self._matrix()
        return row_sums(pattern._structure, theta, self.backend)

    def laplacian(self, normalization: str | None = None) -> Operator:
        """L = D − W for the degrees D; with `"sym"`, D^(-1/2) L D^(-1/2); with `"rw"`, D⁻¹L.

        A node of degree zero has a zero row in the normalised forms.

        Returns:
            A derived operator of the same shape. L itself keeps this operator's θ.

        Raises:
            ValueError: if W is not square, or `normalization` is unknown.

        Examples:
            >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
            >>> W.laplacian().to_dense()
            tensor([[ 2., -2.,  0.],
                    [-2.,  5., -3.],
                    [ 0., -3.,  3.]])
        """
        as_choice(normalization, "normalization", (None, "sym", "rw"))
        require_square(self._pattern.shape, "laplacian")
        return self._laplacian(normalization)

    def _laplacian(self, normalization: str | None, at_columns: normalizations.Spread = None) -> Operator:
        """Also for some rows of a matrix, whose own nodes are the first columns."""
        if normalization is None:
            result = self._derive(normalizations.laplacian(*self._matrix()))
        else:
            matrix = normalizations.normalized_laplacian(
                *self._matrix(), normalization, self.backend, at_columns
            )
            result = self._derive(matrix)
        if self._history is not None or (normalization is not None and self.dtype in history.SINGLE):
            history.record(result, self, Operator._laplacian, (normalization, at_columns), {})
        return result

    @recorded
    def normalize(self, kind: str) -> Operator:
        """Normalise the rows or columns. A zero sum gives zeros, with finite gradients.

        Args:
            kind: `"row"` or `"col"` (divide by the sums), `"sym"` (D^(-1/2) W D^(-1/2)), `"abs"` (divide by
                the row's sum of magnitudes), `"softmax"` (over a row's entries) or `"edge_softmax"` (over its
                terms, so parallel edges count one by one, as in PyG; it keeps the pattern). With `"sym"`, a
                negative degree is an error in eager mode on CPU, and gives NaN elsewhere.

        Returns:
            A derived operator of the same shape. Where each parameter has one entry of its own, with
            coefficient 1, it has the same pattern, so its θ lines up with this θ. Otherwise it has one
            parameter per entry, sorted: by column for `"col"` and `"sym"`, by row for the rest, and diagonal by
            diagonal on grids and bands.

        Raises:
            ValueError: if `kind` is unknown, `"sym"` is asked of a matrix that is not square, or
                `"edge_softmax"` of a pattern with ties, coefficients or constants.
            TypeError: for a softmax of complex values.

        Examples:
            >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
            >>> W.normalize("row").to_dense()[1]
            tensor([0.4000, 0.0000, 0.6000])
        """
        as_choice(kind, "kind", normalizations.KINDS)
        pattern, theta = self._matrix()
        keep = cached(pattern._structure, has_own_params if kind == "edge_softmax" else is_one_to_one)
        if kind == "edge_softmax" and not keep:
            raise ValueError(
                "'edge_softmax' needs each term to have its own parameter with coefficient 1, but this pattern "
                "ties, scales or fixes some. Build it with symmetric=False or .untie(), or use 'softmax'."
            )
        if kind == "sym":
            require_square(self._pattern.shape, "normalize('sym')")
        if kind in ("softmax", "edge_softmax") and self.dtype.is_complex:
            raise TypeError(f"softmax needs real values, but theta is {self.dtype}. Use theta.abs(), say.")
        return self._derive(normalizations.normalize(pattern, theta, kind, keep, self.backend))

    @recorded
    def rescale(self, rows: Tensor | None = None, cols: Tensor | None = None) -> Operator:
        """diag(rows) · W · diag(cols), for factors `(..., rows)` and `(..., cols)`.

        Returns:
            A derived operator, differentiable in the factors too. It has the same pattern if each term has its
            own parameter, and otherwise one parameter per entry.

        Raises:
            ValueError: if there is not one factor per row or column.

        Examples:
            >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
            >>> W.rescale(rows=torch.tensor([1.0, 10.0, 100.0])).degree()
            tensor([  2.,  50., 300.])
        """
        (pattern, theta), backend = self._matrix(), self.backend
        for axis, name, factors in ((0, "rows", rows), (1, "cols", cols)):
            if factors is not None:
                as_factors(factors, name, pattern.shape[axis], theta)
                pattern, theta = arithmetic.rescale(pattern, theta, factors, axis, backend)
        return self._derive((pattern, theta), rows, cols)

    def coarsen(self, labels: Any, *, self_loops: bool = True) -> Operator:
        """The matrix between groups of nodes: P W Pᵀ, where P sums each group.

        Passing the same `labels` object again, with the same values, reuses the pattern and its plans.

        Args:
            labels: `(n,)` integers, each node's group. A negative one leaves the node out.
            self_loops: keep the diagonal, which sums the entries inside each group.

        Returns:
            An operator with `labels.max() + 1` rows and columns, and one parameter per entry, row-major.

        Raises:
            ValueError: if W is not square, or there is not one label per node.

        Examples:
            >>> sm.Operator(sm.grid(4), torch.tensor([1.0, 2.0, 3.0])).coarsen([0, 0, 1, 1]).to_dense()
            tensor([[2., 2.],
                    [2., 6.]])
        """
        return self._coarsened(coarsening_of(self._pattern, labels, self_loops, self.device))

    def _coarsened(self, coarsening: Coarsening) -> Operator:
        """A Laplacian's degrees cancel against the weights inside a group, so they must not be rounded first."""
        cancels = self._pattern._structure.has_degrees
        theta = coarse_values(coarsening, (self._in_double() if cancels else self._matrix())[1])
        result = self._derive((coarsening.pattern, theta.to(self.dtype)))
        if self._history is not None or (cancels and self.dtype in history.SINGLE):
            history.record(result, self, Operator._coarsened, (coarsening,), {})
        return result

    @recorded
    def add_diagonal(self, d: Scalar) -> Operator:
        """W + diag(d), for a scalar `d` or a tensor `(..., n)`.

        Returns:
            A derived operator, whose θ is this θ followed by `d`.

        Raises:
            ValueError: if the last axis of `d` is neither 1 nor the diagonal's length.

        Examples:
            >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
            >>> W.add_diagonal(1.0).diagonal()
            tensor([1., 1., 1.])
        """
        theta = self._values()
        values = as_diagonal(d, min(self._pattern.shape), theta)
        return self._derive(arithmetic.add_diagonal(self._pattern, theta, values), d)

    @recorded
    def _scaled(self, a: Scalar, divide: bool) -> Operator:
        pattern, theta = arithmetic.homogeneous(self._pattern, self._values())
        factor = a
        if isinstance(a, Tensor):
            if math.prod(a.shape[-2:]) != 1:
                raise ValueError(
                    f"An operator is scaled by one number per matrix, but the factor has shape {tuple(a.shape)}. "
                    "For a batch of factors pass a[..., None, None]; for a product use @."
                )
            check_device(a, theta, "The factor")
            arithmetic.broadcast_batches(theta.shape[:-1], a.shape[:-2])
            factor = a[..., 0] if a.dim() > 1 else a
        elif not is_number(a):
            return NotImplemented
        return self._derive((pattern, theta / factor if divide else theta * factor), a)

    def __mul__(self, a: Scalar) -> Operator:
        return self._scaled(a, False)

    def __rmul__(self, a: Scalar) -> Operator:
        return self._scaled(a, False)

    def __truediv__(self, a: Scalar) -> Operator:
        return self._scaled(a, True)

    def __neg__(self) -> Operator:
        return self._scaled(-1, False)

    def __radd__(self, other: Any) -> Operator:
        """0 + W, with which Python's `sum` starts."""
        if not (type(other) is int and other == 0):
            _check_summand(other)
        return self

    @recorded
    def __add__(self, other: Operator) -> Operator:
        """The sum of two matrices.

        Returns:
            A derived operator, whose θ is this θ followed by the other's.

        Raises:
            ValueError: if the shapes, labels or devices differ.
            TypeError: if `other` is no operator.

        Examples:
            >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
            >>> (W + W.T).degree()
            tensor([ 4., 10.,  6.])
        """
        _check_summand(other)
        check_device(other._theta, self._theta, "The second operator")
        theta = arithmetic.concatenated(self._values(), other._values())
        return self._derive((self._pattern + other._pattern, theta), other)

    def __sub__(self, other: Operator) -> Operator:
        _check_summand(other)
        return self + -other

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Serves `torch.matmul`, and `torch.compile`, which sends every operation with a tensor this way."""
        return torch_function.dispatch(Operator, function, args, kwargs)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError(
            "An Operator is no array. For SciPy pass W.to_scipy() or W.to_linear_operator(), for a dense matrix "
            "use W.to_dense(), and for differentiable solves and eigenpairs use sm.linalg."
        )

    # SciPy's iterative methods take any object with `shape` and `matvec`, and then ask it for this.
    rmatvec = property(__array__)

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name != "rmatvec"]

    def __getstate__(self) -> dict[str, Any]:
        """Plain data. A copy made together with its sources watches their copies."""
        sources = None if self._sources is None else self._sources.settled().leaves()
        state = {
            "version": 1,
            "pattern": self._pattern,
            "theta": self._unmoved(),
            "backend": self._backend,
            "sources": sources,
        }
        if history.history_of(self) is not None and not self._theta.requires_grad:
            state |= {"version": 2, "theta_in_double": history.in_double(self)._theta.detach()}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version(state, STATE_VERSION, "operator")
        if "version" not in state:
            state = {name: state["_" + name] for name in ("pattern", "theta", "backend")}
        self._pattern, self._theta, self._backend = state["pattern"], state["theta"], state["backend"]
        self._sources, self._origin = Sources(state["sources"]) if state.get("sources") else None, self._theta
        self._moves = moves(self._theta)
        if "theta_in_double" in state:
            precise = Operator(self._pattern, state["theta_in_double"], backend=self._backend)
            self._history = History(precise, changes=history.changes_of(self._theta))

    def __repr__(self) -> str:
        return (
            f"Operator(shape={tuple(self.shape)}, {self._pattern._structure.describe_size()}, "
            f"n_params={self._pattern.n_params}, "
            f"dtype={self.dtype}, device={self.device}, backend={self.backend!r})"
        )

    def _repr_png_(self) -> bytes | None:
        return picture.png(self._pattern._structure, self.theta)


def _is_basic(index: Any) -> bool:
    return index is None or index is ... or type(index) in (int, slice)


def _check_summand(other: Any) -> None:
    if not isinstance(other, Operator):
        raise TypeError(
            f"Only an Operator can be added to an Operator, not a {type(other).__name__}. For W + d·I, use "
            "W.add_diagonal(d)."
        )


Pattern._edges = edges
