import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ.setdefault("MPLBACKEND", "Agg")
# Test processes share the cores, and spinning OpenMP threads would starve one another.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tensors live, such as cuda or cuda:1")
    parser.addoption("--backend", action="append", help="test only this backend; it must be installed")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        kind = torch.device(metafunc.config.getoption("device")).type
        fast = {"cpu": ["numba"], "cuda": ["triton"]}.get(kind, [])
        metafunc.parametrize("backend", metafunc.config.getoption("backend") or [*fast, "scatter"])


@pytest.fixture
def device(request):
    return torch.empty(0, device=request.config.getoption("device")).device


@pytest.fixture
def data():
    """The folder of public matrix and graph files, which are not part of this repository."""
    if "STRUCTMAT_DATA" not in os.environ:
        pytest.skip("STRUCTMAT_DATA does not name the folder of public data files")
    return Path(os.environ["STRUCTMAT_DATA"])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
