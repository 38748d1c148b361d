"""What the parts of the check tell the report."""

import importlib.util
import re
from typing import NamedTuple

FAILED, PEER_FAILED, NOT_RUN = "Failures", "Peers that failed", "Not run"


class Machine(NamedTuple):
    device: str
    toy: bool
    hardware: str
    versions: dict
    bandwidth: float  # of a copy, in bytes read and written a second
    cases: list

    @property
    def on_gpu(self):
        return self.device.startswith("cuda")


class Summary(NamedTuple):
    part: str
    text: str


class Timing(NamedTuple):
    case: str
    dtype: str
    mode: str
    seconds: dict  # for each contender
    least_bytes: int | None


class Problem(NamedTuple):
    kind: str
    where: str
    text: str


def problem(where, text, kind=FAILED):
    """An error's text as a finding. It is no failure if its cause is a package that is not installed."""
    for name in re.findall(r"No module named '?(\w+)", text):
        if not importlib.util.find_spec(name):
            return Problem(NOT_RUN, where, f"needs the package {name}")
    return Problem(kind, where, text)
