"""Implicit diffusion and log-determinants with their gradients, in float64, against the alternatives.

    python -m benchmarks.solves [heat-50 heat-256 logdet-256] [--quick]

The matrix is I + L on a grid with weights between 0.5 and 1.5. Every step starts from the weights, so it
includes assembly and factorisation. torchsparsegradutils and torch-sla join when they are installed.
"""

import argparse
import importlib.util
import warnings

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.linalg import splu

import structmat as sm

from .timing import describe, medians

BY_HAND = "SuperLU by hand"
# Iterative peers stop at this residual, which is about the least with which they pass the check.
PEER_RTOL, CHECK = 1e-8, 1e-6


class Heat:
    """The grid, and the index arrays that a peer would prepare once."""

    def __init__(self, side):
        torch.manual_seed(0)
        self.grid, self.n = sm.grid((side, side)), side * side
        self.weights = (0.5 + torch.rand(self.grid.n_params, dtype=torch.float64)).requires_grad_()
        self.i, self.j = self.grid.endpoints()
        nodes = torch.arange(self.n)
        rows, cols = torch.cat([self.i, self.j, nodes]), torch.cat([self.j, self.i, nodes])
        self.order = (rows * self.n + cols).argsort()
        self.rows, self.cols = rows[self.order], cols[self.order]
        self.starts = torch.searchsorted(self.rows, torch.arange(self.n + 1))

    def operator(self, weights):
        return sm.Operator(self.grid, weights).laplacian().add_diagonal(1.0)

    def values(self, w):
        degrees = w.new_ones(self.n).index_add(0, self.i, w).index_add(0, self.j, w)
        return torch.cat([-w, -w, degrees])[self.order]

    def superlu(self, weights):
        """With the ordering and the blocking that are fastest here."""
        parts = (self.values(weights.detach()).numpy(), self.cols.int().numpy(), self.starts.int().numpy())
        options = {"SymmetricMode": True}
        return splu(
            scipy.sparse.csc_array(parts), "MMD_AT_PLUS_A", 0.0, relax=1, panel_size=4, options=options
        )


def heat_steps(side, steps, columns):
    """Each contestant's function, which returns the last state and the gradient of half its squared norm."""
    heat = Heat(side)
    start, weights = torch.randn(heat.n, columns, dtype=torch.float64), heat.weights

    def run(solve):
        u = start
        for _ in range(steps):
            u = solve(u)
        return u.detach(), torch.autograd.grad(u.square().sum() / 2, weights)[0]

    def by_hand():
        lu, states = heat.superlu(weights), [np.asfortranarray(start.numpy())]
        for _ in range(steps):
            states.append(lu.solve(states[-1]))
        adjoint = states[-1]
        across, down = np.zeros((side, side - 1)), np.zeros((side - 1, side))
        for u in reversed(states[1:]):
            adjoint = lu.solve(adjoint)
            a, u = adjoint.T.reshape(-1, side, side), u.T.reshape(-1, side, side)
            across -= np.einsum("kij,kij->ij", np.diff(a, axis=2), np.diff(u, axis=2))
            down -= np.einsum("kij,kij->ij", np.diff(a, axis=1), np.diff(u, axis=1))
        return torch.from_numpy(states[-1]), torch.from_numpy(np.concatenate([across.ravel(), down.ravel()]))

    def gradutils():
        from torchsparsegradutils import sparse_generic_solve
        from torchsparsegradutils.utils import linear_cg

        matrix = torch.sparse_coo_tensor(
            torch.stack([heat.rows, heat.cols]),
            heat.values(weights),
            is_coalesced=True,
            check_invariants=False,
        )
        rows = matrix.detach().to_sparse_csr()  # its products are faster, and its backward pass is dense
        jacobi = 1 / rows.values()[heat.rows == heat.cols, None]

        def cg(_, b):
            return linear_cg(rows.matmul, b, tolerance=PEER_RTOL, eps=1e-30, preconditioner=jacobi.mul)

        return run(lambda u: sparse_generic_solve(matrix, u, solve=cg, transpose_solve=cg))

    def sla(backend, method):
        """Its SciPy CG stops at a relative residual of 1e-5, whatever it is asked for."""
        from torch_sla import spsolve

        matrix = (heat.values(weights), heat.rows, heat.cols, (heat.n, heat.n))
        # Its Jacobi preconditioner takes only one right-hand side, and only its absolute tolerance can be set.
        options = {"backend": backend, "method": method, "preconditioner": "none", "is_spd": True}
        return run(lambda u: spsolve(*matrix, u, atol=PEER_RTOL * float(u.detach()[:, 0].norm()), **options))

    found = {"structmat": lambda: run(sm.linalg.factorize(heat.operator(weights)).solve), BY_HAND: by_hand}
    libraries = {}
    if importlib.util.find_spec("torchsparsegradutils"):
        libraries["torchsparsegradutils cg"] = gradutils
    if importlib.util.find_spec("torch_sla"):
        libraries["torch-sla scipy lu"] = lambda: sla("scipy", "lu")
        libraries["torch-sla scipy cg"] = lambda: sla("scipy", "cg")
        libraries["torch-sla pytorch cg"] = lambda: sla("pytorch", "cg")
    return found, libraries


