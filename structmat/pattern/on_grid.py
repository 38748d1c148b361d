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
        """For a grid: the flips and rotations that map it onto itself.

        Returns:
            A list of node permutations, each an int64 tensor `(nodes,)`, as `tie_orbits` takes them.

        Raises:
            AttributeError: if the pattern is not a grid.

        Examples:
            >>> sm.grid(3).symmetries()
            [tensor([0, 1, 2]), tensor([2, 1, 0])]
        """
        return [to_tensor(permutation) for permutation in self._grid("symmetries").symmetries()]

    def flatten(self, image: Tensor) -> Tensor:
        """For a grid: an image `(..., H, W)` as one value per node.

        Returns:
            `(..., nodes)`, without the masked-out pixels.

        Raises:
            AttributeError: if the pattern is not a grid.
            ValueError: if the image's last axes are not the grid's.

        Examples:
            >>> sm.grid((2, 2)).flatten(torch.eye(2))
            tensor([1., 0., 0., 1.])
        """
        return self._grid("flatten").flatten(image)

    def unflatten(self, x: Tensor, fill: float = 0) -> Tensor:
        """For a grid: one value per node, `(..., nodes)`, as an image.

        Returns:
            `(..., H, W)`, with `fill` at the masked-out pixels.

        Raises:
            AttributeError: if the pattern is not a grid.
            ValueError: if the last axis of x is not the nodes.

        Examples:
            >>> sm.grid(3, mask=[True, False, True]).unflatten(torch.ones(2))
            tensor([1., 0., 1.])
        """
        require_constant(fill, "fill")
        return self._grid("unflatten").unflatten(x, fill)

    def from_fields(self, fields: Tensor) -> Tensor:
        """For a grid: θ from one image of weights per offset, as a convolutional network predicts them.

        Args:
            fields: `(..., K, H, W)` for K `offsets`, where `fields[k][p]` is `W[p, p + offsets[k]]`.

        Returns:
            θ, `(..., n_params)`. The values at pixels that lack that neighbour are dropped.

        Raises:
            AttributeError: if the pattern is not a grid, or its parameters were changed, as by `tie`.
            ValueError: if the shape does not fit, or the grid has `share=True`.

        Examples:
            >>> sm.grid(3).from_fields(torch.tensor([[1.0, 2.0, 3.0]]))
            tensor([1., 2.])
        """
        return self._grid("from_fields", fields=True).from_fields(fields)

    def to_fields(self, theta: Tensor, fill: float = 0) -> Tensor:
        """For a grid: θ as one image of weights per offset.

        Returns:
            `(..., K, H, W)` for K `offsets`, with `fill` where a pixel lacks that neighbour.

        Raises:
            AttributeError: if the pattern is not a grid, or its parameters were changed, as by `tie`.
            ValueError: if the last axis of θ is not `n_params`.

        Examples:
            >>> sm.grid(3).to_fields(torch.tensor([1.0, 2.0]))
            tensor([[1., 2., 0.]])
        """
        require_constant(fill, "fill")
        return self._grid("to_fields", fields=True).to_fields(theta, fill)
