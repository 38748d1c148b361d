"""Linear.rewire, against a masked dense layer."""

import copy
import itertools
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize, prune

import structmat as sm
from tests.helpers import close, dense

PATTERNS = [sm.random((6, 9), fan_in=k, seed=seed) for seed, k in enumerate([4, 4, 2, 7])]
OPTIMISERS = {
    "SGD": {"momentum": 0.9},
    "Adam": {"amsgrad": True},
    "AdamW": {"fused": True},
    "Adagrad": {"initial_accumulator_value": 0.5},
    "RMSprop": {"momentum": 0.5, "centered": True},
    **{name: {} for name in ("Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")},
}


def step(model, optimiser, x):
    optimiser.zero_grad()
    loss = (model(x) - 1).square().mean()
    loss.backward()
    optimiser.step()
    return loss


@pytest.mark.parametrize("name", OPTIMISERS)
def test_training_goes_on_as_with_a_mask(name, device):
    layer = sm.nn.Linear(PATTERNS[0], False, dtype=torch.float64, device=device)
    weight, W = layer.theta, layer.operator().to_dense().detach().requires_grad_()
    ours, theirs = (getattr(torch.optim, name)([p], 0.05, **OPTIMISERS[name]) for p in (weight, W))
    starts, losses = {"sum": 0.5, "step_size": 0.05}, []
    for pattern in PATTERNS:
        mask = (pattern.index_map() >= 0).to(device)
        kept = mask & (layer.pattern.index_map() >= 0).to(device)
        layer.rewire(pattern, ours)
        for key, value in {"weight": W.data, **theirs.state[W]}.items():
            if value.dim():
                value[~kept] = starts.get(key, 0)
        for x in torch.randn(3, 5, 9, dtype=torch.float64, device=device):
            losses.append(step(layer, ours, x))  # their graphs remember the old shape
            step(lambda x, mask=mask: x @ (W * mask).T, theirs, x)
        close(layer.operator().to_dense(), W * mask)
    assert layer.theta is weight and layer.store_pattern


@pytest.mark.parametrize("new", PATTERNS[1:3])
def test_the_gradient_moves_too_and_a_pending_backward_is_refused(new):
    layer, x = sm.nn.Linear(PATTERNS[0]), torch.randn(9, requires_grad=True)
    layer(x).sum().backward()
    grad, pending = dense(layer.pattern, layer.theta.grad), layer(x).sum()
    layer.rewire(new, None)
    close(layer.theta.grad, new.params_from(grad))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        pending.backward()


def with_history(parameters):
    optimiser = torch.optim.Adam(parameters)
    optimiser.state[parameters[0]].update(exp_avg=torch.ones(24), history=[torch.ones(24)])
    return optimiser


@pytest.mark.parametrize(
    "pattern, make, error, message",
    [
        (PATTERNS[1].T, torch.optim.Adam, ValueError, "layer's shape"),
        (torch.ones(6, 9), torch.optim.Adam, TypeError, "must be a Pattern"),
        (sm.toeplitz((6, 9)), torch.optim.Adam, ValueError, "tie differently"),
        (PATTERNS[1], torch.optim.LBFGS, ValueError, "LBFGS.*cannot be carried"),
        (PATTERNS[2], with_history, ValueError, "'history'.*cannot be carried"),
        (PATTERNS[1], lambda parameters: torch.optim.SGD(parameters[1:]), ValueError, "does not train"),
        (PATTERNS[1], list, TypeError, "must be a torch.optim.Optimizer"),
    ],
)
def test_an_error_changes_nothing(pattern, make, error, message):
    layer = sm.nn.Linear(PATTERNS[0])
    optimiser, before = make(list(layer.parameters())), copy.deepcopy(layer.state_dict())
    with pytest.raises(error, match=message):
        layer.rewire(pattern, optimiser)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert make is not with_history or optimiser.state[layer.theta]["exp_avg"].tolist() == [1] * 24


def test_a_parametrised_layer_is_refused():
    layer = parametrize.register_parametrization(sm.nn.Linear(PATTERNS[0]), "theta", torch.nn.Softplus())
    with pytest.raises(TypeError, match="parametrised"):
        layer.rewire(PATTERNS[1], None)


