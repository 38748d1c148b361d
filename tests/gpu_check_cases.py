"""Stands in for `benchmarks.gpu_check.contest` in worker processes, with cases that go wrong in every way."""

import os
import time

from benchmarks.gpu_check.findings import Timing

prepared = []


def prepare(case, machine, compiles):
    prepared[:] = [case]
    if case == "raises":
        raise ValueError("no such pattern")
    if case == "needs a package":
        import a_package_that_nobody_has  # noqa: F401
    return []


def race():
    yield Timing(prepared[0], "float32", "eager", {"structmat": 1.0}, None)
    if prepared == ["crashes"]:
        os._exit(7)
    if prepared == ["hangs"]:
        time.sleep(600)
