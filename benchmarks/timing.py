"""Clocks and memory gauges."""

import ctypes
import importlib.metadata
import platform
import re
import statistics
import time
from pathlib import Path

import torch


def seconds(step, device="cpu"):
    if torch.device(device).type != "cuda":
        start = time.perf_counter()
        step()
        return time.perf_counter() - start
    with torch.cuda.device(device):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        step()
        stop.record()
        stop.synchronize()
    return start.elapsed_time(stop) / 1e3


def medians(steps, budget, device="cpu"):
    """Each step's median time over interleaved rounds, so that a noisy moment hits all alike.

    A timed step follows an untimed one, which warms the caches. A peer that is over 10 times slower than
    the best is timed in two rounds only.
    """
    times = {name: [] for name in steps}
    deadline = time.perf_counter() + budget
    for number in range(300):
        best = min(min(found, default=float("inf")) for found in times.values())
        for name, step in steps.items():
            if number < 2 or name == "structmat" or min(times[name]) < 10 * best:
                if min(times[name], default=0) < 0.3:
                    step()
                times[name].append(seconds(step, device))
        if number >= 4 and time.perf_counter() > deadline:
            break
    return {name: statistics.median(found) for name, found in times.items()}


def resident(field="VmRSS"):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(step, device="cpu"):
    """How far memory rises during `step`. On a CPU that is resident memory, and needs Linux with glibc."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return float("nan")
    before = resident()
    step()
    return resident("VmHWM") - before


def machine_limits(device, side=None):
    """Copy bandwidth in bytes a second (read plus written), and float32 matmul speed in flop a second."""
    side = side or (8192 if torch.device(device).type == "cuda" else 2048)
    source, a = torch.ones(16 * side**2, device=device), torch.ones(side, side, device=device)
    target, b = torch.empty_like(source), torch.empty_like(a)
    copy = min(seconds(lambda: target.copy_(source), device) for _ in range(8))
    multiply = min(seconds(lambda: torch.mm(a, a, out=b), device) for _ in range(8))
    return 2 * source.nbytes / copy, 2 * side**3 / multiply


def processor():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.machine()}, {torch.get_num_threads()} threads"


def describe(device="cpu"):
    hardware = torch.cuda.get_device_name(device) if torch.device(device).type == "cuda" else processor()
    return f"{hardware}; torch {torch.__version__}, numba {importlib.metadata.version('numba')}"
