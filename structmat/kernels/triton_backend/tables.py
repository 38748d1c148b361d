"""A plan's tables on its device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array, index_type, to_tensor
from ..._util.threads import map_in_threads
from ..plan import Plan


class Tables:
    """Copies arrays to a device. The copies block, so any stream may read them afterwards."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: list[Tensor] = []
        self.streams: set[int] = set()

    def keep(self, array: Array) -> Tensor:
        if self.device.type == "cuda":
            # While `reduce-overhead` warms up, all that this thread allocates goes to the graph's pool, where
            # nothing may outlive the step. A graph that serves a new pattern or width plans at that moment.
            (tensor,) = map_in_threads(1, to_tensor, [array], [self.device])
        else:
            tensor = to_tensor(array, self.device)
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
                self.streams.add(stream.cuda_stream)
            yield


class OnDevice(Plan):
    """A plan whose calls are made with its tables' card current."""

    def __init__(self, inner: Plan, tables: Tables, takes_half: bool) -> None:
        self.inner, self.tables, self.takes_half = inner, tables, takes_half and inner.takes_half
        self.keeps_values = inner.keeps_values

    def prepared(self) -> Plan:
        return OnDevice(self.inner.prepared(), self.tables, self.takes_half)

    def product(self, *args: Any, **kwargs: Any) -> None:
        with self.tables.in_use():
            self.inner.product(*args, **kwargs)

    def outer(self, *args: Any, **kwargs: Any) -> None:
        with self.tables.in_use():
            self.inner.outer(*args, **kwargs)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        with self.tables.in_use():
            self.inner.backward(*args, **kwargs)
