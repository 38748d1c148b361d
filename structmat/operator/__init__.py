"""`Operator`: a pattern and a θ, which together act as a matrix."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.cache import cached
from .._util.checks import as_choice, as_flag, require_square, require_version
from .._util.memory import require_memory
from .._util.modes import is_exporting
from ..kernels import product, resolve
from ..kernels.plan import accumulator
from ..kernels.scatter import terms_on
from ..pattern import Pattern
from ..pattern.entries import has_own_params, has_single_terms
from . import arithmetic, conversions, torch_function
from . import normalization as normalizations
from .freshness import Snapshots, Sources

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.complex128)
_AUTOCAST_FROM = (torch.float32, torch.float16, torch.bfloat16)

STATE_VERSION = 1

Scalar = int | float | complex | Tensor


class Operator:
    """The matrix `W[row, col] += coef * theta[param]`, which is never formed.

    It is cheap, so make one on each step. It follows `theta` as that trains. The methods that compute
    new values return operators that raise if used after a tensor they came from was changed in place.

    Args:
        pattern: the structure.
        theta: `(..., n_params)`; the leading axes are a batch of matrices.
        backend: `"auto"` for the fastest that is present, or `"numba"`, `"triton"`, `"scatter"` or
            `"torch_scatter"`.

    Examples:
        >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
        >>> W @ torch.tensor([1.0, 10.0, 100.0])
        tensor([ 20., 302.,  30.])
    """

    __array_ufunc__ = None  # NumPy scalars defer to __rmul__, and arrays get our error

    def __init__(self, pattern: Pattern, theta: Tensor, *, backend: str = "auto") -> None:
        if not isinstance(pattern, Pattern):
            raise TypeError(f"pattern must be a Pattern, but is a {type(pattern).__name__}. Use a builder.")
        _check_theta(pattern, theta)
        resolve(backend, "cpu" if theta.is_cpu else theta.device.type)
        self._pattern, self._theta, self._backend = pattern, theta, backend
        self._sources: Sources | Snapshots | None = None
        self._origin = theta  # the tensor that θ follows

    @property
    def pattern(self) -> Pattern:
        """The structure."""
        return self._pattern

    @property
    def theta(self) -> Tensor:
        """The parameters, `(..., n_params)`."""
        return self._theta if self._sources is None else self._sources.guard(self._theta)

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
        return self._view(self._pattern.T, self._theta)

    def to(self, *args: Any, **kwargs: Any) -> Operator:
        """The operator with `theta.to(...)`."""
        theta = self._theta.to(*args, **kwargs)
        return self if theta is self._theta else self._derive((self._pattern, theta))

    def detach(self) -> Operator:
        """The operator through which no gradient reaches θ."""
        return self._view(self._pattern, self._theta.detach())

    def _view(self, pattern: Pattern, theta: Tensor) -> Operator:
        view = Operator(pattern, theta, backend=self._backend)
        view._sources, view._origin = self._sources, self._origin if self._origin.is_leaf else theta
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
        elif not is_exporting():
            result._sources = Snapshots(
                tensors + [op._origin for op in operators if op._sources is None], earlier
            )
        return result

    def _values(self) -> Tensor:
        """θ, checked again: a parameter's data can be replaced after the operator was made."""
        theta = self.theta
        if theta.shape[-1:] != (self._pattern._structure.n_params,) or theta.dtype not in _DTYPES:
            _check_theta(self._pattern, theta)
        return theta

    def __matmul__(self, x: Tensor) -> Tensor:
        """`torch.matmul(W.to_dense(), x)`."""
        check_tensor(x)
        return self._apply(x, -1, 1, False) if x.dim() == 1 else self._apply(x, -2, 2, False)

    def __rmatmul__(self, x: Tensor) -> Tensor:
        """`torch.matmul(x, W.to_dense())`."""
        check_tensor(x)
        return self._apply(x, -1, min(x.dim(), 2), True)

    def matvec(self, x: Tensor) -> Tensor:
        """W applied along the last axis of x, as in `nn.Linear`.

        θ's batch axes broadcast against x's. If both have some, they must have equally many.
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
        structure, theta = self._pattern._structure, self._values()
        needed = structure.shape[0 if transpose else 1]
        if x.shape[dim] != needed:
            raise ValueError(
                f"x has shape {tuple(x.shape)}, but a matrix of shape {structure.shape} needs size "
                f"{needed} on axis {dim}. W @ x takes (..., cols, features), "
                "W.matvec(x) takes (..., cols), and x @ W takes (..., rows)."
            )
        if x.device != theta.device:
            raise ValueError(
                f"x is on device {x.device} but theta is on {theta.device}. Move one with .to()."
            )
        device_type = "cpu" if x.is_cpu else x.device.type
        if device_type != "meta" and torch.is_autocast_enabled(device_type):
            low = torch.get_autocast_dtype(device_type)
            theta = theta.to(low) if theta.dtype in _AUTOCAST_FROM else theta
            x = x.to(low) if x.dtype in _AUTOCAST_FROM else x
        if x.dtype != theta.dtype:
            raise TypeError(f"x has dtype {x.dtype} but theta has {theta.dtype}. Convert one with .to().")
        backend = resolve(self._backend, device_type)
        if theta.dim() == 1:
            return product(structure, backend, theta, x, dim, transpose)

        # Axes along which θ varies go first; along the others one matrix serves all of x.
        batch = arithmetic.broadcast_batches(theta.shape[:-1], x.shape[:-inner])
        sizes = (1,) * (len(batch) + 1 - theta.dim()) + tuple(theta.shape[:-1])
        varying = [axis for axis in range(len(batch)) if sizes[axis] != 1]
        theta = theta.reshape([*[sizes[axis] for axis in varying], theta.shape[-1]])
        if x.shape[:-inner] != batch:
            x = x.expand((*batch, *x.shape[-inner:]))
        front = list(range(len(varying)))
        if varying == front:
            return product(structure, backend, theta, x, dim, transpose)
        y = product(structure, backend, theta, x.movedim(varying, front), dim, transpose)
        return y.movedim(front, varying).contiguous()

    def to_dense(self) -> Tensor:
        """The matrix as a dense tensor, differentiably."""
        theta, (n_rows, n_cols) = self._values(), self._pattern.shape
        wide = accumulator(theta.dtype)
        if not torch.compiler.is_compiling() and not theta.is_meta:
            _require_room(tuple(self.shape), wide, theta.device)
        terms = terms_on(self._pattern._structure, theta.device)
        values = terms.values(theta.to(wide))
        places = (terms.rows * n_cols + terms.cols).expand(values.shape)
        flat = values.new_zeros((*theta.shape[:-1], n_rows * n_cols)).scatter_add(-1, places, values)
        return flat.unflatten(-1, (n_rows, n_cols)).to(theta.dtype)

    def to_sparse(self, layout: torch.layout = torch.sparse_coo) -> Tensor:
        """The matrix as a COO, CSR or CSC tensor, batch axes included. Differentiable, with no dense gradient.

        Some of torch's own sparse functions, such as `torch.sparse.mm`, do have a dense backward.
        """
        return conversions.to_sparse(self._pattern, self._values(), layout)

    def to_scipy(self) -> Any:
        """One matrix as a `scipy.sparse.csr_array`, with stored zeros kept. Half precision becomes float32."""
        return conversions.to_scipy(self._pattern, self._values())

    def to_networkx(self) -> Any:
        """A weighted networkx graph with the node labels, in which `W[v, u]` is the edge u → v.

        It is a `Graph` if the pattern ties W to its transpose, and otherwise a `DiGraph`. Where rows and
        columns are different nodes, unlabelled ones are named `("source", j)` and `("target", i)`.
        """
        return conversions.to_networkx(self._pattern, self._values())

    def to_edge_index(self) -> tuple[Tensor, Tensor]:
        """PyG's `(edge_index, edge_weight)`, in θ's order, in which `W[v, u]` is the edge u → v.

        The weights are `(..., nnz)` and differentiable.
        """
        return conversions.to_edge_index(self._pattern, self._values())

    def diagonal(self) -> Tensor:
        """The main diagonal, `(..., min(rows, cols))`."""
        return arithmetic.diagonal(self._pattern, self._values(), self.backend)

    def degree(self) -> Tensor:
        """The row sums, `(..., rows)`. A self-loop counts once."""
        return arithmetic.row_sums(self._pattern._structure, self._values(), self.backend)

    def laplacian(self, normalization: str | None = None) -> Operator:
        """L = D − W for the degrees D; with `"sym"`, D^(-1/2) L D^(-1/2); with `"rw"`, D⁻¹L.

        A node of degree zero has a zero row in the normalised forms.
        """
        as_choice(normalization, "normalization", (None, "sym", "rw"))
        require_square(self._pattern.shape, "laplacian")
        return self._derive(
            normalizations.laplacian(self._pattern, self._values(), normalization, self.backend)
        )

    def normalize(self, kind: str, *, keep_order: bool = False) -> Operator:
        """The operator with normalised rows or columns. A zero sum gives zeros, with finite gradients.

        Args:
            kind: `"row"` or `"col"` (divide by the sums), `"sym"` (D^(-1/2) W D^(-1/2)), `"abs"` (divide by
                the row's sum of magnitudes) or `"softmax"` (over a row's entries). With `"sym"`, a negative
                degree is an error in eager mode on CPU, and gives NaN elsewhere.
            keep_order: give the result this operator's own pattern, so that its θ lines up with this θ. Each
                entry must have its own parameter, with coefficient 1. Otherwise the result has one parameter
                an entry, sorted: by column for `"col"` and `"sym"`, by row for the rest, and run by run on
                grids and bands.
        """
        as_choice(kind, "kind", normalizations.KINDS)
        structure = self._pattern._structure
        if as_flag(keep_order, "keep_order") and not (
            cached(structure, has_own_params) and cached(structure, has_single_terms)
        ):
            raise ValueError(
                "keep_order=True needs each entry to have its own parameter with coefficient 1, but this pattern "
                "ties, scales, fixes or repeats some. Build it with symmetric=False or .untie(), or leave "
                "keep_order out."
            )
        if kind == "sym":
            require_square(self._pattern.shape, "normalize('sym')")
        if kind == "softmax" and self.dtype.is_complex:
            raise TypeError(f"softmax needs real values, but theta is {self.dtype}. Use theta.abs(), say.")
        return self._derive(
            normalizations.normalize(self._pattern, self._values(), kind, keep_order, self.backend)
        )

    def add_diagonal(self, d: Scalar) -> Operator:
        """W + diag(d), for a scalar `d` or a tensor `(..., n)`."""
        theta, n = self._values(), min(self._pattern.shape)
        if isinstance(d, Tensor):
            if d.dim() and d.shape[-1] not in (1, n):
                raise ValueError(
                    f"d has shape {tuple(d.shape)} but the diagonal has {n} entries. Pass a scalar, (..., "
                    f"{n}), or (..., 1) for one value a matrix."
                )
            _check_device(d, theta, "d")
            values = d.to(
                theta.device, (theta.new_empty(0) * d.new_empty((0,) if d.dim() else ())).dtype
            ).reshape(d.shape if d.dim() else (1,))
        elif _is_number(d):
            values = torch.full((1,), d, dtype=(theta[..., :0] * d).dtype, device=theta.device)
        else:
            raise TypeError(f"d must be a number or a tensor, but is a {type(d).__name__}. Use torch.tensor.")
        return self._derive(arithmetic.add_diagonal(self._pattern, theta, values), d)

    def _scaled(self, a: Scalar, divide: bool) -> Operator:
        pattern, theta = arithmetic.homogeneous(self._pattern, self._values())
        factor = a
        if isinstance(a, Tensor):
            if math.prod(a.shape[-2:]) != 1:
                raise ValueError(
                    f"An operator is scaled by one number a matrix, but the factor has shape {tuple(a.shape)}. "
                    "For a batch of factors pass a[..., None, None]; for a product use @."
                )
            _check_device(a, theta, "The factor")
            arithmetic.broadcast_batches(theta.shape[:-1], a.shape[:-2])
            factor = a[..., 0] if a.dim() > 1 else a
        elif not _is_number(a):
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

    def __add__(self, other: Operator) -> Operator:
        _check_summand(other)
        _check_device(other._theta, self._theta, "The second operator")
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

    def __getstate__(self) -> dict[str, Any]:
        """Plain data. A copy made together with its sources watches their copies."""
        sources = None if self._sources is None else self._sources.settled().leaves()
        return {
            "version": STATE_VERSION,
            "pattern": self._pattern,
            "theta": self._theta,
            "backend": self._backend,
            "sources": sources,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version(state, STATE_VERSION, "operator")
        if "version" not in state:
            state = {name: state["_" + name] for name in ("pattern", "theta", "backend")}
        self._pattern, self._theta, self._backend = state["pattern"], state["theta"], state["backend"]
        self._sources, self._origin = Sources(state["sources"]) if state.get("sources") else None, self._theta

    def __repr__(self) -> str:
        return (
            f"Operator(shape={tuple(self.shape)}, {self._pattern._structure.describe_size()}, "
            f"n_params={self._pattern.n_params}, "
            f"dtype={self.dtype}, device={self.device}, backend={self.backend!r})"
        )


def _check_theta(pattern: Pattern, theta: Any) -> None:
    if not isinstance(theta, Tensor):
        raise TypeError(f"theta must be a tensor, but is a {type(theta).__name__}. Use torch.as_tensor.")
    if theta.dtype not in _DTYPES or theta.layout != torch.strided:
        raise TypeError(
            f"theta must be a dense floating-point or complex tensor, but has dtype {theta.dtype} and layout "
            f"{theta.layout}. Convert it, with .float() say."
        )
    if theta.dim() == 0 or theta.shape[-1] != pattern._structure.n_params:
        raise ValueError(
            f"theta has {theta.shape[-1] if theta.dim() else 'no axis of'} values but this pattern has "
            f"{pattern.n_params} parameters ({_describe_entries(pattern)}). Pass one value a parameter, on "
            "the last axis, or get theta from a matrix with pattern.params_from."
        )


def _describe_entries(pattern: Pattern) -> str:
    if torch.compiler.is_dynamo_compiling():
        return f"shape {pattern.shape}"
    name, count = pattern._structure.describe_size().replace("nnz", "entries").split("=")
    return f"{count} {name}" + (", some tied or fixed" if int(count) > pattern.n_params else "")


def check_tensor(x: Any) -> None:
    if not isinstance(x, Tensor):
        advice = (
            "Apply operators in turn: W @ (V @ x)." if isinstance(x, Operator) else "Use torch.as_tensor."
        )
        raise TypeError(f"x must be a tensor, but is a {type(x).__name__}. {advice}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"x must be a dense tensor, but is nested or has layout {x.layout}. Make it dense.")
    if x.dim() == 0:
        raise ValueError("x must have at least one axis, but is a scalar. To scale the matrix, use a * W.")


def _check_device(tensor: Tensor, theta: Tensor, name: str) -> None:
    if tensor.device != theta.device and not (tensor.is_cpu and tensor.dim() == 0):
        raise ValueError(f"{name} is on device {tensor.device} but theta is on {theta.device}. Use .to().")


def _check_summand(other: Any) -> None:
    if not isinstance(other, Operator):
        raise TypeError(
            f"Only an Operator can be added to an Operator, not a {type(other).__name__}. For W + d·I, use "
            "W.add_diagonal(d)."
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float, complex, np.number))


def _require_room(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    available = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    size = math.prod(shape) * dtype.itemsize
    require_memory(size, f"A dense matrix of shape {shape}", "Use W @ x or W.to_sparse() instead.", available)
