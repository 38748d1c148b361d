"""Compiling kernels, and running them on torch's threads.

A kernel is a serial function of a range of tasks. `torch_parallel_for`, from torch's stable C interface,
shares the tasks out. Numba's own thread pool is never started: it would compete with torch's spinning
threads, change torch's thread count, fix multiprocessing's start method and die in forked workers.
No two tasks write to one result, and tasks do not depend on the thread count, so neither do the results.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import inspect
import struct
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .. import simd
from .._util import threads
from . import registers
from .disk_cache import load_or_compile

# A kernel's annotations say how its arguments are passed. These come with each launch, as does `int`:
Reals: TypeAlias = Any  # the address of values of the kernel's dtype
Doubles: TypeAlias = Any  # the address of float64 values
Table: TypeAlias = Any  # the address of int64 values
Bytes: TypeAlias = Any  # the address of uint8 values
# These are fixed for each compiled variant, as is `bool`:
Indices: TypeAlias = Any  # an address, of int32 values or, if `wide`, of int64 values
Columns: TypeAlias = Any  # as `Indices` or, if `short`, of uint16 values
Lanes: TypeAlias = Any  # `width` lanes of the kernel's dtype, whose last register may be `masked`

# Less work than this, in multiply-adds, is over before a second thread has started.
PARALLEL_FROM = 40_000
#: Large work is cut into at least this many tasks, whatever the thread count, so that its sums do not change.
MANY_TASKS = 64

_OPTIONS = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy", "_nrt": False}
_REAL = {torch.float32: types.float32, torch.float64: types.float64, torch.complex128: types.complex128}
_TASK_SIGNATURE = types.void(types.int64, types.int64, types.CPointer(types.int64))

#: For kernels and the functions that they call.
inline = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def _find_parallel_for() -> Any:
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"):
        for path in (str(Path(torch.__file__).parent / "lib" / name), name):
            try:
                return ctypes.CDLL(path).torch_parallel_for
            except (OSError, AttributeError):
                continue
    warnings.warn(
        "structmat's CPU kernels run on one thread, because this torch does not export torch_parallel_for. "
        "Install torch 2.11 or later from its own wheels.",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


_parallel_for = _find_parallel_for()
# Arguments are converted here, and the constant ones once. With `argtypes` a call would take twice as long.
_int64 = ctypes.c_int64.from_param
_ZERO, _ONE = _int64(0), _int64(1)

Launch = Callable[..., None]
_Task = ctypes.CFUNCTYPE(None)  # its arguments come converted


class Launcher:
    """One compiled variant of a kernel."""

    def __init__(self, code: int, n_arguments: int) -> None:
        self.address, self.serial = ctypes.c_void_p.from_param(code), _Task(code)
        self.pack = struct.Struct(f"{n_arguments}q").pack

    def __call__(self, n_tasks: int, work: int, *arguments: int) -> None:
        """Run tasks 0 to `n_tasks`. The caller keeps the memory behind each address alive."""
        if work < PARALLEL_FROM or _parallel_for is None or threads.forked:
            self.serial(_ZERO, _int64(n_tasks), self.pack(*arguments))
        elif _parallel_for(_ZERO, _int64(n_tasks), _ONE, self.address, self.pack(*arguments)):
            raise RuntimeError("torch could not start its threads. Try torch.set_num_threads(1).")

    def bind(self, n_tasks: int, work: int, *first: int, holds: Any = None) -> Launch:
        """The launch with its first arguments fixed, for one that is repeated.

        It `holds` the arrays that they point to. Two threads may each make a table, of which its owner keeps one.
        """
        launch = functools.partial(self.__call__, n_tasks, work, *first)
        vars(launch)["holds"] = holds
        return launch


_variants: dict[str, tuple[Any, list[tuple[Any, int | None]]]] = {}


@intrinsic(prefer_literal=True)
def _call_unpacked(typing: Any, name: Any, begin: Any, end: Any, packed: Any) -> Any:
    """Call the variant of this name with its arguments unpacked."""
    function, arguments = _variants[name.literal_value]
    function_type = typing.resolve_value_type(function)
    signature = function_type.get_call_type(typing, (begin, end, *(kind for kind, _ in arguments)), {})

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        values, place = [args[1], args[2]], 0
        for kind, constant in arguments:
            if constant is not None:
                values.append(context.get_value_type(kind)(constant))
                continue
            word = builder.load(builder.gep(args[3], [ir.IntType(64)(place)]))
            values.append(
                word if kind == types.int64 else builder.inttoptr(word, context.get_value_type(kind))
            )
            place += 1
        context.get_function(function_type, signature)(builder, values)

    return types.void(name, begin, end, packed), generate


@functools.cache
def _source_digest(path: str) -> str:
    """Of the files beside a kernel and beside this one. It is in the kernel's name, so no stale code is loaded."""
    files = [file for source in (__file__, path) for file in sorted(Path(source).parent.glob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:10]


def kernel(function: Callable[..., None]) -> Callable[..., Launcher]:
    """Turn `function(begin, end, ...)` into `variant(dtype, **fixed)`, which compiles on first use."""
    parameters = list(inspect.signature(function).parameters.values())[2:]
    dispatcher = inline(function)

    @functools.cache
    def variant(
        dtype: torch.dtype, width: int = 1, masked: bool = False, wide: bool = False, **flags: bool
    ) -> Launcher:
        index = types.int64 if wide else types.int32
        kinds = {
            "Reals": (types.CPointer(_REAL[dtype]), None),
            "Doubles": (types.CPointer(types.float64), None),
            "Table": (types.CPointer(types.int64), None),
            "Bytes": (types.CPointer(types.uint8), None),
            "Indices": (types.CPointer(index), None),
            "Columns": (types.CPointer(types.uint16 if flags.get("short") else index), None),
            "Lanes": (registers.Lanes(_REAL[dtype], width, int(masked)), width),
            "int": (types.int64, None),
        }
        arguments = [
            (types.boolean, int(flags[p.name])) if p.annotation == "bool" else kinds[p.annotation]
            for p in parameters
        ]
        switches = "".join(str(int(flag)) for flag in (masked, wide, *(flags[key] for key in sorted(flags))))
        name = f"{function.__name__}_{_REAL[dtype]}x{width}_{switches}_{_source_digest(inspect.getfile(function))}"
        _variants[name] = dispatcher, arguments
        code = load_or_compile(name, lambda: _compile(name))
        simd.is_running = True
        return Launcher(code, sum(constant is None for _, constant in arguments))

    return variant


def _compile(name: str) -> Any:
    def task(begin: int, end: int, packed: Any) -> None:
        _call_unpacked(name, begin, end, packed)

    task.__qualname__ = name  # Numba names the symbol after it
    return numba.cfunc(_TASK_SIGNATURE, **_OPTIONS)(task)


# An array's first field, after Python's header, is the address of its data. Every compiled extension reads it there,
# so it cannot move. NumPy's own ways to it from Python build a dictionary or an object, and take ten times as long.
_DATA_FIELD, _word_at = object.__basicsize__, ctypes.c_void_p.from_address


def address(array: Any) -> int:
    """Where a contiguous NumPy array's data lies."""
    assert isinstance(array, np.ndarray)
    return _word_at(id(array) + _DATA_FIELD).value or 0
