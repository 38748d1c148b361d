"""sparsify and densify never change what a model computes."""

import copy
import gc
import pickle
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn import Linear, Module, Sequential
from torch.nn.utils import parametrize, prune

import structmat as sm
from tests.helpers import close

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "error:(sparsify|densify) left")


def sparse_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, sm.nn.Linear)]


@pytest.mark.parametrize("sparsity", [0, 0.33, 0.9, 1])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_sparsify_drops_what_torch_prunes(sparsity, dtype, device):
    model = Sequential(Linear(30, 21), torch.nn.Tanh(), Linear(21, 4, bias=False)).to(device, dtype).eval()
    model[2].requires_grad_(False)
    masked, x = copy.deepcopy(model), torch.randn(5, 30, device=device, dtype=dtype)
    for layer in masked[::2]:
        prune.l1_unstructured(layer, "weight", float(sparsity))
    assert sm.nn.sparsify(model, sparsity) is model and sparse_names(model) == ["0", "2"]
    assert model[0].pattern == sm.from_mask(masked[0].weight_mask) and model[0].store_pattern
    assert [p.requires_grad for p in model.parameters()] == [True, True, False] and not model[0].training
    close(model(x), masked(x), 0.03 if dtype == torch.bfloat16 else None)
    assert sm.nn.densify(model) is model and type(model[0]) is Linear and repr(model) == repr(masked)
    assert torch.equal(model[0].weight, masked[0].weight) and torch.equal(model(x), masked(x))
    assert [p.requires_grad for p in model.parameters()] == [True, True, False] and not model[0].training


def test_sparsify_keeps_the_non_zeros_of_a_pruned_layer():
    model, x = Sequential(Linear(10, 8)), torch.randn(10)
    prune.random_unstructured(model[0], "weight", 0.75)
    prune.random_unstructured(model[0], "bias", 0.5)
    model[0].weight_orig.data *= 2
    model[0].tag = "kept"
    y, alive = model(x), model[0].bias_mask != 0
    close(sm.nn.sparsify(model)(x), y)
    assert model[0].theta.shape == (20,) and model[0].tag == "kept"
    for convert in (
        lambda m: m,
        lambda m: sm.nn.load(Sequential(Linear(10, 8)), m.state_dict()),
        sm.nn.densify,
    ):
        model = convert(model)
        model(x).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        assert torch.equal(model(0 * x) != 0, alive)


def test_a_masked_weight_never_comes_back():
    layer = prune.random_unstructured(Linear(10, 8), "weight", 0.75)
    mask = layer.weight_mask
    assert sm.nn.sparsify(layer, 0.5).pattern == sm.from_mask(mask)


def test_a_sparse_layer_is_pruned_further():
    layer = Linear(10, 8)
    want = prune.l1_unstructured(copy.deepcopy(layer), "weight", 0.8).weight
    for sparsity in (0.3, 0.8, 0.5):
        sm.nn.sparsify(layer, sparsity)
    assert layer.theta.shape == (16,) and torch.equal(layer.weight, want)
    layer.theta.data[:3] = 0
    assert sm.nn.sparsify(layer).theta.shape == (13,)
    with pytest.warns(UserWarning, match="ties or fixes its entries"):
        sm.nn.sparsify(sm.nn.Linear(sm.symmetric(4)), 0.5)


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"momentum": 0.9}), ("Adagrad", {}), ("AdamW", {"fused": True})]
)
def test_an_optimiser_goes_on_through_each_conversion(name, options):
    layer = Linear(9, 6, dtype=torch.float64)
    masked, weight, mask = copy.deepcopy(layer), layer.weight, torch.ones(6, 9)
    ours, theirs = (
        getattr(torch.optim, name)(each.parameters(), 0.05, **options) for each in (layer, masked)
    )
    for convert in (
        lambda m: m,
        lambda m: sm.nn.sparsify(m, 0.4),
        lambda m: sm.nn.sparsify(m, 0.7),
        sm.nn.densify,
    ):
        assert convert(layer) is layer and next(layer.parameters()) is weight
        for value in (masked.weight.data, *theirs.state[masked.weight].values()):
            value.mul_(layer.weight != 0) if value.dim() else None
        mask = layer.weight != 0 if isinstance(layer, sm.nn.Linear) else torch.ones(6, 9)
        for x in torch.randn(2, 5, 9, dtype=torch.float64):
            for optimiser, y in ((ours, layer(x)), (theirs, F.linear(x, masked.weight * mask, masked.bias))):
                optimiser.zero_grad()
                y.square().sum().backward()
                optimiser.step()
        close(layer.weight.clone(), masked.weight * mask)


