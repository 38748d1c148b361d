"""Which backend runs a call, and each structure's plans."""

from __future__ import annotations

import functools
import importlib
import warnings
from typing import NamedTuple

import torch

from .._util.checks import as_choice
from .._util.torch_private import run_while_tracing
from ..pattern.structure import Structure
from .choice import Chooser
from .layouts import LAYOUTS
from .plan import Kernels


class Backend(NamedTuple):
    """A module of this package that has `KERNELS`, a subclass of `Kernels`, and `check(device_type)`.

    `check` raises `ValueError` for a device that the backend does not serve, and `ImportError` or
    `RuntimeError` if it cannot work on this machine.
    """

    module: str
    install: str


BACKENDS = {
    "scatter": Backend(".scatter", ""),
    "numba": Backend(".numba_backend", "pip install numba"),
    "triton": Backend(".triton_backend", "pip install triton"),
    "torch_scatter": Backend(".torch_scatter_backend", "pip install --no-build-isolation torch-scatter"),
}
_FASTEST = {"cpu": "numba", "cuda": "triton"}
_resolved: dict[tuple[str, str], str] = {}


@run_while_tracing
def resolve(name: str, device_type: str) -> str:
    """The backend that serves `name` on this kind of device. It is imported on first use."""
    try:
        return _resolved[name, device_type]
    except (KeyError, TypeError):
        as_choice(name, "backend", ("auto", *BACKENDS))
    if name != "auto":
        _load(name, device_type)
        return _resolved.setdefault((name, device_type), name)
    choice = _FASTEST.get(device_type, "scatter")
    try:
        _load(choice, device_type)
    except (ImportError, RuntimeError) as error:
        warnings.warn(f"structmat is using the slower scatter backend. {error}", RuntimeWarning, stacklevel=3)
        choice = "scatter"
    return _resolved.setdefault((name, device_type), choice)


def _load(name: str, device_type: str) -> None:
    try:
        module = importlib.import_module(BACKENDS[name].module, __package__)
    except (ImportError, OSError) as error:  # OSError: a library built for another torch
        raise ImportError(
            f"The {name} backend cannot be loaded ({error}). Install it with: {BACKENDS[name].install}"
        ) from error
    if device_type != "meta":
        module.check(device_type)


def kernels_for(backend: str, device: torch.device) -> Kernels:
    return kernels_class(backend)(device)


@functools.cache
def kernels_class(backend: str) -> type[Kernels]:
    return importlib.import_module(BACKENDS[backend].module, __package__).KERNELS


def chooser_for(structure: Structure, backend: str, device: torch.device) -> Chooser:
    """The recipe for a structure's plans."""
    return Chooser(structure, kernels_for(backend, device), LAYOUTS)
