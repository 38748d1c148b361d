"""torch.compile, torch.export and ONNX."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import structmat as sm
from tests.helpers import LAYOUTS, check_step, close, dense, leaf, path, run_python


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def traced(f, **options):
    return torch.compile(f, fullgraph=True, backend="aot_eager", **options)


def test_inductor_with_new_patterns_and_changing_batches(backend, device):
    layers = [sm.nn.Linear(make(), backend=backend, device=device) for make in LAYOUTS.values()]
    weights = [layer.theta for layer in layers]

    def model(x):
        return sum(layer(x[:, : layer.in_features])[:, :5] for layer in layers)

    def reference(x, *weights):
        parts = zip(layers, weights, strict=True)
        return sum((x[:, : a.in_features] @ dense(a.pattern, w).T + a.bias)[:, :5] for a, w in parts)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for batch in (4, 7, 33):
        check_step(
            lambda x, *_: compiled(x),
            reference,
            leaf(batch, 66, device=device, dtype=torch.float32),
            *weights,
        )
    assert counter.frame_count == 2


class Attention(torch.nn.Module):
    """Computes θ from its input, and makes its operators inside forward."""

    def __init__(self, pattern, backend="auto"):
        super().__init__()
        self.pattern, self.backend = pattern, backend
        self.scale = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        rows, cols = self.pattern.endpoints(x.device)
        theta = (self.scale * x[:, rows] * x[:, cols]).sigmoid()
        W = sm.Operator(self.pattern, theta, backend=self.backend).normalize("row")
        return (W @ W.matvec(x)[..., None])[..., 0]


def test_inductor_with_an_operator_made_in_forward(device):
    model = Attention(sm.grid((3, 4))).to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for batch in (2, 5):
        x = leaf(batch, 12, device=device, dtype=torch.float32)
        check_step(lambda x, _: compiled(x), lambda x, _: model(x), x, model.scale)


USES = {
    "left": lambda W, x: W @ x,
    "right": lambda W, x: x @ W,
    "transpose": lambda W, x: W.T.T.detach().matvec(x) + W.T.matvec(x),
    "laplacian": lambda W, x: W.laplacian("sym").add_diagonal(1.0) @ x,
    "normalize": lambda W, x: W.normalize("softmax") @ (W.normalize("abs") @ (W.normalize("col") @ x)),
    "sums": lambda W, x: (2 * W - W.T / x[0, 0] + W.add_diagonal(x[0])) @ x,
    "tensors": lambda W, x: W.to_dense() @ x + W.degree()[..., None] + W.diagonal()[..., None],
    "fields": lambda W, x: W.pattern.from_fields(W.pattern.to_fields(W.theta)) * W.pattern.unflatten(x).sum(),
}


@pytest.mark.parametrize("use", USES)
def test_whole_graph_with_patterns_derived_while_tracing(use, device):
    pattern = sm.grid((2, 3), symmetric=False, mask=[[1, 1, 1], [1, 1, 0]], self_loops=True)
    theta, x = leaf(5, pattern.n_params, device=device), leaf(5, 5, device=device)

    def f(theta, x):
        return USES[use](sm.Operator(pattern, theta.exp()), x)

    check_step(traced(f), f, theta, x)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_first_compiled_product_in_a_process_keeps_its_side(fullgraph):
    run_python(f"""
        import torch, structmat as sm
        W, x = sm.Operator(sm.triangular(3), torch.rand(6)), torch.rand(3)
        f = lambda x: (W @ x, x @ W, torch.matmul(W, x))
        D = W.to_dense()
        torch.testing.assert_close(torch.compile(f, fullgraph={fullgraph}, backend="eager")(x), (D @ x, x @ D, D @ x))
    """)


def test_one_function_serves_many_patterns(device):
    f = traced(lambda pattern, theta, x: sm.Operator(pattern, theta) @ x)
    for n in range(4, 18):
        p = sm.random(n, fan_in=2, seed=n)
        close(f(p, theta := leaf(2 * n, device=device), x := leaf(n, device=device)), dense(p, theta) @ x)


def test_only_compiled_code_makes_handles():
    W = sm.Operator(sm.graph([(0, 1), (1, 2)]), torch.ones(2)).add_diagonal(1.0).normalize("sym")
    y = W @ torch.ones(3)
    assert not any("handle" in vars(owner._cache) for owner in (W.pattern, W.pattern._structure, W._sources))
    close(torch.compile(lambda x: W @ x, backend="aot_eager", fullgraph=True)(torch.ones(3)), y)


def test_compiled_transform_and_autocast(device):
    theta, x = leaf(2, device=device, dtype=torch.float32), leaf(4, 3, device=device, dtype=torch.float32)
    f = torch.func.vmap(torch.func.grad(lambda t, x: (sm.Operator(path_, t) @ x).square().sum()), (None, 0))
    path_ = path()
    close(traced(f)(theta, x), f(theta, x))
    with torch.autocast(device.type, torch.bfloat16):
        assert traced(sm.nn.Linear(path_, device=device))(x).dtype == torch.bfloat16


def test_stale_operator_raises_in_compiled_code(device):
    theta, x = leaf(2, device=device), leaf(3, device=device)
    V = sm.Operator(path(), theta).add_diagonal(1.0)
    f = traced(lambda x: V @ x)
    close(f(x), V @ x)
    with torch.no_grad():
        theta += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        f(x)


def test_operators_pass_opcheck(device):
    p = LAYOUTS["rows"]()
    theta, x, g = leaf(12, device=device), leaf(7, 2, device=device), leaf(9, 2, device=device)
    call = (p._structure._cache.key, 9, 7, 12, sm.Operator(p, theta).backend, -2, False, True)
    for op, args in [(torch.ops.structmat.product, (theta, x)), (torch.ops.structmat.outer, (g, x, 0))]:
        assert set(torch.library.opcheck(op.default, (*args, *call)).values()) == {"SUCCESS"}


def stack(backend="auto"):
    runs, rows, panels = (sm.nn.Linear(make(), backend=backend) for make in LAYOUTS.values())
    pad = torch.nn.ConstantPad1d((0, 57), 1.0)
    return torch.nn.Sequential(rows, runs, Attention(sm.grid((3, 3)), backend), pad, panels).eval()


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_standard_operators(strict, backend):
    model, x = stack("auto" if backend == "triton" else backend), torch.randn(5, 7)
    program = torch.export.export(model, (x[:3],), dynamic_shapes=[{0: torch.export.Dim("b")}], strict=strict)
    assert "structmat" not in " ".join(
        str(node.target) for node in program.graph.nodes if node.op == "call_function"
    )
    close(program.module()(x), model(x))


def test_exported_program_runs_without_structmat(tmp_path):
    model, x = stack(), torch.randn(5, 7)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "data.pt")
    code = """
        import sys, torch
        x, y = torch.load("data.pt")
        torch.testing.assert_close(torch.export.load("model.pt2").module()(x), y)
        print("structmat" in sys.modules)
    """
    assert run_python(code, cwd=tmp_path).strip() == "False"


def run_onnx(model, example, x):
    import onnxruntime

    program = torch.onnx.export(model, (example,), dynamic_shapes=[{0: "batch"}], verbose=False).model_proto
    assert {node.domain for node in program.graph.node} == {""}
    session = onnxruntime.InferenceSession(program.SerializeToString(), providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


def test_onnx():
    model, x = stack(), torch.randn(5, 7)
    close(run_onnx(model, x[:3], x), model(x))


@pytest.mark.parametrize(
    ("make", "is_dense"),
    [
        (lambda: sm.random((40, 300), density=0.01, seed=0), True),
        (lambda: sm.random((40, 30), density=0.5, seed=0).T, True),
        (lambda: sm.symmetric(9).freeze(torch.arange(45) % 2 == 0, 2.0), True),
        (lambda: copy.deepcopy(sm.Pattern(3, [0, 1, 2], [1, 0, 2], params=[0, 1, 2], n_params=5)), True),
        (lambda: sm.random(600, fan_in=2, seed=0), False),
        (lambda: sm.grid((20, 20)), False),
    ],
)
def test_an_exported_layer_builds_its_matrix_where_that_is_affordable(make, is_dense):
    layer = sm.nn.Linear(make())
    x = torch.randn(5, layer.in_features)
    program = torch.export.export(layer, (x,))
    assert (torch.ops.aten.matmul.default in [node.target for node in program.graph.nodes]) == is_dense
    close(program.module()(x), F.linear(x, layer.operator().to_dense(), layer.bias))


def test_onnxruntime_folds_a_pruned_layer(tmp_path):
    import onnx
    import onnxruntime

    layer, x = sm.nn.Linear(sm.random((300, 400), density=0.1, seed=0)).eval(), torch.randn(2, 400)
    file = torch.onnx.export(layer, (x,), verbose=False).model_proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    close(torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]), layer(x))
    left = {node.op_type for node in onnx.load(tmp_path / "folded.onnx").graph.node}
    assert left <= {"MatMul", "Gemm", "Mul", "Add"} and len(file) < 8 * layer.theta.numel()


def test_onnx_adds_where_entries_meet(monkeypatch):
    monkeypatch.setattr("structmat.kernels.exported.MAX_VALUES", 0)
    layer = sm.nn.Linear(path(), bias=False).eval()
    layer.theta.data = torch.tensor([2.0, 3.0])
    close(run_onnx(layer, torch.ones(2, 3), torch.tensor([[1.0, 10.0, 100.0]])), [[20, 302, 30]])


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_jit_trace_follows_its_input():
    layer, x = sm.nn.Linear(LAYOUTS["rows"]()), torch.randn(5, 7)
    close(torch.jit.trace(layer, torch.ones(2, 7))(x), layer(x))


@pytest.mark.parametrize("use", sorted(USES.keys() - {"fields"}))
def test_one_graph_derives_from_many_patterns(use):
    def f(pattern, theta, x):
        return USES[use](sm.Operator(pattern, theta), x)

    compiled = traced(f)
    for seed in range(10):
        p = sm.random(9, density=0.3 + seed / 50, seed=seed)
        inputs = torch.rand(p.n_params), torch.rand(9, 9)
        close(compiled(p, *inputs), f(p, *inputs))


def test_one_block_serves_many_layers_and_operators():
    block, use = traced(lambda layer, x: layer(x).relu()), traced(lambda holder, x: holder.V @ x)
    for seed in range(12):
        layer, x = sm.nn.Linear(sm.random(8, fan_in=2, seed=seed)), torch.randn(8, 8)
        close(block(layer, x), layer(x).relu())
        layer.V = layer.operator().add_diagonal(1.0)
        close(use(layer, x), layer.V @ x)


def test_a_pair_of_patterns_is_not_taken_for_another():
    f, p = traced(lambda A, B: (A + B).to_dense()), sm.random(5, fan_in=2, seed=0)
    for q in (p.T, p, sm.random(5, fan_in=2, seed=1), sm.random(5, fan_in=2, seed=2), p.T):
        A, B = sm.Operator(p, torch.rand(10)), sm.Operator(q, torch.rand(10))
        close(f(A, B), A.to_dense() + B.to_dense())


def test_products_keep_their_side_under_a_default_device():
    W, x = sm.Operator(sm.triangular(3), torch.rand(6)), torch.rand(3)
    with torch.device("cpu"):
        close(traced(lambda x: (W @ x, x @ W))(x), (W.to_dense() @ x, x @ W.to_dense()))
