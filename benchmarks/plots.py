"""The time to lay out, draw and save a graph by class: `python -m benchmarks.plots [--data cora.npz]`."""

import argparse
import io

import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
from scipy.sparse import csr_array

import structmat as sm

from .timing import seconds


def load(path):
    """Cora, or a generated graph of about its size."""
    if path is None:
        return sm.as_operator(nx.planted_partition_graph(7, 387, 0.008, 0.0003, seed=0)), np.arange(
            2709
        ) // 387
    file = np.load(path)
    matrix = csr_array((file["adj_data"], file["adj_indices"], file["adj_indptr"]))
    return sm.as_operator(matrix.maximum(matrix.T)), file["class_names"][file["labels"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="cora.npz of the gnn-benchmark collection")
    W, classes = load(parser.parse_args().data)
    plt.switch_backend("agg")
    print(f"{W.shape[0]:,} nodes, {W.pattern.nnz:,} entries; first calls, saved as PNG")
    plots = {
        "graph": lambda: sm.plot.graph(W, node_color=classes),
        "spy": lambda: sm.plot.spy(W, groups=classes),
    }
    for name, plot in plots.items():
        print(f"{name:6} {seconds(lambda plot=plot: plot().figure.savefig(io.BytesIO())):.2f} s")


if __name__ == "__main__":
    main()
