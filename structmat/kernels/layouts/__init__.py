"""The table of layouts. Each has a file that says when it applies, what it costs and how its plan is made."""

from ..choice import Layout
from . import (
    blocks,
    channels,
    convolution,
    differences,
    fourier,
    kronecker,
    mapped,
    panels,
    parts,
    rows,
    runs,
)

#: Asked in this order. Those that need no list of terms come first, so that none is made for them.
LAYOUTS: dict[str, Layout] = {
    "listed": rows.LISTED,
    "differences": differences.LAYOUT,
    "resident": rows.RESIDENT,
    "convolution": convolution.LAYOUT,
    "kronecker": kronecker.LAYOUT,
    "channels": channels.LAYOUT,
    "parts": parts.LAYOUT,
    **{
        f"mapped {name}": mapped.in_front_of(name)
        for name in ("convolution", "kronecker", "channels", "parts", "fourier", "runs")
    },
    "fourier": fourier.LAYOUT,
    "blocks": blocks.LAYOUT,
    "panels": panels.LAYOUT,
    "runs": runs.LAYOUT,
    "rows": rows.LAYOUT,
}
