"""The kernels compile for real cards, with no GPU.

Plans run on meta tensors, and Triton's own launcher binds their arguments, so each kernel gets exactly the
specialisation of a real launch. Only the launch itself is left out.
"""

import importlib
import pkgutil
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import structmat as sm
from structmat.kernels import triton_backend
from structmat.kernels.plan import Sizes
from structmat.operator import edges
from tests.helpers import LAYOUTS, chooser, pattern_named
from tests.kernels.triton_helpers import extremes_of, in_layout


def all_kernels():
    """Found by search, so that a new kernel cannot be left out."""
    names = (module.name for module in pkgutil.iter_modules(triton_backend.__path__))
    modules = (importlib.import_module(f"{triton_backend.__name__}.{name}") for name in names)
    found = (item for module in modules for item in vars(module).values())
    return {item.__name__ for item in found if isinstance(item, triton.JITFunction)} - {"_probe"}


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
        # Triton 3.6 spills 16 bytes in this one kernel.
        allowed = 16 * (triton.__version__.startswith("3.6.") and kernel.name == "sum_blocks")
        stack = int(re.search(r"STACK:(\d+)", usage)[1])
        assert stack <= allowed and "LOCAL:0 " in usage, f"{kernel.name} spills registers: {usage}"


#: For what does not depend on the architecture.
on_one = pytest.mark.parametrize("compiled", [90], indirect=True, ids="sm_{}".format)


def tensors(pattern, dtype, sizes):
    theta = torch.empty(sizes.matrices, pattern.n_params, dtype=dtype, device="meta")
    return theta, *(theta.new_empty(sizes.matrices, sizes.batch, n, sizes.features) for n in pattern.shape)


def step(pattern, layout, dtype, *sizes, calls=("product", "backward", "outer")):
    sizes = Sizes(*sizes)
    theta, y, x = tensors(pattern, dtype, sizes)
    plan = chooser(in_layout(pattern, layout, "meta"), "triton", "meta").plan(sizes, x)
    if "product" in calls:
        plan.product(theta, x, y, sizes, False, True)
    if "backward" in calls:
        plan.backward(theta, y, x, torch.empty_like(theta), torch.empty_like(x), sizes, False, True)
    if "outer" in calls:
        plan.outer(y, x, torch.empty_like(theta), sizes)


def extremes_step(pattern, dtype, *sizes):
    sizes, plan = Sizes(*sizes), extremes_of(pattern, "meta")
    theta, y, x = tensors(pattern, dtype, sizes)
    winners = y.view(torch.int64 if dtype == torch.float64 else torch.int32)
    plan.forward(theta, x, y, winners, sizes, -1)
    for dx in (x, None):
        plan.backward(theta, x, winners, y, theta, dx, sizes)


def blocks_step(size, dtype, *sizes):
    blocks = sm.kron(sm.random(300, fan_in=14, seed=0), sm.dense(size))
    chooser(blocks, "triton", "meta").plan_named("channels").inner.by_row.method_for = lambda _: "blocks"
    step(blocks, "channels", dtype, *sizes, calls=["product"])


def names(compiled):
    return {kernel.name for kernel in compiled.values()}


def long_row():
    return sm.Pattern((2, 99), [0] * 99, range(99))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_every_kernel_in_every_dtype(compiled, dtype):
    step(sm.grid((40, 600)).laplacian(), "runs", dtype, 1, 16, 1)
    step(LAYOUTS["rows"](), "rows", dtype, 1, 1, 64)
    step(pattern_named.__wrapped__("half full"), "panels", dtype, 1, 8, 1, calls=["product"])
    blocks_step(4 if dtype.itemsize > 2 else 32, dtype, 1, 1, 16)
    if dtype.itemsize > 2:  # half types are widened before `reduce`
        extremes_step(long_row(), dtype, 1, 1, 64)
    assert all_kernels() - names(compiled) == (set() if dtype.itemsize > 2 else {"best_of_pieces"})


@on_one
def test_sizes_of_one(compiled):
    step(sm.grid((1, 2)), "runs", torch.float32, 1, 1, 1)
    step(sm.Pattern(1, [0], [0], coefs=[2.0]), "rows", torch.float32, 1, 1, 1)
    extremes_step(sm.Pattern(1, [0], [0]), torch.float32, 1, 1, 1)
    blocks_step(1, torch.float32, 1, 1, 1)
    assert names(compiled) == all_kernels()


@on_one
def test_differences(compiled):
    for pattern in (sm.grid((40, 600)), sm.random(50, fan_in=20, seed=0)):
        differences, sizes = sm.Pattern._of(edges._differences(pattern._structure)), Sizes(1, 1, 16)
        theta, y, x = tensors(differences, torch.float32, sizes)
        chooser(differences, "triton", "meta").plan(sizes, x).backward(
            theta, y, x, theta, x, sizes, False, True
        )
    assert names(compiled) == {"sum_pieces", "term_dots", "sweep_product", "sweep_outer"}


def test_64_bit_offsets_with_odd_sizes(compiled):
    """The most registers: float64 values, 64-bit addresses and no vector loads."""
    step(sm.grid((40, 600)).laplacian(), "runs", torch.float64, 3, 2**10 + 1, 67)
    step(LAYOUTS["rows"](), "rows", torch.float64, 3, 2**21 + 1, 67)
    step(pattern_named.__wrapped__("skew"), "panels", torch.float64, 2**20, 1, 1, calls=["product"])
    extremes_step(long_row(), torch.float64, 3, 2**23 + 1, 67)
    blocks_step(67, torch.float64, 3, 2**10 + 1, 67)
    assert names(compiled) == all_kernels()


@on_one
def test_shared_runs_and_panels(compiled):
    step(
        sm.block_diag(sm.grid((9, 70)), sm.circulant(99, [0, 1])),
        "runs",
        torch.float16,
        2,
        1,
        64,
        calls=["outer"],
    )
    step(sm.triangular(3000, unit=True), "panels", torch.float16, 1, 8, 1)
    assert names(compiled) == {"sum_pieces", "sweep_product", "sweep_outer"}


@pytest.mark.parametrize("features", [1, 4, 100])
@on_one
def test_rows_of_awkward_widths_load_vectors_and_wait_at_no_barrier(compiled, features):
    step(sm.random(50, fan_in=20, seed=0), "rows", torch.float32, 1, 1, features, calls=["product", "outer"])
    assert names(compiled) == {"sum_pieces", "term_dots"}
    for kernel in compiled.values():
        loop = re.search(r"^(\$L__BB\w+):.*bra(\.uni)?\s+\1;", kernel.asm["ptx"], re.DOTALL | re.MULTILINE)[0]
        assert not re.search(r"\bbar(rier)?\.", loop)
        assert features == 1 or re.search(r"ld\.global\.v[24]\.b32", loop)


def test_large_blocks_in_single_precision(compiled):
    blocks_step(32, torch.float32, 1, 64, 1)
    assert names(compiled) == {"sum_blocks"}


def test_the_probe_compiles(compiled):
    triton_backend.run_probe("meta")
    assert names(compiled) == {"_probe"}
