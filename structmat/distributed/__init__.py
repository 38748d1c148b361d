"""Operators whose rows are spread over the ranks of a `torch.distributed` process group."""

from .sharding import shard

__all__ = ["shard"]
