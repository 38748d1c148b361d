"""Whole graph networks against PyG's, each as a full training step: forward, loss, backward and Adam."""

import copy
import importlib.util

import torch
import torch.nn.functional as F

import structmat as sm

from .jobs import hubs, main

FEATURES, CLASSES, HEADS = 64, 16, 4


class Network(torch.nn.Module):
    """Two layers. They are PyG's, so that every contender can start from a copy of the same weights."""

    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x, graph, apply):
        return apply(self.second, F.elu(apply(self.first, x, graph)), graph)


def by_pyg(layer, x, graph):
    return layer(x, graph)


def training_step(network, x, labels, graph, apply, compiled=False):
    """Adam's learning rate is 0. It does all its work, and the contenders' weights stay equal for the check."""
    network = copy.deepcopy(network).to(x.device, x.dtype)
    optimiser = torch.optim.Adam(network.parameters(), lr=0, capturable=x.is_cuda)
    network(x, graph, apply)  # what a layer caches is made before it is compiled
    forward = torch.compile(network) if compiled else network

    def step():
        optimiser.zero_grad()
        logits = forward(x, graph, apply)
        F.cross_entropy(logits, labels).backward()
        optimiser.step()
        return logits.detach(), network.first.lin.weight.grad, network.second.lin.weight.grad

    return step


def task(device, dtype, n):
    """Features, labels, and a graph with hubs, 12 edges per node and a loop at each node."""
    edges = hubs(n, 12 * n, device)
    edges = torch.cat([edges[:, edges[0] != edges[1]], torch.arange(n, device=device).expand(2, n)], 1)
    return torch.randn(n, FEATURES).to(device, dtype), torch.randint(CLASSES, (n,)).to(device), edges


def contenders(network, x, labels, edges, graph, apply):
    return {
        "PyG": training_step(network, x, labels, edges, by_pyg),
        "compiled PyG": training_step(network, x, labels, edges, by_pyg, compiled=True),
        "structmat": training_step(network, x, labels, graph, apply),
    }


def gcn(device, dtype, toy, n=50_000):
    """A GCN of 64 features on 50,000 nodes. Everyone normalises the graph once."""
    from torch_geometric.nn import GCNConv

    x, labels, edges = task(device, dtype, 40 if toy else n)
    network = Network(GCNConv(FEATURES, FEATURES, cached=True), GCNConv(FEATURES, CLASSES, cached=True))
    W = sm.Operator(sm.graph(edges, n_nodes=len(x)), x.new_ones(edges.shape[1])).normalize("sym")
    ways = contenders(network, x, labels, edges, W, lambda layer, x, W: W @ layer.lin(x) + layer.bias)
    if dtype.itemsize > 2:  # torch's CSR has no backward pass in half precision
        network.first.normalize = network.second.normalize = False
        ways["PyG on CSR"] = training_step(network, x, labels, W.to_sparse(torch.sparse_csr), by_pyg)
    return {name: ways[name] for name in sorted(ways, key="structmat".__eq__)}


def gat(device, dtype, toy, n=50_000):
    """A GAT with 4 heads of 16 features, on the same graph."""
    from torch_geometric.nn import GATConv

    x, labels, edges = task(device, dtype, 40 if toy else n)
    network = Network(
        GATConv(FEATURES, FEATURES // HEADS, HEADS, add_self_loops=False),
        GATConv(FEATURES, CLASSES, add_self_loops=False),
    )

    def attend(layer, x, graph):
        h, (targets, sources) = layer.lin(x).view(len(x), layer.heads, -1), graph.endpoints(x.device)
        at_target, at_source = ((h * vector).sum(-1).T for vector in (layer.att_dst, layer.att_src))
        scores = F.leaky_relu(at_target.index_select(1, targets) + at_source.index_select(1, sources), 0.2)
        y = sm.Operator(graph, scores).normalize("edge_softmax") @ h.transpose(0, 1)
        return y.transpose(0, 1).flatten(1) + layer.bias

    return contenders(network, x, labels, edges, sm.graph(edges, n_nodes=len(x)), attend)


JOBS = {"gcn": gcn, "gat": gat} if importlib.util.find_spec("torch_geometric") else {}

if __name__ == "__main__":
    main(JOBS, __doc__)
