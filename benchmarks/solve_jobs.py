"""Whole solving jobs on photographs and volumes, with their gradients, against the solvers that users have.

    python -m benchmarks.solve_jobs [photo photos volume volume-100 many-solves eigenpairs variances
                                     masked-solve masked-logdet] [--quick]

CHOLMOD (from cvxopt), approx-chol, apxchol and pyamg join when they are installed, and cuDSS on a GPU.
What depends only on the pattern is made before timing, orderings included. `JOBS[name](device, dtype, toy)` gives
each contender's step, which returns the result and the gradient in the log-weights.
"""

import argparse
import functools
import importlib.util

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import torch
from scipy import ndimage

import structmat as sm

from . import cudss
from .solves import error_of
from .timing import describe, medians, peak_bytes

RTOL, CHECK = 1e-10, 1e-5
#: A step of this name gives the result to check against, and is not timed.
REFERENCE = "reference"


def photographs(side, count):
    """Crops of a mosaic of four of scikit-image's photographs, each turned another way."""
    from skimage import color, data

    gray = [color.rgb2gray(data.astronaut()), color.rgb2gray(data.immunohistochemistry())]
    mosaic = np.block([[data.camera() / 255, gray[0]], [gray[1], data.brick() / 255]])
    views = [np.rot90(image, turns) for image in (mosaic, mosaic[::-1]) for turns in range(4)]
    return np.stack([view[:side, :side] for view in views[:count]])


def blobs(side):
    rng = np.random.default_rng(0)
    smooth = ndimage.gaussian_filter(rng.standard_normal((side,) * 3), side / 16)
    return ((smooth > 0) + 0.1 * rng.standard_normal(smooth.shape))[None]


class Cholmod:
    """Keeps its ordering from the first matrix on."""

    def __init__(self):
        self.factor = None

    def __call__(self, A):
        import cvxopt.cholmod

        if self.factor is None:
            entries = A.tocoo()
            self.half = np.flatnonzero(entries.col >= entries.row)
            self.lower = cvxopt.spmatrix(
                1.0, entries.col[self.half].tolist(), entries.row[self.half].tolist()
            )
            self.factor = cvxopt.cholmod.symbolic(self.lower)
        self.lower.V = cvxopt.matrix(A.data[self.half])
        cvxopt.cholmod.numeric(self.lower, self.factor)

        def solve(b):
            cvxopt.cholmod.solve(self.factor, x := cvxopt.matrix(b))
            return np.asarray(x)[:, 0]

        return solve


def superlu(A):
    return scipy.sparse.linalg.splu(A.tocsc(), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True}).solve


def with_cg(A, preconditioner):
    return lambda b: scipy.sparse.linalg.cg(A, b, rtol=RTOL, maxiter=500, M=preconditioner)[0]


def approximate(A):
    return with_cg(A, importlib.import_module("approx_chol").factorize(A))


def parallel_approximate(A):
    """It needs this tolerance to pass the check."""
    factor = importlib.import_module("apxchol").factorize(A)
    return lambda b: factor.solve(b, rtol=1e-12, maxiter=500).x


def multigrid(A):
    return with_cg(A, importlib.import_module("pyamg").ruge_stuben_solver(A).aspreconditioner())


def peers(*names):
    """Those installed, each as a function from a CSR matrix to its solver."""
    known = {
        "CHOLMOD": ("cvxopt", Cholmod()),
        "SuperLU": ("scipy", superlu),
        "approx-chol": ("approx_chol", approximate),
        "apxchol": ("apxchol", parallel_approximate),
        "pyamg": ("pyamg", multigrid),
    }
    return {name: known[name][1] for name in names if importlib.util.find_spec(known[name][0])}


def for_device(found, device):
    """Against a GPU, the first of the host's solvers is enough. Each takes seconds."""
    return found if torch.device(device).type == "cpu" else dict(list(found.items())[:1])


