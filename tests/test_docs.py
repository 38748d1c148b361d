"""The manual's code, the docstrings' examples and the example scripts all run."""

import doctest
import importlib
import pkgutil
import re
import runpy
import subprocess
import sys

import matplotlib.pyplot as plt
import pytest
import torch

import structmat as sm
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# distributed/test_data_parallel.py starts that example with torchrun.
SCRIPTS = sorted(path for path in (ROOT / "examples").glob("*.py") if path.stem != "distributed")


def blocks(page):
    """Each Python block, with the block of output that follows it, if any."""
    block = r"^```python\n(.*?)^```$(?:\n\n```text\n(.*?)^```$)?"
    return re.findall(block, page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")
    torch.set_default_device(None)  # an example may have set it


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_code_blocks_run_and_print_what_is_shown(page, capsys):
    namespace = {}
    for code, shown in blocks(page):
        if "import pymetis" in code:
            pytest.importorskip("pymetis")
        exec(compile(code, page.name, "exec"), namespace)
        printed = capsys.readouterr().out
        assert printed == shown or not shown
    assert namespace["sm"] is sm


def test_docstring_examples():
    names = [m.name for m in pkgutil.walk_packages(sm.__path__, "structmat.") if ".kernels" not in m.name]
    results = [
        doctest.testmod(importlib.import_module(name), extraglobs={"sm": sm, "torch": torch})
        for name in names
    ]
    assert sum(result.attempted for result in results) > 20
    assert not any(result.failed for result in results)


def test_reference_lists_every_export():
    listed = set(re.findall(r"^::: structmat\.(\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE))
    modules = {"nn", "linalg", "plot", "distributed"}
    inner = {f"{module}.{name}" for module in modules for name in getattr(sm, module).__all__}
    assert listed == set(sm.__all__) - modules | inner


def test_support_table_names_real_tests():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/pytorch.md").read_text(encoding="utf-8")))
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    assert named and named <= set(re.findall(r"^def (test_\w+)", source, re.MULTILINE))


def test_site_builds(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", str(tmp_path / "site")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "constant along its diagonals" in (tmp_path / "site/api/index.html").read_text(encoding="utf-8")


def run_example(script, arguments, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", [str(script), "--quick", "--out", str(tmp_path), *arguments])
    runpy.run_path(str(script), run_name="__main__")
    assert plt.imread(tmp_path / f"{script.stem}.png").std() > 0.05


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_example_runs(script, device, monkeypatch, tmp_path, capsys):
    run_example(script, ["--device", str(device)], monkeypatch, tmp_path)
    printed = capsys.readouterr().out
    assert re.search(r"\d\.\d", printed) and not re.search(r"\b(nan|inf)\b", printed)


def test_graph_network_reads_cora(data, monkeypatch, tmp_path):
    run_example(ROOT / "examples/graph_network.py", ["--data", str(data / "cora.npz")], monkeypatch, tmp_path)
