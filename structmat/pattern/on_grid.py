"""The methods of a pattern whose nodes are a grid's pixels."""

from __future__ import annotations

from torch import Tensor

from .._util.arrays import to_tensor
from .._util.checks import require_constant
from .._util.modes import outside_graphs
from .geometry import Geometry, Offset
from .state import Metadata


class OnGrid:
    _metadata: Metadata

    def _grid(self, what: str, fields: bool = False) -> Geometry:
        if self._metadata.grid is None:
            raise AttributeError(f"{what} needs a grid, and this pattern is none. Build it with sm.grid.")
        if fields and not (self._metadata.has_fields and self._metadata.grid.in_order):
            raise AttributeError(
                f"{what} needs θ in the grid's order, but this pattern's parameters were changed or moved. Use the "
                "grid that it came from."
            )
        return self._metadata.grid

    @property
    def offsets(self) -> tuple[Offset, ...]:
        """For a grid: the neighbour offsets, in θ's order."""
        return self._grid("offsets").offsets

    @outside_graphs
    def symmetries(self) -> list[Tensor]:
        """For a grid: the flips and rotations that map it onto itself, as node permutations."""
        return [to_tensor(permutation) for permutation in self._grid("symmetries").symmetries()]

    def flatten(self, image: Tensor) -> Tensor:
        """For a grid: `(..., H, W)` to `(..., nodes)`, without the masked-out pixels."""
        return self._grid("flatten").flatten(image)

    def unflatten(self, x: Tensor, fill: float = 0) -> Tensor:
        """For a grid: `(..., nodes)` to `(..., H, W)`, with `fill` at the masked-out pixels."""
        require_constant(fill, "fill")
        return self._grid("unflatten").unflatten(x, fill)

    def from_fields(self, fields: Tensor) -> Tensor:
        """For a grid: `(..., K, H, W)` to θ, where `fields[k][p]` is `W[p, p + offsets[k]]`."""
        return self._grid("from_fields", fields=True).from_fields(fields)

    def to_fields(self, theta: Tensor, fill: float = 0) -> Tensor:
        """For a grid: θ to `(..., K, H, W)`, with `fill` where a pixel lacks that neighbour."""
        require_constant(fill, "fill")
        return self._grid("to_fields", fields=True).to_fields(theta, fill)
