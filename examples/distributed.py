"""Train a banded layer on several processes, with DDP or FSDP2.

torchrun --standalone --nproc-per-node 2 examples/distributed.py [--fsdp] [--device cuda]
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import structmat as sm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
parser.add_argument("--fsdp", action="store_true", help="shard the parameters")
parser.add_argument("--quick", action="store_true")
args = parser.parse_args()

if args.device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if args.device == "cuda" else "gloo")

# Every process builds the same pattern and the same hidden matrix, and then draws its own data.
torch.manual_seed(0)
pattern = sm.banded(1000, 3, 3)
hidden = sm.Operator(pattern, torch.randn(pattern.n_params)).to(args.device)
layer = sm.nn.Linear(pattern, device=args.device)
mesh = dist.init_device_mesh(args.device, (dist.get_world_size(),))
model = fully_shard(layer, mesh=mesh) if args.fsdp else DistributedDataParallel(layer)
optimiser = torch.optim.Adam(model.parameters(), 0.1)
torch.manual_seed(1 + dist.get_rank())

losses = []
for _ in range(30 if args.quick else 300):
    x = torch.randn(64, 1000, device=args.device)
    loss = (model(x) - hidden.matvec(x)).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())

if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} processes: the loss fell from {losses[0]:.3g} to {losses[-1]:.3g}")
dist.barrier()
dist.destroy_process_group()
