"""Inverse problems, with their gradients, against what users write by hand.

    python -m benchmarks.inverse_solve_jobs [tomography deconvolution] [--quick]

`JOBS[name](device, dtype, toy)` gives each contender's step, which returns the result and the gradients of ½ ‖x‖².
"""

import math

import torch

import structmat as sm

from . import solve_jobs


def projections(side, angles):
    """A parallel beam, in which each pixel falls on the two nearest bins of each view, as a sparse matrix."""
    bins, axis = int(1.44 * side) + 2, torch.arange(side, dtype=torch.float64) - (side - 1) / 2
    turns = torch.arange(angles, dtype=torch.float64) * math.pi / angles
    places = torch.stack([turns.sin(), turns.cos()], 1) @ torch.cartesian_prod(axis, axis).T + (bins - 1) / 2
    rows, beyond = places.long() + bins * torch.arange(angles)[:, None], places.frac()
    indices = torch.stack([torch.stack([rows, rows + 1]), torch.arange(side**2).expand(2, angles, -1)])
    values = torch.stack([1 - beyond, beyond]).flatten()
    return torch.sparse_coo_tensor(
        indices.flatten(1), values, (angles * bins, side**2), check_invariants=True
    )


def narrow_csr(matrix):
    """With 32-bit indices, which torch multiplies faster."""
    csr = matrix.to_sparse_csr()
    parts = csr.crow_indices().int(), csr.col_indices().int(), csr.values()
    return torch.sparse_csr_tensor(*parts, csr.shape, check_invariants=True)


def tomography(device, dtype, toy):
    """A disc from 60 noisy views, under a smoothness prior, with the gradient in the prior's weights."""
    (side, angles), noise = (12, 8) if toy else (128, 60), torch.Generator().manual_seed(0)
    matrix, grid, axis = (
        projections(side, angles).coalesce(),
        sm.grid((side, side)),
        torch.linspace(-1, 1, side),
    )
    disc = (torch.cartesian_prod(axis, axis).norm(dim=1) < 2 / 3).double()
    views = (matrix @ disc + torch.randn(len(matrix), generator=noise)).to(device, dtype)
    weights = (10 + 40 * torch.rand(grid.n_params, generator=noise)).to(device, dtype)
    A, (i, j) = sm.as_operator(matrix).to(device, dtype), grid.endpoints(device)
    forward, adjoint = (narrow_csr(part.to(device, dtype)) for part in (matrix, matrix.T))
    rtol = solve_jobs.RTOL if dtype == torch.float64 else 1e-6

    def conjugate_gradients(b):
        x, residual, direction = torch.zeros_like(b), b.clone(), b.clone()
        energy = b.dot(b)
        enough = rtol**2 * energy
        while energy > enough:
            flows = weights * (direction[i] - direction[j])
            image = (
                adjoint.mv(forward.mv(direction)).index_add_(0, i, flows).index_add_(0, j, flows, alpha=-1)
            )
            length = energy / direction.dot(image)
            x.addcmul_(length, direction)
            residual.addcmul_(length, image, value=-1)
            earlier, energy = energy, residual.dot(residual)
            direction = residual.addcmul(energy / earlier, direction)
        return x

    def by_hand():
        x = conjugate_gradients(adjoint.mv(views))
        y = conjugate_gradients(x)
        return x, (y[j] - y[i]) * (x[i] - x[j])

    def ours():
        theta = weights.detach().requires_grad_()
        x = sm.linalg.lstsq(A, views, penalty=sm.Operator(grid, theta).laplacian())
        return x.detach(), *torch.autograd.grad(x, theta, x.detach())

    return {"structmat": ours, "CG on torch's CSR": by_hand}


def deconvolution(device, dtype, toy):
    """Eight signals through the inverse of a circular filter as long as they are."""
    n, noise = 64 if toy else 4096, torch.Generator().manual_seed(0)
    taps, pattern = torch.randn(n, generator=noise) / 5 / math.sqrt(n), sm.circulant(n)
    taps[0] += 1
    inputs = [t.to(device, dtype).requires_grad_() for t in (taps, torch.randn(8, n, generator=noise))]

    def step(solve):
        def run():
            x = solve(*inputs)
            return x.detach(), *torch.autograd.grad(x, inputs, x.detach())

        return run

    def by_fft(taps, signals):
        return torch.fft.irfft(torch.fft.rfft(signals) / torch.fft.rfft(taps).conj(), n)

    steps = {
        "structmat": step(lambda taps, signals: sm.linalg.solve(sm.Operator(pattern, taps), signals, dim=-1)),
        "torch.fft": step(by_fft),
    }
    return steps if toy else steps | {"compiled torch.fft": step(torch.compile(by_fft))}


JOBS = {"tomography": tomography, "deconvolution": deconvolution}
TARGETS = {"tomography": "1.3×", "deconvolution": "0.5×"}

if __name__ == "__main__":
    solve_jobs.main(JOBS, TARGETS, __doc__)
