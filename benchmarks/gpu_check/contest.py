"""What a worker does: it makes one workload's or job's contenders, checks their results and times them."""

import functools
import gc
import importlib
import importlib.metadata
import itertools
import math
import os
import platform
import traceback
import warnings

import torch

from .. import timing, workloads
from ..peers import PEERS, Entries
from ..race import Reference, least_bytes, relative_error, step_of
from ..solve_jobs import REFERENCE
from . import ROOT
from .findings import FAILED, NOT_RUN, PEER_FAILED, Machine, Problem, Timing, problem
from .report import TARGETED

OURS, ON_CPU = "structmat", "structmat on the CPU"
#: Jobs whose target is against the CPU.
ALSO_ON_CPU = {"photos"}
PACKAGES = ["triton", "numpy", "scipy", "numba", "pytest", "pytest-xdist", "hypothesis"]
SOLVERS = ["approx-chol", "apxchol", "cvxopt", "pyamg", "nvmath-python"]
DTYPES = (torch.float32, torch.bfloat16)
SOLVER_DTYPES = (torch.float64, torch.float32)  # the solvers refuse half precision
#: The relative error that a workload may have, and a job, which is a longer computation.
ERRORS = {torch.float32: 1e-4, torch.bfloat16: 5e-2}
JOB_ERRORS = {torch.float64: 1e-4, torch.float32: 1e-2, torch.bfloat16: 5e-2}
#: The seconds in which one set of contenders is timed. One whose step takes longer is timed once.
BUDGET = 0.3

_prepared = []


def _version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _jobs():
    """Each job's maker and dtypes."""
    paths = sorted((ROOT / "benchmarks").glob("*jobs.py"))
    modules = (importlib.import_module(f"..{path.stem}", __package__) for path in paths)
    return {
        name: (make, SOLVER_DTYPES if module.__name__.endswith("solve_jobs") else DTYPES)
        for module in modules
        for name, make in module.JOBS.items()
    }


def survey(device, toy):
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    toy, hardware = toy or device.type != "cuda", timing.processor()
    versions = {"Python": platform.python_version(), "torch": str(torch.__version__)}
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        hardware = (
            f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB); {hardware}"
        )
        versions["CUDA"] = torch.version.cuda
    else:
        yield Problem(NOT_RUN, "CUDA graphs, the triton backend, torch.compile", "needs a GPU")
    versions |= {package: _version(package) for package in PACKAGES + SOLVERS}
    for package in SOLVERS:
        if versions[package] == "not installed":
            yield Problem(NOT_RUN, "a peer of the solving jobs", f"needs the package {package}")
    bandwidth = timing.machine_limits(device, 256 if toy else None)[0]
    torch.cuda.empty_cache()
    machine = Machine(str(device), toy, hardware, versions, bandwidth, list(workloads.GPU))
    yield machine  # in case the jobs cannot be imported
    # Those with a target come first, in case time runs short. Solves go together, since their peers are slow.
    jobs = _jobs()
    order = sorted(jobs, key=lambda name: (name not in TARGETED, jobs[name][1] != SOLVER_DTYPES))
    yield machine._replace(cases=[*machine.cases, *order])


def is_ours(name):
    return name in (OURS, ON_CPU)


def is_warmed(name):
    """Whether a contender plans or compiles, and so takes its first step while it is prepared."""
    return is_ours(name) or name.startswith("compiled")


