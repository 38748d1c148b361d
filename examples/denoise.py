"""Denoise photographs by diffusion along learned pixel edges.

A small network looks at the noisy image and predicts one symmetric weight for each pair of neighbouring
pixels. A few diffusion steps with those weights then smooth the image, but not across its edges.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import skimage
import torch
from torch import nn
from tqdm import trange

import structmat as sm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--quick", action="store_true")
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()
torch.manual_seed(0)
NOISE, PATCH, STEPS = 0.1, 48, 8


def photograph(name):
    pixels = skimage.img_as_float32(getattr(skimage.data, name)())
    return torch.tensor(skimage.color.rgb2gray(pixels) if pixels.ndim == 3 else pixels, device=args.device)


def patches(photographs, count):
    picked = [photographs[k] for k in torch.randint(len(photographs), (count,))]
    corners = [[int(torch.randint(size - PATCH, ())) for size in image.shape] for image in picked]
    return torch.stack(
        [image[i : i + PATCH, j : j + PATCH] for image, (i, j) in zip(picked, corners, strict=True)]
    )


def diffuse(grid, theta, image, steps=STEPS):
    """Explicit heat steps. Weights below 1 and a time step of 1/8 keep them stable with 8 neighbours."""
    step = (sm.Operator(grid, theta).laplacian() / -8).add_diagonal(1.0).prepared()
    x = grid.flatten(image)
    for _ in range(steps):
        x = step.matvec(x)
    return grid.unflatten(x)


def psnr(image, truth):
    return -10 * (image - truth).square().mean().log10().item()


def conv(n_in, n_out, dilation=1):
    return nn.Conv2d(n_in, n_out, 3, padding=dilation, dilation=dilation, padding_mode="replicate")


network = nn.Sequential(
    conv(1, 16), nn.ReLU(), conv(16, 16, 2), nn.ReLU(), conv(16, 16), nn.ReLU(), conv(16, 4)
)
network.to(args.device)


def edge_weights(grid, noisy):
    return grid.from_fields(network(4 * noisy[:, None] - 2).sigmoid())


training = [photograph(name) for name in ("astronaut", "coffee", "chelsea", "coins", "rocket")]
grid = sm.grid((PATCH, PATCH), connectivity=8)
iterations = 60 if args.quick else 900
optimiser = torch.optim.Adam(network.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=iterations)
for _ in (bar := trange(iterations, desc="training")):
    clean = patches(training, 12)
    noisy = clean + NOISE * torch.randn_like(clean)
    loss = (diffuse(grid, edge_weights(grid, noisy), noisy) - clean).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    schedule.step()
    bar.set_postfix(psnr=f"{-10 * loss.log10().item():.1f}", refresh=False)

with torch.no_grad():
    clean = photograph("camera")[None]
    noisy = clean + NOISE * torch.randn_like(clean)
    grid = sm.grid(clean.shape[1:], connectivity=8)
    theta = edge_weights(grid, noisy)
    learned = diffuse(grid, theta, noisy)
    # The baseline gets an advantage: its one weight is tuned on the test photograph itself.
    candidates = (diffuse(grid, torch.full_like(theta, k / 50), noisy) for k in range(1, 51))
    uniform = max(candidates, key=lambda image: psnr(image, clean))

results = {"noisy": noisy, "best uniform diffusion": uniform, "learned diffusion": learned}
print(f"PSNR on a photograph not seen in training ({sm.Operator(grid, theta).backend} backend)")
for name, image in results.items():
    print(f"  {name:24}{psnr(image, clean):6.2f} dB")

figure, axes = plt.subplots(2, 3, figsize=(12, 8.2), layout="constrained")
crop = (slice(60, 316), slice(130, 386))
sm.plot.spy(sm.grid((5, 5), connectivity=8), ax=axes[0, 0]).set_title("pattern of a 5×5 image")
weights = grid.to_fields(theta[0], fill=torch.nan).nanmean(0)
figure.colorbar(axes[0, 1].imshow(weights[crop].cpu(), cmap="magma", vmin=0, vmax=1), shrink=0.8)
axes[0, 1].set_title("learned weights, mean at each pixel")
for ax, (name, image) in zip(axes.flat[2:], {"original": clean, **results}.items(), strict=True):
    ax.imshow(image[0][crop].cpu(), cmap="gray", vmin=0, vmax=1)
    ax.set_title(name if image is clean else f"{name}, {psnr(image, clean):.1f} dB")
for ax in axes.flat[1:]:
    ax.set_axis_off()
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "denoise.png", dpi=100)
print(f"saved {args.out / 'denoise.png'}")
