"""Deblur photographs with a smoothness prior whose weights are learned through `lstsq`.

A first solve with one weight everywhere gives a draft. A small network looks at the draft and predicts a weight for
each pair of neighbouring pixels. A second solve with those weights smooths the noise, but not across edges.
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
NOISE, DRAFT_WEIGHT = 0.02, 0.02
PATCH, SIDE, ITERATIONS = (12, 24, 4) if args.quick else (32, 192, 200)
bell = torch.signal.windows.gaussian(7, std=1.5, device=args.device)
taps = torch.outer(bell, bell).flatten() / bell.sum() ** 2


class Camera:
    """It blurs square images, loses the three pixels at each border, and adds noise."""

    def __init__(self, side):
        self.blur = sm.Operator(sm.convolution((side, side), 1, 1, 7), taps)
        self.grid = sm.grid((side, side))

    def shoot(self, images):
        blurred = self.blur.matvec(self.grid.flatten(images))
        return blurred + NOISE * torch.randn_like(blurred)

    def restore(self, shots, weights):
        prior = sm.Operator(self.grid, weights).laplacian()
        return self.grid.unflatten(sm.linalg.lstsq(self.blur, shots, penalty=prior, dim=-1, rtol=1e-5))

    def evenly(self, shots, weight):
        return self.restore(shots, taps.new_full((self.grid.n_params,), weight))

    def learned_weights(self, shots):
        drafts = self.evenly(shots, DRAFT_WEIGHT)
        return DRAFT_WEIGHT * self.grid.from_fields(3 * network(4 * drafts[:, None] - 2).tanh()).exp()


def load(name):
    """In gray, at half the size."""
    pixels = skimage.img_as_float32(getattr(skimage.data, name)())
    gray = torch.tensor(skimage.color.rgb2gray(pixels) if pixels.ndim == 3 else pixels, device=args.device)
    return nn.functional.avg_pool2d(gray[None], 2)[0]


def random_patch(image):
    top, left = (int(torch.randint(size - PATCH, ())) for size in image.shape)
    return image[top : top + PATCH, left : left + PATCH]


def inner_error(images, truth):
    """Without the border, of which the camera sees little."""
    return (images - truth)[..., 3:-3, 3:-3].square().mean((-2, -1))


layers = [nn.Conv2d(a, b, 3, padding=1, padding_mode="replicate") for a, b in ((1, 24), (24, 24), (24, 2))]
network = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2]).to(args.device)
optimiser = torch.optim.Adam(network.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=ITERATIONS)
camera, training = Camera(PATCH), [load(name) for name in ("astronaut", "coffee", "chelsea", "rocket")]
for _ in trange(ITERATIONS, desc="training"):
    sharp = torch.stack([random_patch(image) for image in 2 * training])
    shots = camera.shoot(sharp)
    loss = inner_error(camera.restore(shots, camera.learned_weights(shots)), sharp).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    schedule.step()

print("PSNR on photographs not seen in training\n            best uniform  learned   gain")
names = ("camera", "coins", "brick")[: 1 if args.quick else 3]
figure, axes = plt.subplots(
    len(names), 5, figsize=(15, 3.2 * len(names)), layout="constrained", squeeze=False
)
for name, row in zip(names, axes, strict=True):
    sharp = load(name)
    side = min(SIDE, *sharp.shape)
    sharp, camera = sharp[None, :side, :side], Camera(side)
    with torch.no_grad():
        shots = camera.shoot(sharp)
        weights = camera.learned_weights(shots)
        learned = camera.restore(shots, weights)
        # The baseline gets an advantage: its one weight is tuned on each test photograph itself.
        candidates = (
            camera.evenly(shots, w) for w in torch.logspace(-2.5, -0.5, 2 if args.quick else 13).tolist()
        )
        uniform = min(candidates, key=lambda image: inner_error(image, sharp))
    before, after = (-10 * inner_error(image, sharp).log10().item() for image in (uniform, learned))
    print(f"  {name:10}{before:9.2f} dB{after:7.2f} dB{after - before:+6.2f} dB")
    pictures = {
        "original": sharp,
        "blurred and noisy": shots.view(1, side - 6, side - 6),
        f"best uniform weight, {before:.1f} dB": uniform,
        f"learned weights, {after:.1f} dB": learned,
    }
    for ax, (title, picture) in zip(row, pictures.items(), strict=False):
        ax.imshow(picture[0].cpu(), cmap="gray", vmin=0, vmax=1)
        ax.set_title(title)
    row[4].imshow(camera.grid.to_fields(weights[0].log(), fill=torch.nan).nanmean(0).cpu(), cmap="magma")
    row[4].set_title("log of the learned weights")
for ax in axes.flat:
    ax.set_axis_off()
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "deblur.png", dpi=100)
print(f"saved {args.out / 'deblur.png'}")
