"""A training step on a sharded volume: the time, memory and traffic of several one-thread ranks against one.

    python -m benchmarks.distributed [--side 256] [--ranks 2] [--optimiser adam]

All ranks run on this machine, with gloo on loopback. The step is a product, a squared error, both gradients and
the optimiser's update; with `--optimiser none` it is the product and its gradients alone. Rounds are interleaved,
and the other ranks sleep while one works alone. "No exchange" gives each rank a separate slab of the same size:
that is the most that this machine's shared memory bus allows.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

import structmat as sm

from .timing import describe, peak_bytes, seconds

OPTIMISERS = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD, "none": None}


class Run(NamedTuple):
    step: Any
    together: bool
    #: Both from building the pattern to the end of the second step.
    peak: float
    start_up: float


def trainer(shape, group, optimiser):
    """With the group `False`, a plain operator."""
    grid = sm.grid(shape)
    if group is False:
        operator, n_params, n_nodes = lambda theta: sm.Operator(grid, theta), grid.n_params, grid.shape[0]
    else:
        part = sm.distributed.shard(grid, group=group)
        operator, n_params, n_nodes = part.operator, part.n_params, part.n_nodes
    theta = torch.ones(n_params, requires_grad=True)
    x, target = torch.rand(n_nodes, requires_grad=True), torch.rand(n_nodes)
    if optimiser is None:
        return lambda: torch.autograd.grad(operator(theta) @ x, (theta, x), target)
    optimiser = optimiser([theta], 1e-3, fused=True)

    def step():
        torch.nn.functional.mse_loss(operator(theta) @ x, target, reduction="sum").backward()
        optimiser.step()
        theta.grad = x.grad = None

    return step


def prepare(shape, group, optimiser, together):
    trainer((32, 32, 32), group, optimiser)()  # loads the kernels, which are no arrays
    made, before = [], time.perf_counter()

    def start():
        made.append(trainer(shape, group, optimiser))
        made[0]()
        made[0]()

    peak = peak_bytes(start)
    return Run(made[0], together, peak, time.perf_counter() - before)


def traffic(step):
    """The bytes that this rank sends to others in each exchange of a step."""
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        step()
    messages = [(call.args[1], call.args[3]) for call in spy.call_args_list]
    return [data[:1].nbytes * (sum(counts) - counts[dist.get_rank()]) for data, counts in messages]


def worker(rank, store, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=args.ranks)
    alone, optimiser, cube = dist.new_subgroups(1)[0], OPTIMISERS[args.optimiser], (args.side,) * 3
    several, runs = f"{args.ranks} ranks", {}
    if rank == 0:
        runs["sm.Operator"] = prepare(cube, False, optimiser, False)
        runs["1 rank"] = prepare(cube, alone, optimiser, False)
    dist.barrier()
    runs[several] = prepare(cube, None, optimiser, True)
    runs["no exchange"] = prepare((args.side // args.ranks, *cube[1:]), alone, optimiser, True)
    times = {name: [] for name in runs}
    for _ in range(args.rounds):
        for name, run in runs.items():
            if run.together:
                dist.barrier()
            run.step()  # as in `medians`, a timed step follows an untimed one
            times[name].append(seconds(run.step))
        dist.barrier()
    reports = [None] * args.ranks
    peaks = {name: run.peak for name, run in runs.items()}
    dist.all_gather_object(reports, (times, peaks, traffic(runs[several].step)))
    dist.destroy_process_group()
    if rank == 0:
        print(f"{describe()}; a {args.side}³ grid in float32, optimiser {args.optimiser}")
        report(runs, *zip(*reports, strict=True))


def report(runs, times, peaks, sent):
    """A round takes as long as its slowest rank, and the peak is the largest rank's."""
    rounds = {name: zip(*(found[name] for found in times if name in found), strict=True) for name in runs}
    step = {name: statistics.median(map(max, rounds[name])) for name in runs}
    peak = {name: max(found.get(name, 0) for found in peaks) for name in runs}
    print(f"{'':12}{'step':>10}{'speed':>8}{'peak a rank':>14}{'share':>7}{'start-up':>10}")
    for name, run in runs.items():
        print(
            f"{name:12}{1e3 * step[name]:7.1f} ms{step['1 rank'] / step[name]:7.2f}×"
            f"{peak[name] / 1e6:11.0f} MB{peak[name] / peak['1 rank']:7.2f}{run.start_up:8.2f} s"
        )
    for rank, sizes in enumerate(sent):
        print(f"rank {rank} sends {sum(sizes):,} bytes a step: {' + '.join(f'{size:,}' for size in sizes)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--ranks", type=int, default=2, choices=range(2, 65), metavar="N")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--optimiser", default="adam", choices=OPTIMISERS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (Path(folder) / "store", args), args.ranks)
