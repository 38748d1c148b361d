"""Graph layers against PyG's own, PyG's inputs, and graphs that stay on their device."""

import importlib

import pytest
import torch
import torch.nn.functional as F
import torch_geometric as pyg

import structmat as sm
from structmat.pattern.terms import Resident
from tests.helpers import check_step, close, leaf

N, HEADS, WIDTH = 30, 2, 8


def by_head(x):
    return x.view(N, HEADS, WIDTH).transpose(0, 1)


def gcn(layer, graph, x, backend):
    W = sm.Operator(graph, x.new_ones(graph.n_params), backend=backend)
    return W.add_diagonal(1.0).normalize("sym") @ layer.lin(x) + layer.bias


def sage(layer, graph, x, backend):
    W = sm.Operator(graph, x.new_ones(graph.n_params), backend=backend)
    return layer.lin_l(W.reduce(x, layer.aggr)) + layer.lin_r(x)


def attend(graph, scores, values, backend):
    A = sm.Operator(graph, scores, backend=backend).normalize("edge_softmax")
    return (A @ values).transpose(0, 1).flatten(1)


def gat(layer, graph, x, backend):
    h, (targets, sources) = by_head(layer.lin(x)), graph.endpoints(x.device)
    scores = (h * layer.att_dst[0, :, None]).sum(-1)[:, targets] + (h * layer.att_src[0, :, None]).sum(-1)[
        :, sources
    ]
    return attend(graph, F.leaky_relu(scores, 0.2), h, backend) + layer.bias


def transformer(layer, graph, x, backend):
    q, k, v = (by_head(f(x)) for f in (layer.lin_query, layer.lin_key, layer.lin_value))
    return attend(graph, graph.dot(q, k, backend=backend) / WIDTH**0.5, v, backend) + layer.lin_skip(x)


LAYERS = {
    "gcn": (lambda: pyg.nn.GCNConv(5, WIDTH), gcn),
    "sage mean": (lambda: pyg.nn.SAGEConv(5, WIDTH), sage),
    "sage max": (lambda: pyg.nn.SAGEConv(5, WIDTH, aggr="max"), sage),
    "gat": (lambda: pyg.nn.GATConv(5, WIDTH, HEADS, add_self_loops=False), gat),
    "transformer": (lambda: pyg.nn.TransformerConv(5, WIDTH, HEADS), transformer),
}


def edges(parallel=False):
    keys = torch.randperm(N * N)[:70]
    index = torch.stack([keys // N, keys % N])
    index = index[:, index[0] != index[1]]
    return torch.cat([index, index[:, :9]], 1) if parallel else index


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, backend, device):
    make, ours = LAYERS[name]
    layer, index = make().to(device, torch.float64), edges("sage" not in name).to(device)
    graph = sm.graph(index, n_nodes=N, duplicates="keep")
    inputs = leaf(N, 5, device=device), *layer.parameters()
    check_step(lambda x, *_: ours(layer, graph, x, backend), lambda x, *_: layer(x, index), *inputs)


@pytest.mark.parametrize("name", ["gcn", "sage mean", "sage max", "transformer"])
def test_a_graph_on_a_device_is_not_copied_to_the_host(name, monkeypatch):
    monkeypatch.setattr(
        importlib.import_module("structmat.builders.graph"), "stays_on_device", lambda _: True
    )
    make, ours = LAYERS[name]
    layer, index, x = make().double(), edges(), 30 * leaf(N, 5)
    with monkeypatch.context() as patch:
        patch.setattr(Resident, "explicit", lambda _: pytest.fail("the terms went to the host"))
        graph = sm.graph(index, n_nodes=N)
        check_step(lambda x: ours(layer, graph, x, "scatter"), lambda x: layer(x, index), x)
    assert isinstance(graph._structure.terms, Resident) and graph == sm.graph(index.numpy(), n_nodes=N)
    close(ours(layer, graph, x, "auto"), layer(x, index))
    with pytest.raises(ValueError, match="repeated"):
        sm.graph(edges(parallel=True))


def test_inputs():
    index = torch.tensor([[0, 2], [1, 0]])
    want = sm.graph(index, n_nodes=5)
    assert sm.graph(pyg.data.Data(x=torch.ones(5, 1), edge_index=index)) == want
    assert sm.graph(pyg.data.Batch.from_data_list([pyg.data.Data(edge_index=index, num_nodes=5)])) == want
    assert (
        sm.graph(pyg.EdgeIndex(index, sparse_size=(5, 5)))
        == sm.graph(pyg.EdgeIndex(index), n_nodes=5)
        == want
    )
    for two_sided in (
        sm.graph(pyg.EdgeIndex(index, sparse_size=(4, 2))),
        sm.graph([(0, 1), (2, 0)], n_nodes=(4, 2)),
    ):
        assert two_sided.index_map().tolist() == [[-1, -1, 1, -1], [0, -1, -1, -1]]
    with pytest.raises(TypeError, match="edge type"):
        sm.graph(pyg.data.HeteroData())
