"""A plan's tables on its device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array, index_type, to_tensor
from ..._util.streams import lasting
from ..plan import Plan

T = TypeVar("T")


class Tables:
    """Keeps tensors on a device, so that any stream may read them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: list[Tensor] = []
        self.streams: set[int] = set()
        #: The streams on which tables were computed. Copies from the host block, so nothing need wait for them.
        self.writers: dict[int, torch.cuda.Stream] = {}

    def made(self, make: Callable[[], T]) -> T:
        """`make()`, which computes tables on the device and passes them to `adopt`."""
        result = lasting(self.device, make)
        if self.device.type == "cuda":
            stream = torch.cuda.current_stream(self.device)
            self.writers[stream.cuda_stream] = stream
        return result

    def keep(self, array: Array) -> Tensor:
        tensor = lasting(self.device, lambda: to_tensor(array, self.device))
        self.tensors.append(tensor)
        self.streams = set()
        return tensor

    def adopt(self, index: Tensor, bound: int) -> Tensor:
        """Indices up to `bound` that were computed on the device, on the stream that is current."""
        tensor = index.to(torch.int32 if index_type(bound) is np.int32 else torch.int64).contiguous()
        self.tensors.append(tensor)
        self.streams = set()
        return tensor

    def indices(self, array: Array) -> Tensor:
        return self.keep(array.astype(index_type(int(array.max(initial=0)))))

    def coefficients(self, coefs: Array) -> Tensor | None:
        """`None` if all are 1, and float32 where that loses nothing."""
        if (coefs == 1).all():
            return None
        with np.errstate(over="ignore"):
            single = coefs.astype(np.float32)
        return self.keep(single if (single == coefs).all() else coefs)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Make the device current, since Triton launches there and not where its arguments are."""
        if self.device.type != "cuda":
            yield
            return
        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream()
            if stream.cuda_stream not in self.streams:
                # Once the plan is dropped, its memory must not be reused before this stream is done with it.
                for tensor in self.tensors:
                    tensor.record_stream(stream)
                # A capture cannot wait for another stream, and begins by waiting for the whole device.
                for key, writer in self.writers.items():
                    if key != stream.cuda_stream and not torch.cuda.is_current_stream_capturing():
                        stream.wait_stream(writer)
                self.streams.add(stream.cuda_stream)
            yield


class OnDevice(Plan):
    """A plan whose calls are made with its tables' card current."""

    def __init__(self, inner: Plan, tables: Tables, takes_half: bool) -> None:
        self.inner, self.tables, self.takes_half = inner, tables, takes_half and inner.takes_half
        self.keeps_values = inner.keeps_values

    def prepared(self, for_many: bool) -> Plan:
        return OnDevice(self.inner.prepared(for_many), self.tables, self.takes_half)

    def product(self, *args: Any, **kwargs: Any) -> None:
        with self.tables.in_use():
            self.inner.product(*args, **kwargs)

    def outer(self, *args: Any, **kwargs: Any) -> None:
        with self.tables.in_use():
            self.inner.outer(*args, **kwargs)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        with self.tables.in_use():
            self.inner.backward(*args, **kwargs)
