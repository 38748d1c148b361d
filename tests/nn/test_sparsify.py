"""sparsify and densify never change what a model computes."""

import copy
import pickle
import warnings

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
    masked = model[0]
    close(sm.nn.sparsify(model)(x), masked(x))
    assert model[0].weight.shape == (20,) and model[0].tag == "kept"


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
    assert len(caught) == 1 and caught[0].filename == __file__ and sparse_names(model) == ["plain", "zeroed"]
    for part in (
        "read (has a weight that Zoo reads)",
        "head, a, b (each has a tied weight)",
        "hooked (has hooks)",
        "bounded (is parametrised)",
        "patched, masked (each has its own forward)",
        "helped.inner (has a weight that Helped reads)",
        "looped.stack.0 (has a weight that Looped reads)",
        "attention.out_proj (has a weight that MultiheadAttention reads)",
    ):
        assert part in str(caught[0].message)
    close(model(x), y)
    assert sparse_names(sm.nn.sparsify(Zoo(), include=lambda name, _: name == "plain")) == ["plain"]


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
    with pytest.warns(UserWarning, match="layers.0.self_attn.out_proj, layers.1.self_attn.out_proj"):
        model = sm.nn.sparsify(copy.deepcopy(dense))
    assert sparse_names(model) == [f"layers.{i}.linear{k}" for i in (0, 1) for k in (1, 2)]
    x = torch.randn(3, 5, 8, device=device)
    padding = (torch.arange(5) >= torch.tensor([[5], [2], [3]])).to(device)
    loaded = sm.nn.load(copy.deepcopy(dense), model.state_dict())
    for each in (model, loaded, pickle.loads(pickle.dumps(model))):
        for mask in (None, padding):
            with torch.set_grad_enabled(training):
                close(each(x, src_key_padding_mask=mask), dense(x, src_key_padding_mask=mask))
    assert torch.backends.mha.get_fastpath_enabled()
    assert sm.nn.densify(model).layers[0].activation_relu_or_gelu == block.activation_relu_or_gelu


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
