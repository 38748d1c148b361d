"""Kernels are compiled once for all processes, and a damaged file is never used."""

import ctypes
import random
import shutil

import numba
import pytest

from structmat.simd.disk_cache import load_or_compile
from tests.helpers import ROOT, run_python

# The smallest kernel, which compiles fastest.
PRODUCT = """
    import torch, structmat as sm
    print((sm.Operator(sm.graph([(0, 1), (1, 2)], symmetric=True), torch.ones(2)) @ torch.ones(3)).tolist())
"""


def copy_package(folder):
    shutil.copytree(ROOT / "structmat", folder / "structmat", ignore=shutil.ignore_patterns("__pycache__"))


def test_another_process_and_install_use_the_same_file(tmp_path):
    env = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert run_python(PRODUCT, env=env).strip() == "[1.0, 2.0, 1.0]"
    (file,) = (tmp_path / "cache").rglob("*.*")
    written = file.stat().st_mtime_ns
    copy_package(tmp_path)
    assert (
        run_python(PRODUCT, env={**env, "PYTHONPATH": str(tmp_path)}, cwd=tmp_path).strip()
        == "[1.0, 2.0, 1.0]"
    )
    assert list((tmp_path / "cache").rglob("*.*")) == [file] and file.stat().st_mtime_ns == written


def test_install_where_no_cache_can_be_written(tmp_path):
    copy_package(tmp_path)
    blocked = tmp_path / "structmat/simd/__pycache__"
    blocked.touch()  # a file where the folder would go stops root too
    env = {name: str(blocked) for name in ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR")}
    assert (
        run_python(PRODUCT, env={**env, "PYTHONPATH": str(tmp_path)}, cwd=tmp_path).strip()
        == "[1.0, 2.0, 1.0]"
    )


class Constant:
    """A C function that returns `number`, and counts how often the cache had to ask for it."""

    def __init__(self, number):
        self.name, self.asked = f"constant_{number}", 0
        self.compiled = numba.cfunc("int64()")(lambda: number)

    def compile(self):
        self.asked += 1
        return self.compiled

    def __call__(self):
        return ctypes.CFUNCTYPE(ctypes.c_int64)(load_or_compile(self.name, self.compile))()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def test_any_damage_is_noticed_and_mended(folder):
    seven, eight = Constant(7), Constant(8)
    assert (seven(), eight()) == (7, 8)
    file, other = sorted(folder.glob("*.kernel"))
    good = file.read_bytes()
    damaged = [b"", good[:20], good[:-1], good + b"\0", bytes(len(good)), other.read_bytes()]
    for at in [0, 31, 32, len(good) - 1, *random.Random(0).sample(range(len(good)), 100)]:
        damaged.append(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
    for count, data in enumerate(damaged, 2):
        file.write_bytes(data)
        assert seven() == 7 and seven.asked == count
    assert seven() == 7 and seven.asked == count


def test_a_file_that_cannot_be_replaced_costs_only_time(folder):
    nine = Constant(9)
    assert nine() == 9
    (file,) = folder.glob("*.kernel")
    file.unlink()
    file.mkdir()
    assert nine() == 9 and nine.asked == 2 and not list(folder.glob("*.tmp"))
