"""One training step (y = W x, then dθ and dx) for structmat and its peers, checked and then timed."""

import argparse
import warnings

import numpy as np
import scipy.sparse
import torch

from . import timing, workloads
from .peers import PEERS, Entries


def reference(work, theta, x, g):
    """y, dθ and dx from SciPy, in float64. Of a large dθ, a sample of parameters is computed."""
    rows, cols, params, _ = (t.numpy() for t in work.pattern.terms)
    thetas = theta.double().numpy(force=True).reshape(-1, theta.shape[-1])
    sample = slice(None, None, 1 + len(rows) * x.numel() // work.pattern.shape[1] // 10**7)
    chosen = np.zeros(theta.shape[-1], dtype=bool)
    chosen[sample] = True
    picked = np.flatnonzero(chosen[params])

    def columns(data):
        data = data.double().cpu()
        return (data.reshape(len(thetas), -1, data.shape[-1]).mT if work.nodes_last else data[None]).numpy()

    def restore(parts, like):
        data = torch.from_numpy(np.stack(parts))
        return (data.mT if work.nodes_last else data).reshape(like.shape)

    y, dtheta, dx = [], [], []
    for values, source, gradient in zip(thetas, columns(x), columns(g), strict=True):
        matrix = scipy.sparse.csr_array((values[params], (rows, cols)), work.pattern.shape)
        dots = np.einsum("ef,ef->e", gradient[rows[picked]], source[cols[picked]])
        y.append(matrix @ source)
        dx.append(matrix.T @ gradient)
        dtheta.append(np.bincount(params[picked], dots, len(values))[sample])
    return restore(y, g), torch.from_numpy(np.stack(dtheta)), restore(dx, x), sample


def checked_steps(work, peers, device="cpu", dtype=torch.float32, backward=True):
    """A function for each contender that takes one step, and that has given the right answer."""
    theta, x, g = work.tensors(device, dtype)
    y, dtheta, dx, sample = reference(work, theta, x, g)
    entries = Entries(work.pattern, device)
    steps = {}
    for name, f in {"structmat": work.ours, **{name: PEERS[name](work, entries) for name in peers}}.items():
        if f is None:
            continue
        weight = f.own_weight(theta.detach()) if hasattr(f, "own_weight") else theta
        inputs = weight.requires_grad_(backward), x.requires_grad_(backward)

        def step(f=f, inputs=inputs):
            out = f(*inputs)
            return (out, *torch.autograd.grad(out, inputs, g)) if backward else (out,)

        result = step()
        pairs = [(result[0], y)] + ([(result[2], dx)] if backward else [])
        if backward and weight is theta:
            pairs.append((result[1].reshape(len(dtheta), -1)[:, sample], dtheta))
        if not all((got.detach().cpu() - want).norm() <= 1e-4 * want.norm() for got, want in pairs):
            raise SystemExit(f"{name} gives a wrong result")
        steps[name] = step
    return steps


def floors(work, bandwidth, speed):
    """The time to move θ, x, y and their gradients as often as a step must, and to do its multiply-adds."""
    theta, x, y = (tensor.nbytes for tensor in work.tensors("meta", torch.float32))
    return (3 * theta + 3 * x + 2 * y) / bandwidth, 6 * work.pattern.nnz * (
        x / 4 / work.pattern.shape[1]
    ) / speed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(workloads.CPU)}; by default all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=12, help="timing budget for each workload")
    parser.add_argument("--no-compile", action="store_true", help="leave out the peer that needs a compiler")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse")
    table = workloads.GPU if torch.device(args.device).type == "cuda" else workloads.CPU
    peers = [name for name in PEERS if not (args.no_compile and name == "compiled slices")]
    bandwidth, speed = timing.machine_limits(args.device)
    print(
        f"{timing.describe(args.device)}; copy {bandwidth / 1e9:.0f} GB/s, matmul {speed / 1e9:.0f} Gflop/s"
    )
    for name in args.names or table:
        torch.manual_seed(0)
        work = table[name]()
        steps = checked_steps(work, peers, args.device)
        times = timing.medians(steps, args.seconds, args.device)
        print(f"\n{name}")
        for contender in sorted(times, key=times.get):
            peak = timing.peak_bytes(steps[contender], args.device)
            ratio = times[contender] / times["structmat"]
            print(
                f"  {contender:22}{times[contender] * 1e3:10.2f} ms{ratio:8.2f}x{peak / 1e6:8.0f} MB at peak"
            )
        ours = times.pop("structmat")
        memory, arithmetic = floors(work, bandwidth, speed)
        print(f"  {min(times.values()) / ours:.2f}x the fastest peer ({min(times, key=times.get)})")
        print(f"  {memory / ours:.0%} of copy bandwidth, {arithmetic / ours:.0%} of matmul speed", flush=True)


if __name__ == "__main__":
    main()
