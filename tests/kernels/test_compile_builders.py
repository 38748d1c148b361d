"""Patterns that are built inside a compiled or traced function."""

import gc
import pickle
import weakref

import pytest
import torch
from torch._dynamo.variables import BuiltinVariable
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import structmat as sm
from tests.helpers import check_step, close, dense, leaf, run_python

RING, JUMPS = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 0]]), torch.tensor([[1, 0, 2, 3], [3, 2, 0, 2]])
BASE = sm.circulant(4)


def mask_of(edges):
    return torch.zeros(4, 4).index_put((edges[1], edges[0]), torch.ones(4))


#: Each makes a 4 × 4 pattern that depends on the edges.
FROM_TENSORS = {
    "Pattern": lambda e: sm.Pattern(4, e[1], e[0]),
    "graph": lambda e: sm.graph(e, n_nodes=4),
    "symmetric graph": lambda e: sm.graph(e, symmetric=True),
    "neighbors": lambda e: sm.neighbors(e.T.float(), 2),
    "coarsen": lambda e: sm.Operator(BASE, torch.ones(4)).coarsen(e[1]).pattern,
    "from_mask": lambda e: sm.from_mask(mask_of(e)),
    "from_index_map": lambda e: sm.from_index_map(mask_of(e).long() - 1),
    "as_operator": lambda e: sm.as_operator(mask_of(e)).pattern,
    "kron": lambda e: sm.kron(e[:, :2], sm.triangular(2)),
    "grid": lambda e: sm.grid(4, offsets=e[1, :1]),
    "diagonals": lambda e: sm.diagonals(4, e[1, :2]),
    "toeplitz": lambda e: sm.toeplitz(4, e[1, :2]),
    "circulant": lambda e: sm.circulant(4, e[1, :2]),
    "scale": lambda e: BASE.scale(e[1]),
    "tie": lambda e: BASE.tie(e[1]),
    "tie_orbits": lambda e: sm.from_mask([[1] * 4] * 4).tie_orbits([e[0]]),
    "freeze": lambda e: BASE.freeze(e[1] == 2, 0.5),
    "prune": lambda e: BASE.prune(e[1] == 2),
    "select": lambda e: BASE.select(e[1], e[0]),
}
BUILDERS = FROM_TENSORS | {
    "banded": lambda e: sm.banded(4, 1, 0),
    "triangular": lambda e: sm.triangular(4),
    "symmetric": lambda e: sm.symmetric(4),
    "convolution": lambda e: sm.convolution(4, 1, 1, 3, padding=1),
    "random": lambda e: sm.random(4, fan_in=2, seed=0),
    "block": lambda e: sm.block([[BASE]]),
    "block_diag": lambda e: sm.block_diag(BASE),
    "untie": lambda e: BASE.untie(),
    "with_labels": lambda e: BASE.with_labels(list("abcd")),
    "symmetries": lambda e: BASE.tie_orbits(sm.grid(4).symmetries()),
    "index_map": lambda e: sm.from_index_map(BASE.index_map()),
    "terms": lambda e: sm.Pattern(4, *sm.graph(e).terms),
    "edge_params": lambda e: BASE.tie(sm.graph(e).edge_params),
    "derived": lambda e: (sm.graph(e).T + BASE).laplacian(),
}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def layer_on(build):
    def layer(theta, x, edges):
        pattern = build(edges)
        return (sm.Operator(pattern, theta[: pattern.n_params].exp()) @ x).sin()

    return layer


@pytest.mark.parametrize("name", BUILDERS)
def test_a_compiled_function_builds_its_pattern_and_trains(name):
    compiled = torch.compile(layer_on(BUILDERS[name]), backend="aot_eager" if name == "graph" else "eager")
    for edges in (RING, JUMPS):
        p = BUILDERS[name](edges)
        check_step(
            lambda theta, x, edges=edges: compiled(theta, x, edges),
            lambda theta, x, p=p: (dense(p, theta[: p.n_params].exp()) @ x).sin(),
            leaf(16),
            leaf(4, 2),
        )


@pytest.mark.parametrize("name", BUILDERS)
def test_a_whole_graph_refuses_to_build_a_pattern(name):
    with pytest.raises(torch._dynamo.exc.Unsupported, match="structmat's .* builds a pattern.*outside"):
        torch.compile(layer_on(BUILDERS[name]), backend="eager", fullgraph=True)(leaf(16), leaf(4, 2), RING)


USES = {
    "product": lambda W, x: W @ x,
    "normalised": lambda W, x: W.add_diagonal(1.0).normalize("sym") @ x,
    "tied": lambda W, x: sm.Operator(W.pattern.tie([0, 1, 1, 0]), W.theta[:2]) @ x,
    "dot": lambda W, x: W.pattern.dot(x, x.cos()),
    "max": lambda W, x: W.reduce(x, "max"),
    "vmap": lambda W, x: torch.func.vmap(W.matvec)(x.T),
    "checkpoint": lambda W, x: checkpoint(lambda x: (W @ (W @ x).sin()).sin(), x, use_reentrant=False),
}


@pytest.mark.parametrize(
    ("use", "compiler"), [*((use, "aot_eager") for use in USES), ("product", "inductor")]
)
def test_compiled_code_keeps_its_pattern_until_backward(use, compiler, device):
    made = []

    @torch.compiler.disable
    def build(edges):
        made.append(weakref.ref((pattern := sm.graph(edges))._structure))
        return pattern

    def f(theta, x, edges):
        return USES[use](sm.Operator(build(edges), theta.exp()), x)

    compiled, inputs = torch.compile(f, backend=compiler), (leaf(4, device=device), leaf(4, 2, device=device))
    graphs = [RING, JUMPS, RING.flip(0), JUMPS.flip(0)]
    total = sum(compiled(*inputs, edges).sum() for edges in graphs)
    gc.collect()
    grads = torch.autograd.grad(total, inputs, materialize_grads=True)
    assert made[-1]() is None
    want = sum(f(*inputs, edges).sum() for edges in graphs)
    close(grads, torch.autograd.grad(want, inputs, materialize_grads=True))