def test_a_pattern_cannot_be_assigned_and_the_optimiser_must_be_named():
    layer = sm.nn.Linear(PATTERNS[0])
    with pytest.raises(AttributeError, match="rewire"):
        layer.pattern = PATTERNS[1]
    with pytest.raises(TypeError, match="optimizer"):
        layer.rewire(PATTERNS[1])


def test_what_was_taken_before_is_stale():
    layer, x = sm.nn.Linear(PATTERNS[0]), torch.randn(9)
    earlier = [
        layer.operator(),
        sm.Operator(layer.pattern, layer.theta),
        layer.operator().T.T,
        layer.operator().detach(),
        layer.weight,
        layer.weight.data,
    ]
    layer.rewire(PATTERNS[1], None)
    for W in earlier:
        with pytest.raises(RuntimeError, match="rewire"):
            W @ x
    close(layer.operator() @ x + layer.bias, layer(x))


@pytest.mark.parametrize("new", PATTERNS[1:3])
def test_layers_that_share_theta_follow(new):
    encoder, twin, decoder = (sm.nn.Linear(p, False) for p in (PATTERNS[0], PATTERNS[0], PATTERNS[0].T))
    twin.theta = decoder.theta = encoder.theta
    want = encoder.weight * (new.index_map() >= 0)
    encoder.rewire(new, None)
    close((encoder.weight.clone(), twin.weight.clone(), decoder.weight.clone()), (want, want, want.T))


def test_a_layer_that_shares_theta_and_cannot_follow_is_refused():
    layer, other = sm.nn.Linear(PATTERNS[0]), sm.nn.Linear(PATTERNS[1])
    other.theta = layer.theta
    with pytest.raises(ValueError, match="Another layer shares"):
        layer.rewire(PATTERNS[2], None)
    assert layer.pattern is PATTERNS[0]


@pytest.mark.parametrize("new", PATTERNS[1:3])
def test_an_interrupt_leaves_the_old_layer_or_the_new(new):
    def start():
        torch.manual_seed(0)
        layer = sm.nn.Linear(PATTERNS[0])
        optimiser = torch.optim.Adam(layer.parameters())
        step(layer, optimiser, torch.ones(9))
        return layer, optimiser

    def state(layer, optimiser):
        values = layer.theta.grad, optimiser.state[layer.theta]["exp_avg"]
        return layer.weight.tolist(), *(dense(layer.pattern, v).tolist() for v in values), layer.store_pattern

    before, (layer, optimiser) = state(*start()), start()
    layer.rewire(new, optimiser)
    allowed, seen = (before, state(layer, optimiser)), set()
    for stop in itertools.count():
        (layer, optimiser), lines = start(), itertools.count()

        def trace(frame, event, _, lines=lines, stop=stop):
            if not frame.f_code.co_filename.endswith(("changes.py", "linear.py")):
                return None
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            layer.rewire(new, optimiser)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
        seen.add(allowed.index(state(layer, optimiser)))
    assert seen == {0, 1}


def check_against_a_plain_layer(wrap, patterns, pick=lambda x: x, backend="auto"):
    layer = sm.nn.Linear(PATTERNS[0], backend=backend, dtype=torch.float64)
    plain, model = copy.deepcopy(layer), wrap(layer)
    ours, theirs = (torch.optim.Adam(each.parameters(), 0.1) for each in (layer, plain))
    for pattern in patterns:
        layer.rewire(pattern, ours)
        plain.rewire(pattern, theirs)
        for x in torch.randn(2, 2, 5, 9, dtype=torch.float64):
            step(model, ours, pick(x))
            step(plain, theirs, x)
        close(layer.theta, plain.theta, 1e-8)


def test_rewiring_a_compiled_layer():
    torch.compiler.reset()
    many = [sm.random((6, 9), fan_in=4, seed=seed) for seed in range(10)]
    check_against_a_plain_layer(
        lambda m: torch.compile(m, fullgraph=True, backend="aot_eager"), many + PATTERNS
    )


