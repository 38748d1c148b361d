"""Learn the edge weights of a volume that is cut into slabs, one for each process.

torchrun --standalone --nproc-per-node 2 examples/distributed.py [--side 48] [--device cuda]

Heat spreads through a volume in which a hollow ball conducts badly. From random states before and after a few
time steps, the conductance of every edge is recovered. No process holds the whole volume until the plot.
"""

import argparse
import os
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from tqdm import trange

import structmat as sm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--side", type=int, help="voxels along each axis: 48, or 16 with --quick")
parser.add_argument("--quick", action="store_true")
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()
side, device, launched = args.side or (16 if args.quick else 48), args.device, "RANK" in os.environ
if launched:
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device.startswith("cuda") else "gloo")
rank, ranks = (dist.get_rank(), dist.get_world_size()) if launched else (0, 1)

grid = sm.grid((side, side, side))
part = sm.distributed.shard(grid)
print(part, flush=True)


def summed(value):
    """A number's sum over the ranks."""
    value = value.detach().clone()
    if launched:
        dist.all_reduce(value)
    return value.item()


def diffuse(theta, heat):
    step = (part.operator(theta).laplacian() / -8).add_diagonal(1.0)
    return step.matvec(step.matvec(heat))


# An edge conducts as well as its two voxels do on average. The θ-gradient of a product sums values over each
# edge's ends, and gives the same on both ranks of an edge that crosses between slabs.
place = torch.stack(torch.unravel_index(part.nodes, (side,) * 3)).to(device) / (side - 1) - 0.5
material = 0.9 - 0.8 * ((place.norm(dim=0) - 0.3).abs() < 0.08)
probe = torch.zeros(part.n_params, device=device, requires_grad=True)
(hidden,) = torch.autograd.grad((part.operator(probe) @ material).sum() / 2, probe)

# Each rank has only its own parameters and their optimiser state. Copies start equal, and so stay equal.
logits = torch.zeros(part.n_params, device=device, requires_grad=True)
optimiser = torch.optim.Adam([logits], 0.2, betas=(0.7, 0.99))
torch.manual_seed(rank)
losses = []
for _ in trange(30 if args.quick else 100, desc="training", disable=rank > 0):
    heat = torch.randn(8, part.n_nodes, device=device)
    loss = (diffuse(logits.sigmoid(), heat) - diffuse(hidden, heat)).square().sum()
    optimiser.zero_grad()
    loss.backward()  # the gradient of all ranks' losses together
    optimiser.step()
    losses.append(summed(loss) / (8 * side**3))

truth, learned = (part.gather_params(theta).cpu() for theta in (hidden, logits.detach().sigmoid()))
if launched:
    dist.barrier()
    dist.destroy_process_group()

if rank == 0:
    print(f"{ranks} processes: the loss fell from {losses[0]:.2e} to {losses[-1]:.2e}")
    print(f"mean error of the {grid.n_params:,} weights: {(learned - truth).abs().mean():.4f}")
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
    for ax, name, theta in zip(axes, ("hidden", "learned"), (truth, learned), strict=False):
        section = grid.to_fields(theta, fill=torch.nan).nanmean(0)[:, side // 2]
        figure.colorbar(ax.imshow(section, cmap="magma", vmin=0, vmax=1))
        ax.set(title=f"{name} weights, through all slabs", xticks=[], yticks=[])
    axes[2].semilogy(losses)
    axes[2].set(title="mean squared error", xlabel="step")
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "distributed.png", dpi=100)
    print(f"saved {args.out / 'distributed.png'}")
