"""Recover the hidden edge weights of a pixel grid from how heat spreads over it.

Each observation is a random heat pattern before and after some implicit diffusion steps, with noise.
One factorisation serves all the steps, and their backward pass too.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from tqdm import trange

import structmat as sm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--quick", action="store_true", help="a small grid and few iterations")
parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the figure")
args = parser.parse_args()
side, steps, iterations = (20, 4, 40) if args.quick else (50, 20, 200)

torch.manual_seed(0)
torch.set_default_device(args.device)
grid = sm.grid((side, side))


def diffuse(log_weights, heat):
    """The heat after one unit of time."""
    L = sm.Operator(grid, log_weights.exp()).laplacian()
    return sm.linalg.factorize((L / steps).add_diagonal(1.0)).solve(heat, steps=steps)


# The hidden metric: a ring that insulates, and a band that conducts only from left to right.
y, x = torch.meshgrid(*[torch.linspace(-1, 1, side)] * 2, indexing="ij")
ring = -2.5 * torch.exp(-(((x.hypot(y + 0.25) - 0.5) / 0.1) ** 2))
band = 1.2 * torch.exp(-(((y - 0.7) / 0.12) ** 2))
hidden = grid.from_fields(torch.stack([ring + band, ring]))

before, unseen = torch.randn(2, side * side, 32)
after = diffuse(hidden, before) + 0.01 * torch.randn_like(before)

uniform = torch.zeros(1, requires_grad=True)  # the baseline: one weight for all edges
learned = torch.zeros(grid.n_params, requires_grad=True)
optimiser = torch.optim.Adam([uniform, learned], lr=0.15)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, iterations)
for _ in (bar := trange(iterations)):
    loss = (diffuse(learned, before) - after).square().mean()
    baseline_loss = (diffuse(uniform.expand(grid.n_params), before) - after).square().mean()
    optimiser.zero_grad()
    (loss + baseline_loss).backward()
    optimiser.step()
    schedule.step()
    bar.set_postfix(loss=f"{loss.item():.2e}", refresh=False)

learned, truth = learned.detach(), diffuse(hidden, unseen)
for name, log_weights in (("best uniform weight", uniform.detach().expand_as(hidden)), ("learned", learned)):
    weight_error = (log_weights - hidden).square().mean().sqrt()
    heat_error = (diffuse(log_weights, unseen) - truth).norm() / truth.norm()
    print(f"{name:20} RMS error of log weights {weight_error:.3f}, error on unseen heat {heat_error:.1%}")

figure, axes = plt.subplots(2, 2, figsize=(7, 6), layout="constrained")
for row, name, log_weights in zip(axes, ("hidden", "learned"), (hidden, learned), strict=True):
    fields = grid.to_fields(log_weights, fill=torch.nan).cpu()
    for ax, direction, field in zip(row, ("horizontal", "vertical"), fields, strict=True):
        image = ax.imshow(field, cmap="RdBu_r", vmin=-2.5, vmax=2.5)
        ax.set(title=f"{name}, {direction} edges", xticks=[], yticks=[])
figure.colorbar(image, ax=axes, label="log weight", shrink=0.7)
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "metric_learning.png", dpi=110)
