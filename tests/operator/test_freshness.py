"""Derived values notice that their sources changed: in copies, in compiled code and after fused steps."""

import copy
import io
import pickle

import pytest
import torch

import structmat as sm
from tests.helpers import close, path

P, X = path(), torch.ones(3)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def parameter():
    weight = torch.nn.Parameter(torch.tensor([2.0, 3.0]))
    weight.grad = torch.ones(2)
    return weight


def heat(weight):
    return sm.Operator(P, weight).laplacian().add_diagonal(1.0)


def saved(item):
    torch.save(item, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item)), saved])
def test_a_copy_watches_the_copied_source(clone):
    weight = parameter()
    with torch.no_grad():
        items = [heat(weight), 2 * sm.Operator(P, weight).detach(), 2 * sm.Operator(P, weight[:])]
        twin, operators, factors = clone((weight, items, sm.linalg.factorize(items[0])))
        weight += 1
        uses = [lambda V=V: V @ X for V in operators] + [lambda: factors.solve(X)]
        assert all(use().isfinite().all() for use in uses)
        twin += 1
    for use in uses:
        with pytest.raises(RuntimeError, match="stale"):
            use()


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("used_before", [False, True])
def test_derived_in_compiled_code(compiler, used_before):
    weight = parameter()
    V = torch.compile(heat, fullgraph=True, backend=compiler)(weight)
    use = torch.compile(lambda V: V @ X, fullgraph=True, backend="aot_eager")
    close(use(V), X)
    if used_before:
        close((V @ X, use(V)), (X, X))
    torch.optim.SGD([weight], 0.1).step()
    for call in (lambda: use(V), lambda: V @ X):
        with pytest.raises(RuntimeError, match="stale"):
            call()


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_compiled_fused_step(compiler):
    weight = parameter()
    step = torch.compile(torch.optim.Adam([weight], fused=True).step, backend=compiler)
    for _ in range(3):
        V = heat(weight)
        close(V @ X, X)
        step()
        with pytest.raises(RuntimeError, match="stale"):
            V @ X


def test_other_optimisers_are_left_alone():
    W, other = sm.as_operator(torch.eye(3).to_sparse().requires_grad_()), parameter()
    loss = other.square().sum()
    torch.optim.Adam([other], fused=True).step()
    loss.backward()
    close(W @ X, X)


def test_a_temporary_alias_is_still_watched():
    weight = parameter()
    V = 2 * (2 * (2 * sm.Operator(P, weight.detach())))
    torch.optim.SGD([weight], 0.1).step()
    with pytest.raises(RuntimeError, match="stale"):
        V @ X
