"""The tables of solvers and preconditioners, and the order in which `auto` tries their rows."""

import math

import pytest
import torch

import structmat as sm
from structmat.linalg import factorize, preconditioners, solve
from structmat.linalg.solver import FamilyFailed, Info, Method, OutOfTime, Preconditioner, Solver, Unsolved
from structmat.linalg.solvers import auto
from tests.helpers import check_step, close, dense, leaf

F64 = torch.float64


class Halving(Solver):
    """For twice the identity. It raises `error` unless that is `None`."""

    def __init__(self, name, error):
        self.info, self.error = Info(name), error

    def solve(self, b, transpose, guess=None, strict=False):
        if self.error:
            raise self.error(self.info.method)
        return b / 2


def tried(monkeypatch, *rows):
    """The rows that a solve and its backward pass make, each with its time limit."""
    made = []

    def row(name, family, cost, error=None):
        def make(system, options):
            made.append((name, options.seconds))
            return Halving(name, None if error is OutOfTime and options.seconds == math.inf else error)

        return Method(name, family, lambda *_: cost is not None, lambda *_: cost, make)

    monkeypatch.setattr(auto, "METHODS", [row(*fields) for fields in rows])
    b = leaf(2)
    x = solve(sm.as_operator(2 * torch.eye(2, dtype=F64)), b)
    close((x, *torch.autograd.grad(x, b, b)), (b / 2, b / 2))
    return made


def test_the_cheapest_row_that_applies_gets_the_time_of_its_rival(monkeypatch):
    rows = ("a", "direct", 3), ("b", "iterative", 2), ("c", "iterative", 1), ("d", "direct", None)
    assert tried(monkeypatch, *rows) == [("c", 3)]


@pytest.mark.parametrize(("error", "second"), [(Unsolved, "b"), (FamilyFailed, "c"), (MemoryError, "c")])
def test_a_failure_rules_out_its_row_or_its_family(error, second, monkeypatch):
    made = tried(monkeypatch, ("a", "iterative", 1, error), ("b", "iterative", 2), ("c", "direct", 3))
    assert [name for name, _ in made] == ["a", second]


def test_a_row_that_ran_out_of_time_comes_back_last(monkeypatch):
    made = tried(monkeypatch, ("a", "iterative", 1, OutOfTime), ("b", "direct", 2, MemoryError))
    assert made == [("a", 2), ("b", math.inf), ("a", math.inf)]


def test_the_error_raised_is_about_the_matrix_rather_than_memory(monkeypatch):
    with pytest.raises(Unsolved, match="^a$"):
        tried(monkeypatch, ("a", "iterative", 1, Unsolved), ("b", "direct", 2, MemoryError))


def test_a_new_preconditioner_is_one_row(monkeypatch):
    def make(system, named):
        inverse = dense(system.pattern, system.theta).inverse()
        return Preconditioner(inverse.matmul, stride=1, faithful=True)

    monkeypatch.setitem(
        preconditioners.PRECONDITIONERS, "inverse", preconditioners.Row(lambda _: False, make)
    )
    W = sm.Operator(sm.grid(9), torch.rand(8, dtype=F64)).laplacian().add_diagonal(0.1)
    assert solve(W, leaf(9), preconditioner="inverse", return_info=True)[1].iterations == 1


def test_a_complex_triangle_takes_its_method():
    pattern = sm.triangular(4)
    check_step(
        lambda t, b: solve(sm.Operator(pattern, t), b, method="triangular"),
        lambda t, b: torch.linalg.solve(dense(pattern, t), b),
        leaf(10, dtype=torch.complex128),
        leaf(4, dtype=torch.complex128),
    )
    assert (
        factorize(sm.Operator(pattern, leaf(10)), method="direct")._equations.inverse.solver.factors is None
    )
