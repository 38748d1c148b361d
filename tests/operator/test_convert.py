"""`as_operator` and the four exports."""

import dataclasses
import inspect
import traceback

import networkx as nx
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse as sp
import scipy.sparse.linalg
import torch

import structmat as sm
from tests.helpers import PATTERNS, check_step, close, dense, leaf, path, pattern_named

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CS. tensor support is in beta")

LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]


@pytest.mark.parametrize("name", PATTERNS)
def test_every_export_is_the_matrix(name, device):
    pattern = pattern_named(name)
    theta = torch.randn(pattern.n_params, dtype=torch.float64, device=device)
    W, want = sm.Operator(pattern, theta), dense(pattern, theta)
    for layout in LAYOUTS:
        sparse = W.to_sparse(layout)
        assert (sparse.layout, sparse._nnz()) == (layout, pattern.nnz)
        close(sparse.to_dense(), want)
    matrix = W.to_scipy()
    matrix.check_format()
    assert isinstance(matrix, sp.csr_array) and matrix.nnz == pattern.nnz and matrix.has_canonical_format
    close(want, matrix.toarray())
    (u, v), weights = W.to_edge_index()
    assert len(weights) == pattern.nnz
    close(torch.zeros_like(want).index_put((v, u), weights), want)
    if pattern.shape[0] == pattern.shape[1]:
        close(want, nx.to_numpy_array(W.to_networkx()).T)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("batch", [(), (2,), (2, 1, 3)])
def test_to_sparse_is_valid_and_differentiable(layout, batch, device):
    pattern = pattern_named("general")
    theta = leaf(*batch, pattern.n_params, device=device)
    close(sm.Operator(pattern, theta).to_sparse(layout).to_dense(), dense(pattern, theta))

    def theirs(theta):
        matrix = dense(pattern, theta).mT if layout == torch.sparse_csc else dense(pattern, theta)
        return matrix[matrix != 0]

    check_step(lambda theta: sm.Operator(pattern, theta).to_sparse(layout).values().flatten(), theirs, theta)


@pytest.mark.parametrize("use", [torch.Tensor.values, torch.Tensor.to_dense, lambda S: (S @ S).to_dense()])
def test_coo_has_second_derivatives(use):
    def function(theta):
        return use(sm.Operator(path(), theta).to_sparse()) ** 3

    assert torch.autograd.gradcheck(function, leaf(2)) and torch.autograd.gradgradcheck(function, leaf(2))