def scipy_laplacian(i, j, weights, n, shift=0.0):
    half = scipy.sparse.csr_array((weights, (i, j)), shape=(n, n))
    links = half + half.T
    matrix = (scipy.sparse.diags_array(links @ np.ones(n) + shift) - links).tocsr()
    matrix.sort_indices()
    return matrix


def solving(images, rivals, device, dtype, seeded=False, steps=1):
    """Edge-preserving smoothing; or, if `seeded`, a random walker. The loss is ½ ‖x − image‖²."""
    grid, pixels = sm.grid(images.shape[1:]), images.reshape(len(images), -1)
    (i, j), n = (ends.numpy().astype(np.int32) for ends in grid.endpoints()), grid.shape[0]
    if seeded:
        weights = np.exp(-13 / pixels.std() * (pixels[:, i] - pixels[:, j]) ** 2) + 1e-10
        seeds = np.random.default_rng(0).random(n) < max(1e-3, 20 / n)
        sources, free = 1.0 * seeds * (pixels > np.median(pixels)), ~seeds
    else:
        logs = np.log(pixels + 0.01)
        weights, sources, free = (
            1 / (abs(logs[:, i] - logs[:, j]) ** 1.2 + 1e-4) / steps**2,
            pixels,
            slice(None),
        )

    def confirmed(A, w):
        """structmat's solves, each confirmed by its residual in SciPy."""
        L = sm.Operator(grid, torch.tensor(w, device=device)).laplacian()

        def solve(b):
            whole = np.zeros(n)
            whole[free] = b
            x = sm.linalg.solve(
                L if seeded else L.add_diagonal(1.0), theta.new_tensor(whole, dtype=L.dtype), fixed=fixed
            )
            x = x.numpy(force=True)[free]
            if not abs(A @ x - b).max() <= 1e-8 * (abs(A) @ abs(x) + abs(b)).max():
                raise ArithmeticError("structmat's solution leaves a large residual.")
            return x

        return solve

    def by_hand(prepare, w, source, target):
        A, states = scipy_laplacian(i, j, w, n, not seeded), [source]
        block = A[free][:, free] if seeded else A
        solve = prepare(block) if prepare else confirmed(block, w)
        for _ in range(steps):
            states.append(source.copy())
            states[-1][free] = solve(-(A @ source)[free] if seeded else states[-2])
        adjoint, gradient = np.zeros(n), np.zeros(len(w))
        adjoint[free] = (states[-1] - target)[free]
        for x in reversed(states[1:]):
            adjoint[free] = solve(adjoint[free])
            gradient -= (adjoint[i] - adjoint[j]) * (x[i] - x[j])
        return states[-1], gradient * w

    def rival(prepare):
        results = [by_hand(prepare, *sample) for sample in zip(weights, sources, pixels, strict=True)]
        return tuple(torch.from_numpy(np.stack(part)) for part in zip(*results, strict=True))

    theta, b, target = (torch.tensor(a, device=device, dtype=dtype) for a in (weights, sources, pixels))
    fixed = torch.tensor(seeds, device=device) if seeded else None

    def ours():
        L = sm.Operator(grid, theta.requires_grad_().squeeze(0)).laplacian()
        if steps == 1:
            x = sm.linalg.solve(L if seeded else L.add_diagonal(1.0), b, fixed=fixed, dim=-1)
        else:
            factors, x = sm.linalg.factorize(L.add_diagonal(1.0)), b
            for _ in range(steps):
                x = factors.solve(x, dim=-1)
        return x.detach(), torch.autograd.grad(x, theta, x.detach() - target)[0] * theta.detach()

    found = for_device(peers(*rivals), device) or {REFERENCE: None}
    ways = {"structmat": ours} | {name: functools.partial(rival, f) for name, f in found.items()}
    if cudss.is_usable(device):
        shift = torch.full_like(b, not seeded)
        pattern = grid.laplacian() + sm.diagonals(n, [0])
        step = cudss.step_of(pattern, torch.cat([theta, shift], 1), b, fixed, target, steps)

        def on_card():
            x, gradient = step()
            return x, gradient[:, : len(i)] * theta.detach()

        ways[cudss.NAME] = on_card
    return ways


