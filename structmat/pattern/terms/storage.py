"""The questions that every way of storing terms answers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array, to_tensor
from ..._util.checks import check_range
from ..._util.memory import require_memory

if TYPE_CHECKING:
    from ..structure import Structure
    from .listed import Listed
    from .runs import Runs

ROW, COL, PARAM = 0, 1, 2
CONSTANT = -1
#: How many terms or runs are handled at a time, where memory must stay bounded.
CHUNK = 1 << 17

#: From distinct rows in ascending order to the terms that lie in them.
RowReader = Callable[[Array], "Listed"]

_ONE = np.ones(1).tobytes()


def ones(count: int) -> Array:
    """Unit coefficients that take no memory."""
    return np.ndarray((count,), np.float64, _ONE, 0, (0,))


def are_ones(coefs: Array) -> bool:
    return coefs.base is _ONE or bool(((coefs[:1] if coefs.strides == (0,) else coefs) == 1).all())


def require_terms(count: float, what: str, each: int = 64) -> None:
    """Refuse to list terms that cannot fit, at `each` bytes per term at the peak of the work."""
    require_memory(each * count, f"{what}, with {count:,.0f} terms,", "Use a smaller pattern or fewer parts.")


class Storage(ABC):
    """Immutable terms `(row, col, param, coef)`.

    A subclass supplies the counts, `explicit` and `transposed`. All else then follows from `explicit()`, and is
    overridden where the storage can answer without spelling its terms out.
    """

    #: Whether the terms are described by how they were made, in far less memory than `explicit()` takes.
    is_described = False
    #: Whether they are compressed rows or columns, which a kernel can read as they lie.
    is_compressed = False
    #: Whether they lie on an accelerator, so that `explicit()` waits for it.
    on_device = False
    #: The structure whose entries these are, if the terms are a map on θ in front of it.
    source: Structure | None = None
    #: Whether that map sums a Laplacian's degrees. Operators then compute on the source.
    has_degrees = False
    #: Whether W is known to equal its transpose for every θ.
    is_symmetric = False

    @property
    @abstractmethod
    def n_terms(self) -> int: ...

    @property
    @abstractmethod
    def has_constants(self) -> bool: ...

    @abstractmethod
    def explicit(self) -> Explicit:
        """The terms in arrays on the host, one by one or as runs."""

    @abstractmethod
    def transposed(self) -> Storage: ...

    def state(self) -> dict[str, Any]:
        """Plain data, from which `state.py` makes the storage again."""
        return self.explicit().state()

    def listed(self) -> Listed:
        return self.explicit().listed()

    def as_runs(self) -> Runs | None:
        """The terms as runs, if there are few enough of them to be cheap."""
        return None

    def factors(self) -> Sequence[Structure]:
        """Structures such that each term is one term of each, or none if the terms are no such product.

        Their rows, columns and parameters are the digits of the term's, highest first. Their coefficients multiply.
        """
        return ()

    def find_runs(self) -> Runs | None:
        """For kernels: the terms as a few runs, also where `explicit()` lists them."""
        return self.as_runs()

    def derived(self, source: Structure, n_params: int) -> Structure:
        """Where there is a `source`: its map, in front of another structure with the same parameters."""
        raise NotImplementedError

    def equals(self, other: Storage) -> bool:
        """Whether they are stored alike, in the same order. It spells nothing out, and may then say no."""
        if (
            any(terms.is_described or terms.on_device for terms in (self, other))
            or self.n_terms != other.n_terms
        ):
            return self is other
        a, b = (terms.explicit().as_runs() or terms.listed() for terms in (self, other))
        pairs = zip(vars(a).values(), vars(b).values(), strict=True)
        return type(a) is type(b) and all(p is q or np.array_equal(p, q) for p, q in pairs)

    def count_entries(self, shape: tuple[int, int]) -> int | None:
        """The number of distinct entries, if it can be had without a walk through the terms."""
        runs = self.as_runs()
        return runs.count_distinct() if runs else None

    def largest_coefficient(self) -> float:
        """A bound on the coefficients' magnitudes."""
        return max((float(np.abs(piece.coefs).max(initial=0)) for piece in self.pieces()), default=0)

    def has_only_signs(self) -> bool:
        """Whether every coefficient is 1 or -1, so that multiplying by them rounds nothing."""
        return all((np.abs(piece.coefs) == 1).all() for piece in self.pieces())

    # Walking the terms in bounded memory

    def pieces(self) -> Iterator[Explicit]:
        """All terms, in any order, with runs as runs."""
        yield self.explicit()

    def chunks(self) -> Iterator[Listed]:
        """All terms, in any order, about `CHUNK` at a time."""
        for piece in self.pieces():
            yield from piece.chunks()

    def row_blocks(self, n_rows: int) -> Iterator[Listed]:
        """The terms of ascending ranges of whole rows."""
        if not self.is_described or self.n_terms <= max(CHUNK, n_rows):
            yield from self.explicit().row_blocks(n_rows)
            return
        read, block = self.row_reader(), self.row_counts(n_rows).cumsum() // CHUNK
        for rows in np.split(np.arange(n_rows), np.flatnonzero(np.diff(block)) + 1):
            yield read(rows)

    def row_reader(self) -> RowReader:
        """What makes reading quick lives as long as the reader."""
        return self.explicit().row_reader()

    def row_counts(self, n_rows: int) -> Array:
        """The number of terms in each row."""
        return self.explicit().row_counts(n_rows)

    def counts_before(self, rows: Array, cols: Array) -> Array:
        """For each of `rows` and each of `cols`, how many terms lie above and to the left of it, in float64.

        It is for pictures, so a map on θ is passed over: its source's terms are counted.
        """
        return self.explicit().counts_before(rows, cols)

    # Other terms on the same entries

    def magnitudes(self) -> Storage:
        """With each coefficient's magnitude. It is `self` if none is negative."""
        terms = self.explicit()
        return self if (terms.coefs >= 0).all() else terms.times(np.sign(terms.coefs))

    def with_constants_on(self, param: int) -> Storage:
        """With the constant terms on one more parameter, whose number is `param`."""
        terms = self.explicit()
        return terms.with_params(np.where(terms.params == CONSTANT, param, terms.params))

    def with_diagonal(self, length: int, param: int, shared: bool) -> Storage | None:
        """With the main diagonal on parameters from `param` on, if it is best joined to the terms at once."""
        return None

    # What normalising needs. A graph on a device answers these there.

    def has_own_params(self) -> bool:
        """Whether no two terms share a parameter, and all coefficients are 1."""
        return self.explicit().has_own_params()

    def numbered(self, shape: tuple[int, int], axis: int, distinct: bool) -> tuple[Storage, Storage]:
        """The entries with a parameter each, and the terms as `(entry, index on axis, param)`.

        Entries go run by run where they stay runs, and are otherwise sorted along `axis` first.
        """
        return self.explicit().numbered(shape, axis, distinct)

    def with_axes(self, rows: int, cols: int, params: int) -> Storage:
        """With these of `ROW`, `COL` and `PARAM` as the rows, the columns and the parameters."""
        return self.explicit().with_axes(rows, cols, params)

    def index(self, axis: int, device: torch.device) -> Tensor:
        """Each term's row, column or parameter."""
        return to_tensor(self.listed().first[axis], device)

    def row_counts_on(self, n_rows: int, device: torch.device) -> Tensor:
        return to_tensor(self.row_counts(n_rows), device)


