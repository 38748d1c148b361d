"""The table of preconditioners. Each has a file or folder here."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..solver import Preconditioner
from ..system import System
from . import approximate_cholesky, circulant, jacobi


class Row(NamedTuple):
    #: Whether `"auto"` should take it.
    applies: Callable[[System], bool]
    #: The second argument says whether the caller named it. If so, it checks that it suits the system.
    make: Callable[[System, bool], Preconditioner]


#: `"auto"` takes the first that applies.
PRECONDITIONERS = {
    "laplacian": Row(approximate_cholesky.applies, approximate_cholesky.make),
    "circulant": Row(circulant.applies, circulant.make),
    "jacobi": Row(lambda system: True, jacobi.make),
}


def make_preconditioner(system: System, choice: str | Callable[[System], Preconditioner]) -> Preconditioner:
    if callable(choice):
        return choice(system)
    if choice != "auto":
        return PRECONDITIONERS[choice].make(system, True)
    return next(row for row in PRECONDITIONERS.values() if row.applies(system)).make(system, False)