def test_conversions_work_under_torch_func():
    def total(matrix):
        return sm.as_operator(matrix).to_edge_index()[1].square().sum()

    assert torch.func.grad(total)(torch.tensor([[1.0, 0], [3, 4]])).tolist() == [[2, 0], [6, 8]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_huge_matrix_goes_out_and_back_with_a_sparse_gradient(layout, device):
    n = 10**6
    theta = torch.tensor([2.0, 3.0], device=device, requires_grad=True)
    sparse = sm.Operator(sm.Pattern(n, [n - 1, 0, 5], [0, n - 1, 7], [0, 0, 1]), theta).to_sparse(layout)
    assert torch.autograd.grad(sparse.values().square().sum(), theta, retain_graph=True)[0].tolist() == [8, 6]
    back = sm.as_operator(sparse)
    assert back.theta.tolist() == [2, 3, 2]
    assert torch.autograd.grad(back.theta.square().sum(), theta)[0].tolist() == [8, 6]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", [torch.strided, *LAYOUTS])
def test_tensors_keep_their_dtype_and_device(dtype, layout, device):
    matrix = torch.randn(4, 5, dtype=dtype, device=device).triu()
    W = sm.as_operator(matrix if layout == torch.strided else matrix.to_sparse(layout=layout))
    assert (W.dtype, W.device) == (dtype, device)
    assert torch.equal(W.theta, matrix[matrix != 0])
    for again in LAYOUTS:
        assert torch.equal(sm.as_operator(W.to_sparse(again)).theta, W.theta)
    wide = W.theta.to("cpu", torch.promote_types(dtype, torch.float32))
    back = sm.as_operator(W.to_scipy())
    assert back.dtype == wide.dtype and torch.equal(back.theta, wide)
    assert W.to_edge_index()[1].dtype == dtype


def test_half_precision_terms_are_added_in_single(device):
    pattern = sm.Pattern(1, [0] * 4096, [0] * 4096)
    W = sm.Operator(pattern, torch.ones(4096, dtype=torch.bfloat16, device=device))
    assert W.to_sparse().values().item() == W.to_scipy()[0, 0] == 4096


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_as_operator_is_differentiable(sparse, batch, device):
    mask = torch.rand(*batch, 4, 5, device=device) < 0.2

    def ours(matrix):
        return sm.as_operator((matrix * mask).to_sparse() if sparse else matrix * mask).to_dense()

    check_step(ours, lambda matrix: matrix * mask, leaf(*batch, 4, 5, device=device))


def test_values_are_copied_and_a_trained_source_is_watched():
    array, matrix, trained = np.eye(2), sp.csr_array(np.eye(2)), torch.eye(2, requires_grad=True)
    tensors = [torch.eye(2), torch.eye(2).to_sparse()]
    operators = [sm.as_operator(source) for source in (array, matrix, *tensors)]
    array[:], matrix.data[:], matrix.indices[:] = 5, 5, 0
    tensors[0].mul_(5), tensors[1].values().mul_(5), tensors[1].indices().zero_()
    for W in operators:
        exported = W.to_scipy()
        exported.data[:], exported.indices[:] = 7, 0
        W.to_sparse().indices().zero_(), W.to_edge_index()[0].zero_(), W.to_edge_index()[1].zero_()
        assert W.to_sparse().to_dense().tolist() == [[1, 0], [0, 1]]
        assert W.to_edge_index()[0].tolist() == [[0, 1], [0, 1]]
    W = sm.as_operator(trained)
    trained.detach().mul_(2)
    with pytest.raises(RuntimeError, match="stale"):
        W.to_dense()


def test_stored_zeros_are_entries_and_repeats_add():
    rows, cols, values = [1, 0, 1, 0], [0, 1, 0, 0], [2.0, 0.0, 3.0, 4.0]
    matrix = sp.coo_array((values, (rows, cols)), shape=(2, 3))
    tensor = torch.sparse_coo_tensor([rows, cols], values, (2, 3), check_invariants=True)
    for source in (matrix, matrix.tocsr(), sp.csc_matrix(matrix), tensor, tensor.to_sparse_csr()):
        W = sm.as_operator(source)
        assert W.theta.tolist() == W.to_scipy().data.tolist() == W.to_sparse().values().tolist() == [4, 0, 5]
        assert W.pattern.index_map().tolist() == [[0, 1, -1], [2, -1, -1]]
        assert W.to_networkx().number_of_edges() == 3
    assert sm.as_operator(matrix.toarray()).theta.tolist() == [4, 5]


def test_special_values_survive():
    theta = torch.tensor([-0.0, float("inf"), float("nan")])
    back = sm.as_operator(sm.Operator(sm.triangular(2), theta).to_scipy())
    assert torch.equal(back.theta.view(torch.int32), theta.view(torch.int32))


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        ([[0, 1], [1, 0]], torch.float32),
        ([[0, 1 + 0j], [1, 0]], torch.complex64),
        (torch.tensor([[0, 1], [1, 0]]), torch.float32),
        (torch.tensor([[False, True], [True, False]]).to_sparse(), torch.float32),
        (np.array([[0, 1], [1, 0]], dtype=np.uint8), torch.float64),
        (np.array([[0, 1], [1, 0]], dtype=">f4"), torch.float32),
        (sp.csr_array(np.array([[False, True], [True, False]])), torch.float64),
        (nx.path_graph(2), torch.float64),
    ],
)
def test_default_dtypes(source, dtype):
    W = sm.as_operator(source)
    assert W.dtype == dtype and W.to_dense().tolist() == [[0, 1], [1, 0]]
    assert sm.as_operator(source, dtype=torch.complex128).dtype == torch.complex128
    assert sm.as_operator(W) is W


def test_a_labelled_table_keeps_its_labels():
    class Table(np.ndarray):
        index, columns = ("a",), ("x", "y")

    pattern = sm.as_operator(np.ones((1, 2)).view(Table)).pattern
    assert (pattern.row_labels, pattern.col_labels) == (("a",), ("x", "y"))


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (2, 2)])
def test_empty_matrices(shape):
    for source in (torch.zeros(shape), torch.zeros(shape).to_sparse(), np.zeros(shape), sp.csr_array(shape)):
        W = sm.as_operator(source)
        assert W.shape == W.to_scipy().shape == W.to_sparse().shape == shape
        assert W.to_edge_index()[0].shape == (2, 0) and W.to_networkx().number_of_edges() == 0


def test_an_edge_carries_the_signal_from_source_to_target():
    G = nx.DiGraph()
    G.add_nodes_from(range(3))
    G.add_weighted_edges_from([(2, 0, 5), (0, 1, 7)])
    W = sm.as_operator(G)
    assert W.to_dense().tolist() == [[0, 0, 5], [7, 0, 0], [0, 0, 0]]
    assert W.theta.tolist() == [7, 5]


def test_edge_index_round_trip_keeps_the_order(device):
    edge_index, weights = torch.tensor([[2, 0, 1, 1], [0, 1, 1, 0]], device=device), leaf(3, 4, device=device)
    index, values = sm.Operator(sm.graph(edge_index), weights).to_edge_index()
    assert torch.equal(index, edge_index) and torch.equal(values, weights)
    theta = torch.tensor([2.0, 3.0], device=device, requires_grad=True)
    index, values = sm.Operator(path(), theta).to_edge_index()
    assert (index.tolist(), values.tolist()) == ([[0, 1, 1, 2], [1, 0, 2, 1]], [2, 2, 3, 3])
    assert torch.autograd.grad(values.sum(), theta)[0].tolist() == [2, 2]


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph])
def test_networkx_round_trip(kind):
    G = kind()
    G.add_nodes_from(["z", (1, 2), 7, "alone", "$a$"])
    G.add_weighted_edges_from([(7, "z", 0.1), ("z", 7, 0.1), ("$a$", "$a$", -2.5), ((1, 2), "$a$", 0.0)])
    W = sm.as_operator(G)
    assert W.pattern.row_labels == tuple(G) and W.pattern.n_params == G.number_of_edges()
    close(W.to_dense(), nx.to_numpy_array(G).T)
    back = W.to_networkx()
    assert type(back) is kind and list(back.nodes(data=True)) == list(G.nodes(data=True))
    assert list(back.edges(data=True)) == list(G.edges(data=True))