def test_a_bare_layer_is_converted_in_place():
    layer, x = Linear(6, 4), torch.randn(6)
    y = layer(x)
    assert type(sm.nn.sparsify(layer)) is type(layer) is sm.nn.Linear
    close(layer(x), y)
    assert type(sm.nn.densify(layer)) is type(layer) is Linear and torch.equal(layer(x), y)


def test_a_layer_used_twice_and_a_tied_bias_stay_shared():
    twice, other = Linear(4, 4), Linear(4, 4)
    other.bias = twice.bias
    model = sm.nn.sparsify(Sequential(twice, other, twice), 0.5)
    assert model[0] is model[2] and model[0].bias is model[1].bias and sparse_names(model) == ["0", "1"]
    fresh = Linear(4, 4)
    fresh = sm.nn.load(Sequential(fresh, Linear(4, 4), fresh), model.state_dict())
    assert fresh[0] is fresh[2] and fresh[0].pattern == model[0].pattern


class Masked(Linear):
    def forward(self, x):
        return F.linear(x, self.weight.tril(), self.bias)


class Zeroed(Linear):
    def reset_parameters(self):
        super().reset_parameters()
        self.bias.data.zero_()


def transposed(layer, x):
    return x @ layer.weight


class Helped(Module):
    def __init__(self):
        super().__init__()
        self.inner = Linear(4, 4)

    def forward(self, x):
        return transposed(self.inner, x)


class Looped(Module):
    def __init__(self):
        super().__init__()
        self.stack = torch.nn.ModuleList([Linear(4, 4)])

    def forward(self, x):
        return sum(x @ layer.weight for layer in self.stack)


class Zoo(Module):
    def __init__(self):
        super().__init__()
        for name in ("plain", "read", "head", "a", "b", "hooked", "bounded", "patched"):
            self.add_module(name, Linear(4, 4))
        self.masked, self.zeroed, self.helped, self.looped = Masked(4, 4), Zeroed(4, 4), Helped(), Looped()
        self.attention, self.table = torch.nn.MultiheadAttention(4, 2), torch.nn.Embedding(4, 4)
        self.head.weight = self.table.weight
        self.b.weight = torch.nn.Parameter(self.a.weight.T)
        self.hooked.register_forward_hook(lambda module, inputs, y: 2 * y)
        parametrize.register_parametrization(self.bounded, "weight", torch.nn.Tanh())
        self.patched.forward = torch.sin

    def init_weights(self):
        torch.nn.init.eye_(self.plain.weight)

    def forward(self, x):
        x = x.to(self.plain.weight.dtype) @ self.read.weight
        for module in list(self.children())[:-2]:
            x = x + module(x)
        return self.attention(x, x, x)[0]


