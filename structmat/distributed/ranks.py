"""A process group's collectives, and the agreement that precedes them, through which errors reach every rank."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.linalg import LinAlgError

from .._util.torch_private import plain_tensors

# Another rank's error keeps its type if it is one of these.
_ERRORS = (ValueError, TypeError, MemoryError, NotImplementedError, LinAlgError, RuntimeError)
_FLAGS = 2
# A reduction this small is sent straight to every rank: one hop, where gloo's ring takes two for each rank.
_DIRECT_BYTES = 1 << 14
_SAME_CALLS = (
    "Make the same calls on every rank, backward passes included, with the same batch axes and dtypes."
)


def _device_of(group: Any) -> torch.device:
    """The CPU if the group serves it, and else this rank's card. NCCL fails or hangs if two ranks name the same one."""
    kinds = [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds or kinds[0] != "cuda":
        return torch.device("cpu" if "cpu" in kinds else kinds[0])
    if (bound := (group or dist.group.WORLD).bound_device_id) is not None:  # type: ignore[union-attr]
        return bound
    # Card 0 is current in every process that has chosen none.
    local = int(os.environ.get("LOCAL_RANK", "0"))
    return torch.device(
        "cuda", torch.cuda.current_device() or (local if local < torch.cuda.device_count() else 0)
    )


class Ranks:
    """Without a process group there is one rank, and nothing is sent."""

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size, self.device = group, 0, 1, torch.device("cpu")
        #: How many agreements there have been. It is the same on every rank, so it can name a call.
        self.clock = 0
        if not (dist.is_available() and dist.is_initialized()):
            if group is not None or int(os.environ.get("WORLD_SIZE", "1")) > 1:
                raise RuntimeError(
                    "Sharding over several processes needs a process group, but there is none. Call "
                    "torch.distributed.init_process_group first."
                )
            return
        if not isinstance(group, dist.ProcessGroup | None):
            raise ValueError(
                f"group must be a process group that this rank belongs to, but is {group!r}. Pass one from "
                "torch.distributed.new_group or a device mesh's get_group, on its members only."
            )
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.device = _device_of(group)  # for sizes and indices

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """An error in this block is raised on every rank, provided that their next collective is `agree`."""
        try:
            yield
        except Exception as error:
            if not hasattr(error, "_on_every_rank"):
                self._meet("", (), error)
                error.__dict__["_on_every_rank"] = True
            raise

    def agree(self, action: str, *flags: bool, advice: str = _SAME_CALLS) -> list[bool]:
        """Raise on every rank unless all give the same `action`. Tells which flags are true on all of them.

        A transport that is given messages of different sizes hangs, aborts or reads rubbish. So whatever
        decides the sizes goes into `action`.
        """
        everywhere, reports = self._meet(action, flags, None)
        if not reports:
            return everywhere
        failed = [rank for rank, (kind, _) in enumerate(reports) if kind is not None]
        if failed:
            kind, message = reports[failed[0]]
            error = _ERRORS[kind](f"On rank {failed[0]}: {message}")
        else:
            other = next(rank for rank, report in enumerate(reports) if report != reports[0])
            error = ValueError(
                f"The ranks must agree, but they differ: rank 0 {reports[0][1]}, and rank {other} "
                f"{reports[other][1]}. {advice}"
            )
        error.__dict__["_on_every_rank"] = True
        raise error

    def _meet(self, action: str, flags: tuple[bool, ...], error: Exception | None) -> tuple[list[bool], Any]:
        """One small reduction. Only if it shows trouble does each rank report what it was doing."""
        self.clock += 1
        if self.size == 1:
            return list(flags), None
        code = int.from_bytes(hashlib.blake2b(action.encode(), digest_size=7).digest())
        words = [code, -code, error is not None, *(not flag for flag in flags), *[0] * (_FLAGS - len(flags))]
        with plain_tensors():
            header = torch.tensor(words, dtype=torch.int64, device=self.device)
            highest, lowest, failed, *false = self.reduce(header, "MAX").tolist()
        if highest == -lowest and not failed:
            return [not flag for flag in false[: len(flags)]], None
        if error is None:
            return [], self.collect((None, action))
        kind = next((k for k, known in enumerate(_ERRORS) if isinstance(error, known)), -1)
        return [], self.collect((kind, str(error) if type(error) in _ERRORS else repr(error)))

    def reduce(self, tensor: Tensor, operation: str = "SUM") -> Tensor:
        """The `"SUM"` or `"MAX"` over all ranks, in place, with the same bits on each. `tensor` is contiguous."""
        if self.size == 1 or not tensor.numel():
            return tensor
        if tensor.nbytes * self.size > _DIRECT_BYTES:
            dist.all_reduce(tensor, getattr(dist.ReduceOp, operation), self.group)
            return tensor
        one_each = [1] * self.size
        parts = self.swap(tensor.expand(self.size, *tensor.shape), one_each, one_each)()
        return tensor.copy_(parts.sum(0) if operation == "SUM" else parts.amax(0))

    def collect(self, item: Any) -> list[Any]:
        """Each rank's item."""
        items = [item] * self.size
        if self.size > 1:
            # Objects travel through the current card.
            with plain_tensors(), torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                dist.all_gather_object(items, item, self.group)
        return items

    def swap(self, data: Tensor, sent: list[int], received: list[int]) -> Callable[[], Tensor]:
        """Start sending `sent[q]` of the rows of `data` to each rank q. The result waits for those that come."""
        if self.size == 1:
            return lambda: data
        data = data.contiguous()
        arrived = data.new_empty((sum(received), *data.shape[1:]))
        work = dist.all_to_all_single(arrived, data, received, sent, self.group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return arrived

        return wait
