"""Direct solves off the pixel grid, with the gradient of ½ ‖x‖² in θ, against CHOLMOD and SuperLU.

    python -m benchmarks.direct_solve_jobs [mesh solid beam trimap waves] [--quick]

structmat gets a pattern and the default method. A peer assembles its matrix with one sparse product, and CHOLMOD
(from cvxopt, if it is installed) keeps its ordering. `JOBS` is as in `solve_jobs`.
"""

import functools
import itertools

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import scipy.spatial
import torch

import structmat as sm

from . import cudss, solve_jobs


def definite(pattern, theta, b, fixed, device, dtype):
    """For a symmetric positive definite pattern without constants, where x = b at the `fixed` nodes."""
    rows, cols, params, coefs = (index.cpu().numpy() for index in pattern.terms)
    n, free = len(b), np.ones(len(b), bool) if fixed is None else ~fixed
    wanted = free[rows]
    keys, entries = np.unique((rows * n + cols)[wanted], return_inverse=True)
    assembly = scipy.sparse.csr_array((coefs[wanted], (entries, params[wanted])), (len(keys), len(theta)))
    rows, cols = np.divmod(keys, n)
    inside, outside, numbers = np.flatnonzero(free[cols]), np.flatnonzero(~free[cols]), free.cumsum() - 1
    starts = np.searchsorted(numbers[rows[inside]], np.arange(free.sum() + 1))
    layout = numbers[cols[inside]].astype(np.int32), starts.astype(np.int32)

    def rival(factor):
        values, x, adjoint = assembly @ theta, b.copy(), np.zeros(n)
        solve = factor(scipy.sparse.csr_array((values[inside], *layout)))
        x[free] = solve((b - np.bincount(rows[outside], values[outside] * b[cols[outside]], n))[free])
        adjoint[free] = solve(x[free])
        return torch.from_numpy(x), torch.from_numpy(-(assembly.T @ (adjoint[rows] * x[cols])))

    weights, target = (torch.tensor(array, device=device, dtype=dtype) for array in (theta, b))
    mask = None if fixed is None else torch.tensor(fixed, device=device)

    def ours():
        x = sm.linalg.solve(sm.Operator(pattern, weights.requires_grad_()), target, fixed=mask)
        return x.detach(), *torch.autograd.grad(x, weights, x.detach())

    peers = solve_jobs.peers("CHOLMOD") or solve_jobs.peers("SuperLU")
    ways = {"structmat": ours} | {name: functools.partial(rival, factor) for name, factor in peers.items()}
    if cudss.is_usable(device):
        step = cudss.step_of(pattern, weights[None], target[None], mask)
        ways[cudss.NAME] = lambda: tuple(part[0] for part in step())
    return ways


def mesh(device, dtype, toy):
    """A Laplacian and a lumped mass on a triangle mesh whose vertices come in no order."""
    n, rng = 300 if toy else 200_000, np.random.default_rng(0)
    triangles = scipy.spatial.Delaunay(rng.random((n, 2))).simplices
    sides = np.stack([triangles.ravel(), np.roll(triangles, 1, 1).ravel()])
    graph = sm.graph(np.unique(np.sort(sides, 0), axis=1), symmetric=True)
    theta = np.concatenate([rng.lognormal(0, 2, graph.n_params), np.full(n, 1e-3)])
    return definite(graph.laplacian() + sm.diagonals(n, [0]), theta, rng.normal(size=n), None, device, dtype)


def unit_cell(corners, first=0.6, shear=0.4):
    """The stiffness of a square or a cube with these Lamé parameters, by Gauss's rule."""
    ndim, total = corners.shape[1], 0
    for point in itertools.product([0.5 - 12**-0.5, 0.5 + 12**-0.5], repeat=ndim):
        factors = np.where(corners, point, 1 - np.array(point))
        slopes = (2 * corners - 1) * factors.prod(1)[:, None] / factors
        gradients = np.einsum("ak,ij->aijk", slopes, np.eye(ndim)).reshape(corners.size, ndim, ndim)
        strains, volumes = (gradients + gradients.mT).reshape(corners.size, -1) / 2, slopes.ravel()
        total = total + first * np.outer(volumes, volumes) + 2 * shear * strains @ strains.T
    return total / 2**ndim