def test_sparsify_names_the_layers_that_it_leaves():
    model, x = Zoo(), torch.randn(3, 4)
    y = model(x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sm.nn.sparsify(model)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert sparse_names(model) == [
        "plain",
        "read",
        "zeroed",
        "helped.inner",
        "looped.stack.0",
        "attention.out_proj",
    ]
    for part in (
        "head, a, b (each has a tied weight)",
        "hooked (has hooks)",
        "bounded (is parametrised)",
        "patched, masked (each has its own forward)",
        "attention (is a dense MultiheadAttention)",
        "table (is a dense Embedding)",
    ):
        assert part in str(caught[0].message)
    close(model(x), y)
    assert sparse_names(sm.nn.sparsify(Zoo(), include=lambda name, _: name == "plain")) == ["plain"]
    model = Sequential(torch.nn.Conv1d(2, 2, 3), Linear(4, 4))
    assert sparse_names(sm.nn.sparsify(model, include=lambda _, layer: layer.in_features > 3)) == ["1"]


def test_layers_without_values_are_left():
    with pytest.warns(UserWarning, match="0 .is not initialised.*1 .is on the meta device"):
        model = sm.nn.sparsify(Sequential(torch.nn.LazyLinear(3), Linear(3, 3, device="meta")), 0.5)
    assert sparse_names(model) == []


def test_densify_names_the_layers_that_it_leaves():
    model = Sequential(sm.nn.Linear(sm.symmetric(3), dim=0), sm.nn.Linear(sm.triangular(3, unit=True)))
    y = model(x := torch.randn(3, 3))
    with pytest.warns(UserWarning, match="0 .has dim=0"):
        assert sparse_names(sm.nn.densify(model)) == ["0"]
    close(model(x), y)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("training", [False, True])
def test_transformer_encoder(training, activation, device):
    block = torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0, activation, batch_first=True, device=device)
    dense = torch.nn.TransformerEncoder(block, 2).train(training)
    with pytest.warns(UserWarning, match="layers.0.self_attn, layers.1.self_attn .each is a dense"):
        model = sm.nn.sparsify(copy.deepcopy(dense))
    assert sparse_names(model) == [
        f"layers.{i}.{k}" for i in (0, 1) for k in ("self_attn.out_proj", "linear1", "linear2")
    ]
    x = torch.randn(3, 5, 8, device=device)
    padding = (torch.arange(5) >= torch.tensor([[5], [2], [3]])).to(device)
    loaded = sm.nn.load(copy.deepcopy(dense), model.state_dict())
    for each in (model, loaded, pickle.loads(pickle.dumps(model))):
        for mask in (None, padding):
            with torch.set_grad_enabled(training):
                close(*(m(x, src_key_padding_mask=mask)[~padding] for m in (each, dense)))
    assert torch.backends.mha.get_fastpath_enabled()
    assert sm.nn.densify(model).layers[0].activation_relu_or_gelu == block.activation_relu_or_gelu
    assert model.use_nested_tensor == dense.use_nested_tensor


def tiny(name):
    import transformers

    if name == "gpt2":
        config = transformers.GPT2Config(vocab_size=30, n_positions=8, n_embd=8, n_layer=1, n_head=2)
        return transformers.GPT2LMHeadModel(config).double().eval(), {}
    config = transformers.T5Config(vocab_size=30, d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    return transformers.T5Model(config).double().eval(), {"decoder_input_ids": torch.tensor([[1, 2]])}


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_language_models_make_no_dense_weight(name, monkeypatch):
    (model, inputs), tokens = tiny(name), torch.tensor([[3, 1, 4, 1, 5]])
    masked, fresh = copy.deepcopy(model), copy.deepcopy(model)
    with pytest.warns(UserWarning, match="dense Embedding"):
        names = sparse_names(sm.nn.sparsify(model, 0.6))
    assert len(names) == {"gpt2": 4, "t5": 16}[name]
    for each in names:
        prune.l1_unstructured(masked.get_submodule(each), "weight", 0.6)
    with monkeypatch.context() as patch:
        patch.setattr(sm.Operator, "to_dense", None)
        y, want = (m(tokens, **inputs)[0] for m in (model, masked))
        (y + want).sin().sum().backward()
    close((y, sm.nn.load(fresh, model.state_dict())(tokens, **inputs)[0]), (want, want), 1e-6)
    for each in names:
        close(model.get_submodule(each).weight.clone(), masked.get_submodule(each).weight)
    sm.nn.densify(model)
    for each in names:
        ours, theirs = model.get_submodule(each), masked.get_submodule(each)
        assert type(ours) is type(theirs)
        close(ours.weight.grad, theirs.weight_orig.grad, 1e-6)


def test_a_class_that_is_only_called_conv1d_stays():
    class Conv1D(Module):
        def __init__(self):
            super().__init__()
            self.nf, self.weight, self.bias = (
                3,
                torch.nn.Parameter(torch.randn(3, 3)),
                torch.nn.Parameter(torch.ones(3)),
            )

        def forward(self, x):
            return F.linear(x, self.weight, self.bias)

    with pytest.warns(UserWarning, match="has its own forward"):
        assert sparse_names(sm.nn.sparsify(Conv1D(), 0.5)) == []


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_inputs(layout):
    dense = Linear(4, 4)
    x = torch.nested.nested_tensor([torch.randn(n, 2, 4) for n in (3, 1)], layout=layout)
    close((x + sm.nn.sparsify(copy.deepcopy(dense))(x)).unbind(), tuple(p + dense(p) for p in x.unbind()))


def test_a_sparsified_model_exports():
    model, x = sm.nn.sparsify(Sequential(Linear(6, 4)), 0.5), torch.randn(2, 6)
    close(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"sparsity": 90}, ValueError, "from 0 to 1"),
        ({"sparsity": float("nan")}, ValueError, "from 0 to 1"),
        ({"sparsity": True}, ValueError, "from 0 to 1"),
        ({"include": ["0"]}, TypeError, "must be a function"),
        ({"include": lambda name, _: 1 / (name == "0")}, ZeroDivisionError, "zero"),
    ],
)
def test_an_error_changes_nothing(arguments, error, message):
    model = Sequential(Linear(2, 2), Linear(2, 2))
    with pytest.raises(error, match=message):
        sm.nn.sparsify(model, **arguments)
    assert sparse_names(model) == []


