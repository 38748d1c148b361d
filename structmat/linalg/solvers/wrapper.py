"""A solver that changes its system, and hands the result to another."""

from __future__ import annotations

from ..solver import Attempt, Factored, Info, Solver


class Wrapper(Factored):
    """It has factors if `inner` has."""

    inner: Solver

    @property
    def info(self) -> Info:  # type: ignore[override]
        return self.inner.info

    @property
    def attempts(self) -> tuple[Attempt, ...]:  # type: ignore[override]
        return self.inner.attempts

    @property
    def factors(self) -> Factored | None:
        return None if self.inner.factors is None else self

    @property
    def inner_factors(self) -> Factored:
        assert self.inner.factors is not None
        return self.inner.factors

    @property
    def obstacle(self) -> str | None:  # type: ignore[override]
        return self.inner_factors.obstacle

    @property
    def nbytes(self) -> float:  # type: ignore[override]
        return self.inner_factors.nbytes
