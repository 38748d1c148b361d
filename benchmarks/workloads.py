"""What is timed: a pattern, the shapes of θ and x, and which axis of x holds the nodes."""

from dataclasses import dataclass

import torch

import structmat as sm


@dataclass
class Workload:
    pattern: sm.Pattern
    x_shape: tuple
    nodes_last: bool = True  # W.matvec(x), or else W @ x
    theta_batch: tuple = ()
    image: tuple | None = None  # set for plain symmetric grids, which can be written as shifted slices

    def ours(self, theta, x):
        W = sm.Operator(self.pattern, theta)
        return W.matvec(x) if self.nodes_last else W @ x

    def tensors(self, device, dtype):
        """θ, x and the gradient of y."""
        rows = self.pattern.shape[0]
        y_shape = (*self.x_shape[:-1], rows) if self.nodes_last else (rows, self.x_shape[1])
        shapes = [(*self.theta_batch, self.pattern.n_params), self.x_shape, y_shape]
        return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def image(shape, batch, theta_batch=(), connectivity=1):
    pattern = sm.grid(shape, connectivity=connectivity)
    return Workload(pattern, (*batch, pattern.shape[1]), theta_batch=theta_batch, image=shape)


def layer(pattern, batch):
    return Workload(pattern, (batch, pattern.shape[1]))


def features(pattern, count):
    return Workload(pattern, (pattern.shape[1], count), nodes_last=False)


def power_law(n, edges, skew=3.0):
    """An undirected graph in which one end of each edge prefers a few hubs. Its edges are sorted."""
    ends = torch.stack(
        [torch.randperm(n)[(n * torch.rand(edges) ** skew).long()], torch.randint(n, (edges,))]
    )
    low, high = ends[:, ends[0] != ends[1]].aminmax(dim=0)
    keys = (low * n + high).unique()
    return sm.graph(torch.stack([keys // n, keys % n]), n_nodes=n, symmetric=True)


def sparse(shape, density):
    return sm.random(shape, density=density, seed=0)


CPU = {
    "grid": lambda: image((512, 512), (16,)),
    "grid-single": lambda: image((1024, 1024), (1,)),
    "grid-per-sample": lambda: image((228, 304), (8, 4), (8, 1), connectivity=2),
    "graph": lambda: features(power_law(100_000, 1_000_000), 64),
    "layer-1": lambda: layer(sparse(4096, 0.01), 256),
    "layer-10": lambda: layer(sparse(2048, 0.1), 256),
    "triangular": lambda: layer(sm.triangular(2048), 256),
    "cora": lambda: features(power_law(2708, 5290, skew=2.0), 16),
}

#: The same kinds at sizes that fill a card. `cora` stays small, and measures the cost of launches.
GPU = {
    "grid": lambda: image((2048, 2048), (32,)),
    "grid-single": lambda: image((6144, 6144), (1,)),
    "grid-per-sample": lambda: image((912, 1216), (16, 4), (16, 1), connectivity=2),
    "graph": lambda: features(power_law(1_000_000, 10_000_000), 128),
    "layer-1": lambda: layer(sparse(16384, 0.01), 2048),
    "layer-10": lambda: layer(sparse(8192, 0.1), 2048),
    "triangular": lambda: layer(sm.triangular(8192), 2048),
    "cora": CPU["cora"],
}

#: The same kinds at sizes that only show that the code runs.
TOY = {
    "grid": lambda: image((12, 20), (3,)),
    "grid-single": lambda: image((12, 20), (1,)),
    "grid-per-sample": lambda: image((6, 20), (2, 4), (2, 1), connectivity=2),
    "graph": lambda: features(power_law(200, 1000), 16),
    "layer-1": lambda: layer(sparse(200, 0.01), 16),
    "layer-10": lambda: layer(sparse(64, 0.1), 16),
    "triangular": lambda: layer(sm.triangular(64), 16),
    "cora": lambda: features(power_law(100, 200, skew=2.0), 16),
}