def test_a_weight_that_is_tied_to_a_module_outside_is_left():
    embedding, head = torch.nn.Embedding(6, 4), Linear(4, 6)
    head.weight, want = embedding.weight, embedding.weight.detach().clone()
    with pytest.warns(UserWarning, match="tied weight"):
        sm.nn.sparsify(head, 0.5)
    with pytest.raises(ValueError, match="tied weight"):
        sm.nn.load(head, sm.nn.sparsify(Linear(4, 6), 0.5).state_dict())
    close(embedding.weight, want)
    embedding.cycle = [embedding]  # so that only the collector frees it
    del embedding
    assert sm.nn.sparsify(head, 0.5).theta.shape == (12,)


def test_a_theta_that_is_shared_with_a_layer_outside_is_left():
    layer, other = sm.nn.Linear(sm.triangular(3)), sm.nn.Linear(sm.triangular(3).T)
    other.theta, want = layer.theta, layer.weight.T.clone()
    with pytest.warns(UserWarning, match="tied weight"):
        sm.nn.densify(layer)
    with pytest.raises(ValueError, match="outside the model"):
        sm.nn.load(layer, sm.nn.Linear(other.pattern, store_pattern=True).state_dict())
    close(other.weight.clone(), want)


def test_a_hook_on_the_weight_s_gradient_leaves_the_layer_dense():
    layer, mask = Linear(4, 4), torch.ones(4, 4).tril()
    layer.weight.register_hook(lambda g: g * mask)
    with pytest.warns(UserWarning, match="has hooks"):
        sm.nn.sparsify(layer, 0.5)
    layer(torch.ones(4)).sum().backward()
    close(layer.weight.grad, mask)


def test_from_dense_takes_a_layer_under_weight_norm():
    layer, x = torch.nn.utils.parametrizations.weight_norm(Linear(4, 3)), torch.randn(2, 4)
    close(sm.nn.Linear.from_dense(layer)(x), layer(x))


@pytest.mark.parametrize("part", ["layers.1", "layers.1.self_attn", "layers.1.linear1"])
@torch.no_grad()
def test_a_part_of_an_encoder_in_evaluation_with_padding(part):
    encoder = torch.nn.TransformerEncoder(
        torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
    ).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    want = encoder(x, src_key_padding_mask=padding)
    sm.nn.sparsify(encoder.get_submodule(part), include=lambda _, module: isinstance(module, Linear))
    close(encoder(x, src_key_padding_mask=padding)[~padding], want[~padding])
    sm.nn.densify(encoder.get_submodule(part))
    close(encoder(x, src_key_padding_mask=padding), want)


def test_adafactor_goes_on_in_both_directions():
    layer = Linear(4, 4)
    optimizer = torch.optim.Adafactor(layer.parameters())
    for convert in (lambda m: m, lambda m: sm.nn.sparsify(m, 0.5), sm.nn.densify):
        before = convert(layer).weight.detach().clone()
        layer(torch.ones(4)).sum().backward()
        optimizer.step()
        assert (layer.weight <= before).all() and (layer.weight < before).any()