class Layer(torch.nn.Module):
    def __init__(self, build):
        super().__init__()
        self.build = build
        self.register_buffer("edges", RING.clone())

    def forward(self, x, edges=None):
        pattern = self.build(self.edges if edges is None else edges)
        return sm.Operator(pattern, torch.arange(1.0, pattern.n_params + 1)) @ x


RECORDERS = {
    "jit.trace": torch.jit.trace,
    "make_fx": lambda layer, inputs: make_fx(lambda *args: layer(*args))(*inputs),
    "export": lambda layer, inputs: torch.export.export(layer, inputs).module(),
}


def filled_through_a_view(edges):
    mask = torch.zeros(4, 4)
    mask[0].index_fill_(0, edges[1, :1], 1)
    return sm.from_mask(mask)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_recorded_program_refuses_a_pattern_made_from_its_input(recorder):
    for build in (*FROM_TENSORS.values(), filled_through_a_view):
        with pytest.raises(ValueError, match="one fixed pattern.*beforehand"):
            RECORDERS[recorder](Layer(build), (torch.ones(4), RING))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["Pattern", "graph", "from_mask"])
def test_a_traced_program_may_build_a_pattern_from_a_buffer(name):
    layer, x = Layer(BUILDERS[name]), torch.randn(4)
    close(torch.jit.trace(layer, torch.ones(4))(x), layer(x))


def test_dynamo_is_patched_only_for_an_operator_that_it_meets():
    run_python("""
        import torch, structmat as sm
        A, B = sm.Operator(sm.triangular(3), torch.rand(6)), sm.Operator(sm.grid(3), torch.rand(2))
        from torch._dynamo.variables import BuiltinVariable, builtin
        own_rule = getattr(BuiltinVariable, "call_matmul", None)  # torch 2.14 has one
        C, x = A @ B, torch.rand(3)
        torch.compile(lambda x: x @ x, backend="eager")(x)
        import operator
        assert getattr(BuiltinVariable, "call_matmul", None) is own_rule
        assert operator.matmul not in builtin.BUILTIN_TO_TENSOR_RFN_MAP
        got = torch.compile(lambda x: (A @ B) @ x, backend="eager", fullgraph=True)(x)
        torch.testing.assert_close(got, A.to_dense() @ B.to_dense() @ x)
    """)


def test_the_first_traced_product_of_operators_made_inside(monkeypatch):
    monkeypatch.delattr(BuiltinVariable, "call_matmul", raising=False)
    BuiltinVariable.call_function_handler_cache.clear()

    def square(theta):
        return (sm.Operator(BASE, theta) @ sm.Operator(BASE, theta)).to_dense()

    theta = leaf(4)
    close(
        torch.compile(square, backend="eager", fullgraph=True)(theta), dense(BASE, theta) @ dense(BASE, theta)
    )


READERS = {
    "sizes": lambda W: (W.pattern.nnz, repr(W), str(W.pattern), W.pattern.fingerprint, W.pattern == BASE),
    "params_from": lambda W: W.pattern.params_from(W.to_dense().detach()).tolist(),
    "transfer": lambda W: sm.from_mask([[1] * 4] * 4).transfer(W.pattern, W.theta).tolist(),
    "to_scipy": lambda W: W.to_scipy().toarray().tolist(),
    "to_networkx": lambda W: sorted(W.to_networkx().edges(data="weight")),
    "to_edge_index": lambda W: [part.tolist() for part in W.to_edge_index()],
    "to_linear_operator": lambda W: W.to_linear_operator().shape,
    "pickle": lambda W: pickle.loads(pickle.dumps(W.pattern)) == W.pattern,
    "layer": lambda W: sm.nn.Linear.from_operator(W)(torch.ones(4)).tolist(),
    "new layer": lambda W: sm.nn.Linear(W.pattern)(torch.ones(4)).shape,
}


@pytest.mark.parametrize("name", READERS)
def test_a_compiled_function_reads_its_new_pattern(name):
    def f(theta, edges):
        return READERS[name](sm.Operator(sm.graph(edges), theta + 1))

    compiled, theta = torch.compile(f, backend="eager"), torch.rand(4)
    for edges in (RING, RING.flip(0)):
        assert compiled(theta, edges) == f(theta, edges)


EAGER_FORWARDS = {
    "product": lambda W, x: W @ x,
    "prepared": lambda W, x: W.prepared() @ x,
    "max": lambda W, x: W.reduce(x, "max"),
    "laplacian": lambda W, x: W.laplacian() @ x,
    "dot": lambda W, x: W.pattern.dot(x, x) * W.theta,
    "mapped": lambda W, x: torch.vmap(W.matvec)(x.T),
}


@pytest.mark.parametrize("name", EAGER_FORWARDS)
def test_a_compiled_function_runs_the_backward_pass_of_eager_code(name):
    def gradients(y, leaves):
        return torch.autograd.grad(y.square().sum(), leaves)

    torch.compiler.reset()
    compiled = torch.compile(gradients, backend="eager")
    for n in (5, 7, 9):
        leaves = theta, x = leaf(n - 1), leaf(n, 3)
        got, want = (
            way(EAGER_FORWARDS[name](sm.Operator(sm.grid(n), theta), x), leaves)
            for way in (compiled, gradients)
        )
        close(got, want)
