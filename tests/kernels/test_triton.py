"""The Triton kernels in the interpreter, which has to be chosen before Triton is imported."""

import re

import pytest

from tests.helpers import ROOT, run_python


def test_kernels_in_the_interpreter(pytestconfig):
    pytest.importorskip("triton")
    if pytestconfig.getoption("device").startswith("cuda"):
        pytest.skip("the same tests run on the GPU itself")
    arguments = [
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "--backend",
        "triton",
        "tests/kernels/test_triton_kernels.py",
    ]
    output = run_python(
        f"import pytest; raise SystemExit(pytest.main({arguments}))",
        env={"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""},
        cwd=ROOT,
    )
    assert re.search(r"^\d+ passed", output, re.MULTILINE) and "skipped" not in output