def photo(device, dtype, toy):
    rivals = ("CHOLMOD", "approx-chol", "apxchol", "pyamg")
    return solving(photographs(48 if toy else 1024, 1), rivals, device, dtype)


def photos(device, dtype, toy):
    rivals = ("CHOLMOD", "SuperLU", "approx-chol", "apxchol")
    return solving(photographs(24 if toy else 512, 8), rivals, device, dtype)


def volume(device, dtype, toy, side=64):
    return solving(
        blobs(side // 8 if toy else side), ("approx-chol", "apxchol", "pyamg"), device, dtype, True
    )


def many_solves(device, dtype, toy):
    images = photographs(12 if toy else 50, 1)
    return solving(images, ("SuperLU", "CHOLMOD"), device, dtype, steps=5 if toy else 500)


def weighted_grid(side, device, dtype):
    grid, noise = sm.grid((side, side)), torch.Generator().manual_seed(0)
    return grid, (0.5 + torch.rand(grid.n_params, generator=noise, dtype=torch.float64)).to(device, dtype)


def eigenpairs(device, dtype, toy):
    """Ours includes the gradient of a loss on both values and vectors. SciPy's has none."""
    grid, weights = weighted_grid(24 if toy else 256, device, dtype)
    ramp = torch.linspace(0, 1, grid.shape[0], device=device, dtype=dtype)
    A = sm.Operator(grid, weights.double()).laplacian().to_scipy().tocsc()

    def ours():
        values, vectors = sm.linalg.eigsh(sm.Operator(grid, weights.requires_grad_()).laplacian(), 8)
        torch.autograd.grad(values.sum() + (ramp @ vectors.square()).sum(), weights)
        return values.detach(), ramp @ vectors.detach().square()

    def shift_invert():
        values, vectors = map(torch.from_numpy, scipy.sparse.linalg.eigsh(A, 8, sigma=-1e-6))
        return values.sort().values, (ramp.cpu().double() @ vectors.square())[values.argsort()]

    return {"structmat": ours, "SciPy's eigsh": shift_invert}


def variances(device, dtype, toy):
    """Ours factors too. SuperLU confirms 16 of the variances. The factorisation alone returns nothing to compare."""
    grid, weights = weighted_grid(48 if toy else 512, device, dtype)
    Q = sm.Operator(grid, weights).laplacian().add_diagonal(0.01)

    nodes = np.linspace(0, grid.shape[0] - 1, 16).astype(int)
    chosen = torch.from_numpy(nodes).to(device)

    def by_columns():
        columns = np.zeros((grid.shape[0], len(nodes)))
        columns[nodes, range(len(nodes))] = 1
        return (torch.tensor(superlu(Q.to(torch.float64).to_scipy())(columns)[nodes].diagonal()),)

    def factor():
        sm.linalg.factorize(Q)
        return ()

    return {
        "structmat": lambda: (sm.linalg.factorize(Q).inverse_diagonal()[chosen],),
        REFERENCE: by_columns,
        "the factorisation alone": factor,
    }


def masked(device, dtype, toy, solves=True):
    """An autoregressive convolution, which is triangular once pixels come before channels."""
    channels, side = (2, 6) if toy else (8, 64)
    mask = torch.ones(channels, channels, 9, dtype=torch.bool)
    mask[..., 4], mask[..., 5:] = mask[..., 4].tril(), False
    kernel = 0.05 * torch.randn(mask.shape, generator=torch.Generator().manual_seed(0))
    kernel[..., 4].fill_diagonal_(1.5)
    pattern = sm.convolution((side, side), channels, channels, 3, padding=1).prune(~mask.flatten())
    by_pixel = torch.arange(pattern.shape[0]).view(channels, -1).T.flatten()
    weights = kernel[mask].to(device, dtype).requires_grad_()
    b = torch.ones(pattern.shape[0], 16, device=device, dtype=dtype)

    def step(pattern):
        W = sm.Operator(pattern, weights)
        loss = sm.linalg.solve(W, b).square().sum() if solves else sm.linalg.logdet(W)
        return loss.detach(), *torch.autograd.grad(loss, weights)

    def by_substitution():
        rows, cols, params, _ = (index.numpy() for index in pattern.select(by_pixel, by_pixel).terms)
        values = weights.detach().cpu().double().numpy()[params]
        if solves:
            A = scipy.sparse.csr_array((values, (rows.astype(np.int32), cols.astype(np.int32))))
            x = scipy.sparse.linalg.spsolve_triangular(A, np.ones(len(b)))  # all columns of b are alike
            adjoint = scipy.sparse.linalg.spsolve_triangular(A.T.tocsr(), 2 * x, lower=False)
            loss, slopes = b.shape[1] * x @ x, -b.shape[1] * adjoint[rows] * x[cols]
        else:
            loss, slopes = np.log(values[rows == cols]).sum(), (rows == cols) / values
        return torch.tensor(loss), torch.from_numpy(np.bincount(params, slopes, len(weights)))

    return {
        "structmat": functools.partial(step, pattern),
        REFERENCE: by_substitution,
        "reordered by hand": functools.partial(step, pattern.select(by_pixel, by_pixel)),
    }


JOBS = {
    "photo": photo,
    "photos": photos,
    "volume": volume,
    "volume-100": functools.partial(volume, side=100),
    "many-solves": many_solves,
    "eigenpairs": eigenpairs,
    "variances": variances,
    "masked-solve": masked,
    "masked-logdet": functools.partial(masked, solves=False),
}
TARGETS = {
    "photo": "1×, in at most 1 GB",
    "photos": "1.1×",
    "volume": "1×",
    "volume-100": "at most 5 times the time of volume",
    "many-solves": "1.2×",
    "eigenpairs": "0.67×",
    "variances": "0.25×",
    "masked-solve": "0.67×",
    "masked-logdet": "0.67×",
}


def race(target, steps, budget):
    found = steps["structmat"]()
    memory = peak_bytes(steps["structmat"])
    results = {rival: step() for rival, step in steps.items() if rival != "structmat"}
    errors = {rival: error_of(found, result) for rival, result in results.items() if result}
    if errors and not errors.get(REFERENCE, min(errors.values())) < CHECK:
        raise SystemExit(f"structmat agrees with no other solver: the relative differences are {errors}.")
    times = medians({name: step for name, step in steps.items() if name != REFERENCE}, budget)
    for rival, seconds in times.items():
        wrong = not errors.get(rival, 0) < CHECK
        print(
            f"  {rival:26}{1e3 * seconds:10.1f} ms"
            + (f", left out: off by {errors[rival]:.1e}" if wrong else "")
        )
    ours, valid = times.pop("structmat"), [rival for rival in times if errors.get(rival, 0) < CHECK]
    best = min(valid, key=times.get, default=None)
    ratio = f"{times[best] / ours:.2f}× as fast as {best}" if best else "no other solver is installed"
    print(f"  structmat: {ratio}; memory rose by {memory / 1e6:.0f} MB (target: {target})", flush=True)


def main(jobs=JOBS, targets=TARGETS, description=__doc__):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(jobs)}; by default all")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to check that it runs")
    parser.add_argument("--seconds", type=float, default=10, help="how long to time each job, at least")
    parser.add_argument("--without", nargs="+", default=[], help="solvers to leave out")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(jobs):
        parser.error(f"unknown jobs {sorted(unknown)}; choose from {list(jobs)}")
    print(describe())
    for name in args.jobs or jobs:
        print(name, flush=True)
        steps = jobs[name]("cpu", torch.float64, args.quick)
        race(
            targets[name],
            {k: step for k, step in steps.items() if k not in args.without},
            0 if args.quick else args.seconds,
        )


if __name__ == "__main__":
    main()