def kept_bytes(model):
    """What NumPy holds for the model's patterns and plans."""
    seen, arrays, waiting = set(), {}, [layer.pattern for layer in model]
    while waiting:
        item = waiting.pop()
        if id(item) not in seen and not isinstance(item, type | types.ModuleType | types.FunctionType):
            seen.add(id(item))
            waiting += gc.get_referents(item)
            if isinstance(item, np.ndarray | bytes):
                whole = getattr(item, "base", None)
                whole = item if whole is None else whole
                arrays[id(whole)] = memoryview(whole).nbytes
    return sum(arrays.values())


@pytest.mark.parametrize(("sparsity", "blocks"), [(0.5, 1), (0.75, 32), (0.9, 1), (0.99, 1)])
def test_serving_takes_at_most_four_bytes_beside_each_weight(sparsity, blocks):
    model = torch.nn.Sequential(torch.nn.Linear(768, 384, bias=False))
    sizes = torch.rand(384 // blocks, 768 // blocks).kron(torch.ones(blocks, blocks))
    model[0].weight.data = sizes * (sizes > sizes.quantile(sparsity))
    dense, state = copy.deepcopy(model), sm.nn.sparsify(copy.deepcopy(model)).state_dict()
    for served in (sm.nn.sparsify(model), sm.nn.load(copy.deepcopy(dense), state)):
        with torch.no_grad():
            for x in (torch.randn(128, 768), torch.randn(1, 768)):
                close(served(x), dense(x))
        assert served[0].weight.shape == (384, 768) and not served[0].packed_pattern.any()
        assert kept_bytes(served) <= 3.3 * served[0].theta.numel()


def test_the_blank_buffer_has_the_shape_that_loaders_expect():
    model = sm.nn.sparsify(torch.nn.Sequential(torch.nn.Linear(200, 100)), 0.5)
    state = model.state_dict()
    with pytest.raises(ValueError, match="blank"):
        sm.nn.load(torch.nn.Sequential(torch.nn.Linear(200, 100)), state | dict(model.named_buffers()))
    for copied in (copy.deepcopy(model), model):
        for name, buffer in copied.named_buffers():
            buffer.copy_(state[name])
        torch.testing.assert_close(copied.state_dict(), state, rtol=0, atol=0)


def test_layers_in_one_flat_buffer_are_tied_only_where_they_overlap():
    flat, model = torch.randn(70), torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(5))
    for layer, start in zip(model, (54, 0, 16, 30, 38), strict=True):
        layer.weight = torch.nn.Parameter(flat[start : start + 16].view(4, 4))
    with pytest.warns(UserWarning, match="2, 3, 4 .each has a tied weight"):
        sm.nn.sparsify(model, 0.5)
    assert [isinstance(layer, sm.nn.Linear) for layer in model] == [True, True, False, False, False]


def test_many_experts_load_without_a_search_for_each():
    def build():
        experts = torch.nn.ModuleList(torch.nn.Linear(3, 2) for _ in range(40))
        experts[7] = torch.nn.Sequential(experts[9])
        experts.append(experts[3]).register_buffer("counts", torch.rand(41))
        return torch.nn.ModuleDict({"a": experts, "again": experts, "b": torch.nn.Linear(2, 2)})

    state, model, shown = sm.nn.sparsify(build(), 0.5).state_dict(), build(), []
    model.a.register_load_state_dict_pre_hook(lambda _, keys, *rest: shown.append(keys))
    model.a[7].register_load_state_dict_pre_hook(lambda *_: shown.append(len(shown[-1])))
    with pytest.raises(RuntimeError, match=r'Unexpected.*"a.41.bias", "a.5.other"'):
        sm.nn.load(model, state | {"a.5.other": torch.ones(1), "a.41.bias": torch.ones(1)})
    torch.testing.assert_close(sm.nn.load(model, state).state_dict(), state, rtol=0, atol=0)
    assert shown[1::2] == [4] * 4 and not model.a[0]._load_state_dict_post_hooks
