"""Look for cliffs: many shapes, widths and densities, each against masked dense, CSR and slices."""

import argparse
import warnings

import numpy as np
import torch

import structmat as sm

from . import timing
from .race import checked_steps
from .workloads import features, image, layer, power_law, sparse

PEERS = ["masked dense", "CSR by hand", "shifted slices"]
WIDTHS = [1, 2, 3, 7, 16, 17, 33, 65, 100, 256, 512]
DENSITIES = [0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.9, 1.0]


def widths():
    graph, mask, grid, triangle = (
        power_law(20_000, 150_000),
        sparse(2048, 0.03),
        sm.grid((128, 128)),
        sm.triangular(1024),
    )
    for width in WIDTHS:
        yield f"graph, {width} features", features(graph, width)
        yield f"3% layer, batch {width}", layer(mask, width)
        yield f"grid, batch {width}", image((128, 128), (width,))
        yield f"grid, {width} features", features(grid, width)
        yield f"triangle, batch {width}", layer(triangle, width)


def shapes():
    disc = np.hypot(*(np.indices((400, 400)) - 200)) < 190
    speckled = np.random.default_rng(0).random((300, 300)) < 0.8
    yield "grid 100×1500", image((100, 1500), (16,))
    yield "grid 5000×13", image((5000, 13), (16,))
    yield "grid 300×300×3", image((300, 300, 3), (8,))
    yield "grid 28×28, batch 256", image((28, 28), (256,))
    yield "grid 48³", image((48, 48, 48), (8,))
    yield "grid 32³, 26 neighbours", image((32, 32, 32), (8,), connectivity=3)
    yield "grid in a disc", layer(sm.grid((400, 400), mask=disc), 16)
    yield "grid, speckled mask", layer(sm.grid((300, 300), mask=speckled), 16)
    yield "grid, periodic", layer(sm.grid((384, 384), periodic=True), 16)
    yield "grid, shared weights", layer(sm.grid((384, 384), connectivity=2, share=True), 16)
    yield "layer 256×8192 at 5%", layer(sparse((256, 8192), 0.05), 128)
    yield "layer 8192×256 at 5%", layer(sparse((8192, 256), 0.05), 128)
    yield "layer 100×100 at 20%", layer(sparse(100, 0.2), 32)
    yield "layer 2048² at 10%, W @ x", features(sparse(2048, 0.1), 256)
    yield "band ±8", layer(sm.banded(4096, 8, 8), 128)
    yield "band ±100", layer(sm.banded(4096, 100, 100), 128)
    yield "symmetric 1024", layer(sm.symmetric(1024), 128)
    yield "toeplitz 1024", layer(sm.toeplitz(1024), 128)
    yield "16 blocks of 128²", layer(sm.block_diag(*[sparse(128, 1.0)] * 16), 128)


def densities(size, batch):
    for density in DENSITIES:
        yield f"{size}² at {density:.1%}, batch {batch}", layer(sparse(size, density), batch)


def plot(results, title, path):
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(6, 3.8), layout="constrained")
    for name in results[0]:
        ax.loglog(np.array(DENSITIES) * 100, [times[name] * 1e3 for times in results], "o-", ms=3, label=name)
    ax.set(xlabel="density (%)", ylabel="time for a training step (ms)", title=title)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter("{x:g}")
    ax.grid(alpha=0.3)
    ax.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", choices=["widths", "shapes", "density"])
    parser.add_argument("--size", type=int, default=2048, help="for density")
    parser.add_argument("--batch", type=int, default=256, help="for density")
    parser.add_argument("--plot", help="for density: save a figure here")
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--forward-only", action="store_true")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=0.5, help="timing budget for each case")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse")
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print(timing.describe(args.device))
    dtype, results = torch.float64 if args.float64 else torch.float32, []
    for name, work in {"widths": widths(), "shapes": shapes(), "density": densities(args.size, args.batch)}[
        args.sweep
    ]:
        if args.only in name:
            steps = checked_steps(work, PEERS, args.device, dtype, not args.forward_only)
            results.append(times := timing.medians(steps, args.seconds, args.device))
            peer = min((key for key in times if key != "structmat"), key=times.get)
            ours = times["structmat"]
            print(f"{name:34}{ours * 1e3:9.2f} ms{times[peer] / ours:7.2f}x {peer}", flush=True)
    if args.plot:
        plot(results, f"A random {args.size}² layer at batch {args.batch}", args.plot)


if __name__ == "__main__":
    main()
