"""Recover the couplings of a Boltzmann machine on a grid by persistent contrastive divergence.

The couplings are symmetric and tied. The chains are one buffer that is updated in place, and no gradient
passes through the sampler. The baseline estimates each coupling from its own pair's correlation.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from tqdm import trange

import structmat as sm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--quick", action="store_true")
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()
torch.manual_seed(0)

SIDE = 10 if args.quick else 24
grid = sm.grid((SIDE, SIDE))
i, j = torch.meshgrid(*[torch.arange(SIDE, device=args.device)] * 2, indexing="ij")
black = grid.flatten((i + j) % 2 == 0)
waves = torch.stack([(i / 2.5).sin() * (j / 4).cos(), (j / 2.5).sin() * (i / 4).cos()])
truth = grid.from_fields(0.7 * waves)


def spins(count):
    return torch.randn(count, SIDE**2, device=args.device).sign()


@torch.no_grad()
def gibbs_sweep(W, chains):
    """Squares of one colour have no coupling among them, so they are drawn together."""
    for colour in (black, ~black):
        up = torch.rand_like(chains) < (2 * W.matvec(chains)).sigmoid()
        chains.copy_(torch.where(colour, 2.0 * up - 1, chains))


def energy(W, s):
    return -0.5 * (s * W.matvec(s)).sum(-1).mean()


data = spins(4000)
for _ in trange(40 if args.quick else 200, desc="drawing data"):
    gibbs_sweep(sm.Operator(grid, truth), data)

theta = torch.zeros(grid.n_params, device=args.device, requires_grad=True)
W, chains = sm.Operator(grid, theta), spins(256)  # W follows theta as it trains
steps = 300 if args.quick else 3000
optimiser = torch.optim.Adam([theta], 0.02)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
for _ in trange(steps, desc="training"):
    gibbs_sweep(W, chains)
    optimiser.zero_grad()
    (energy(W, data[torch.randint(len(data), (256,))]) - energy(W, chains)).backward()
    optimiser.step()
    schedule.step()

rows, cols = grid.endpoints(args.device)
estimates = {
    "pairs alone": (data[:, rows] * data[:, cols]).mean(0).atanh(),
    "contrastive divergence": theta.detach(),
}
print(f"root-mean-square error of {grid.n_params} couplings of size {truth.square().mean().sqrt():.3f}")
for name, estimate in estimates.items():
    print(f"  {name:24}{(estimate - truth).square().mean().sqrt():.4f}")

figure, axes = plt.subplots(1, 3, figsize=(12.5, 4), layout="constrained")
for ax, values, title in zip(axes, (truth, theta.detach()), ("true", "recovered"), strict=False):
    image = ax.imshow(grid.to_fields(values, fill=torch.nan)[0].cpu(), cmap="RdBu_r", vmin=-0.8, vmax=0.8)
    ax.set(title=f"{title} horizontal couplings", xticks=[], yticks=[])
figure.colorbar(image, shrink=0.8)
for name, estimate in estimates.items():
    axes[2].scatter(truth.cpu(), estimate.cpu(), s=5, label=name)
axes[2].axline((0, 0), slope=1, color="black", linewidth=0.5)
axes[2].set(xlabel="true coupling", ylabel="estimate")
axes[2].legend()
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "boltzmann.png", dpi=100)
print(f"saved {args.out / 'boltzmann.png'}")