class Heat:
    """One case's contenders in one dtype. `error(results)` judges a step, or is `None` for a job."""

    def __init__(self, case, machine, dtype, error=None, n_bytes=None):
        self.case, self.machine, self.dtype, self.error, self.n_bytes = case, machine, dtype, error, n_bytes
        self.steps, self.slow, self.problems, self.in_float64, self.wanted = {}, {}, [], set(), None
        self.early = {}  # the results of the host's slow peers, which run while the case is prepared
        self.label = str(dtype).removeprefix("torch.")

    def report(self, name, text, mode="eager"):
        kind = FAILED if is_ours(name) or name == REFERENCE else PEER_FAILED
        self.problems.append(problem(f"{self.case}, {self.label}, {mode}: {name}", text, kind))

    def attempt(self, name, function, mode="eager"):
        """What `function` returns, or `None` with its error reported."""
        try:
            return function()
        except Exception as error:
            self.report(
                name, traceback.format_exc() if is_ours(name) else f"{type(error).__name__}: {error}", mode
            )
            return None

    def warm(self, name):
        """The first step, which may plan, compile or load a library. A slow peer on the host takes no other."""
        results = []
        seconds = timing.seconds(lambda: results.extend(self.steps[name]()))
        if (
            results
            and results[0].is_cpu
            and (name == REFERENCE or (seconds > BUDGET and not is_warmed(name)))
        ):
            self.early[name], self.slow[name] = results, seconds
        return True

    def measure(self, name):
        """A step's results. If it is slow, that also serves as its timing."""
        results = self.early.pop(name, [])
        if not results:
            seconds = timing.seconds(lambda: results.extend(self.steps[name]()), self.machine.device)
            if seconds > BUDGET:
                self.slow[name] = seconds
        if results and results[0].dtype == torch.float64 and not is_ours(name):
            self.in_float64.add(name)
        return results

    def check(self, earlier=None):
        """Drop the contenders that raise or are wrong. `earlier` is the same case in its wider dtype.

        A job is compared with what its reference, or else its first peer, gave in the wider dtype. A peer in
        float64 runs only then, since SciPy and its kin work in float64 whatever they are asked.
        """
        if earlier:
            self.wanted = earlier.wanted
            self.steps = {name: step for name, step in self.steps.items() if name not in earlier.in_float64}
        errors = {}
        for name in sorted(self.steps, key=lambda name: (is_ours(name), name != REFERENCE)):
            results = self.attempt(name, functools.partial(self.measure, name))
            if results == []:  # it is there only to be timed
                continue
            errors[name] = results and self.attempt(name, functools.partial(self.judge, name, results))
        most = self.tolerance(errors)
        for name, error in errors.items():
            if error is not None and not error <= most:
                self.report(name, f"a wrong result, with a relative error of {error:.1e}")
            if error is None or not error <= most or name == REFERENCE:
                del self.steps[name]

    def judge(self, name, results):
        if self.error:
            return self.error(results)
        if self.wanted is None:
            if is_ours(name):
                raise RuntimeError("No peer gave a result to check this one against.")
            self.wanted = results
        if self.wanted[0].dtype == torch.float64 != self.dtype:
            # A solve's gradient is made of differences between neighbours, which rounding can wipe out.
            return relative_error(results[:1], self.wanted[:1])
        return relative_error(results, self.wanted)

    def tolerance(self, errors):
        """In bfloat16, rounding can move a job's result far. It may be three times as far off as the best peer's."""
        if self.error:
            return ERRORS[self.dtype]
        peers = [e for name, e in errors.items() if not is_ours(name) and e is not None and math.isfinite(e)]
        return max(JOB_ERRORS[self.dtype], 3 * min(peers, default=0) * (self.dtype == torch.bfloat16))

    def timed(self, steps, mode):
        device, quick = (
            self.machine.device,
            {name: step for name, step in steps.items() if name not in self.slow},
        )
        if self.machine.toy or not quick:
            seconds = {name: timing.seconds(step, device) for name, step in quick.items()}
        else:
            seconds = timing.medians(quick, BUDGET, device)
        seconds |= {name: self.slow[name] for name in steps if name in self.slow}
        return Timing(self.case, self.label, mode, seconds, self.n_bytes)

    def replays(self):
        """The steps that can be captured, each as the replay of a CUDA graph."""
        replays = {}
        for name in sorted(self.steps, key=OURS.__ne__):
            if name != ON_CPU and name not in self.slow:
                replays[name] = self.attempt(name, functools.partial(self.captured, name), "CUDA graph")
        return {name: replay for name, replay in replays.items() if replay}

    def captured(self, name):
        step = self.steps[name]
        eager = without_waiting(step)
        if eager is None:
            if name == OURS and self.error:
                raise RuntimeError("A workload's step waits for the host.")
            where = f"{self.case}, {self.label}, CUDA graph: {name}"
            self.problems.append(Problem(NOT_RUN, where, "the step uses the host"))
            return None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            results = step()
        graph.replay()
        error = self.error(results) if self.error else relative_error(results, eager)
        if not error <= JOB_ERRORS[self.dtype] and (self.error or name == OURS):
            raise ArithmeticError(f"The replay's result is wrong, with a relative error of {error:.1e}.")
        return graph.replay

    def drain(self):
        problems, self.problems = self.problems, []
        return problems


