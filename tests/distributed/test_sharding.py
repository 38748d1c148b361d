"""`sm.distributed` in one process, and in two and three real gloo processes on loopback."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist

import structmat as sm
from tests.distributed.sharding_checks import CHECKS
from tests.distributed.test_data_parallel import LOOPBACK

# The numbers of ranks for the checks that need several, or that take long. The others run on all three.
SIZES = {
    "ranks_that_differ_all_raise": (2, 3),
    "checkpoint_moves_from_two_ranks_to_three_and_one": (3,),
    "every_kind_of_pattern": (1, 3),
    "derived_operators": (1, 2),
    "higher_derivatives_and_transforms": (1, 2),
    "solves": (1, 2),
    "islands_across_the_cuts_cost_few_iterations": (3,),
    "single_precision_is_as_in_one_process": (2,),
    "solves_on_ranks_without_nodes": (3,),
    "shapes_dtypes_and_backends": (1, 2),
    "null_space_and_own_preconditioner": (1, 3),
    "weak_edges_are_solved_right": (1, 3),
}


def checks_for(size):
    return [name for name in CHECKS if size in SIZES.get(name, (size,))]


@pytest.mark.parametrize("name", checks_for(1))
def test_without_a_process_group(name):
    CHECKS[name]()


def test_launched_process_needs_its_group(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        sm.distributed.shard(sm.grid(4))


def worker(rank, size, store):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=200)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    for name in checks_for(size):
        torch.manual_seed(0)
        CHECKS[name]()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("size", [2, 3])
def test_on_several_ranks(size, tmp_path):
    torch.multiprocessing.start_processes(worker, (size, tmp_path / "store"), size, start_method="forkserver")
