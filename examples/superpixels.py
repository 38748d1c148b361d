"""Segment a photograph by a normalised cut on the graph of its superpixels.

`coarsen` sums the affinities of neighbouring pixels into those of regions, so the eigenproblem has some hundreds of
nodes in place of 240,000. A cut of that graph has exactly the cost that it has on the pixels.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from matplotlib.collections import LineCollection
from skimage import color, data, filters, segmentation
from sklearn.cluster import KMeans

import structmat as sm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--segments", type=int, default=5)
parser.add_argument("--quick", action="store_true", help="a small image")
parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the figure")
args = parser.parse_args()
shrink, n_regions = (8, 40) if args.quick else (1, 500)

photo = data.coffee()[::shrink, ::shrink]
superpixels = segmentation.slic(photo, n_regions, compactness=12, sigma=1, start_label=0)
grid, labels = sm.grid(superpixels.shape), superpixels.ravel()
lab = filters.gaussian(color.rgb2lab(photo), 1.5, channel_axis=-1)
colours = torch.tensor(lab, device=args.device).flatten(0, 1)

pixels = sm.Operator(grid, (-grid.squared_distance(colours) / 4).exp() + 1e-5)
regions = pixels.coarsen(labels)
vectors = sm.linalg.eigsh(regions.laplacian(), args.segments, mass=regions.degree())[1]

# Each region's mean colour and position, for the baseline and the picture.
places = torch.cartesian_prod(*map(torch.arange, superpixels.shape)).to(colours)
members = sm.Pattern((regions.shape[0], len(labels)), labels, range(len(labels)))
means = (
    sm.Operator(members, colours.new_ones(len(labels))).reduce(torch.cat([colours, places], 1), "mean").cpu()
)


def clusters(features):
    return KMeans(args.segments, n_init=10, random_state=0).fit_predict(features.cpu())


def cut_cost(segments):
    """The sum, over the segments, of the share of their affinity that goes to other segments."""
    between = regions.coarsen(segments)
    return float((1 - between.diagonal() / between.degree()).sum())


by_cut = clusters(torch.nn.functional.normalize(vectors, dim=1))
by_colour = clusters(means * torch.tensor([1, 1, 1, 0.2 * shrink, 0.2 * shrink]))
print(f"{len(labels):,} pixels, {regions.shape[0]} superpixels, {args.segments} segments")
print(f"normalised cut on the graph:    cost {cut_cost(by_cut):.4f}")
print(f"k-means on colour and position: cost {cut_cost(by_colour):.4f}")

figure, axes = plt.subplots(
    1, 3, figsize=(13, 3.3), layout="constrained", subplot_kw={"xticks": [], "yticks": []}
)
ends, weights = (t.cpu() for t in pixels.coarsen(labels, self_loops=False).to_edge_index())
axes[0].imshow(photo, alpha=0.6)
lines = LineCollection(means[:, [4, 3]][ends.T], colors="black", linewidths=1.2 * weights / weights.max())
axes[0].add_collection(lines)
axes[0].set_title("superpixels, joined by their summed affinities")
for ax, title, segments in zip(axes[1:], ("normalised cut", "k-means"), (by_cut, by_colour), strict=True):
    ax.imshow(segmentation.mark_boundaries(photo, segments[superpixels], (0, 1, 1), mode="thick"))
    ax.set_title(title)
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "superpixels.png", dpi=110)
