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


def _device_type(config):
    return torch.device(config.getoption("device")).type


def _backends(config):
    fast = {"cpu": ["numba"], "cuda": ["triton"]}.get(_device_type(config), [])
    return config.getoption("backend") or [*fast, "scatter"]


def pytest_configure(config):
    try:
        torch.empty(1, device=config.getoption("device"))
    except (AssertionError, RuntimeError) as error:
        raise pytest.UsageError(
            f"--device {config.getoption('device')} is not usable here: {error}"
        ) from error


def pytest_ignore_collect(collection_path, config):
    """Without a GPU, `test_triton.py` runs the kernels' tests in a process of their own."""
    if collection_path.name == "test_triton_kernels.py" and "triton" not in _backends(config):
        return True
    return (collection_path.name == "test_triton_cuda.py" and _device_type(config) != "cuda") or None


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", _backends(metafunc.config))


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
