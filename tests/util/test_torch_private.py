"""Each private torch name still does what we need, and all lie in one file."""

import re

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

from structmat._util import torch_private as private
from tests.helpers import ROOT, run_python


def seen_inside(transform, probe):
    seen = []
    transform(lambda t: seen.append(probe(t)) or t.sum())(torch.ones(2))
    return seen[0]


def test_no_other_file_has_any():
    pattern = r"\b(torch|forward_ad|dist)(\.\w+)*\._[a-zA-Z]|\._(version|base|cdata|indices|is_zerotensor|dynamo_\w+)\b"
    for path in (ROOT / "structmat").rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        assert path.name == "torch_private.py" or not re.search(pattern, text), path


def test_import_survives_a_rename():
    run_python("""
        import torch
        del torch._C._are_functorch_transforms_active, torch._C._functorch.is_legacy_batchedtensor
        del torch.utils._python_dispatch._disable_current_modes, torch._disable_dynamo
        import structmat
    """)


def test_modes():
    assert private.only_reverse_mode() and not private.under_dispatch_mode()
    assert not seen_inside(torch.func.grad, lambda _: private.only_reverse_mode())
    with forward_ad.dual_level():
        assert not private.only_reverse_mode()
    with FakeTensorMode():
        assert private.under_dispatch_mode()


def test_kinds_of_tensor():
    x, seen = torch.ones(2, requires_grad=True), []
    assert private.has_storage(x) and not seen_inside(torch.func.vmap, private.has_storage)
    assert seen_inside(torch.func.vmap, private.is_mapped) and not private.is_mapped(x)
    assert private.is_lazy_zero(torch._efficientzerotensor(2)) and not private.is_lazy_zero(x)
    y = 2 * x
    y.register_hook(lambda g: seen.append(private.is_grads_batched(g)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [True] and not private.is_grads_batched(x)


def test_forward_mode_can_be_turned_on():
    with forward_ad._set_fwd_grad_enabled(False), private.forward_mode_on():
        assert torch._C._is_fwd_grad_enabled()


def test_versions_bases_and_entries():
    x = torch.ones(3)
    x[1:].add_(1)
    assert private.version(x) == 1 and private.base(x[1:]) is private.base(x) is x
    indices, values = private.stored_entries(
        torch.sparse_coo_tensor([[1, 1]], [2, 3], check_invariants=False)
    )
    assert (indices.tolist(), values.tolist()) == ([[1, 1]], [2, 3])


def test_plain_tensors():
    for mode in (FakeTensorMode(), torch.inference_mode(), torch.device("meta")):
        with mode, private.plain_tensors():
            made = torch.ones(2)
        assert type(made) is torch.Tensor and not made.is_inference() and made.tolist() == [1, 1]


def test_dynamo_hooks():
    """The order of `@`'s operands is checked in kernels/test_compile.py."""
    marked = private.run_while_tracing(lambda: torch.compiler.is_dynamo_compiling())
    options = {"fullgraph": True, "backend": "eager"}
    _, traced, first = torch.compile(lambda x: (x + 1, marked(), private.trace_name()), **options)(
        torch.ones(1)
    )
    _, second = torch.compile(lambda x: (x + 2, private.trace_name()), **options)(torch.ones(1))
    assert not traced and first != second


@pytest.mark.parametrize("wrap", [lambda function: function, torch.no_grad()], ids=["plain", "wrapped"])
def test_nothing_below_a_marked_function_is_traced(wrap):
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    outer = private.never_traced(wrap(lambda x: inner(x)), "the reason")
    assert torch.compile(lambda x: inner(outer(x)), backend="eager")(torch.zeros(1)) == 1
    assert torch.compile(lambda x: wrap(inner)(x), backend="eager")(torch.zeros(1)) == 1
    with pytest.raises(torch._dynamo.exc.Unsupported, match="the reason"):
        torch.compile(lambda x: outer(x), backend="eager", fullgraph=True)(torch.zeros(1))


def test_missing_thread_pool_is_said_once():
    code = """
        import ctypes, warnings, numba, torch, structmat as sm
        real = ctypes.CDLL
        ctypes.CDLL = lambda path, *a, **k: object() if "torch_cpu" in str(path) else real(path, *a, **k)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                sm.Operator(sm.graph([(0, 1), (1, 2)]), torch.ones(2)) @ torch.ones(3)
        print(sum("one thread" in str(w.message) for w in caught))
    """
    assert run_python(code).strip() == "1"


def test_backward_passes():
    a, b, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    other = 2 * b
    y = a * other
    y.register_hook(lambda _: seen.append((private.backward_pass_id(), private.will_run(other.grad_fn))))
    for wanted in (a, b):
        torch.autograd.grad(y, wanted, retain_graph=True)
    assert seen[0][0] != seen[1][0] and [runs for _, runs in seen] == [False, True]


def test_saved_tensor_hooks():
    with torch.autograd.graph.save_on_cpu():
        assert private.saved_tensors_are_hooked()
    assert not private.saved_tensors_are_hooked()