def cantilever(device, dtype, toy, shape):
    """A step of topology optimisation: a beam that is clamped at one end, and loaded at a corner of the other."""
    shape = [4 if toy else side for side in shape]
    corners = np.array(list(np.ndindex(*[2] * len(shape))))
    nodes = np.arange(np.prod(np.add(shape, 1))).reshape(np.add(shape, 1))
    cells = np.lib.stride_tricks.sliding_window_view(nodes, [2] * len(shape)).reshape(-1, len(corners))
    pattern = sm.elements(cells, unit_cell(corners))
    theta, unknowns = 1e-3 + np.random.default_rng(0).random(len(cells)) ** 3, np.arange(pattern.shape[0])
    load, clamped = 1.0 * (unknowns == unknowns[-1]), unknowns < len(shape) * nodes[0].size
    return definite(pattern, theta, load, clamped, device, dtype)


def trimap(device, dtype, toy):
    """Matting with 5 × 5 couplings, where only a ring of 12% of the image is unknown."""
    side = 24 if toy else 512
    distance = np.hypot(*np.indices((side, side)) / side - 0.5).ravel()
    pattern = sm.grid((side, side), radius=2, connectivity=2).laplacian()
    theta = np.random.default_rng(0).lognormal(0, 2, pattern.n_params)
    return definite(pattern, theta, 1.0 * (distance < 0.27), abs(distance - 0.3) > 0.032, device, dtype)


def waves(device, dtype, toy):
    """Helmholtz's equation on a torus with absorbing layers: complex, indefinite and not Hermitian."""
    side = 16 if toy else 160
    depth = np.clip(8 * abs(np.arange(2 * side) / (2 * side) - 0.5) - 3, 0, None)
    stretch = 1 / (1 - 18j * depth**3)
    difference = np.roll(np.eye(side), 1, 1) - np.eye(side)
    line = scipy.sparse.csr_array(stretch[1::2, None] * difference * stretch[::2] @ difference.T)
    matrix, source = scipy.sparse.kronsum(line, line, "csc"), np.zeros(side**2, complex)
    medium, source[side**2 // 2 + side // 3] = -0.028 * np.random.default_rng(0).uniform(1, 8, side**2), 1

    def superlu():
        whole = (matrix + scipy.sparse.diags_array(medium)).tocsc()
        lu = scipy.sparse.linalg.splu(whole, "MMD_AT_PLUS_A", 0.01)
        x = lu.solve(source)
        return torch.view_as_real(torch.from_numpy(x)), torch.from_numpy(-(lu.solve(x, "H").conj() * x).real)

    given, wide = sm.as_operator(matrix), dtype.to_complex()
    W, b = sm.Operator(given.pattern, given.theta.to(device, wide)), torch.tensor(source).to(device, wide)
    shifts = torch.tensor(medium, device=device, dtype=dtype, requires_grad=True)

    def ours():
        x = sm.linalg.solve(W.add_diagonal(shifts), b)
        return torch.view_as_real(x.detach()), *torch.autograd.grad(x, shifts, x.detach())

    return {"structmat": ours, "SuperLU": superlu}


JOBS = {
    "mesh": mesh,
    "solid": functools.partial(cantilever, shape=(32, 16, 16)),
    "beam": functools.partial(cantilever, shape=(300, 100)),
    "trimap": trimap,
    "waves": waves,
}
TARGETS = {"mesh": "1.2×", "solid": "1.3×", "beam": "0.9×", "trimap": "0.7×", "waves": "1×"}

if __name__ == "__main__":
    solve_jobs.main(JOBS, TARGETS, __doc__)