def worker(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for options in ({}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}):
        check_against_a_plain_layer(
            lambda m, o=options: DistributedDataParallel(m, **o), PATTERNS, lambda x: x[rank], "scatter"
        )
    model = DistributedDataParallel(sm.nn.Linear(PATTERNS[0]))
    model.register_comm_hook(None, allreduce_hook)
    model.module.rewire(PATTERNS[1], None)
    with pytest.raises(RuntimeError, match="communication hook"):
        model.module.rewire(PATTERNS[2], None)
    assert model.module.pattern is PATTERNS[1] and len(model.module.theta) == 24
    with pytest.raises(ValueError, match="wrap it afterwards"):
        sm.nn.sparsify(DistributedDataParallel(torch.nn.Linear(2, 2)))
    dist.barrier()
    dist.destroy_process_group()


def test_rewiring_under_ddp(tmp_path):
    torch.multiprocessing.start_processes(worker, (tmp_path / "store",), 2, start_method="forkserver")


@pytest.mark.parametrize("how", ["rewire", "load"])
def test_an_earlier_state_dict_and_a_layer_on_its_memory_keep_their_matrix(how):
    layer, twin = (sm.nn.Linear(PATTERNS[0], store_pattern=True) for _ in range(2))
    state, want = layer.state_dict(), layer.weight.detach().clone()
    twin.load_state_dict(state, assign=True)
    if how == "rewire":
        layer.rewire(PATTERNS[1], None)
    else:
        sm.nn.load(layer, sm.nn.Linear(PATTERNS[1], store_pattern=True).state_dict())
    close(twin.weight.clone(), want)
    close(sm.nn.load(layer, state).weight.clone(), want)


def test_an_optimiser_that_owns_the_memory_is_refused():
    layer = sm.nn.Linear(PATTERNS[0])
    optimizer = torch.optim.SGD(layer.parameters())
    optimizer.parameters_as_bucket_view = True  # as ZeroRedundancyOptimizer may have it
    with pytest.raises(ValueError, match="bucket"):
        layer.rewire(PATTERNS[1], optimizer)
    assert layer.pattern is PATTERNS[0]


def test_a_layer_that_holds_the_rewired_one_keeps_its_matrix():
    outer = sm.nn.Linear(PATTERNS[0])
    outer.adapter, want = sm.nn.Linear(PATTERNS[0]), outer.weight.clone()
    outer.adapter.rewire(PATTERNS[1], None)
    close(outer.weight.clone(), want)


def test_a_sharer_with_a_mask_on_theta_is_refused():
    layer, other = sm.nn.Linear(PATTERNS[0]), sm.nn.Linear(PATTERNS[0])
    other.theta = layer.theta
    prune.l1_unstructured(other, "theta", 0.5)
    with pytest.raises(ValueError, match="shares this theta"):
        layer.rewire(PATTERNS[1], None)
    assert layer.pattern is other.pattern is PATTERNS[0]


def test_a_copied_operator_goes_stale_with_its_copied_layer():
    layer = sm.nn.Linear(sm.random(8, fan_in=3, seed=0))
    layer.rewire(sm.random(8, fan_in=3, seed=1), None)
    copied, W = copy.deepcopy((layer, layer.operator()))
    close(W.to_dense(), layer.weight)
    copied.rewire(sm.random(8, fan_in=3, seed=2), None)
    for use in (W.to_dense, W.detach, lambda: W.T, lambda: W.to(torch.float64), lambda: copy.deepcopy(W)):
        with pytest.raises(RuntimeError, match="stale"):
            use()


@pytest.mark.parametrize("fan_in", [3, 4])
def test_an_earlier_loss_gives_no_gradient_in_the_old_order(fan_in):
    layer, x = sm.nn.Linear(sm.random(8, fan_in=3, seed=0)), torch.randn(8)
    earlier = layer(x).sum()
    layer.rewire(sm.random(8, fan_in=fan_in, seed=1), None)
    with pytest.raises(RuntimeError, match="before the layer's pattern changed"):
        earlier.backward()
    assert layer.theta.grad is None
    layer(x).sum().backward()
    close(layer.theta.grad, x[layer.pattern.terms.cols])
