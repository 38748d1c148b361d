"""structmat as a guest: threads, forks, imports, memory, caches and other CPUs."""

import gc
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import networkx as nx
import pytest
import torch

import structmat as sm
from tests.helpers import LAYOUTS, choosers, close, leaf, run_python


def step(pattern, theta, x, backend="auto"):
    y = sm.Operator(pattern, theta, backend=backend).matvec(x)
    return y, *torch.autograd.grad(y, (theta, x), y.detach())


THREADED = {
    "star": lambda: sm.graph(nx.star_graph(100_000)).tie([0] * 100_000),
    "grid": lambda: sm.grid((100, 130)),
    "small grid": lambda: sm.grid((40, 40), radius=3),
    "shared grid": lambda: sm.grid((100, 130), share=True),
    "random": lambda: sm.random(3000, fan_in=9, seed=0),
    "long columns": lambda: sm.random((3000, 400), density=0.1, seed=0),
    "nearly full": lambda: sm.random((333, 401), density=0.9, seed=0),
}


@pytest.mark.parametrize("name", THREADED)
def test_same_bits_on_every_run_and_thread_count(name):
    p, threads = THREADED[name](), torch.get_num_threads()
    inputs = leaf(p.n_params, dtype=torch.float32), leaf(20, p.shape[1], dtype=torch.float32)
    first = step(p, *inputs)
    close(first, step(p, *inputs, "scatter"), 1e-3)
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            assert all(map(torch.equal, step(p, *inputs), first))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_same_bits_where_sums_span_several_tiles(dtype):
    p, threads = sm.random(6000, fan_in=21, seed=0), torch.get_num_threads()
    inputs, results = (leaf(p.n_params, dtype=dtype), leaf(192, 6000, dtype=dtype)), []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(step(p, *inputs))
    finally:
        torch.set_num_threads(threads)
    assert all(all(map(torch.equal, result, results[0])) for result in results)


def test_fork_before_the_first_product():
    code = """
        import multiprocessing, torch, structmat as sm
        torch.set_num_threads(2)
        p = sm.grid((128, 128))
        theta, x = torch.rand(p.n_params), torch.rand(8, 128 * 128) + 1
        child = multiprocessing.get_context("fork").Process(target=lambda: sm.Operator(p, theta).matvec(x))
        child.start()
        child.join(120)
        print(child.exitcode)
        child.kill()
    """
    assert run_python(code).strip() == "0"


def test_several_threads_share_new_patterns():
    for make in (THREADED["grid"], THREADED["random"], LAYOUTS["panels"]):
        p = make()
        inputs = [(leaf(p.n_params), leaf(9, p.shape[1])) for _ in range(8)]
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda pair, p=p: step(p, *pair), inputs))
        for pair, result in zip(inputs, results, strict=True):
            close(result, step(p, *pair, "scatter"))


def test_process_state_is_left_alone_and_forks_work():
    run_python("""
        import multiprocessing, sys, torch
        before = set(sys.modules)
        import structmat as sm
        heavy = {"numba", "scipy", "networkx", "matplotlib", "triton", "pandas", "safetensors", "torch._dynamo"}
        assert not heavy & (set(sys.modules) - before), heavy & set(sys.modules)

        torch.set_num_threads(3)
        p = sm.grid((200, 200))
        W, x = sm.Operator(p, torch.rand(p.n_params)), torch.rand(8, 40000)
        want = W.matvec(x)
        assert W.backend == "numba" and torch.get_num_threads() == 3 and "torch._dynamo" not in sys.modules
        assert multiprocessing.get_start_method(allow_none=True) is None
        from structmat.simd import launch
        assert launch._parallel_for is not None

        loader = torch.utils.data.DataLoader(
            [x] * 4, collate_fn=lambda batch: W.matvec(batch[0]),
            num_workers=2, multiprocessing_context="fork", timeout=120
        )
        assert [torch.equal(y, want) for y in loader] == [True] * 4
    """)


def test_work_after_the_main_thread_has_ended(tmp_path):
    (tmp_path / "path.csv").write_text("source,target,weight\n0,1,5\n1,2,7\n")
    code = """
        import atexit, threading, torch, structmat as sm
        def work():
            print((sm.read("path.csv", dtype=torch.float32) @ torch.ones(3)).tolist())
        atexit.register(work)
        threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()
    """
    assert run_python(code, cwd=tmp_path).splitlines() == ["[0.0, 5.0, 7.0]"] * 2


def test_kernels_on_a_cpu_with_only_baseline_vectors():
    code = """
        import torch
        from tests import helpers
        from tests.kernels import test_contract as contract
        from structmat.simd import registers
        assert registers.REGISTER == 16
        for name in ("grid", "sparse"):
            for form in (contract.FORMS[2], contract.FORMS[5]):
                contract.check_form(helpers.pattern_named(name), "numba", "cpu", *form, torch.float32)
        contract.check_form(helpers.LAYOUTS["panels"](), "numba", "cpu", *contract.FORMS[4], torch.float32)
    """
    run_python(code, env={"NUMBA_CPU_NAME": "generic"})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_plans_go_with_their_pattern(layout, backend, device):
    p, other = LAYOUTS[layout](), LAYOUTS[layout]()
    theta, x = leaf(p.n_params, device=device), leaf(p.shape[1], device=device)

    def use(p):
        W = sm.Operator(p, theta, backend=backend)
        V = (sm.Operator(other, theta, backend=backend) + W).normalize("col")
        (W @ x + V @ x).sum().backward()
        return [weakref.ref(plan) for op in (W, V) for plan in choosers(op.pattern)]

    use(LAYOUTS[layout]())  # compiling leaves cycles of its own
    gc.disable()
    try:
        plans = use(p)
        del p
        assert len(plans) >= 2 and not any(plan() for plan in plans)
    finally:
        gc.enable()


@pytest.mark.parametrize(("new_patterns", "steps"), [(False, 4000), (True, 500)])
def test_memory_stays_flat(new_patterns, steps):
    p, theta, x = sm.grid(30), leaf(29), leaf(30)
    step(p, theta, x)
    tracemalloc.start()
    try:
        sizes = []
        for count in (100, steps // 2, steps // 2):
            for _ in range(count):
                step(sm.grid(30) if new_patterns else p, theta, x)
            gc.collect()
            sys._clear_type_cache()  # it holds a bounded number of attribute names
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert min(sizes[1] - sizes[0], sizes[2] - sizes[1]) < 15_000  # a table may be resized in one of them
