"""Reading edge lists beside `pandas.read_csv` and `factorize`, and writing `.safetensors` files."""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import structmat as sm

from . import timing

# For each kind of edge list: what stands before a node's number, the separator, and the decimal mark.
KINDS = {
    "numbered": ("", "\t", None),
    "weighted": ("", ",", "."),
    "commas": ("", ";", ","),
    "named": ("gene", ",", "."),
    "named-commas": ("gene", ";", ","),
}


def random_edges(count):
    rng = np.random.default_rng(0)
    return *rng.integers(0, max(count // 10, 2), (2, count)), rng.integers(1, 10**5, count) / 100


def save_edges(path, count, prefix, sep, mark):
    line = f"{prefix}{{}}{sep}{prefix}{{}}" + (f"{sep}{{}}\n" if mark else "\n")
    with path.open("w") as file:
        file.write(sep.join(["source", "target", "weight"][: 3 if mark else 2]) + "\n")
        for part in zip(*(np.array_split(column, 100) for column in random_edges(count)), strict=True):
            file.write(
                "".join(map(line.format, *(column.tolist() for column in part))).replace(".", mark or ".")
            )


def reading(folder, kind, count, rounds):
    prefix, sep, mark = KINDS[kind]
    path, found = folder / f"{kind}-{count}.csv", {}
    if not path.exists():
        save_edges(path, count, prefix, sep, mark)

    def ours():
        W = sm.read(path)
        found["structmat"] = W.shape[0], W.theta.sum().item()

    def peer():
        frame = pd.read_csv(path, sep=sep, decimal=mark or ".")
        nodes = pd.factorize(pd.concat([frame["source"], frame["target"]]))[1]
        found["pandas"] = len(nodes), frame["weight"].sum() if mark else None

    steps = {"structmat": ours, "pandas": peer}
    times = [[timing.seconds(step) for step in steps.values()] for _ in range(rounds)]
    (n, total), (peer_n, peer_total) = found["structmat"], found["pandas"]
    if n != peer_n or (mark and not np.isclose(total, peer_total)):
        raise SystemExit("wrong result")
    own, other = np.min(times, axis=0)
    print(f"{kind}, {count:,} edges: {own:.2f} s, pandas {other:.2f} s, ratio {own / other:.2f}", flush=True)


def writing(folder):
    for count in (20_000, 60_000, 200_000, 600_000, 2_000_000):
        sources, targets, _ = random_edges(count)
        pattern = sm.graph(np.stack([sources, targets]), duplicates="merge")
        W, path = sm.Operator(pattern, torch.rand(pattern.n_params)), folder / "graph.safetensors"
        best = min(timing.seconds(lambda W=W, path=path: sm.write(path, W)) for _ in range(2))
        print(f".safetensors, {count:,} edges: {best:.3f} s, {1e9 * best / count:.0f} ns an edge")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(KINDS)}, writing; by default all")
    parser.add_argument("--edges", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3, help="the best of these counts")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the edge lists for the next run")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*repeated entries")
    print(f"{timing.describe()}, pandas {pd.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        for part in args.parts or [*KINDS, "writing"]:
            if part == "writing":
                writing(Path(scratch))
            else:
                reading(args.keep or Path(scratch), part, args.edges, args.rounds)
