"""Classify digits that lie at any quarter turn, from 200 examples, with a p4 convolutional network.

A hidden feature is a field of four channels, one per turn. When the image turns, each channel's pixels turn, and
the four channels move on by one. `tie_orbits` ties the weights and the biases so that each layer commutes with that.
The baselines are the same network without those ties, trained with and without randomly turned images.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from tqdm import trange

import structmat as sm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--quick", action="store_true")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()
torch.manual_seed(args.seed)
FIELDS, STEPS, TRAINED, TESTED = (2, 8, 200, 50) if args.quick else (8, 600, 200, 1597)


def quarter_turn(fields, channels):
    """Where each element of a `(fields, channels, 8, 8)` tensor goes when the image is turned."""
    places = torch.arange(fields * channels * 64).view(fields, channels, 8, 8)
    return places.rot90(1, (2, 3)).roll(1, 1).flatten().argsort()


def layer(weight, bias, on_output, on_input, tied):
    if tied:
        weight = weight.tie_orbits([on_output], cols=[on_input])
        bias = bias.tie_orbits([on_output], cols=[[0]])
    return sm.nn.Linear(weight, bias, device=args.device)


def network(tied):
    width, pixels, hidden = 4 * FIELDS, quarter_turn(1, 1), quarter_turn(FIELDS, 4)
    per_channel = sm.dense((width * 64, 1)).tie(torch.arange(width * 64) // 64)
    return torch.nn.Sequential(
        layer(sm.convolution((8, 8), 1, width, 3, padding=1), per_channel, hidden, pixels, tied),
        torch.nn.ReLU(),
        layer(sm.convolution((8, 8), width, width, 3, padding=1), per_channel, hidden, hidden, tied),
        torch.nn.ReLU(),
        layer(sm.dense((10, width * 64)), sm.dense((10, 1)), range(10), hidden, tied),  # the scores stay
    )


def turned_at_random(images):
    turns = torch.stack([images.rot90(k, (1, 2)) for k in range(4)])
    return turns[torch.randint(4, (len(images),)), torch.arange(len(images))]


digits = load_digits()
order = torch.randperm(len(digits.target))[: TRAINED + TESTED]
images = turned_at_random(torch.tensor(digits.images / 16).float()[order]).to(args.device)
labels = torch.tensor(digits.target)[order].to(args.device)


def train(model, augments):
    optimiser = torch.optim.AdamW(model.parameters(), 0.005)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in trange(STEPS, leave=False):
        batch = torch.randint(TRAINED, (32,))
        x = turned_at_random(images[batch]) if augments else images[batch]
        optimiser.zero_grad()
        F.cross_entropy(model(x.flatten(1)), labels[batch]).backward()
        optimiser.step()
        schedule.step()
    return model.requires_grad_(False)


models = {
    "untied": train(network(False), False),
    "untied, augmented": train(network(False), True),
    "p4": train(network(True), False),
}
print(f"{'':20}{'parameters':>11}{'accuracy':>10}   change of the scores under a turn")
changes = {}
for name, model in models.items():
    scores, turned = (model(images[TRAINED:].rot90(k, (1, 2)).flatten(1)) for k in (0, 1))
    accuracy = (scores.argmax(1) == labels[TRAINED:]).float().mean()
    changes[name] = (turned - scores).norm() / scores.norm()
    print(f"{name:20}{sum(p.numel() for p in model.parameters()):11,}{accuracy:10.1%}   {changes[name]:.1e}")
assert changes["p4"] < 1e-2, "training has lost the symmetry"  # a GPU may round a convolution to three digits

# One field of the trained network's second layer: it turns with the image, and moves on by one channel.
figure, axes = plt.subplots(
    4, 5, figsize=(7, 5.8), layout="constrained", subplot_kw={"xticks": [], "yticks": []}
)
inputs = torch.stack([images[-1].rot90(k) for k in range(4)])
features = models["p4"][:4](inputs.flatten(1)).view(4, FIELDS, 4, 8, 8).cpu()
field = features[:, features.sum((0, 2, 3, 4)).argmax()]
for row, image, channels in zip(axes, inputs.cpu(), field, strict=True):
    row[0].imshow(image, cmap="gray_r")
    for ax, channel in zip(row[1:], channels, strict=True):
        ax.imshow(channel, vmin=0, vmax=field.max())
for ax, title in zip(axes[0], ["input", *(f"channel {k}" for k in range(4))], strict=True):
    ax.set_title(title)
for k, ax in enumerate(axes[:, 0]):
    ax.set_ylabel(f"turned by {90 * k}°")
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "equivariant.png", dpi=100)
print(f"saved {args.out / 'equivariant.png'}")
