"""Random-walker segmentation of a whole photograph and of a volume, by contrast and with learned weights.

A pixel's probability of being foreground solves a Laplace equation whose seeded pixels are fixed. A small CNN
learns the weights, through that solve, on small crops. It is then applied to the whole image, and
scored on the half that it never saw. The walkers see noise and few seeds.

The photograph is of coins, and its reference is a watershed of the clean image. The volume is synthetic.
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
parser.add_argument("--quick", action="store_true", help="small images and few iterations")
parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the figure")
args = parser.parse_args()
stride, side, iterations = (4, 20, 30) if args.quick else (1, 64, 200)
torch.manual_seed(0)


def observe(clean, truth, noise, seeded):
    """A noisy view, its reference, and seeds at random pixels, among them the first."""
    seeds = torch.rand_like(truth) < seeded
    seeds.view(-1)[0] = True
    return clean + noise * torch.randn_like(clean), truth, seeds


def walk(grid, weights, labels, seeds):
    """The probability that a walker from each pixel meets a foreground seed first, and how it was found."""
    L = sm.Operator(grid, weights).laplacian()
    x, info = sm.linalg.solve(L, grid.flatten(labels * seeds), fixed=grid.flatten(seeds), return_info=True)
    return grid.unflatten(x), info


def contrast_weights(grid, image, beta):
    """scikit-image's formula, whose weights run from 1e-10 to 1."""
    i, j = grid.endpoints(image.device)
    pixels = grid.flatten(image)
    return torch.exp(-beta * (pixels[i] - pixels[j]) ** 2 / (10 * image.std(correction=0))) + 1e-10


def wrong(probability, labels):
    return ((probability > 0.5) != labels.bool()).double()


def train(crop, grid, axes, beta):
    """A function from a grid and an image to weights: the contrast formula, on an image that the CNN corrects."""
    layer = torch.nn.Conv2d if axes == 2 else torch.nn.Conv3d
    network = torch.nn.Sequential(
        layer(1, 12, 5, padding=2, padding_mode="replicate"),
        torch.nn.ReLU(),
        layer(12, 12, 3, padding=1, padding_mode="replicate"),
        torch.nn.ReLU(),
        layer(12, 1, 3, padding=1, padding_mode="replicate"),
    ).to(args.device)
    torch.nn.init.zeros_(network[-1].weight)

    def weights(grid, image):
        return contrast_weights(grid, image + network(image[None].float() - 0.4)[0], beta) + 1e-6

    optimiser = torch.optim.Adam(network.parameters(), lr=0.003)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, iterations)
    for _ in (bar := trange(iterations)):
        view, target, marked = crop()
        loss = (walk(grid, weights(grid, view), target, marked)[0] - target).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        bar.set_postfix(loss=f"{loss.item():.4f}", refresh=False)
    return weights


def segment(name, clean, truth, size, panels, *conditions):
    """Train on crops of this size from the left half, and then walk on the whole."""
    clean, truth = (torch.tensor(a, dtype=torch.float64, device=args.device) for a in (clean, truth))
    middle, small, whole = truth.shape[-1] // 2, sm.grid((size,) * truth.ndim), sm.grid(truth.shape)

    def crop():
        corner = [int(torch.randint(extent - size + 1, ())) for extent in (*truth.shape[:-1], middle)]
        window = tuple(slice(low, low + size) for low in corner)
        return observe(clean[window].clone(), truth[window].clone(), *conditions)

    def errors(beta):
        return sum(
            wrong(walk(small, contrast_weights(small, v, beta), t, s)[0], t).sum() for v, t, s in views
        )

    views = [crop() for _ in range(2 if args.quick else 8)]
    beta = min((10, 30, 60, 130, 250, 500, 1000), key=errors)
    learned = train(crop, small, truth.ndim, beta / 2)
    image, labels, seeds = observe(clean, truth, *conditions)
    shown = (truth.shape[0] // 2,) * (truth.ndim - 2)  # of a volume, the middle slice
    panels[0].imshow(image[shown].cpu(), cmap="gray")
    panels[0].scatter(
        *seeds[shown].nonzero().T.flip(0).cpu(), c=labels[shown][seeds[shown]].cpu(), cmap="cool", s=6
    )
    panels[0].set_title(f"{name} {tuple(truth.shape)}, with seeds")
    ways = {f"contrast, beta {beta}": contrast_weights(whole, image, beta), "learned": learned(whole, image)}
    for panel, (way, weights) in zip(panels[1:], ways.items(), strict=True):
        probability, info = walk(whole, weights.detach(), labels, seeds)
        share = float(wrong(probability, labels)[..., middle:].mean())
        print(
            f"{name:11}{way:20}{share:6.1%} of the unseen half is wrong ({info.method}, {info.iterations} iterations)"
        )
        picture = panel.imshow(probability[shown].cpu(), vmin=0, vmax=1)
        panel.contour(labels[shown].cpu(), [0.5], colors="white", linewidths=0.6)
        panel.set_title(way)
    figure.colorbar(picture, ax=panels, label="probability of foreground", shrink=0.8)
    return whole, image, labels, seeds


figure, axes = plt.subplots(
    2, 3, figsize=(12, 7), layout="constrained", subplot_kw={"xticks": [], "yticks": []}
)

photo = data.coins()
basins = segmentation.watershed(filters.sobel(photo), (photo < 30) + 2 * (photo > 150))
coins = ndimage.binary_opening(ndimage.binary_fill_holes(basins == 2), morphology.disk(4))
photo, coins = photo[::stride, ::stride] / 255, coins[::stride, ::stride]
grid, image, labels, seeds = segment(
    "photograph", photo, coins, 128 // stride, axes[0], 0.08, 0.002 * stride**2
)

# With the same weights, the same answer as scikit-image's.
markers = (seeds * (1 + labels)).int().cpu().numpy()
theirs = segmentation.random_walker(image.cpu().numpy(), markers, beta=130, mode="bf", return_full_prob=True)
ours = walk(grid, contrast_weights(grid, image, 130), labels, seeds)[0].cpu().numpy()
print(f"largest difference from scikit-image's probabilities: {np.abs(ours - theirs[1]).max():.1e}")

blobs = (
    ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((side,) * 3), 2 if args.quick else 4) > 0
)
segment(
    "volume", 0.2 + 0.4 * blobs, blobs, 10 if args.quick else 16, axes[1], 0.12, 0.02 if args.quick else 0.003
)

args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "random_walker.png", dpi=110)
