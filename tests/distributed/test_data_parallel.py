"""DDP, FSDP2 and the sharded example, with two real gloo processes on loopback."""

import os
import re
import subprocess
import sys

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import structmat as sm
from tests.helpers import LAYOUTS, ROOT, close, dense, path

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def check_ddp(rank):
    layer = sm.nn.Linear(path(), bias=False)
    model = DistributedDataParallel(layer)
    model(torch.tensor([1.0, 10.0, 100.0]) * (rank + 1)).sum().backward()
    close(layer.theta.grad, [16.5, 165])


def check_sharded(rank, pattern, backend, mesh):
    torch.manual_seed(0)
    layer, x = sm.nn.Linear(pattern, backend=backend), torch.randn(2, 4, pattern.shape[1])
    theta, bias = layer.theta.detach().clone().requires_grad_(), layer.bias.detach().clone()
    model = fully_shard(torch.nn.Sequential(fully_shard(layer, mesh=mesh)), mesh=mesh)
    model(x[rank]).square().mean().backward()
    (x @ dense(pattern, theta).T + bias).square().mean().backward()
    close(layer.theta.grad.full_tensor(), theta.grad)
    options = StateDictOptions(full_state_dict=True)
    state = get_model_state_dict(model, options=options)
    plain = torch.nn.Sequential(sm.nn.Linear(pattern))
    plain.load_state_dict(state)
    close(plain[0].theta, theta)
    layer.reset_parameters()
    assert not torch.equal(layer.theta.full_tensor(), theta)
    set_model_state_dict(model, state, options=options)
    close(layer.theta.full_tensor(), theta)


def worker(rank, store):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    check_ddp(rank)
    mesh = init_device_mesh("cpu", (2,))
    for make in LAYOUTS.values():
        for backend in ("numba", "scatter"):
            check_sharded(rank, make(), backend, mesh)
    dist.barrier()
    dist.destroy_process_group()


def test_ddp_and_fsdp2(tmp_path):
    torch.multiprocessing.start_processes(worker, (tmp_path / "store",), 2, start_method="forkserver")


def test_torchrun_example(tmp_path):
    command = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += [
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        ROOT / "examples/distributed.py",
        "--quick",
    ]
    env = {**os.environ, **LOOPBACK, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, *command], env=env, cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0 and "2 processes" in result.stdout, result.stdout + result.stderr
    assert float(re.search(r"weights: (\S+)", result.stdout)[1]) < 0.05
    assert (tmp_path / "out/distributed.png").exists()
