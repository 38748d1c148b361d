"""Random-walker segmentation of coins: first as scikit-image does it, then with learned edge weights.

A pixel's probability of being coin solves a Laplace equation whose seeded pixels are fixed. A small CNN
learns to predict the weights, through that solve, on the left half of the photograph, and is scored on the
right half. The reference is a watershed of the clean photograph; the walkers see a noisy one and few seeds.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy import ndimage
from skimage import data, filters, morphology, segmentation
from tqdm import trange

import structmat as sm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--quick", action="store_true", help="a small image and few iterations")
parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the figure")
args = parser.parse_args()
stride, iterations = (4, 40) if args.quick else (2, 400)
torch.manual_seed(0)

photo = data.coins()
basins = segmentation.watershed(filters.sobel(photo), (photo < 30) + 2 * (photo > 150))
coins = ndimage.binary_fill_holes(basins == 2)
coins = ndimage.binary_opening(coins, morphology.disk(4))[::stride, ::stride]
clean = torch.tensor(photo[::stride, ::stride] / 255, device=args.device)
truth = torch.tensor(coins, dtype=torch.float64, device=args.device)


def observe(part):
    """A noisy view of some columns, their reference, and seeds at random pixels."""
    seeds = torch.rand_like(truth[part]) < 0.002 * stride**2
    return clean[part] + 0.08 * torch.randn_like(clean[part]), truth[part], seeds


def walk(grid, weights, labels, seeds):
    """The probability that a walker from each pixel meets a coin's seed first."""
    L = sm.Operator(grid, weights).laplacian()
    return grid.unflatten(sm.linalg.solve(L, grid.flatten(labels * seeds), fixed=grid.flatten(seeds)))


def contrast_weights(grid, image, beta):
    """scikit-image's formula."""
    i, j = grid.endpoints(image.device)
    pixels = grid.flatten(image)
    return torch.exp(-beta * (pixels[i] - pixels[j]) ** 2 / (10 * image.std(correction=0))) + 1e-10


def learned_weights(grid, image):
    fields = network(4 * (image[None].float() - 0.4)).double()
    return grid.from_fields(fields).sigmoid() + 1e-6


def wrong(probability, labels):
    return float(((probability > 0.5) != labels.bool()).double().mean())


middle = coins.shape[1] // 2
left, right = np.s_[:, :middle], np.s_[:, middle:]
grid = sm.grid(truth[left].shape)  # the halves are equally wide
image, labels, seeds = observe(right)

# 1. With the same weights, the same answer.
markers = (seeds * (1 + labels)).int().cpu().numpy()
theirs = segmentation.random_walker(image.cpu().numpy(), markers, beta=130, mode="bf", return_full_prob=True)[
    1
]
ours = walk(grid, contrast_weights(grid, image, 130), labels, seeds)
print(
    f"largest difference from scikit-image's probabilities: {np.abs(ours.cpu().numpy() - theirs).max():.1e}"
)

# 2. Learned weights, against that formula with the beta that is best on the left half.
views = [observe(left) for _ in range(4)]
beta = min(
    (30, 60, 130, 250, 500, 1000, 2000),
    key=lambda b: sum(wrong(walk(grid, contrast_weights(grid, v, b), t, s), t) for v, t, s in views),
)
network = torch.nn.Sequential(
    torch.nn.Conv2d(1, 12, 5, padding=2, padding_mode="replicate"),
    torch.nn.ReLU(),
    torch.nn.Conv2d(12, 12, 3, padding=1, padding_mode="replicate"),
    torch.nn.ReLU(),
    torch.nn.Conv2d(12, 2, 3, padding=1, padding_mode="replicate"),
).to(args.device)
optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, iterations)
for _ in (bar := trange(iterations)):
    view, target, marked = observe(left)
    loss = (walk(grid, learned_weights(grid, view), target, marked) - target).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    schedule.step()
    bar.set_postfix(loss=f"{loss.item():.4f}", refresh=False)

figure, axes = plt.subplots(
    1, 3, figsize=(8.5, 4.6), layout="constrained", subplot_kw={"xticks": [], "yticks": []}
)
axes[0].imshow(image.cpu(), cmap="gray")
axes[0].scatter(*seeds.nonzero().T.flip(0).cpu(), c=labels[seeds].cpu(), cmap="cool", s=9)
axes[0].set_title("unseen half, with seeds")
weights = {
    f"contrast, beta {beta}": contrast_weights(grid, image, beta),
    "learned": learned_weights(grid, image),
}
for ax, (name, values) in zip(axes[1:], weights.items(), strict=True):
    probability = walk(grid, values.detach(), labels, seeds)
    print(f"{name:20} {wrong(probability, labels):.1%} of the unseen half's pixels are wrong")
    shown = ax.imshow(probability.cpu(), vmin=0, vmax=1)
    ax.contour(labels.cpu(), [0.5], colors="white", linewidths=0.6)
    ax.set_title(name)
figure.colorbar(shown, ax=axes, label="probability of coin", shrink=0.7)
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "random_walker.png", dpi=110)
