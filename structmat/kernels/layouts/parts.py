"""Parts placed in a larger matrix, each in its own layout."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from torch import Tensor

from ..._util.memory import empty
from ...pattern.structure import Structure
from ...pattern.terms import COL, ROW
from ...pattern.terms.parts import Joined, Part, SeparateParts, has_own_layout
from ..choice import CERTAIN, Chooser, Layout, Workload
from ..plan import Plan, Planner, Sizes


def _cost(chooser: Chooser, workload: Workload) -> float | None:
    if not isinstance(terms := chooser.terms, SeparateParts) or not chooser.is_large(workload):
        return None
    on_same_nodes = all(part.structure.shape == chooser.shape for part in terms.parts)
    # Stencils on the same nodes add up to one.
    is_stencil = (
        on_same_nodes and terms.as_runs() and chooser.layouts["fourier"].cost(chooser, workload) is not None
    )
    return None if is_stencil else CERTAIN


def _build(chooser: Chooser) -> Plan:
    """One piece for each part with a layout of its own, and one for all the others together."""
    every = cast(SeparateParts, chooser.terms).parts
    parts = [part for part in every if has_own_layout(part.structure)]
    rest = Joined([part for part in every if not has_own_layout(part.structure)])
    if rest.n_terms:
        parts.append(Part(Structure(chooser.shape, chooser.n_params, rest), 0, 0, 0))
    planners = {s: chooser.of(s).plan for s, *_ in parts}
    return PartsPlan(
        [
            Piece(planners[s], (slice(i, i + s.shape[0]), slice(j, j + s.shape[1])), slice(k, k + s.n_params))
            for s, i, j, k in parts
        ]
    )


LAYOUT = Layout(_cost, _build)


class Piece(NamedTuple):
    """A plan on some of the rows, columns and parameters, by default on all."""

    plan: Planner
    nodes: tuple[slice, slice] = (slice(None), slice(None))
    params: slice = slice(None)

    def data(self, data: Tensor, sizes: Sizes, side: int) -> Tensor:
        return sizes.view(data)[:, :, self.nodes[side]]

    def values(self, theta: Tensor, sizes: Sizes) -> Tensor:
        return theta.view(sizes.matrices, -1)[:, self.params]


class PartsPlan(Plan):
    """The sum of pieces, each in its own layout."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        out.zero_()
        for piece in self.pieces:
            given = piece.values(theta, sizes).contiguous(), piece.data(x, sizes, not transpose).contiguous()
            with _added_to(piece.data(out, sizes, transpose)) as y:
                piece.plan(sizes, x).product(*given, y, sizes, transpose, constants)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        out.zero_()
        for piece in self.pieces:
            a, b = piece.data(g, sizes, ROW).contiguous(), piece.data(x, sizes, COL).contiguous()
            with _added_to(piece.values(out, sizes)) as dtheta:
                piece.plan(sizes, x).outer(a, b, dtheta, sizes)

    def backward(
        self,
        theta: Tensor,
        g: Tensor,
        x: Tensor,
        dtheta: Tensor,
        dx: Tensor,
        sizes: Sizes,
        transpose: bool,
        constants: bool,
    ) -> None:
        dtheta.zero_()
        dx.zero_()
        for piece in self.pieces:
            values = piece.values(theta, sizes).contiguous()
            a, b = (
                piece.data(g, sizes, transpose).contiguous(),
                piece.data(x, sizes, not transpose).contiguous(),
            )
            with (
                _added_to(piece.values(dtheta, sizes)) as dvalues,
                _added_to(piece.data(dx, sizes, not transpose)) as db,
            ):
                piece.plan(sizes, x).backward(values, a, b, dvalues, db, sizes, transpose, constants)


@contextlib.contextmanager
def _added_to(total: Tensor) -> Iterator[Tensor]:
    part = empty(total.shape, total)
    yield part
    total += part
