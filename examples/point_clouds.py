"""Classify point clouds with submanifold convolutions on their voxels.

Every step has new clouds, so it builds a new pattern and passes it to the same layers. The baseline is the same
network with each voxel joined only to itself.
"""

import argparse
import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F

import structmat as sm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--quick", action="store_true", help="a few steps")
parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the figure")
args = parser.parse_args()
n_steps, n_tests = (2, 1) if args.quick else (400, 40)
SIDE, POINTS, BATCH, WIDTH = 16, 1500, 16, 16


def across(points):
    return points[..., :2].norm(dim=-1)


#: Each surface is where its function is 1, which is found along rays from the origin.
SHAPES = {
    "ellipsoid": lambda p: p.norm(dim=-1),
    "box": lambda p: p.abs().amax(-1),
    "octahedron": lambda p: p.abs().sum(-1),
    "cylinder": lambda p: torch.maximum(across(p), p[..., 2].abs()),
    "cone": lambda p: torch.maximum(1.5 * across(p) + 0.7 * p[..., 2], -1.4 * p[..., 2]),
}


def clouds():
    """A batch of stretched and rotated surfaces as a mask of `(cloud, x, y, z)`, and their classes."""
    labels, rays = torch.randint(len(SHAPES), (BATCH,)), torch.randn(BATCH, POINTS, 3)
    levels = torch.stack([shape(rays) for shape in SHAPES.values()])[labels, torch.arange(BATCH)]
    points = rays / levels[..., None] * torch.empty(BATCH, 1, 3).uniform_(0.6, 1)
    points = points @ torch.linalg.qr(torch.randn(BATCH, 3, 3))[0]
    points = points / points.norm(dim=2).amax(1)[:, None, None]
    mask = torch.zeros(BATCH, SIDE, SIDE, SIDE, dtype=torch.bool)
    mask[torch.arange(BATCH)[:, None], *((0.499 * points + 0.5) * SIDE).long().unbind(2)] = True
    return mask, labels


class Classifier(torch.nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.offsets = [(0, *offset) for offset in itertools.product(steps, repeat=3)]  # within one cloud
        pattern = self.pattern(clouds()[0])
        self.first = torch.nn.Linear(4, WIDTH)
        self.convs = torch.nn.ModuleList(sm.nn.Conv(pattern, WIDTH, WIDTH) for _ in range(3))
        self.norms = torch.nn.ModuleList(torch.nn.BatchNorm1d(WIDTH) for _ in range(3))
        self.last = torch.nn.Sequential(torch.nn.BatchNorm1d(WIDTH), torch.nn.Linear(WIDTH, len(SHAPES)))

    def pattern(self, mask):
        return sm.grid(mask.shape, offsets=self.offsets, symmetric=False, mask=mask, share=True)

    def forward(self, mask):
        pattern, voxels = self.pattern(mask), mask.nonzero().to(args.device)  # in the order of the nodes
        places = (voxels[:, 1:] + 0.5) * 2 / SIDE - 1
        h = self.first(torch.cat([places, places.norm(dim=1, keepdim=True)], 1))
        for conv, norm in zip(self.convs, self.norms, strict=True):
            h = h + norm(conv(h, pattern)).relu()
        members = F.one_hot(voxels[:, 0], BATCH).T.to(h.dtype)
        return self.last(members @ h / members.sum(1, keepdim=True))


def trained(steps):
    model = Classifier(steps).to(args.device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, n_steps)
    for _ in range(n_steps):
        mask, labels = clouds()
        optimizer.zero_grad()
        F.cross_entropy(model(mask), labels.to(args.device)).backward()
        optimizer.step()
        schedule.step()
    return model.eval().requires_grad_(False)


torch.manual_seed(0)
tests = [clouds() for _ in range(n_tests)]
for name, steps in (("each voxel alone", [0]), ("3 × 3 × 3 convolutions", [-1, 0, 1])):
    model = trained(steps)
    right = torch.cat([model(mask).argmax(1).cpu() == labels for mask, labels in tests])
    print(f"{name:23} {right.float().mean():.1%} of {len(right)} new clouds")

mask, labels = tests[0]
figure, axes = plt.subplots(1, 6, figsize=(13, 3.2), layout="constrained", subplot_kw={"projection": "3d"})
for ax, voxels, label, guess in zip(axes, mask, labels, model(mask).argmax(1).cpu(), strict=False):
    x, y, z = voxels.nonzero().T
    ax.scatter(x, y, z, c=z, marker="s", s=25)
    ax.set(xlim=(0, SIDE), ylim=(0, SIDE), zlim=(0, SIDE), xticks=[], yticks=[], zticks=[])
    ax.set_title(f"{list(SHAPES)[label]}\npredicted: {list(SHAPES)[guess]}")
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "point_clouds.png", dpi=110)
