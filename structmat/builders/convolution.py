"""Convolutions and locally connected layers as matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._util.checks import as_choice, as_flag, as_int, is_scalar
from .._util.modes import outside_graphs
from ..pattern import Pattern, algebra
from ..pattern.terms.convolution import Convolution


@outside_graphs
def convolution(
    input_shape: int | Sequence[int],
    in_channels: int,
    out_channels: int,
    kernel_size: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    share: bool = True,
) -> Pattern:
    """The matrix of `torch.nn.ConvNd`, from flattened `(channels, *input_shape)` to its flattened output.

    Args:
        input_shape: the input's size on each of 1 to 3 axes.
        in_channels: the number of input channels.
        out_channels: the number of output channels.
        kernel_size: one size, or one per axis; likewise the next three.
        stride: the step between outputs.
        padding: zeros on both sides, or `"same"` or `"valid"`.
        dilation: the step between kernel taps.
        share: θ is `ConvNd.weight.flatten()`. If false, each entry has its own parameter, row-major.

    Returns:
        A pattern of shape `(out_channels × output pixels, in_channels × input pixels)`.

    Raises:
        ValueError: if the kernel is larger than the padded input, or `"same"` is asked with a stride.

    Examples:
        >>> sm.convolution(4, 1, 1, 3).index_map().tolist()
        [[0, 1, 2, -1], [-1, 0, 1, 2]]
    """
    ndim = 1 if is_scalar(input_shape) else len(input_shape)  # type: ignore[arg-type]
    if not 1 <= ndim <= 3:
        raise ValueError(f"input_shape must have 1 to 3 axes, but is {input_shape}. Leave out the channels.")
    sizes, kernel = _per_axis(input_shape, "input_shape", ndim), _per_axis(kernel_size, "kernel_size", ndim)
    strides, gaps = _per_axis(stride, "stride", ndim), _per_axis(dilation, "dilation", ndim)
    n_in, n_out = (
        as_int(in_channels, "in_channels", minimum=1),
        as_int(out_channels, "out_channels", minimum=1),
    )
    reach = [gap * (k - 1) for gap, k in zip(gaps, kernel, strict=True)]
    if isinstance(padding, str):
        as_choice(padding, "padding", ("same", "valid"))
        if padding == "same" and max(strides) > 1:
            raise ValueError(
                f"padding='same' needs stride 1, but it is {stride}. Pass the padding as numbers."
            )
        total = reach if padding == "same" else [0] * ndim
    else:
        total = [2 * side for side in _per_axis(padding, "padding", ndim, minimum=0)]
    form = Convolution(n_in, n_out, *map(tuple, (sizes, kernel, strides, gaps, total)))
    if min(form.outputs) < 1:
        raise ValueError(
            f"The kernel {tuple(kernel)} with dilation {tuple(gaps)} is larger than the padded input "
            f"{tuple(sizes)}. Use a smaller kernel or more padding."
        )
    structure = form.structure()
    return Pattern._of(structure if as_flag(share, "share") else algebra.untie(structure))


def _per_axis(value: Any, name: str, ndim: int, minimum: int = 1) -> list[int]:
    values = [value] * ndim if is_scalar(value) else list(value)
    if len(values) != ndim:
        raise ValueError(f"{name} has {len(values)} values for {ndim} axes. Pass one, or one per axis.")
    return [as_int(item, name, minimum=minimum) for item in values]
