"""Costs beside the plain step: starting up, building and planning, derived operators, and long runs."""

import argparse
import functools
import os
import subprocess
import sys
import tempfile

import numpy as np
import scipy.sparse
import torch

import structmat as sm

from . import timing


def stepper(pattern, batch, f=None):
    """A training step of `f(theta, x)`, by default the plain product, on data that is the same each time."""
    torch.manual_seed(0)
    theta = torch.rand(pattern.n_params, requires_grad=True)
    x, g = torch.randn(batch, pattern.shape[1], requires_grad=True), torch.randn(batch, pattern.shape[0])

    def step():
        y = f(theta, x) if f else sm.Operator(pattern, theta).matvec(x)
        return y, *torch.autograd.grad(y, (theta, x), g)

    return step


def require_equal(a, b):
    if not all((p - q).norm() <= 1e-4 * q.norm() for p, q in zip(a, b, strict=True)):
        raise SystemExit("wrong result")


def huge_grid():
    stepper(sm.grid((64, 64)), 1)()  # loading the kernel is counted under `startup`
    n, state = 4096, {}
    # A virtual machine's first touch of its memory can cost ten times a later one, whoever makes it.
    np.ones(1 << 28)

    def first():
        theta, x = torch.rand(2 * n * (n - 1), requires_grad=True), torch.rand(n * n, requires_grad=True)
        g = torch.rand(n * n)

        def step():
            if "pattern" not in state:
                state["pattern"] = sm.grid((n, n))
            torch.autograd.grad(sm.Operator(state["pattern"], theta) @ x, (theta, x), g)

        state.update(first=timing.seconds(step), step=step, data=2 * theta.nbytes + 4 * x.nbytes)

    peak = timing.peak_bytes(first)
    later = timing.medians({"structmat": state["step"]}, 2)["structmat"]
    print(
        f"4096² grid: building it and the first step take {state['first'] / later:.2f} steps of {later * 1e3:.0f} ms"
    )
    print(f"  peak memory grows by {peak / state['data']:.2f}x the bytes of θ, x, y and their gradients")


def derived():
    pattern = sm.grid((512, 512))
    forms = {
        "plain": lambda W: W,
        "laplacian()": lambda W: W.laplacian(),
        "normalize('abs')": lambda W: W.normalize("abs"),
    }

    def step(form, backend):
        return stepper(
            pattern, 16, lambda theta, x: form(sm.Operator(pattern, theta, backend=backend)).matvec(x)
        )

    for form in forms.values():
        require_equal(step(form, "auto")(), step(form, "scatter")())
    times = timing.medians({name: step(form, "auto") for name, form in forms.items()}, 6)
    for name, time in times.items():
        print(
            f"512² grid, batch 16, {name}: {time * 1e3:.1f} ms, {time / times['plain']:.2f}x the plain step"
        )


def connectome():
    nodes, edges, kinds = 45_669, 1_500_000, 604
    graph = sm.random(nodes, density=edges / nodes**2, seed=0)
    factors, kind = torch.randn(edges), torch.randint(kinds, (edges,))
    pattern, (rows, cols) = graph.scale(factors).tie(kind), graph.endpoints()

    def by_hand(theta, x):
        messages = factors * theta.index_select(0, kind) * x.index_select(1, cols)
        return torch.zeros_like(x).index_add_(1, rows, messages)

    steps = {"structmat": stepper(pattern, 4), "peer": stepper(pattern, 4, by_hand)}
    require_equal(steps["structmat"](), steps["peer"]())
    times = timing.medians(steps, 6)
    print(
        f"connectome: {times['structmat'] * 1e3:.1f} ms, {times['peer'] / times['structmat']:.1f}x gather and index_add"
    )


def planning():
    stepper(sm.random(5000, fan_in=3, seed=0, symmetric=False).tie(np.arange(15000)[::-1]), 1)()
    for edges in (10**6, 10**7):
        n = edges // 10
        index = torch.stack(sm.random(n, density=edges / n**2, seed=0).endpoints())[:, torch.randperm(edges)]
        theta, x = torch.rand(edges, requires_grad=True), torch.rand(n, requires_grad=True)

        def ours(index=index, n=n, theta=theta, x=x):
            torch.autograd.grad(sm.Operator(sm.graph(index, n_nodes=n), theta) @ x, (theta, x), x)

        def theirs(index=index, n=n, theta=theta):
            scipy.sparse.coo_array((theta.detach().numpy(), tuple(index.numpy())), (n, n)).tocsr().T.tocsr()

        a, b = (min(timing.seconds(f) for _ in range(3)) for f in (ours, theirs))
        peak = timing.peak_bytes(ours) / 1e6
        print(
            f"{edges:,} edges: building and a first step take {a:.2f} s and {peak:.0f} MB, {a / b:.1f}x SciPy"
        )

        def normalised(graph, theta=theta, x=x):
            W = sm.Operator(graph, theta).add_diagonal(1.0).normalize("sym")
            torch.autograd.grad(W @ x, (theta, x), x)

        make = functools.partial(sm.graph, index, n_nodes=n)
        kept = make()
        ways = lambda make=make: normalised(make()), functools.partial(normalised, kept)
        a, b = (min(timing.seconds(f) for _ in range(3)) for f in ways)
        print(f"  normalised as in a GCN: {a:.2f} s on a new graph, and {b:.3f} s on one that is kept")


STARTUP = """
import time, torch
start = time.perf_counter()
import structmat as sm
imported = time.perf_counter()
p = sm.{}
theta, x = torch.rand(p.n_params, requires_grad=True), torch.rand(64, p.shape[1], requires_grad=True)
sm.Operator(p, theta).matvec(x).sum().backward()
print(imported - start, time.perf_counter() - imported)
"""


def startup():
    for builder in ("grid((64, 64))", "random(1000, density=0.02, seed=0)", "triangular(500)"):
        with tempfile.TemporaryDirectory() as folder:
            command, env = (
                [sys.executable, "-c", STARTUP.format(builder)],
                {**os.environ, "NUMBA_CACHE_DIR": folder},
            )
            (_, cold), (imported, warm) = (
                map(float, subprocess.check_output(command, env=env).split()) for _ in "12"
            )
        print(f"{builder}: import {imported:.2f} s, first step {cold:.1f} s cold and {warm:.2f} s warm")


def long_run():
    for new_patterns in (False, True):
        step, sizes = stepper(sm.random(200, fan_in=5, seed=0), 8), []
        for count in (500, 10_000):
            for seed in range(count):
                (stepper(sm.random(200, fan_in=5, seed=seed), 8) if new_patterns else step)()
            sizes.append(timing.resident())
        what = "a new pattern each step" if new_patterns else "one pattern"
        print(f"10,000 steps with {what}: memory grows by {(sizes[1] - sizes[0]) / 1e6:.1f} MB")


PARTS = {f.__name__: f for f in (huge_grid, derived, connectome, planning, startup, long_run)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    print(timing.describe())
    for part in parser.parse_args().parts or PARTS:
        PARTS[part]()