def error_of(results, expected):
    return max(float((a - b).norm() / b.norm()) for a, b in zip(results, expected, strict=True))


def require_close(results, expected):
    if not (error := error_of(results, expected)) < CHECK:
        raise SystemExit(f"structmat is wrong: its relative error is {error:.1e}.")


def timed(steps, budget):
    times = medians(steps, budget)
    for name, seconds in times.items():
        print(f"  {name:26}{1e3 * seconds:10.1f} ms")
    return times


def race(steps, budget):
    """The times of the contestants that pass the check. The others are timed and shown too."""
    expected = steps[BY_HAND]()
    require_close(steps["structmat"](), expected)
    errors = {name: error_of(step(), expected) for name, step in steps.items()}
    times = timed(steps, budget)
    for name, error in errors.items():
        if not error < CHECK:
            ratio = times.pop(name) / times["structmat"]
            print(f"  {name} fails the check, with the error {error:.1e}; structmat is {ratio:.1f}× as fast")
    return times


def small_heat(quick, budget):
    times = race(heat_steps(*((12, 5, 16) if quick else (50, 100, 16)))[0], budget)
    return f"{times[BY_HAND] / times['structmat']:.1f}× as fast as {BY_HAND} (target: at least 2×)"


def large_heat(quick, budget):
    steps, libraries = heat_steps(*((16, 3, 4) if quick else (256, 20, 4)))
    times = race(steps | libraries, budget)
    if not libraries.keys() & times.keys():
        return "no ratio: install torchsparsegradutils and torch-sla"
    best = min(libraries.keys() & times.keys(), key=times.get)
    return f"{times[best] / times['structmat']:.1f}× as fast as {best} (target: at least 8×)"


def logdet(quick, budget):
    heat = Heat(16 if quick else 256)

    def ours():
        value = sm.linalg.logdet(heat.operator(heat.weights))
        return value.detach(), torch.autograd.grad(value, heat.weights)[0]

    # The gradient in the weight of edge i–j is (eᵢ − eⱼ)ᵀ A⁻¹ (eᵢ − eⱼ). A sample of edges is checked.
    lu, edges, k = heat.superlu(heat.weights), torch.randperm(heat.grid.n_params)[:32], torch.arange(32)
    dipoles = torch.zeros(heat.n, 32, dtype=torch.float64)
    dipoles[heat.i[edges], k], dipoles[heat.j[edges], k] = 1, -1
    expected = np.log(lu.U.diagonal()).sum(), (dipoles.numpy() * lu.solve(dipoles.numpy())).sum(0)
    value, gradient = ours()
    require_close((value, gradient[edges]), map(torch.tensor, expected))
    times = timed({"structmat": ours, "SuperLU's factorisation": lambda: heat.superlu(heat.weights)}, budget)
    ratio = times["structmat"] / times["SuperLU's factorisation"]
    return f"{ratio:.1f}× the factorisation's time (target: at most 10×)"


WORKLOADS = {"heat-50": small_heat, "heat-256": large_heat, "logdet-256": logdet}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to check that it runs")
    parser.add_argument("--seconds", type=float, default=10, help="how long to time each workload, at least")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {list(WORKLOADS)}")
    warnings.filterwarnings("ignore", "Sparse (CSR|invariant)")
    print(describe())
    for name in args.workloads or WORKLOADS:
        print(name, flush=True)
        print("  structmat:", WORKLOADS[name](args.quick, 0 if args.quick else args.seconds), flush=True)


if __name__ == "__main__":
    main()
