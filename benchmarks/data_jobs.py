"""Jobs whose graph comes from data, and is built anew on each step."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial import KDTree

import structmat as sm

from .jobs import main, normal, steps


def clouds(device, dtype, toy, count=16, dims=3):
    """The mean of 64 features over each point's 20 nearest, in 16 clouds of 1,024 points in space."""
    count, size, k = (2, 30, 4) if toy else (count, 1024, 20)
    points, x = torch.rand(count, size, dims).to(device), normal(device, dtype, count * size, 64)
    batch = torch.arange(count * size, device=device) // size

    def mean_over(nearest):
        """Each list starts with the point itself, and counts within its cloud."""
        return F.embedding_bag(nearest.flatten(0, 1)[:, 1:] + size * batch[:, None], x)

    def trees():
        workers = torch.get_num_threads()
        lists = [KDTree(cloud).query(cloud, k + 1, workers=workers)[1] for cloud in points.cpu().numpy()]
        return mean_over(torch.from_numpy(np.stack(lists)).to(device))

    def distances():
        exact = points.double()  # in float32 the product's rounding picks some wrong neighbours
        return mean_over(torch.cdist(exact, exact).topk(k + 1, largest=False).indices)

    def ours():
        graph = sm.neighbors(points.flatten(0, 1), k, batch=batch)
        return sm.Operator(graph, x.new_full((graph.n_params,), 1 / k)) @ x

    ways = {"cdist and topk": distances, **({"KDTree": trees} if dims < 10 else {}), "structmat": ours}
    return steps(ways, x, eager=["KDTree"])


def feature_clouds(device, dtype, toy):
    """The same in 8 clouds of 64 dimensions, as in the later layers of a dynamic graph network."""
    return clouds(device, dtype, toy, count=8, dims=64)


def regions(device, dtype, toy):
    """The pixel weights between 1,000 new regions of a 512² image are summed, and applied to 32 features."""
    side, count = (12, 5) if toy else (512, 1000)
    grid, pixels = sm.grid((side, side)), np.indices((side, side)).reshape(2, -1).T
    centres = pixels[torch.randperm(side**2)[:count]]
    image = torch.from_numpy(KDTree(centres).query(pixels)[1]).to(device)
    weights, x = normal(device, dtype, grid.n_params), normal(device, dtype, count, 32)
    ends = grid.endpoints(device)

    def by_hand():
        first, second = (image.index_select(0, end) for end in ends)
        (between,) = torch.where(first != second)
        keys, pair = (first[between] * count + second[between]).unique(return_inverse=True)
        sums = weights.new_zeros(len(keys)).index_add(0, pair, weights.index_select(0, between)).repeat(2)
        pairs = torch.stack([keys // count, keys % count])
        messages = sums[:, None] * x.index_select(0, pairs.flip(0).flatten())
        return torch.zeros_like(x).index_add(0, pairs.flatten(), messages)

    def ours():
        return sm.Operator(grid, weights).coarsen(image.clone(), self_loops=False) @ x  # so nothing is reused

    return steps({"unique and index_add": by_hand, "structmat": ours}, weights, x)


def sampled_rows(device, dtype, toy):
    """16 samples of 256 rows of a graph of 200,000 nodes and 2 million edges, times 64 features. No gradients."""
    n, count = (60, 4) if toy else (200_000, 256)
    graph = sm.graph(torch.randint(n, (2, 10 * n)), n_nodes=n, duplicates="merge")
    W, x = (
        sm.Operator(graph, torch.randn(graph.n_params).to(device, dtype)),
        torch.randn(n, 64).to(device, dtype),
    )
    matrix, features = W.to_scipy(), x.float().cpu().numpy()
    samples = [torch.randperm(n)[:count].numpy() for _ in range(16)]  # more than a pattern keeps
    ways = {
        "SciPy": lambda: [torch.from_numpy(matrix[rows] @ features).to(x) for rows in samples],
        "structmat": lambda: [W.select(rows, None) @ x for rows in samples],
    }
    return {name: lambda f=f: (torch.cat(f()),) for name, f in ways.items()}


JOBS = {"clouds": clouds, "feature-clouds": feature_clouds, "regions": regions, "sampled-rows": sampled_rows}

if __name__ == "__main__":
    main(JOBS, __doc__)
