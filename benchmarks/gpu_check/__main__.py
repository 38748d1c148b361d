"""Run the device's tests, the demo and the races on a GPU, and write one report.

Without a GPU it rehearses the same steps on the CPU, at toy sizes.
"""

import argparse
import signal
import sys
import time
import traceback
from pathlib import Path

from . import ROOT, commands, pool
from .findings import FAILED, Problem
from .report import Report

#: The most of the time that the tests and the demo may take. The races get the rest.
TEST_SHARE = 0.4
#: The default limits. A first rehearsal spends minutes on compiling the CPU's kernels.
SECONDS, REHEARSAL_SECONDS = 450, 1200


def check(report, args):
    deadline = report.start + (SECONDS if args.seconds is None else args.seconds)
    with pool.Pool(f"{__package__}.contest", args.workers) as workers:
        report.extend(workers.ask("survey", args.device, args.toy, deadline=deadline))
        if report.machine is None:
            report.extend([Problem(FAILED, "the whole check", "torch or the device cannot be used")])
            return
        if args.seconds is None and not report.machine.on_gpu:
            deadline = report.start + REHEARSAL_SECONDS
        until = time.monotonic() + TEST_SHARE * (deadline - time.monotonic())
        report.extend(commands.tests_and_demo(report.machine, until, args.only))
        if "race" in args.only:
            report.extend(workers.race(report.machine, args.cases or report.machine.cases, deadline))


def main(arguments=None):
    parts = ["tests", "demo", "race"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--device", help="by default cuda if there is a GPU, and otherwise cpu")
    parser.add_argument("--toy", action="store_true", help="toy sizes and few tests, as always on a CPU")
    parser.add_argument("--seconds", type=float, help=f"stop and report after this long; on a GPU, {SECONDS}")
    parser.add_argument("--out", type=Path, default=ROOT / "out", help="the folder for gpu-check.md")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="run only these parts")
    parser.add_argument("--cases", nargs="+", metavar="NAME", help="race only these workloads and jobs")
    parser.add_argument(
        "--workers", type=int, help="how many cases are on the card at once; by default up to 8"
    )
    args = parser.parse_args(arguments)
    report = Report(args.out / "gpu-check.md")
    try:
        check(report, args)
    except (Exception, KeyboardInterrupt):
        report.extend([Problem(FAILED, "the check itself", traceback.format_exc())])
    report.finish()
    print(f"\n{report.verdict()}\nThe report is {report.path}")
    return int(report.failed)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
