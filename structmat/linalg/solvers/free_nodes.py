"""Where most nodes are fixed, any method solves on the rest, as a smaller pattern with plans of its own."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array
from ..._util.cache import cached
from ..._util.torch_private import plain_tensors
from ...pattern import Pattern
from ...pattern.geometry import Geometry
from ...pattern.state import Metadata
from ...pattern.submatrix import submatrix
from ..entries import indices_of
from ..solver import Options, Solver
from ..system import System
from .wrapper import Wrapper

# Fewer nodes than this are not worth a second pattern.
RESTRICT_FROM = 2000
# A pattern keeps the selections of so many masks.
_REMEMBERED = 4


def on_free_nodes(system: System, options: Options, make: Callable[[System, Options], Solver]) -> Solver:
    """A caller's preconditioner needs all nodes, and so does a subclass, which has a product of its own."""
    is_plain = type(system) is System and system.is_listable and not callable(options.preconditioner)
    if system.fixed is None or system.n < RESTRICT_FROM or system.fixed.is_meta or not is_plain:
        return make(system, options)
    kept = ~system.fixed.all(0)
    n_kept, n_fixed = torch.stack([kept.sum(), system.fixed.sum()]).tolist()
    if 2 * n_kept >= system.n:
        return make(system, options)
    if not n_kept:  # a system needs a node, in each half if it is complex
        kept[:: system.n // 2 if system.dtype.is_complex else system.n] = True
    selection = selection_of(system.pattern, kept)
    has_fixed = n_fixed > system.count * (system.n - len(selection.nodes))
    return FreeNodesSolver(
        system, selection, make(_Part(system, selection.pattern, selection.nodes, has_fixed), options)
    )


class _Selection:
    """A pattern's rows and columns where `kept` is true. On a grid they are a grid with a mask."""

    def __init__(self, whole: Pattern, kept: Tensor) -> None:
        self.kept, mask = kept.clone(), kept.numpy(force=True)
        nodes, metadata = np.flatnonzero(mask), whole._metadata
        grid, side = _masked(metadata.grid, mask), _masked(metadata.sides[0], mask)
        self.pattern = Pattern._of(
            submatrix(whole._structure, nodes, nodes), Metadata(grid=grid, sides=(side, side))
        )
        self.nodes = torch.from_numpy(nodes).to(kept.device)
        self._places: Tensor | None = None

    def places(self, whole: Pattern) -> Tensor:
        """Of its values among those of the whole."""
        if self._places is None:
            with plain_tensors():
                (rows, cols, places), mask = indices_of(whole), self.kept.numpy(force=True)
                found = places[mask[rows] & mask[cols]][np.argsort(indices_of(self.pattern).places)]
                self._places = torch.from_numpy(found).to(self.kept.device)
        return self._places


def _masked(grid: Geometry | None, kept: Array) -> Geometry | None:
    if grid is None or len(kept) not in (grid.n_nodes, 2 * grid.n_nodes):
        return None
    ids = grid.node_ids()
    return replace(grid, mask=(ids >= 0) & kept[ids])


def _recent(pattern: Pattern, device: torch.device) -> deque[_Selection]:
    return deque(maxlen=_REMEMBERED)


def selection_of(pattern: Pattern, kept: Tensor) -> _Selection:
    """Masks are compared on their device, so only a new one goes to the host."""
    recent = cached(pattern, _recent, kept.device)
    for selection in tuple(recent):
        if torch.equal(selection.kept, kept):
            return selection
    with plain_tensors():
        recent.appendleft(selection := _Selection(pattern, kept))
    return selection


class _Part(System):
    """Some nodes of a system, with its θ. Messages count the nodes as the whole does."""

    def __init__(self, whole: System, pattern: Pattern, nodes: Tensor, has_fixed: bool) -> None:
        fixed = whole.fixed[:, nodes] if whole.fixed is not None and has_fixed else None
        super().__init__(pattern, whole.backend, whole.theta, fixed, whole.dtype, whole.exact)
        self.nodes, self.size, self.numbers, self.is_listable = nodes, whole.size, whole.numbers, True

    def node_numbers(self) -> Tensor:
        return self.nodes[:, None]

    def which(self, matrix: int) -> str:
        name = super().which(matrix)
        return f"{name}, less its fixed nodes," if self.fixed is None else name


class FreeNodesSolver(Wrapper):
    def __init__(self, system: System, selection: _Selection, inner: Solver) -> None:
        self.system, self.selection, self.nodes, self.inner = system, selection, selection.nodes, inner

    def _spread(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), self.system.n, *x.shape[2:]).index_copy_(1, self.nodes, x)

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        guess = None if guess is None else guess.index_select(1, self.nodes)
        return self._spread(self.inner.solve(b.index_select(1, self.nodes), transpose, guess, strict))

    def slogdet(self) -> tuple[Tensor, Tensor]:
        return self.inner_factors.slogdet()

    def inverse_entries(self) -> Tensor:
        pattern, values = self.system.pattern, self.inner_factors.inverse_entries()
        return values.new_zeros(len(values), pattern.nnz).index_copy_(
            1, self.selection.places(pattern), values
        )

    def inverse_diagonal(self) -> Tensor:
        return self._spread(self.inner_factors.inverse_diagonal())

    def sample(self, noise: Tensor) -> Tensor:
        return self._spread(self.inner_factors.sample(noise.index_select(1, self.nodes)))
