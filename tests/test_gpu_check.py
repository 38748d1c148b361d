"""`make gpu-check` writes its report whatever goes wrong. CI also runs the command itself, at toy sizes."""

import contextlib
import sys
import time
from types import SimpleNamespace

import pytest
import torch

from benchmarks import cudss, race, solve_jobs, workloads
from benchmarks.gpu_check import __main__, commands, contest, pool
from benchmarks.gpu_check.findings import (
    FAILED,
    NOT_RUN,
    PEER_FAILED,
    Machine,
    Problem,
    Summary,
    Timing,
    problem,
)
from benchmarks.gpu_check.report import Report
from benchmarks.peers import Entries

CPU = Machine("cpu", True, "a processor", {"torch": "2"}, 1e9, ["grid", "graph"])


def problems(findings):
    return {found.where: (found.kind, found.text) for found in findings if isinstance(found, Problem)}


def test_a_case_that_raises_crashes_or_hangs_costs_only_itself(monkeypatch):
    monkeypatch.setattr(pool, "RACE", 1.5)
    cases = ["raises", "crashes", "hangs", "needs a package", "fine"]
    with pool.Pool("tests.gpu_check_cases", 2) as workers:
        findings = list(workers.race(CPU, cases, time.monotonic() + 200))
        late = problems(workers.race(CPU, ["one", "two"], time.monotonic()))
    assert [found.case for found in findings if isinstance(found, Timing)] == ["crashes", "hangs", "fine"]
    found = problems(findings)
    assert found.pop("raises")[1].endswith("ValueError: no such pattern\n")
    assert found == {
        "crashes": (FAILED, "its process died, with status 7"),
        "hangs": (FAILED, "time ran out"),
        "needs a package": (NOT_RUN, "needs the package a_package_that_nobody_has"),
    }
    assert late == {"one, two": (FAILED, "time ran out before their turn")}


def test_there_is_a_report_when_time_runs_out_at_once(tmp_path):
    assert __main__.main(["--seconds", "0", "--out", str(tmp_path / "new")]) == 1
    text = (tmp_path / "new/gpu-check.md").read_text(encoding="utf-8")
    assert "**Failed" in text and "time ran out" in text


def test_only_an_absent_package_excuses_an_error():
    assert problem("a", "/bin/python: No module named absent_runner").kind == NOT_RUN
    for name in ("torch._renamed", "structmat.gone", "tests.gone"):
        assert problem("a", f"ModuleNotFoundError: No module named '{name}'").kind == FAILED


def test_outcomes_of_a_run_that_is_stopped(tmp_path, monkeypatch):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = device")
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--device')")
    (tmp_path / "test_absent.py").write_text("import absent_package")
    (tmp_path / "test_some.py").write_text(
        "import pathlib, time, pytest\n"
        "def test_not_on_the_device(): assert False\n"
        "@pytest.mark.device\n"
        "class TestOn:\n"
        "    def test_passes(self): pass\n"
        "    def test_fails(self): assert 1 == 2\n"
        "    def test_skips(self): pytest.skip('no card')\n"
        "    def test_hangs(self): pathlib.Path(__file__ + '.hung').touch(); time.sleep(600)\n"
    )
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    monkeypatch.setattr(
        commands, "importlib", SimpleNamespace(util=SimpleNamespace(find_spec=lambda name: None))
    )
    outcomes = tmp_path / "outcomes"
    arguments = commands.pytest_arguments("cpu", outcomes, [tmp_path])
    with contextlib.closing(commands.Command(arguments, tmp_path / "log")) as command:
        while command.process.poll() is None and not (tmp_path / "test_some.py.hung").exists():
            time.sleep(0.05)
        findings = list(commands.read_tests(*command.result(0), outcomes))
    found = problems(findings)
    assert "assert 1 == 2" in found.pop("test_some.py::TestOn::test_fails")[1]
    assert found == {
        "test_absent.py": (NOT_RUN, "needs the package absent_package"),
        "test_some.py::TestOn::test_skips": (NOT_RUN, "no card"),
        "tests": (FAILED, "time ran out before all had run"),
        "tests in parallel": (NOT_RUN, "needs the package xdist"),
    }
    assert findings[-1] == Summary("Tests", "1 passed, 1 failed, 1 skipped, 1 not run")


def test_tests_are_marked_by_their_fixtures(request, device):
    assert request.node.get_closest_marker("device")


def test_a_demo_that_fell_back_has_failed():
    output = "PSNR on a photograph (scatter backend)\n  noisy   20.0 dB\n"
    assert [found.kind for found in commands.read_demo(0, output, "triton")] == [FAILED]
    assert [found.text[-13:] for found in commands.read_demo(0, output, "scatter")] == ["noisy 20.0 dB"]


@pytest.mark.parametrize("name", ["grid-per-sample", "graph"])
def test_the_reference_sees_one_wrong_value(name):
    work = workloads.TOY[name]()
    tensors = work.tensors("cpu", torch.float64)
    entries = Entries(work.pattern, "cpu")
    reference = race.Reference(work, entries, *tensors)
    results = race.step_of(race.PEERS["gather and index_add"](work, entries), *tensors)()
    assert reference.error(*results) < 1e-12
    for k, wrong in enumerate([100, torch.nan, 100]):
        spoiled = [t.clone(memory_format=torch.contiguous_format) for t in results]
        spoiled[k].view(-1)[-1] += wrong
        assert not reference.error(*spoiled) < 1e-3