class Explicit(Storage):
    """Terms in NumPy arrays that are never written to. An *item* is one listed term, or one run of terms."""

    #: Each item's coefficient.
    coefs: Array
    #: Each item's first parameter.
    params: Array

    @property
    @abstractmethod
    def first(self) -> Sequence[Array] | Array:
        """The rows, columns and parameters of each item's first term."""

    @property
    @abstractmethod
    def last(self) -> Sequence[Array] | Array: ...

    @abstractmethod
    def take(self, which: Any) -> Self:
        """Some of the items."""

    @abstractmethod
    def with_params(self, params: Array) -> Self: ...

    @abstractmethod
    def with_axes(self, rows: int, cols: int, params: int) -> Self: ...

    @abstractmethod
    def shifted(self, row: int, col: int, param: int) -> Self: ...

    @abstractmethod
    def clipped(self, axis: int, low: Array | int, high: Array | int) -> Self:
        """The terms whose index on `axis` lies in `[low, high)`."""

    @abstractmethod
    def cut(self, axis: int, size: int) -> Self:
        """The same terms, with no item crossing a multiple of `size` on `axis`."""

    @abstractmethod
    def flattened(self, offset: Array | int, width: Array | int) -> Self:
        """With `offset + row * width + col` as the row. Both may differ from item to item."""

    @abstractmethod
    def on_diagonal(self) -> Explicit:
        """The terms whose row and column are equal."""

    @abstractmethod
    def by_param(self) -> Explicit:
        """The same terms, with one parameter per item. Runs along θ are listed."""

    @property
    def has_constants(self) -> bool:
        return bool(self.params.min(initial=0) < 0)

    def explicit(self) -> Self:
        return self

    def state(self) -> dict[str, Any]:
        return vars(self) | {"coefs": None if are_ones(self.coefs) else self.coefs}

    def times(self, factors: Array | float) -> Self:
        return type(self)(**vars(self) | {"coefs": self.coefs * factors})

    def transposed(self) -> Self:
        return self.with_axes(COL, ROW, PARAM)

    def validate(self, shape: tuple[int, int], n_params: int) -> None:
        for rows, cols, params in (
            (self.first,) if len(self.coefs) == self.n_terms else (self.first, self.last)
        ):
            check_range(rows, "rows", shape[0])
            check_range(cols, "cols", shape[1])
            check_range(params, "params", n_params, start=CONSTANT, hint="n_params")
        require_finite(self.coefs)


def require_finite(coefs: Array) -> None:
    if not np.isfinite(coefs).all():
        raise ValueError("Coefficients must be finite, but one is infinite or NaN. Use smaller factors.")
