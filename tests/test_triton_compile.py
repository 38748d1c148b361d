"""The kernels compile for real cards, with no GPU.

Plans run on meta tensors, and Triton's own launcher binds their arguments, so each kernel gets exactly the
specialisation of a real launch. Only the launch itself is left out.
"""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from helpers import LAYOUTS, chooser, pattern_named
from triton.backends.compiler import GPUTarget

import structmat as sm
from structmat.kernels import triton_backend
from structmat.kernels.plan import Sizes

KERNELS = {"sum_pieces", "term_dots", "sweep_product", "sweep_outer"}


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled(request, monkeypatch, tmp_path):
    """Turns launches into compilations for one architecture, and collects the results."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"offline sm_{request.param}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    kernels, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    yield kernels
    for kernel in kernels.values():
        assert f".target sm_{request.param}" in kernel.asm["ptx"]
        assert not re.search(r"^\s*(@\S+\s+)?(atom|red)\.", kernel.asm["ptx"], re.MULTILINE), kernel.name
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "kernel.cubin"]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert "STACK:0 " in usage and "LOCAL:0 " in usage, f"{kernel.name} spills registers: {usage}"


def step(pattern, dtype, *sizes):
    sizes, (n_rows, n_cols) = Sizes(*sizes), pattern.shape
    theta = torch.empty(sizes.matrices, pattern.n_params, dtype=dtype, device="meta")
    y, x = (theta.new_empty(sizes.matrices, sizes.batch, n, sizes.features) for n in (n_rows, n_cols))
    plan = chooser(pattern, "triton", "meta").plan(sizes, x)
    plan.product(theta, x, y, sizes, False, True)
    plan.backward(theta, y, x, torch.empty_like(theta), torch.empty_like(x), sizes, False, True)


def names(compiled):
    return {kernel.name for kernel in compiled.values()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_every_kernel_in_every_dtype(compiled, dtype):
    step(sm.grid((40, 600)).laplacian(), dtype, 1, 16, 1)
    step(LAYOUTS["rows"](), dtype, 1, 1, 64)
    assert names(compiled) == KERNELS


def test_sizes_of_one(compiled):
    step(sm.grid((1, 2)), torch.float32, 1, 1, 1)
    step(sm.Pattern(1, [0], [0]), torch.float32, 1, 1, 1)
    assert names(compiled) == KERNELS


def test_64_bit_offsets_with_odd_sizes(compiled):
    """The most registers: float64 values, 64-bit addresses and no vector loads."""
    step(sm.grid((40, 600)).laplacian(), torch.float64, 3, 2**10 + 1, 67)
    step(LAYOUTS["rows"](), torch.float64, 3, 2**21 + 1, 67)
    assert names(compiled) == KERNELS


def test_long_rows_shared_runs_and_panels(compiled):
    step(pattern_named("star"), torch.float16, 1, 32, 1)
    step(sm.block_diag(sm.grid((9, 70)), sm.circulant(99, [0, 1])), torch.float16, 2, 1, 64)
    step(sm.triangular(600, unit=True), torch.float16, 1, 8, 1)
    step(pattern_named("skew"), torch.float16, 1, 8, 1)
    assert names(compiled) == KERNELS


def test_the_probe_compiles(compiled):
    triton_backend.check("cuda")
    assert names(compiled) == {"_probe"}
