"""Classify nodes with a graph convolutional network whose symmetric edge weights are learned.

It runs on Zachary's karate club, or with --data on a citation graph such as Cora, saved as the CSR parts
`adj_*` and `attr_*` with `labels`. The baseline is the same network with every edge weight fixed at 1.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from tqdm import tqdm

import structmat as sm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="an .npz file of a citation graph")
parser.add_argument("--device", default="cpu")
parser.add_argument("--quick", action="store_true")
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()

if args.data:
    with np.load(args.data) as file:
        adjacency, words = (
            scipy.sparse.csr_array(
                tuple(file[f"{name}_{part}"] for part in ("data", "indices", "indptr")), file[f"{name}_shape"]
            )
            for name in ("adj", "attr")
        )
        labels, per_class = torch.tensor(file["labels"]).long(), 20
    links = scipy.sparse.triu(adjacency + adjacency.T, 1)
    graph = sm.from_mask(links + links.T, symmetric=True)
else:
    club = nx.karate_club_graph()
    graph, words = sm.graph(club), scipy.sparse.eye_array(34)
    labels, per_class = torch.tensor([int(side == "Officer") for _, side in club.nodes(data="club")]), 2
# The node features are a sparse matrix too, so they go through the same product.
features = sm.as_operator(words).to(args.device, torch.float32).normalize("row")
labels, n_classes = labels.to(args.device), int(labels.max()) + 1


class Network(torch.nn.Module):
    def __init__(self, learn_edges):
        super().__init__()
        self.first = torch.nn.Parameter(torch.nn.init.xavier_uniform_(torch.empty(features.shape[1], 16)))
        self.second = torch.nn.Linear(16, n_classes)
        self.log_weights = torch.nn.Parameter(torch.zeros(graph.n_params), requires_grad=learn_edges)

    def forward(self):
        A = sm.Operator(graph, self.log_weights.exp()).add_diagonal(1.0).normalize("sym")
        X = sm.Operator(features.pattern, F.dropout(features.theta, 0.5, self.training))
        hidden = (A @ (X @ self.first)).relu()
        return A @ self.second(F.dropout(hidden, 0.5, self.training))


def run(seed, learn_edges):
    """Train on a few labels a class, and return the network and its accuracy on all other nodes."""
    torch.manual_seed(seed)
    order, known = torch.randperm(len(labels), device=args.device), torch.zeros_like(labels, dtype=torch.bool)
    for label in range(n_classes):
        known[order[labels[order] == label][:per_class]] = True
    network = Network(learn_edges).to(args.device)
    groups = [
        {"params": [network.first, *network.second.parameters()]},
        {"params": [network.log_weights], "lr": 0.003},
    ]
    optimiser = torch.optim.Adam(groups, 0.01, weight_decay=5e-4)
    for _ in range(200):
        optimiser.zero_grad()
        F.cross_entropy(network()[known], labels[known]).backward()
        optimiser.step()
    return network, (network.eval()().argmax(1) == labels)[~known].float().mean().item()


accuracy = {False: [], True: []}
for seed in tqdm(range(2 if args.quick else 10), desc="splits"):
    for learn_edges, scores in accuracy.items():
        network, score = run(seed, learn_edges)
        scores.append(100 * score)
print(f"test accuracy with {per_class} labels a class, over {len(accuracy[True])} random splits")
for name, scores in zip(("fixed edge weights", "learned edge weights"), accuracy.values(), strict=True):
    print(f"  {name:24}{np.mean(scores):5.1f}% ± {np.std(scores):.1f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.6), layout="constrained")
W = sm.Operator(graph, network.log_weights.detach().exp())
sm.plot.graph(W, ax=left).set_title("learned edge weights")
rows, cols = graph.endpoints(args.device)
within = labels[rows] == labels[cols]
right.hist(
    [W.theta[within].cpu(), W.theta[~within].cpu()],
    15,
    label=["within a class", "between classes"],
    log=bool(args.data),
)
right.set(xlabel="learned weight", ylabel="edges")
right.legend()
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "graph_network.png", dpi=100)
print(f"saved {args.out / 'graph_network.png'}")
