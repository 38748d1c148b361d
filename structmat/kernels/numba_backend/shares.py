"""Cutting compressed rows into blocks of about equal work. A kernel finds their bounds itself, with no table."""

from __future__ import annotations

from typing import Any

from ...simd.launch import inline

BLOCK_WORK = 1 << 11
_MAX_BLOCKS = 1 << 10
_ROW_WORK = 2  # what a row costs beside its entries


def count_blocks(n_entries: int, n_rows: int, block_work: int = BLOCK_WORK) -> int:
    """An even number, so that two threads get equal shares."""
    return 2 * max(1, min((n_entries + _ROW_WORK * n_rows) // (2 * block_work), _MAX_BLOCKS // 2))


@inline
def _first_row(starts: Any, n_rows: int, n_blocks: int, block: int) -> int:
    if not 0 < block < n_blocks:
        return 0 if block <= 0 else n_rows
    low, high, work = 0, n_rows, block * (starts[n_rows] + _ROW_WORK * n_rows) // n_blocks
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if starts[middle] + _ROW_WORK * middle < work else (low, middle)
    return low


@inline
def rows_of(starts: Any, n_rows: int, n_blocks: int, group: int, begin: int, end: int) -> Any:
    """The range of a group's rows in a range of tasks, where task `group * n_blocks + k` is its block `k`.

    A kernel takes that range in one loop, since the ends of many short loops would be mispredicted.
    """
    return (
        _first_row(starts, n_rows, n_blocks, begin - group * n_blocks),
        _first_row(starts, n_rows, n_blocks, end - group * n_blocks),
    )
