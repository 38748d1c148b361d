"""Choosing the triton backend's layout by hand, since at a test's sizes the chooser nearly always takes rows."""

import numpy as np
import torch

from structmat.kernels.plan import RowTable
from structmat.kernels.triton_backend import GpuKernels
from tests.helpers import chooser


def in_layout(pattern, layout, device):
    chooser(pattern, "triton", torch.device(device)).layout_for = lambda *_: layout
    return pattern


def plan_of(pattern, layout, device):
    return chooser(pattern, "triton", device).plan_named(layout)


def extremes_of(pattern, device):
    rows, cols, params, _ = (t.numpy() for t in pattern.terms)
    order, starts = np.lexsort((cols, rows)), np.searchsorted(np.sort(rows), np.arange(pattern.shape[0] + 1))
    table = RowTable(starts, cols[order], params[order], pattern.shape[1])
    return GpuKernels(torch.device(device)).extremes(table)
