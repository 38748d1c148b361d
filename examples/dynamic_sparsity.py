"""Learn which connections a sparse network has (RigL) on scikit-learn's digits, beside a fixed random pattern.

Every few steps each layer drops its smallest weights and grows as many new ones, where the gradient is
largest. Only a random sample of the missing entries is scored, so no dense gradient is ever formed.
"""

import argparse
import math
from itertools import pairwise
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
args.out.mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)

data, order = load_digits(), torch.randperm(1797)
images = torch.tensor(data.data / 16, dtype=torch.float32)[order].to(args.device)
labels = torch.tensor(data.target)[order].to(args.device)
TRAIN, SIZES, DENSITIES = 1300, (64, 128, 128, 10), (0.03, 0.015, 0.08)
STEPS, EVERY = (240, 10) if args.quick else (3000, 50)
batches = torch.randint(TRAIN, (STEPS, 128)).to(args.device)


def network(layers):
    first, second, third = layers
    return torch.nn.Sequential(first, torch.nn.ReLU(), second, torch.nn.ReLU(), third).to(args.device)


def random_network():
    torch.manual_seed(0)
    shapes = zip(SIZES[1:], SIZES, DENSITIES, strict=False)
    return network(sm.nn.Linear(sm.random((m, n), density=density, seed=0)) for m, n, density in shapes)


def top(scores, count):
    return torch.zeros_like(scores, dtype=torch.bool).index_fill(0, scores.topk(count).indices, True)


def rewire(model, optimiser, batch, share, seed):
    values = [images[batch]]
    for module in model:
        values.append(module(values[-1]))
    gradients = torch.autograd.grad(F.cross_entropy(values[-1], labels[batch]), values[1::2])
    for layer, x, g in zip(model[::2], values[::2], gradients, strict=True):
        old, count = layer.pattern, int(share * layer.pattern.n_params)
        sample = sm.random(old.shape, density=4 * old.n_params / math.prod(old.shape), seed=seed)
        candidates = sample.prune(sample.transfer(old, torch.ones(old.n_params, dtype=torch.bool)))
        scores = candidates.dot(g.T, x.detach().T).abs()  # the gradient that each would get
        kept = old.prune(top(-layer.theta.detach().abs(), count))
        grown = candidates.prune(~top(scores, count))
        layer.rewire((kept + grown).untie(), optimiser)


def train(name, model, start, stop, dynamic, saved=None):
    optimiser, curve = torch.optim.Adam(model.parameters(), 0.01), []
    if saved is not None:
        optimiser.load_state_dict(saved)
    for step in trange(start, stop, desc=name):
        optimiser.zero_grad()
        F.cross_entropy(model(images[batches[step]]), labels[batches[step]]).backward()
        optimiser.step()
        if (step + 1) % EVERY == 0:
            curve.append((model(images[TRAIN:]).argmax(1) == labels[TRAIN:]).float().mean().item())
            if dynamic and step < 0.75 * STEPS:
                share = 0.15 * (1 + math.cos(math.pi * step / (0.75 * STEPS)))
                rewire(model, optimiser, batches[step], share, seed=step)
    return curve, optimiser


fixed, learned = random_network(), random_network()
curves = {"fixed random pattern": train("fixed", fixed, 0, STEPS, False)[0]}
first_half, optimiser = train("RigL", learned, 0, STEPS // 2, True)
path = args.out / "dynamic_sparsity.pt"
torch.save({"model": learned.state_dict(), "optimiser": optimiser.state_dict()}, path)
curves["RigL"] = first_half + train("RigL", learned, STEPS // 2, STEPS, True, optimiser.state_dict())[0]

# The checkpoint holds the patterns, so a run can go on from a model that knows only the sizes.
saved = torch.load(path, weights_only=True)
resumed = sm.nn.load(network(torch.nn.Linear(n, m) for n, m in pairwise(SIZES)), saved["model"])
train("resumed", resumed, STEPS // 2, STEPS, True, saved["optimiser"])

count = sum(layer.pattern.nnz for layer in learned[::2])
print(f"test accuracy with {count} of {sum(m * n for m, n in pairwise(SIZES)):,} weights")
for name, curve in curves.items():
    print(f"  {name:24}{curve[-1]:6.1%}")
print(f"largest difference of a logit after resuming: {(resumed(images) - learned(images)).abs().max():g}")

figure, axes = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
for name, curve in curves.items():
    axes[0].plot(range(EVERY, STEPS + 1, EVERY), curve, label=name)
axes[0].axvline(STEPS // 2, color="gray", linestyle=":", label="checkpoint")
axes[0].set(xlabel="step", ylabel="test accuracy")
axes[0].legend()
fan_outs = [model[0].pattern.terms.cols.bincount(minlength=64).view(8, 8) for model in (fixed, learned)]
for ax, fan_out, name in zip(axes[1:], fan_outs, curves, strict=True):
    picture = ax.imshow(fan_out, vmin=0, vmax=torch.stack(fan_outs).max().item())
    ax.set(title=name, xticks=[], yticks=[])
figure.colorbar(picture, ax=axes[1:], label="connections from each pixel")
figure.savefig(args.out / "dynamic_sparsity.png", dpi=100)
print(f"saved {args.out / 'dynamic_sparsity.png'}")
