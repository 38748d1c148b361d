"""Compiled kernels on disk: one file each, named by content and checked whole before any of it is used.

Numba's own cache hands a damaged file to LLVM, which crashes or runs it.
"""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys


@global_compiler_lock
def load_or_compile(name: str, compile_kernel: Callable[[], Any]) -> int:
    """The address of the C function that `name` stands for. Its code stays in memory until the process ends."""
    codegen = cpu_target.target_context.codegen()
    target = (numba.__version__, llvmlite.__version__, sys.implementation.cache_tag, codegen.magic_tuple())
    key = f"{name}_{hashlib.sha256(repr(target).encode()).hexdigest()[:10]}"
    with contextlib.suppress(OSError, RuntimeError):  # not there yet, or no folder can be written
        data = (_folder() / f"{key}.kernel").read_bytes()
        if data[:32] == _checksum(key, data[32:]):
            rtsys.initialize(cpu_target.target_context)  # a kernel's error path refers to its symbols
            symbol, code = pickle.loads(data[32:])
            return codegen.unserialize_library(code).get_pointer_to_function(symbol)
    compiled = compile_kernel()
    assert not compiled._library.has_dynamic_globals, "an address in the code is void in another process"
    data = pickle.dumps((compiled.native_name, compiled._library.serialize_using_object_code()))
    with contextlib.suppress(OSError, RuntimeError):
        draft = _folder() / f"{uuid.uuid4().hex}.tmp"
        try:
            draft.write_bytes(_checksum(key, data) + data)
            draft.replace(draft.with_name(f"{key}.kernel"))
        finally:
            draft.unlink(missing_ok=True)
    return compiled.address


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _folder() -> Path:
    """Where Numba would cache this module, except that all installs share a `NUMBA_CACHE_DIR`."""
    folder = Path(FunctionCache(_folder).cache_path)
    return folder.parent if folder.parent == Path(numba.config.CACHE_DIR) else folder
