"""Operators whose rows are spread over the ranks of a `torch.distributed` process group."""

from .operator import ShardedOperator
from .sharding import Shard, shard

__all__ = ["Shard", "ShardedOperator", "shard"]
