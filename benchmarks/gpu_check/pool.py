"""Worker processes for the races. Several prepare a case each at once, and then take turns to time it."""

import importlib
import math
import multiprocessing
import os
import time
import traceback

from .findings import FAILED, NOT_RUN, Problem, problem
from .report import TARGETED

MOST_WORKERS = 8
#: The most seconds to build, plan and compile one case, and to check and time it.
PREPARE, RACE = 180, 45
#: The seconds that a wave of cases is thought to take, with compiled peers and without.
FULL_WAVE, PLAIN_WAVE = 70, 30


def serve(module, connection):
    """Call the module's generators as asked, and send what they yield. `None` ends an answer."""
    while True:
        try:
            name, where, *args = connection.recv()
        except EOFError:
            return
        try:
            for finding in getattr(importlib.import_module(module), name)(*args):
                connection.send(finding)
        except Exception:
            connection.send(problem(where, traceback.format_exc()))
        connection.send(None)


class Worker:
    """Its process starts on first use, and again after `close`."""

    def __init__(self, module):
        self.module, self.process = module, None

    def send(self, name, where, *args):
        if self.process is None or not self.process.is_alive():
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=serve, args=(self.module, theirs))
            self.process.start()
            theirs.close()
        self.where, self.problems = where, []
        self.connection.send((name, where, *args))

    def answer(self, deadline):
        try:
            while self.connection.poll(max(0, deadline - time.monotonic())):
                if (finding := self.connection.recv()) is None:
                    return
                if isinstance(finding, Problem):
                    self.problems.append(finding)
                yield finding
            reason = "time ran out"
        except (EOFError, ConnectionError):
            self.process.join(5)
            reason = f"its process died, with status {self.process.exitcode}"
        self.close()
        self.problems.append(Problem(FAILED, self.where, reason))
        yield self.problems[-1]

    @property
    def is_prepared(self):
        """Whether the last answer ran to its end, with at most some peers left out."""
        return self.process is not None and not any(found.where == self.where for found in self.problems)

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None


class Pool:
    def __init__(self, module, count=None):
        self.workers = [
            Worker(module) for _ in range(count or max(1, min(MOST_WORKERS, os.cpu_count() // 2)))
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.close()

    def ask(self, name, *args, deadline):
        self.workers[0].send(name, name, *args)
        return self.workers[0].answer(min(deadline, time.monotonic() + PREPARE))

    def race(self, machine, cases, deadline):
        waiting = list(cases)
        while waiting and time.monotonic() < deadline:
            wave = list(zip(self.workers, waiting, strict=False))
            del waiting[: len(wave)]
            later = math.ceil(len(waiting) / len(self.workers))
            has_time = deadline - time.monotonic() > FULL_WAVE + later * PLAIN_WAVE
            for worker, case in wave:
                worker.send("prepare", case, case, machine, has_time or case in TARGETED)
            # One slow case must leave the others of its wave the time to race.
            until = time.monotonic() + min(PREPARE, 0.7 * (deadline - time.monotonic()))
            for worker, _ in wave:
                yield from worker.answer(until)
            for worker, case in wave:
                if worker.is_prepared:
                    worker.send("race", case)
                    yield from worker.answer(min(deadline, time.monotonic() + RACE))
                if machine.on_gpu and any(found.kind != NOT_RUN for found in worker.problems):
                    worker.close()  # an error can leave its CUDA context unusable
        if waiting:
            yield Problem(FAILED, ", ".join(waiting), "time ran out before their turn")
