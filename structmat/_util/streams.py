"""Making tensors that outlive a step, where that step may belong to a CUDA graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import torch

from .threads import map_in_threads
from .torch_private import plain_tensors

T = TypeVar("T")


@functools.cache
def _is_cuda(device: torch.device) -> bool:
    """Torch spells a device's type out anew each time, which takes microseconds."""
    return device.type == "cuda"


def refuse_capture(device: torch.device) -> None:
    """What is captured is not run, so a table made now would be kept with no values in it."""
    if _is_cuda(device):
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    f"A pattern's first use of this kind and width on {device} makes its tables there, "
                    "which a CUDA graph cannot capture. Run the step once before capturing it."
                )


def lasting(device: torch.device, make: Callable[[], T]) -> T:
    """`make()`, on the current stream, with its tensors outside the memory pool of any CUDA graph.

    `reduce-overhead` warms up on a stream of its own. All that the calling thread allocates meanwhile goes to the
    graph's pool, where nothing may outlive the step. So away from the default stream, another thread does the work.
    """
    refuse_capture(device)
    if not _is_cuda(device) or not (stream := torch.cuda.current_stream(device)).cuda_stream:
        with plain_tensors():
            return make()

    def on(stream: torch.cuda.Stream) -> T:
        with torch.cuda.stream(stream), plain_tensors():
            return make()

    return map_in_threads(1, on, [stream])[0]
