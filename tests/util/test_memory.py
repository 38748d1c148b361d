"""Repeated algebra keeps memory flat, and what cannot fit is refused before it is tried."""

import gc
import operator
import sys
import tracemalloc
import weakref

import pytest
import torch

import structmat as sm
from structmat._util import memory
from tests.helpers import choosers, close, run_python

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sets ulimit -v")


def ones(p):
    return sm.Operator(p, torch.ones(p.n_params))


def test_derivations_reach_a_fixed_point():
    for p in (sm.random(40, fan_in=3, seed=0), sm.grid((5, 6), symmetric=False, periodic=True)):
        assert p.T.T is p
        W, seen = ones(p), []
        for _ in range(6):
            W = W.normalize("row").normalize("col").normalize("sym")
            seen.append(W.pattern)
        assert seen[-1] is seen[1]


def test_a_transpose_shares_its_plans():
    p = sm.random((30, 40), fan_in=3, seed=0)
    ones(p).T @ torch.ones(30)
    assert (
        len(choosers(p)) == 1 and choosers(p)[0] in p._cached().values() and not p.T._structure._cache.entries
    )


def test_a_long_sum_on_every_step_is_planned_once():
    parts = [ones(sm.random(9, fan_in=2, seed=seed)) for seed in range(20)]
    keys = [W.pattern._cache.key for W in (sum(parts[1:], parts[0]) for _ in range(5))]
    assert keys[-1] == keys[-2]


@pytest.mark.parametrize("combine", [operator.add, operator.matmul])
@pytest.mark.parametrize("side", [1, -1])
def test_a_loop_keeps_only_its_first_results(combine, side):
    fixed, start = ones(sm.diagonals(40, [1])), ones(sm.diagonals(40, [0]))
    W, want, made = start, torch.eye(40), []
    for _ in range(30):
        W, want = combine(*(fixed, W)[::side]), combine(*(fixed.to_dense(), want)[::side])
        made.append(weakref.ref(W.pattern))
    close(W.to_dense(), want)
    assert sum(pattern() is not None for pattern in made) <= 10


@pytest.mark.parametrize("combine", [operator.add, operator.matmul])
@pytest.mark.parametrize("side", [1, -1])
def test_a_fixed_operator_forgets_its_passing_partners(combine, side):
    fixed, counts = ones(sm.triangular(3)), []
    for _ in range(2):
        for _ in range(100):
            combine(*(fixed, ones(sm.Pattern(3, [0], [1])))[::side])
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 50


@linux
def test_resident_memory_stays_flat():
    run_python("""
        import torch, structmat as sm
        from benchmarks.timing import resident
        peak = lambda: resident("VmHWM") / 1e6
        ones = lambda p: sm.Operator(p, torch.ones(p.n_params))
        p, parts = sm.random(20_000, fan_in=10, seed=0), [sm.random(500, fan_in=2, seed=s) for s in range(250)]

        def repeat(W, step, count):
            for k in range(count):
                W = step(W, k)
            return W.degree()

        loops = [
            (p, lambda W, k: W.normalize("row").normalize("col"), 20),
            (p, lambda W, k: torch.tensor(0.999) * W, 1000),
            (parts[0], lambda W, k: W + ones(parts[k]), 250),
            (parts[1], lambda W, k: (V := W + ones(parts[k])) * V.degree().sum().sign(), 120),
            (p, lambda W, k: W.add_diagonal(1.0), 40),
        ]
        for start, step, count in loops:
            repeat(ones(start), step, 3)
            before = peak()
            repeat(ones(start), step, count)
            assert peak() - before < 160, (count, peak() - before)
    """)


@linux
def test_requests_that_cannot_fit():
    run_python(
        """
        import resource, pytest, torch, structmat as sm
        resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))
        small, wide = sm.random(1000, fan_in=100, seed=0), sm.circulant(30_000)
        for request in [
            lambda: sm.triangular(3).select([2] * 15000, [0] * 15000),
            lambda: sm.Pattern(10**12, [], []).select(slice(None, None, 2), [0]),
            lambda: sm.block_diag(*[small] * 5000),
            lambda: sm.block_diag(small, wide),
            lambda: sm.Operator(sm.circulant(10**5), torch.ones(10**5)).normalize("row"),
            lambda: sm.grid((600, 600, 600), radius=4, connectivity=3),
            lambda: sm.grid((600, 600, 600), radius=4, connectivity=3, periodic=True, symmetric=False),
            lambda: sm.random(10**10, fan_in=0, seed=0),
            lambda: sm.random(10**9, density=0, symmetric=True, seed=0),
            lambda: sm.convolution((300, 300), 16, 16, 3, share=False),
            lambda: sm.linalg.logdet(sm.Operator(sm.toeplitz(30_000), torch.ones(59_999))),
        ]:
            with pytest.raises(MemoryError, match="would need"):
                request()
        from benchmarks.timing import resident
        assert resident("VmHWM") < 1e9
    """
    )


@pytest.mark.parametrize(
    ("line", "file"), [("0::/a/b", "a/memory.max"), ("4:cpu,memory:/a", "memory/a/memory.limit_in_bytes")]
)
def test_control_groups(line, file, tmp_path):
    for name, text in {
        "proc/self/cgroup": line,
        f"sys/fs/cgroup/{file}": "123456\n",
        "sys/fs/cgroup/memory.max": "max\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory._machine_size(tmp_path) == 123456


def test_messages_do_not_walk_the_terms():
    huge = sm.symmetric(100_000).laplacian()
    assert "terms=20000000000" in repr(huge) and "terms=" in repr(
        sm.Operator(huge, torch.empty(huge.n_params, device="meta"))
    )
    with pytest.raises(ValueError, match="20000000000 terms"):
        sm.Operator(huge, torch.ones(3))


SPECKLED = torch.rand(40, 40, 20, generator=torch.Generator().manual_seed(0)) < 0.7
WIDE = {"radius": 2, "connectivity": 3}
LARGE = {
    "grid": lambda: sm.grid((40, 40, 20), **WIDE),
    "periodic": lambda: sm.grid((40, 40, 20), **WIDE, symmetric=False, periodic=True),
    "masked": lambda: sm.grid((40, 40, 20), **WIDE, mask=SPECKLED),
    "one offset": lambda: sm.grid((50_000, 3), offsets=[(0, 1)], symmetric=False),
    "one pair of offsets": lambda: sm.grid((50_000, 3), offsets=[(0, 1)]),
    "circulant": lambda: sm.circulant(50_000),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_builder_asks_for_the_memory_that_it_takes(name, monkeypatch):
    def peak_of_building():
        tracemalloc.start()
        try:
            LARGE[name]()
            return tracemalloc.get_traced_memory()[1]
        except MemoryError:
            return -tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    needed = peak_of_building()
    monkeypatch.setattr(memory, "_machine_size", lambda: 1.7 * needed)
    assert peak_of_building() > 0
    monkeypatch.setattr(memory, "_machine_size", lambda: 0.95 * needed)
    assert -needed / 10 < peak_of_building() < 0


def test_many_small_parts_are_refused_before_all_are_listed(monkeypatch):
    blocks = sm.block_diag(*[sm.convolution((20, 20), 4, 4, 3)] * 1000)  # 170 MB of runs
    monkeypatch.setattr(memory, "_machine_size", lambda: 10**7)
    tracemalloc.start()
    try:
        with pytest.raises(MemoryError, match="would need"):
            blocks.terms  # noqa: B018
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
