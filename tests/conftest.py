import collections
import gc
import importlib.util
import multiprocessing
import os
import re
from pathlib import Path

import pytest
import torch

# Without it, `make gpu-check` still runs the files that have no property tests.
if importlib.util.find_spec("hypothesis"):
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
gc.set_threshold(20_000)  # importing and compiling make millions of objects
os.environ.setdefault("MPLBACKEND", "Agg")
# Test processes share the cores, and spinning OpenMP threads would starve one another.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Tests with several ranks fork them from one process that has done these slow imports.
multiprocessing.set_forkserver_preload(
    ["torch._dynamo", "numba", "scipy.sparse.csgraph", "networkx", "pytest"]
)
# torch 2.11 has this form of `bmm` on CUDA, but not on the meta tensors that stand in for it.
if torch.__version__ < "2.13":
    torch.library.register_fake("aten::bmm.dtype_out", lambda a, b, out_dtype, out: out)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tensors live, such as cuda or cuda:1")
    parser.addoption("--backend", action="append", help="test only this backend; it must be installed")
    parser.addoption("--complete", action="store_true", help="fail if a missing package leaves a test out")


def _device_type(config):
    return torch.device(config.getoption("device")).type


def _backends(config, device_type=None):
    fast = {"cpu": ["numba"], "cuda": ["triton"]}.get(device_type or _device_type(config), [])
    return config.getoption("backend") or [*fast, "scatter"]


def pytest_configure(config):
    config.addinivalue_line("markers", "device: uses the `device` fixture; set for you, for `-m device`")
    config.addinivalue_line("markers", "cuda: needs a GPU, and is skipped without `--device cuda`")
    if _device_type(config) == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # the tests' tolerances are those of true float32
    try:
        torch.empty(1, device=config.getoption("device"))
    except (AssertionError, RuntimeError) as error:
        raise pytest.UsageError(
            f"--device {config.getoption('device')} is not usable here: {error}"
        ) from error


def pytest_ignore_collect(collection_path, config):
    """Without a GPU, `test_triton.py` runs the kernels' tests in a process of their own."""
    return (collection_path.name == "test_triton_kernels.py" and "triton" not in _backends(config)) or None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A file that imports Triton is skipped where there is none, as on macOS and Windows."""
    report = yield
    missing = "No module named 'triton'"
    if report.failed and missing in report.longreprtext and not importlib.util.find_spec("triton"):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, "could not import 'triton'")
    return report


def _left_out(config):
    """The tests and files that were skipped for want of each package."""
    reporter, places = config.pluginmanager.get_plugin("terminalreporter"), collections.defaultdict(dict)
    for report in reporter.stats.get("skipped", []) if reporter else []:
        if found := re.search(r"could not import '(\w+)", report.longreprtext):
            places[found[1]].setdefault(report.nodeid.split("[")[0], []).append(report.nodeid)
    return places


def pytest_terminal_summary(terminalreporter, config):
    for package, places in _left_out(config).items():
        terminalreporter.section(f"left out, since {package} is not installed", yellow=True)
        for name, cases in places.items():
            terminalreporter.line(cases[0] if len(cases) == 1 else f"{name}, {len(cases)} cases")


def pytest_sessionfinish(session):
    if session.config.getoption("complete") and _left_out(session.config):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker("device")
        if item.get_closest_marker("cuda") and _device_type(config) != "cuda":
            item.add_marker(pytest.mark.skip(reason="needs a GPU: run it with --device cuda"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """What earlier tests imported and compiled lasts. Each collection, `sparsify` and `load` would walk all of it."""
    gc.collect()
    gc.freeze()
    return (yield)


def pytest_unconfigure():
    gc.unfreeze()


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        on_cpu = "device" not in metafunc.fixturenames  # such a test makes CPU tensors
        metafunc.parametrize("backend", _backends(metafunc.config, "cpu" if on_cpu else None))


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
