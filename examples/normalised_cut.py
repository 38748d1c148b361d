"""Learn pixel affinities through the Fiedler vector, so that a normalised cut follows a given mask.

The cut is the sign of the second eigenvector of L v = λ D v. With affinities from colour alone it parts the
photograph where that is cheapest. Here a small CNN predicts them, until the cut runs round the cup and saucer.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from skimage import data, draw, transform
from tqdm import trange

import structmat as sm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--quick", action="store_true", help="a small image and few iterations")
parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the figure")
args = parser.parse_args()
shrink, iterations = (20, 50) if args.quick else (8, 200)
torch.manual_seed(0)

photo = transform.downscale_local_mean(data.coffee() / 255, (shrink, shrink, 1))
mask = torch.zeros(photo.shape[:2], dtype=torch.float64)
mask[draw.ellipse(228 / shrink, 278 / shrink, 162 / shrink, 202 / shrink, mask.shape)] = 1  # the saucer
mask[draw.ellipse(112 / shrink, 290 / shrink, 96 / shrink, 120 / shrink, mask.shape)] = 1  # the cup
image, grid = torch.tensor(photo, device=args.device).movedim(-1, 0), sm.grid(mask.shape)
inside = grid.flatten(mask.to(args.device))
i, j = grid.endpoints(args.device)
contrast = (grid.flatten(image)[:, i] - grid.flatten(image)[:, j]).norm(dim=0)


def modes(log_affinities, count):
    """The Fiedler vector and those after it, and the cosine between each and the mask."""
    W = sm.Operator(grid, log_affinities.exp() + 1e-6)
    degrees = W.degree()
    vectors = sm.linalg.eigsh(W.laplacian(), count + 1, mass=degrees)[1][:, 1:]
    centred = inside - degrees @ inside / degrees.sum()
    return vectors, (degrees * centred) @ vectors / (degrees @ centred**2).sqrt()


def fiedler(log_affinities):
    """With the sign that agrees with the mask."""
    vectors, cosines = modes(log_affinities, 1)
    return vectors[:, 0] * cosines.sign()


def agreement(log_affinities):
    return float(((fiedler(log_affinities) > 0) == inside.bool()).double().mean())


# The baseline may look at the mask too, to choose its one number.
sharpness = max((3, 10, 30, 100), key=lambda s: agreement(-s * contrast))
network = torch.nn.Sequential(
    torch.nn.Conv2d(5, 24, 5, padding=2, padding_mode="replicate"),
    torch.nn.ReLU(),
    torch.nn.Conv2d(24, 24, 3, padding=2, dilation=2, padding_mode="replicate"),
    torch.nn.ReLU(),
    torch.nn.Conv2d(24, 1, 3, padding=1, padding_mode="replicate"),
).to(args.device)
places = torch.meshgrid(
    *(torch.linspace(-2, 2, size, device=args.device) for size in mask.shape), indexing="ij"
)
inputs = torch.cat([4 * (image.float() - 0.4), torch.stack(places)])


def learned():
    """Affinities fall with the contrast in a feature that the CNN finds from colour and position."""
    feature = grid.flatten(network(inputs)[0].tanh()).double()
    return -20 * (feature[i] - feature[j]).abs()


optimiser = torch.optim.Adam(network.parameters(), lr=0.005)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, iterations)
for step in (bar := trange(iterations)):
    # At first the mask lies in later vectors, so the loss starts with several and ends with Fiedler's alone.
    loss = 1 - modes(learned(), max(1, 8 - 12 * step // iterations))[1].square().sum()
    optimiser.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(
        network.parameters(), 1.0
    )  # a gradient is large where eigenvalues are close
    optimiser.step()
    schedule.step()
    bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

figure, axes = plt.subplots(
    1, 3, figsize=(12, 3.1), layout="constrained", subplot_kw={"xticks": [], "yticks": []}
)
axes[0].imshow(photo)
axes[0].contour(mask, [0.5], colors="cyan", linewidths=1)
axes[0].set_title("photograph and mask")
for ax, name, values in zip(
    axes[1:], ("fixed", "learned"), (-sharpness * contrast, learned().detach()), strict=True
):
    vector = grid.unflatten(fiedler(values)).cpu()
    print(f"{name:8} affinities: the cut agrees with the mask on {agreement(values):.1%} of the pixels")
    ax.imshow(vector, cmap="RdBu_r", vmin=-vector.abs().max(), vmax=vector.abs().max())
    ax.contour(vector, [0], colors="black", linewidths=1)
    ax.set_title(f"Fiedler vector and cut, {name} affinities")
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "normalised_cut.png", dpi=110)
