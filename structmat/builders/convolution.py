"""Convolutions and locally connected layers as matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._util.checks import as_choice, as_flag, as_int, is_scalar
from .._util.memory import require_memory
from ..pattern import Pattern, algebra
from ..pattern.storage import Runs, require_terms
from ..pattern.structure import Structure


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
        kernel_size: one size, or one an axis; likewise the next three.
        stride: the step between outputs.
        padding: zeros on both sides, or `"same"` or `"valid"`.
        dilation: the step between kernel taps.
        share: θ is `ConvNd.weight.flatten()`. If false, each entry has its own parameter, row-major.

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
    outputs = [(sizes[a] + total[a] - reach[a] - 1) // strides[a] + 1 for a in range(ndim)]
    if min(outputs) < 1:
        raise ValueError(
            f"The kernel {tuple(kernel)} with dilation {tuple(gaps)} is larger than the padded input "
            f"{tuple(sizes)}. Use a smaller kernel or more padding."
        )
    shape = (
        as_int(n_out * math.prod(outputs), "The output size"),
        as_int(n_in * math.prod(sizes), "The input size"),
    )

    # One run along the last axis, for each weight and each output position on the other axes.
    weight_shape = (n_out, n_in, *kernel)
    count = math.prod(weight_shape) * math.prod(outputs[:-1])
    require_memory(300 * count, f"A convolution of shape {shape}", "Use torch.nn.ConvNd at this size.")
    if not as_flag(share, "share"):
        require_terms(count * outputs[-1], f"A locally connected layer of shape {shape}", 100)
    index = np.indices((*weight_shape, *outputs[:-1]), sparse=True)
    rows, cols, taps, places = index[0], index[1], index[2 : 2 + ndim], index[2 + ndim :]
    shifts = [taps[a] * gaps[a] - total[a] // 2 for a in range(ndim)]
    first = np.maximum(-(shifts[-1] // strides[-1]), 0)
    length = np.minimum((sizes[-1] - 1 - shifts[-1]) // strides[-1] + 1, outputs[-1]) - first
    for a, place in enumerate((*places, first)):
        source = place * strides[a] + shifts[a]
        length = np.where((source >= 0) & (source < sizes[a]), length, 0)
        rows, cols = rows * outputs[a] + place, cols * sizes[a] + source
    params = np.ravel_multi_index(index[: 2 + ndim], weight_shape)
    runs = Runs.of((rows, cols, params), (1, strides[-1], 0), length)
    structure = Structure(shape, math.prod(weight_shape), runs, True)
    return Pattern._of(structure if share else algebra.untie(structure))


def _per_axis(value: Any, name: str, ndim: int, minimum: int = 1) -> list[int]:
    values = [value] * ndim if is_scalar(value) else list(value)
    if len(values) != ndim:
        raise ValueError(f"{name} has {len(values)} values for {ndim} axes. Pass one, or one an axis.")
    return [as_int(item, name, minimum=minimum) for item in values]
