"""The tests and the demo. They run side by side, since neither is timed."""

import collections
import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import ROOT
from .findings import FAILED, NOT_RUN, Problem, Summary, problem


def toy_tests(on_gpu):
    """The arguments and the environment for one test from each file that uses the device."""
    takes_device = re.compile(r"^ *def \w+\([^)]*\bdevice\b", re.MULTILINE)
    paths = sorted((ROOT / "tests").rglob("test_*.py"))
    arguments = [
        path.relative_to(ROOT) for path in paths if takes_device.search(path.read_text(encoding="utf-8"))
    ]
    arguments += ["--one-per-file", "--backend=scatter", "--backend=triton"]
    return arguments, {} if on_gpu else {"TRITON_INTERPRET": "1"}


class Command:
    """Python with these arguments, in the checkout. It has a process group, so its children stop with it."""

    def __init__(self, arguments, log, settings=None):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, "PYTHONPATH": path, "MPLBACKEND": "Agg", "OMP_NUM_THREADS": "2"}
        env |= {"OMP_WAIT_POLICY": "PASSIVE", "TORCHINDUCTOR_COMPILE_THREADS": "1", **(settings or {})}
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-u", *map(str, arguments)],
                cwd=ROOT,
                env=env,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def close(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def result(self, deadline):
        """The exit status, or `None` if time ran out, and the output."""
        try:
            status = self.process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            status = None
            self.close()
        return status, self.log.read_text(encoding="utf-8", errors="replace")


def pytest_arguments(device, outcomes, paths, in_parallel=True):
    arguments = [
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "--continue-on-collection-errors",
        "-p",
        "no:cacheprovider",
    ]
    arguments += [
        "-p",
        f"{__package__}.outcomes",
        f"--outcomes={outcomes}",
        f"--device={device}",
        "-m",
        "device",
    ]
    if in_parallel and importlib.util.find_spec("xdist"):
        arguments += ["-n", max(2, min(14, os.cpu_count() - 2)), "--dist", "worksteal"]
    return [*arguments, *paths]


def read_tests(status, output, outcomes):
    counts = collections.Counter()
    lines = outcomes.read_text(encoding="utf-8").split("\n")[:-1] if outcomes.exists() else []
    for name, outcome, text in map(json.loads, dict.fromkeys(lines)):
        if outcome == "passed":
            counts["passed"] += 1
            continue
        found = Problem(NOT_RUN, name, text) if outcome == "skipped" else problem(name, text)
        counts["not run" if outcome == "failed" and found.kind == NOT_RUN else outcome] += 1
        yield found
    if status is None:
        yield Problem(FAILED, "tests", "time ran out before all had run")
    elif status not in (0, 1) or not counts:
        yield problem("tests", output)
    if not importlib.util.find_spec("xdist"):
        yield Problem(NOT_RUN, "tests in parallel", "needs the package xdist")
    yield Summary(
        "Tests", ", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped", "not run"))
    )


def read_demo(status, output, backend):
    start = output.find("PSNR on")
    if status != 0:
        yield problem("demo", "time ran out" if status is None else output)
    elif start < 0 or f"({backend} backend)" not in output:
        yield Problem(FAILED, "demo", f"{output}\nIt did not run on the {backend} backend.")
    else:
        heading, *results = (" ".join(line.split()) for line in output[start:].splitlines())
        yield Summary("Demo", f"{heading}: {'; '.join(line for line in results if line.endswith('dB'))}")


def tests_and_demo(machine, deadline, parts):
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as running:
        folder, outcomes = Path(name), Path(name) / "outcomes"
        demo = [
            "examples/denoise.py",
            "--device",
            machine.device,
            "--out",
            folder,
            *["--quick"] * machine.toy,
        ]
        chosen, settings = toy_tests(machine.on_gpu) if machine.toy else (["tests"], {})
        tests = pytest_arguments(machine.device, outcomes, chosen, in_parallel=not machine.toy)
        started = {
            part: running.enter_context(contextlib.closing(Command(arguments, folder / f"{part}.log", env)))
            for part, arguments, env in (("tests", tests, settings), ("demo", demo, {}))
            if part in parts
        }
        if "demo" in started:
            yield from read_demo(*started["demo"].result(deadline), "triton" if machine.on_gpu else "numba")
        if "tests" in started:
            yield from read_tests(*started["tests"].result(deadline), outcomes)
