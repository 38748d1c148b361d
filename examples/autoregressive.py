"""Model scikit-learn's digits pixel by pixel, with triangular layers in place of masked ones.

The first layer is strictly lower triangular and the second lower triangular, so pixel i's prediction
depends only on the pixels before it. The baseline treats the pixels as independent.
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
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()
torch.manual_seed(0)

digits = torch.tensor(load_digits().data > 7, dtype=torch.float32)[torch.randperm(1797)].to(args.device)
train, test = digits[:1500], digits[1500:]

CHANNELS = 8  # hidden units a pixel
model = torch.nn.Sequential(
    sm.nn.Linear(sm.block([[sm.triangular(64, diagonal=-1)]] * CHANNELS)),
    torch.nn.ReLU(),
    torch.nn.Dropout(0.3),
    sm.nn.Linear(sm.block([[sm.triangular(64)] * CHANNELS])),
).to(args.device)


def nats(logits, images):
    return F.binary_cross_entropy_with_logits(logits.expand_as(images), images, reduction="sum") / len(images)


steps = 200 if args.quick else 2000
optimiser = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
for _ in trange(steps, desc="training"):
    batch = train[torch.randint(len(train), (128,))]
    optimiser.zero_grad()
    nats(model(batch), batch).backward()
    optimiser.step()
    schedule.step()

model.eval().requires_grad_(False)
print("negative log-likelihood of a test digit")
print(f"  {'independent pixels':24}{nats(train.mean(0).logit(1e-3), test):6.2f} nats")
print(f"  {'triangular layers':24}{nats(model(test), test):6.2f} nats")
influence = torch.func.vmap(torch.func.jacrev(model))(test[:32]).abs().mean(0)
print(f"largest influence of a pixel on itself or an earlier one: {influence.triu().max():g}")

samples = torch.zeros(36, 64, device=args.device)
for pixel in range(64):
    samples[:, pixel] = model(samples)[:, pixel].sigmoid().bernoulli()

figure, axes = plt.subplots(1, 3, figsize=(12, 4.7), layout="constrained")
figure.colorbar(axes[0].imshow(influence.where(influence > 0, torch.nan).cpu()), shrink=0.8)
axes[0].set(title="mean |Jacobian|; blank is exactly 0", xlabel="input pixel", ylabel="output pixel")
for ax, images, title in zip(axes[1:], (test[:36], samples), ("test digits", "samples"), strict=True):
    ax.imshow(
        F.pad(images.view(6, 6, 8, 8), (1, 1, 1, 1)).transpose(1, 2).reshape(60, 60).cpu(), cmap="gray_r"
    )
    ax.set(title=title, xticks=[], yticks=[])
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "autoregressive.png", dpi=100)
print(f"saved {args.out / 'autoregressive.png'}")
