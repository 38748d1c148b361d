"""Linear.rewire, against a masked dense layer."""

import copy
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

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
    weight, W = layer.weight, layer.operator().to_dense().detach().requires_grad_()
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
    assert layer.weight is weight and layer.store_pattern


@pytest.mark.parametrize("new", PATTERNS[1:3])
def test_the_gradient_moves_too_and_a_pending_backward_is_refused(new):
    layer, x = sm.nn.Linear(PATTERNS[0]), torch.randn(9, requires_grad=True)
    layer(x).sum().backward()
    grad, pending = dense(layer.pattern, layer.weight.grad), layer(x).sum()
    layer.rewire(new)
    close(layer.weight.grad, new.params_from(grad))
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
    assert make is not with_history or optimiser.state[layer.weight]["exp_avg"].tolist() == [1] * 24


def test_a_parametrised_layer_is_refused():
    layer = parametrize.register_parametrization(sm.nn.Linear(PATTERNS[0]), "weight", torch.nn.Softplus())
    with pytest.raises(TypeError, match="parametrised"):
        layer.rewire(PATTERNS[1])


def test_an_assigned_pattern_must_fit():
    layer, x = sm.nn.Linear(PATTERNS[0], False), torch.randn(9)
    layer.pattern = PATTERNS[1]
    for pattern, message in ((PATTERNS[2], "has 12 parameters"), (PATTERNS[0].T, "shape"), (None, "Pattern")):
        with pytest.raises((TypeError, ValueError), match=message):
            layer.pattern = pattern
    close(layer(x), dense(PATTERNS[1], layer.weight) @ x)
    layer.weight, layer.pattern = torch.nn.Parameter(torch.ones(12)), PATTERNS[2]
    close(layer(x), dense(PATTERNS[2], layer.weight) @ x)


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
        close(layer.weight, plain.weight, 1e-8)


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
    model.module.rewire(PATTERNS[1])
    with pytest.raises(RuntimeError, match="communication hook"):
        model.module.rewire(PATTERNS[2])
    assert model.module.pattern is PATTERNS[1] and len(model.module.weight) == 24
    with pytest.raises(ValueError, match="wrap it afterwards"):
        sm.nn.sparsify(DistributedDataParallel(torch.nn.Linear(2, 2)))
    dist.barrier()
    dist.destroy_process_group()


def test_rewiring_under_ddp(tmp_path):
    torch.multiprocessing.start_processes(worker, (tmp_path / "store",), 2, start_method="forkserver")