def heat_of(dtype, **values):
    """Contenders of a job that each return a number, or raise if it is `None`."""
    heat = contest.Heat("job", CPU, dtype)
    heat.steps = {name: lambda value=value: (torch.tensor([value]),) for name, value in values.items()}
    return heat


def test_a_failing_peer_is_reported_and_the_race_goes_on():
    first = heat_of(torch.float32, structmat=1.0, raises=None, right=1.0, wrong=2.0, undefined=torch.nan)
    first.steps["only timed"] = tuple
    first.check()
    assert set(first.timed(first.steps, "eager").seconds) == {"structmat", "right", "only timed"}
    assert [found.kind for found in first.drain()] == [PEER_FAILED] * 3
    for ours, kinds in [(1.2, []), (1.5, [FAILED]), (None, [FAILED])]:  # rounding moves the peer too
        heat = heat_of(torch.bfloat16, structmat=ours, peer=1.1)
        heat.check(first)
        assert [found.kind for found in heat.drain()] == kinds


def test_nothing_is_timed_unchecked():
    alone = heat_of(torch.float32, structmat=1.0)
    alone.check()
    assert [found.kind for found in alone.drain()] == [FAILED] and not alone.steps
    for ours, timed in [(1.0, {"structmat"}), (2.0, set())]:  # the reference decides, and is not timed
        heat = heat_of(torch.float32, structmat=ours, peer=2.0, reference=1.0)
        heat.check()
        assert set(heat.timed(heat.steps, "eager").seconds) == timed


class DenseDirectSolver:
    """Stands in for nvmath's class, which also reads its operands where they lie."""

    def __init__(self, a, b, *, options):
        assert a.crow_indices().dtype == a.col_indices().dtype == torch.int32 and options == "SPD"
        self.a, self.b = a, b

    def plan(self):
        self.factor = None

    def factorize(self):
        self.factor = torch.linalg.cholesky(self.a.to_dense())

    def solve(self):
        return torch.cholesky_solve(self.b[:, None], self.factor)[:, 0]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("options", [{}, {"seeded": True}, {"steps": 3}], ids=str)
def test_solving_jobs_without_the_hosts_peers_and_with_cudss(options, monkeypatch):
    library = SimpleNamespace(
        DirectSolver=DenseDirectSolver,
        DirectSolverOptions=lambda *, sparse_system_type: sparse_system_type,
        DirectSolverMatrixType=SimpleNamespace(SPD="SPD"),
    )
    monkeypatch.setitem(sys.modules, "nvmath.sparse.advanced", library)
    monkeypatch.setattr(cudss, "is_usable", lambda device: True)
    images = 0.3 + 0.1 * torch.rand(2, 7, 8, dtype=torch.float64).numpy()
    images[0, 0, 0] = 20  # the weights are relative to the spread
    want = solve_jobs.solving(images, ["SuperLU"], "cpu", torch.float64, **options)["SuperLU"]()
    ways = solve_jobs.solving(images, [], "cpu", torch.float64, **options)
    assert set(ways) == {"structmat", "reference", "cuDSS"}
    for step in [*ways.values(), ways["cuDSS"]]:
        assert race.relative_error(step(), want) < 1e-6


def test_a_slow_peer_on_the_host_runs_once(monkeypatch):
    monkeypatch.setattr(contest, "BUDGET", 0)
    calls, earlier = [], None
    for dtype in contest.SOLVER_DTYPES:
        heat = heat_of(dtype, structmat=1.0)
        heat.steps["SciPy"] = lambda: calls.append(1) or (torch.ones(1, dtype=torch.float64),)
        if earlier is None:
            heat.warm("SciPy")
        heat.check(earlier)
        assert ("SciPy" in heat.timed(heat.steps, "eager").seconds) == (earlier is None) and not heat.drain()
        earlier = heat
    assert len(calls) == 1


def test_only_steps_that_stay_on_the_device_are_captured(monkeypatch):
    """With stand-ins for torch.cuda, so this shows the bookkeeping and no more."""
    modes = []

    def waits():
        if modes[-1] == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True), raising=False)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=lambda: None))
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream: contextlib.nullcontext())
    heat = heat_of(torch.float32, structmat=1.0, raises=None)
    heat.steps["waits"] = waits
    assert list(heat.replays()) == ["structmat"] and modes[-1] == "default"
    assert [found.kind for found in heat.drain()] == [PEER_FAILED, NOT_RUN]


def test_the_report_gives_ratios_shares_and_targets(tmp_path):
    report = Report(tmp_path / "report.md")
    seconds = {"CSR by hand": 0.007, "structmat": 0.002}
    report.extend(
        [CPU._replace(device="cuda", toy=False), Timing("grid", "float32", "eager", seconds, 10**6)]
    )
    assert "Unfinished" in report.path.read_text(encoding="utf-8")
    report.extend([Problem(PEER_FAILED, "a peer", "# not a heading")])
    report.finish()
    lines = report.path.read_text(encoding="utf-8").splitlines()
    assert not report.failed and set(lines) >= {
        "**Passed.**",
        "| grid | float32 | eager | structmat | 2.000 |  | 50% |",
        "| grid | float32 | eager | CSR by hand | 7.000 | 3.50× |  |",
        "| grid | float32 | eager | CSR by hand | 3.00× | 3.50× | met |",
        "| grid | float32 | eager | copy bandwidth | 70% | 50% | missed |",
        "| graph |  |  | CSR by hand | 1.30× |  | not measured |",
        "    # not a heading",
    }
