"""Find the stiffest MBB beam that half of the material can make: the standard problem of topology optimisation.

The beam rests on both ends and is loaded in the middle, so one half of it is modelled. A cell's stiffness is the
cube of its smoothed density. Autograd gives the compliance's gradient through the solve and the smoothing.
"""

import argparse
import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import torch
from tqdm import trange

import structmat as sm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--quick", action="store_true", help="a coarse mesh and few iterations")
parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the figure")
args = parser.parse_args()
height, iterations = (10, 15) if args.quick else (40, 120)
width, radius, share, poisson = 3 * height, max(1.5, 0.12 * height), 0.5, 0.3
torch.set_default_device(args.device)

# A unit square in plane stress, by Gauss's rule. Corners are (down, across), and so are the displacements.
corners, local = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), 0
material = np.array([[1, poisson, 0], [poisson, 1, 0], [0, 0, (1 - poisson) / 2]]) / (1 - poisson**2)
for point in itertools.product([0.5 - 12**-0.5, 0.5 + 12**-0.5], repeat=2):
    slopes = (2 * corners - 1) * np.where(corners, point, 1 - np.array(point))[:, ::-1]
    strains = np.stack([slopes * [1, 0], slopes * [0, 1], slopes[:, ::-1]]).reshape(3, 8)
    local = local + strains.T @ material @ strains / 4

nodes = np.arange((height + 1) * (width + 1)).reshape(height + 1, -1)
cells = np.stack([nodes[i : i + height, j : j + width].ravel() for i, j in corners], 1)
mesh = sm.elements(cells, local)

force = torch.zeros(2 * nodes.size, dtype=torch.float64)
force[0] = 1
fixed = torch.zeros(2 * nodes.size, dtype=torch.bool)
fixed[2 * nodes[:, 0] + 1] = fixed[2 * nodes[-1, -1]] = True  # the axis of symmetry, and the support

centres = torch.cartesian_prod(torch.arange(height), torch.arange(width)).double()
near = sm.neighbors(centres, radius=radius, self_loops=True)
smooth = sm.Operator(near, radius - near.squared_distance(centres).sqrt()).normalize("row")


def stiffness(design):
    return 1e-9 + (smooth @ design) ** 3


def compliance(design):
    return force @ sm.linalg.solve(sm.Operator(mesh, stiffness(design)), force, fixed=fixed)


def improved(design, gradient):
    """The optimality criteria's step, with the price of material found by bisection."""
    volumes, low, high = smooth.T @ torch.ones_like(design), 1e-9, 1e9
    while high > 1.0001 * low:
        price = (low * high) ** 0.5
        wanted = design * (-gradient / volumes / price).clamp(min=0).sqrt()
        new = wanted.clamp(design - 0.2, design + 0.2).clamp(0, 1)
        low, high = (price, high) if volumes @ new > share * len(design) else (low, price)
    return new


design = even = torch.full((len(cells),), share, dtype=torch.float64)
for _ in trange(iterations):
    (gradient,) = torch.autograd.grad(compliance(trial := design.clone().requires_grad_()), trial)
    design = improved(design, gradient)

# The same compliance, assembled and solved by SciPy.
unknowns, free = np.stack([2 * cells, 2 * cells + 1], -1).reshape(-1, 8), ~fixed.cpu().numpy()
values, load = np.outer(stiffness(design).cpu().numpy(), local).ravel(), force.cpu().numpy()[free]
matrix = scipy.sparse.csc_array((values, (unknowns.repeat(8), np.tile(unknowns, 8).ravel())))
ours, theirs = float(compliance(design)), load @ scipy.sparse.linalg.spsolve(matrix[free][:, free], load)
print(f"compliance {ours:.4f}, by SciPy {theirs:.4f}; with the material spread evenly {compliance(even):.1f}")
assert abs(ours - theirs) < 1e-7 * theirs

half = (smooth @ design).view(height, width).cpu()
figure, ax = plt.subplots(figsize=(9, 2), layout="constrained")
ax.imshow(torch.cat([half.flip(1), half], 1), cmap="gray_r", vmin=0, vmax=1)
ax.set(title=f"MBB beam, compliance {ours:.1f}", xticks=[], yticks=[])
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "topology.png", dpi=110)
