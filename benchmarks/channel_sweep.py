"""Smaller versions of the jobs with channels, over the channel count, to find cliffs."""

import argparse

import torch

from . import channel_jobs as jobs
from . import timing
from .jobs import checked

CPU = "cpu", torch.float32, False
SWEEPS = {
    "relations": lambda channels: jobs.relations(*CPU, (4000, 40_000, 16, channels)),
    "many-relations": lambda channels: jobs.relations(*CPU, (4000, 28_000, 90, channels)),
    "voxels": lambda channels: jobs.voxels(*CPU, (15, channels)),
    "group": lambda channels: jobs.group(*CPU, (4, channels, 64)),
    "ring": lambda channels: jobs.ring(*CPU, (64, channels, 32)),
    "sets": lambda channels: jobs.sets(*CPU, (100, channels, 32)),
    "block-sparse": lambda channels: jobs.block_sparse(*CPU, (max(20, 32_000 // channels**2), channels)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(SWEEPS)}; by default all")
    parser.add_argument("--channels", type=int, nargs="+", default=[4, 8, 12, 16, 24, 32, 50, 64, 128, 256])
    parser.add_argument("--seconds", type=float, default=1, help="timing budget for each point")
    args = parser.parse_args()
    print(f"{timing.describe()}\nThe fastest uncompiled peer's time over ours, and our milliseconds")
    print(f"{'channels':16}" + "".join(f"{channels:>14}" for channels in args.channels))
    for name in args.names or SWEEPS:
        print(f"{name:16}", end="")
        for channels in args.channels:
            torch.manual_seed(0)
            ways = {way: f for way, f in SWEEPS[name](channels).items() if not way.startswith("compiled")}
            times = timing.medians(checked(name, ways), args.seconds)
            ours = times.pop("structmat")
            print(f"{min(times.values()) / ours:7.2f}x{ours * 1e3:6.1f}", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
