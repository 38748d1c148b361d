"""NVIDIA's cuDSS, through nvmath-python, as a peer whose whole step stays on the card. It has never run on one."""

import functools
import importlib
import importlib.util

import torch

NAME = "cuDSS"


def is_usable(device):
    return torch.device(device).type == "cuda" and importlib.util.find_spec("nvmath") is not None


class Solver:
    """For a batch of symmetric positive definite matrices on one pattern, as the blocks of one matrix.

    The pattern has no constants. The ordering is found on the first step, and kept.
    """

    def __init__(self, pattern, fixed, count, device):
        self.rows, self.cols, self.params, self.coefs = (index.to(device) for index in pattern.terms)
        self.n, self.count, self.library = pattern.shape[0], count, None
        self.fixed = torch.zeros(self.n, dtype=torch.bool, device=device) if fixed is None else fixed
        (self.free,), numbers = torch.where(~self.fixed), (~self.fixed).cumsum(0) - 1
        at_row, at_col = self.fixed[self.rows], self.fixed[self.cols]
        (self.inside,), (self.outside,) = torch.where(~at_row & ~at_col), torch.where(~at_row & at_col)
        size = len(self.free)
        keys = numbers[self.rows[self.inside]] * size + numbers[self.cols[self.inside]]
        keys, self.entries = keys.unique(return_inverse=True)
        firsts = size * torch.arange(count, device=device)[:, None]
        rows, cols = (firsts + keys // size).flatten(), (firsts + keys % size).flatten()
        self.indices = (
            torch.searchsorted(rows, torch.arange(count * size + 1, device=device)).int(),
            cols.int(),
        )

    def factor(self, values):
        """cuDSS keeps its ordering only while the operands are changed in place."""
        if self.library is None:
            advanced, size = importlib.import_module("nvmath.sparse.advanced"), len(self.indices[0]) - 1
            self.matrix = torch.sparse_csr_tensor(
                *self.indices, values.new_ones(len(self.indices[1])), (size, size), check_invariants=True
            )
            self.b = values.new_zeros(size)
            options = advanced.DirectSolverOptions(sparse_system_type=advanced.DirectSolverMatrixType.SPD)
            self.library = advanced.DirectSolver(self.matrix, self.b, options=options)
            self.library.plan()
        self.matrix.values().view(self.count, -1).zero_().index_add_(1, self.entries, values[:, self.inside])
        self.library.factorize()

    def solve(self, b):
        """With 0 at the fixed nodes."""
        self.b.view(self.count, -1).copy_(b[:, self.free])
        return torch.zeros_like(b).index_copy_(1, self.free, self.library.solve().view(self.count, -1))

    def step(self, theta, b, target, steps):
        coefs, known = self.coefs.to(theta.dtype), b * self.fixed
        values, edge = theta[:, self.params] * coefs, self.outside
        self.factor(values)
        pull = torch.zeros_like(b).index_add_(1, self.rows[edge], values[:, edge] * b[:, self.cols[edge]])
        states = [b]
        for _ in range(steps):
            states.append(known + self.solve(states[-1] - pull))
        adjoint, dots = states[-1] - target, torch.zeros_like(values)
        for x in reversed(states[1:]):
            adjoint = self.solve(adjoint)
            dots.addcmul_(adjoint[:, self.rows], x[:, self.cols])
        return states[-1], torch.zeros_like(theta).index_add_(1, self.params, dots * coefs, alpha=-1)


def step_of(pattern, theta, b, fixed, target=0, steps=1):
    """A step that gives x = W⁻ˢᵗᵉᵖˢ b, with x = b where `fixed`, and the gradient of ½ ‖x − target‖² in θ.

    θ and b have one row for each matrix.
    """
    solver = Solver(pattern, fixed, len(theta), theta.device)
    return functools.partial(solver.step, theta.detach(), b, target, steps)