def without_waiting(step):
    """A step's results, or `None` if it waits for the device or works on the host. A failed capture does harm."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return None
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return results if results and results[0].is_cuda else None


def _workload_heats(case, machine):
    work = (workloads.TOY if machine.toy else workloads.GPU)[case]()
    entries = Entries(work.pattern, machine.device)

    def peer(make, tensors):
        f = make(work, entries)
        return f and step_of(f, *tensors)

    for dtype in DTYPES:
        tensors = work.tensors(machine.device, dtype)
        reference = Reference(work, entries, *tensors)
        heat = Heat(
            case, machine, dtype, lambda found, r=reference: r.error(*found), least_bytes(work, dtype)
        )
        heat.steps[OURS] = step_of(work.ours, *tensors)
        for name, make in PEERS.items():
            if step := heat.attempt(name, functools.partial(peer, make, tensors)):
                heat.steps[name] = step
        yield heat


def _job_heats(case, machine):
    jobs = _jobs()
    if case not in jobs:
        raise ValueError(f"There is no case {case!r}. Choose from {', '.join(machine.cases)}.")

    make, dtypes = jobs[case]

    def made(device, dtype):
        torch.manual_seed(0)  # so that each dtype and device has the same inputs
        return make(device, dtype, machine.toy)

    for dtype in dtypes:
        heat = Heat(case, machine, dtype)
        heat.steps = heat.attempt(OURS, functools.partial(made, machine.device, dtype)) or {}
        if heat.steps and machine.on_gpu and case in ALSO_ON_CPU:
            heat.steps[ON_CPU] = made("cpu", dtype)[OURS]
        yield heat


def prepare(case, machine, compiles=True):
    """Build, plan and compile. Other workers do the same meanwhile, so nothing on the card is timed."""
    warnings.filterwarnings("ignore", "Sparse|Synchronization debug")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if machine.on_gpu:
        torch.cuda.set_device(torch.device(machine.device).index or 0)
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
        torch.compiler.reset()
    else:
        torch.compiler.set_stance("force_eager")  # compiling would take most of a rehearsal
    torch.manual_seed(0)
    _prepared[:] = (_workload_heats if case in workloads.GPU else _job_heats)(case, machine)
    left_out = set()
    for heat in _prepared:
        has_plain_peer = not all(map(is_warmed, heat.steps))
        for name in list(heat.steps):
            goes_now = is_warmed(name) or heat is _prepared[0]
            if name.startswith("compiled") and has_plain_peer and not compiles:
                left_out.add(name)
                del heat.steps[name]
            elif goes_now and not heat.attempt(name, functools.partial(heat.warm, name)):
                del heat.steps[name]
    torch.cuda.empty_cache()
    if left_out:
        yield Problem(NOT_RUN, f"{case}: compiled peers", "too little time was left; pass a larger --seconds")


def race():
    """Check and time what was prepared. Graphs come last, since a failed capture can spoil the process."""
    try:
        for earlier, heat in itertools.pairwise([None, *_prepared]):
            heat.check(earlier)
            yield from heat.drain()
            yield heat.timed(heat.steps, "eager")
        for heat in _prepared:
            if heat.machine.on_gpu:
                replays = heat.replays()
                yield from heat.drain()
                yield heat.timed(replays, "CUDA graph")
                del replays
    finally:
        heat = earlier = None
        _prepared.clear()
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()