@pytest.mark.parametrize("kind", [nx.MultiGraph, nx.MultiDiGraph])
def test_parallel_edges_add(kind):
    G = kind([(0, 1, {"weight": 2}), (1, 0, {"weight": 3}), (0, 1, {}), (1, 1, {"weight": 4}), (1, 1, {})])
    W = sm.as_operator(G)
    assert W.theta.tolist() == [weight for *_, weight in G.edges(data="weight", default=1)]
    close(W.to_dense(), nx.to_numpy_array(G).T)


def test_graph_options():
    G = nx.Graph([("a", "b", {"w": 2j, "weight": 9}), ("b", "c", {"w": 3})])
    assert sm.as_operator(G, weight="w").theta.tolist() == [2j, 3]
    assert sm.as_operator(G, weight=None).theta.tolist() == [1, 1]
    W = sm.as_operator(G, weight="w", nodes=["c", "b"], unknown="drop")
    assert W.to_dense().tolist() == [[0, 3], [3, 0]] and W.pattern.row_labels == ("c", "b")


def test_bipartite_round_trip():
    W = sm.as_operator(np.array([[1.0, 0, 2], [0, 3, 0]]))
    G = W.to_networkx()
    assert G["source", 2]["target", 0] == {"weight": 2}
    assert [side for _, side in G.nodes(data="bipartite")] == [0, 0, 0, 1, 1]
    for sources, targets in ((["a", "b", "c"], ["x", "y"]), (["a", "b", "c"], ["c", "a"])):
        G = sm.Operator(W.pattern.with_labels(targets, sources), W.theta).to_networkx()
        assert G.is_directed() and G["c"][targets[0]]["weight"] == 2 and set(G) == {*sources, *targets}
        assert torch.equal(sm.as_operator(G, sources=sources, targets=targets).to_dense(), W.to_dense())


BATCH = sm.Operator(path(), torch.ones(2, 2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (BATCH.to_scipy, ValueError, r"one matrix.*\(2, 2\).*theta\[0\]"),
        (BATCH.to_networkx, ValueError, "one matrix"),
        (lambda: BATCH.to_sparse(torch.sparse_bsr), ValueError, "to_sparse_bsr"),
        (lambda: sm.as_operator("graph.csv"), TypeError, "sm.read"),
        (lambda: sm.as_operator(path()), TypeError, r"sm.Operator\(pattern"),
        (lambda: sm.as_operator([(0, 1, 2.0), (1, 2, 3.0)]), TypeError, "sm.graph"),
        (lambda: sm.as_operator([["a", "b"]]), TypeError, "numbers"),
        (lambda: sm.as_operator(torch.ones(3)), ValueError, r"shape \(3,\)"),
        (lambda: sm.as_operator(torch.ones(2, 2, device="meta")), ValueError, "meta"),
        (lambda: sm.as_operator(torch.ones(2, 2).to_sparse(1)), ValueError, "sparse in every axis"),
        (lambda: sm.as_operator(torch.eye(2), dtype=torch.int64), TypeError, "floating-point"),
        (lambda: sm.as_operator(1j * torch.eye(2), dtype=torch.float32), TypeError, "complex"),
        (lambda: sm.as_operator(torch.eye(2), nodes="ab"), TypeError, "nodes= is for a networkx graph"),
        (lambda: sm.as_operator(nx.Graph([(0, 1, {"weight": "2"})])), TypeError, r"\(0, 1\) has weight='2'"),
        (lambda: sm.as_operator(nx.Graph([(0, 1, {"w": 2})]), weight="W"), ValueError, r"no edge.*\['w'\]"),
        (
            lambda: sm.as_operator(
                torch.sparse_coo_tensor([[0], [2]], [1.0], (2, 2), check_invariants=False)
            ),
            ValueError,
            "out of range",
        ),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_scipy_is_pointed_to_the_conversions_and_may_print_an_operator():
    W, b = sm.Operator(sm.grid(3), torch.ones(2)), np.ones(3)
    for solve in (scipy.sparse.linalg.gmres, scipy.linalg.solve):
        with pytest.raises(TypeError, match="to_scipy.*to_linear_operator"):
            solve(W, b)
    with pytest.raises(ValueError) as caught:
        scipy.sparse.csr_array(W)
    assert "to_scipy" in "".join(traceback.format_exception(caught.value))
    assert repr(W) in str(scipy.optimize.OptimizeResult(operator=W))
    assert "matvec" in dict(inspect.getmembers(W)) and not dataclasses.is_dataclass(W)
